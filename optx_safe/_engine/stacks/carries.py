"""Having a forward loop keep only its carries, from which the backward one computes the rest."""

from collections.abc import Callable, Hashable

from optx_safe._engine.gradient import Gradient
from optx_safe._ir.building import Builder
from optx_safe._ir.loops import Body, In, Out, as_a_stack, body_of, carries, with_body
from optx_safe._ir.program import SCANNED, Op, Rows, Var, closed
from optx_safe._ir.pruning import can_run_again, part, pruned_op
from optx_safe._ir.replays import without_replays


def with_carries_only(gradient: Gradient) -> Gradient:
    """For each stack, and each loop with a `jax.checkpoint` round its body, which asks for this."""

    def are_chosen(forward: Op, backward: Op) -> bool:
        written = {(x.outer, x.how) for x in body_of(forward).outs if isinstance(x.how, Rows)}
        reads_it = any((port.outer, port.rows) in written for port in body_of(backward).ins)
        return reads_it and (forward.is_stack or any(x.is_replay for x in backward.bodies[0].ops))

    return _rewritten(gradient, are_chosen)


def with_callbacks_kept(gradient: Gradient) -> Gradient:
    """A loop with a checkpoint round its body would call back again in the backward half."""
    if not gradient.program.calls_back:
        return gradient
    return _rewritten(gradient, lambda *pair: bool(_callbacks(pair[0]) & _callbacks(pair[1])))


def _callbacks(loop: Op) -> set[Hashable]:
    return {op.params["callback"] for op in loop.bodies[0].ops if op.name == "pure_callback"}


def _rewritten(gradient: Gradient, are_chosen: Callable[[Op, Op], bool]) -> Gradient:
    ops = list(gradient.program.ops)
    loops = [i for i, op in enumerate(ops) if op.loop]
    forward = [i for i in loops if gradient.cotangents.isdisjoint(ops[i].inputs)]
    for j in sorted(set(loops).difference(forward)):
        for i in forward:
            if are_chosen(ops[i], ops[j]) and _can_be_merged(ops[i], ops[j]):
                ops[i], ops[j] = _recomputing(ops[i], ops[j])
    return gradient.with_terms(ops, gradient.terms)


def _can_be_merged(forward: Op, backward: Op) -> bool:
    assert forward.loop and backward.loop
    has_effects = pruned_op(forward, forward.outputs, with_effects=False).has_effects
    return forward.loop.turns == backward.loop.turns and not has_effects


def _recomputing(forward: Op, backward: Op) -> tuple[Op, Op]:
    """The backward loop runs the forward body again, in place of reading what that has stacked."""
    assert forward.loop
    first, second = body_of(forward), body_of(backward)
    inner: dict[tuple[Var, Rows | None], Var] = {}
    ins = []

    def given(outer: Var, like: Var, rows: Rows | None) -> Var:
        if (outer, rows) not in inner:
            ins.append(In(outer, inner.setdefault((outer, rows), like.fresh()), rows))
        return inner[outer, rows]

    arguments = []
    for port in first.ins:
        if port in carries(first):
            stacked = port.inner.stacked(forward.loop.turns)
            first.outs.append(Out(stacked, port.inner, SCANNED))
            arguments.append(given(stacked, port.inner, SCANNED))
        else:
            arguments.append(given(*port))
    builder = Builder()
    results = builder.inline(forward.bodies[0], arguments)
    for out, result in zip(first.outs, results, strict=False):
        if isinstance(out.how, Rows):
            inner[out.outer, out.how] = result

    ins += carries(second)
    arguments = [port.inner if port in carries(second) else given(*port) for port in second.ins]
    results = builder.inline(backward.bodies[0], arguments)
    body = without_replays(closed(builder.ops, results))
    kept = set()
    for original, again in zip(first.ops, body.ops, strict=False):
        for var, copy in zip(original.outputs, again.outputs, strict=True):
            if original.calls_back:  # Its results are stacked too.
                first.outs.append(Out(var.stacked(forward.loop.turns), var, SCANNED))
                ins.append(In(first.outs[-1].outer, copy, SCANNED))
                kept.add(copy)
    # The forward body has printed already.
    effects = [op for op in body.ops[len(first.ops) :] if op.has_effects]
    body = part(body, body.outputs, kept.__contains__, effects)
    outs = [out._replace(inner=var) for out, var in zip(second.outs, body.outputs, strict=True)]
    ops = [op.replace(is_replay=False) for op in body.ops]
    backward = with_body(backward, Body(ins, ops, outs))
    if forward.is_stack and can_run_again(backward):  # It now reads the weights too.
        backward = as_a_stack(backward)
    return with_body(forward, first), backward
