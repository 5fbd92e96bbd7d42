"""Having a forward loop keep only its carries, from which the backward one computes the rest."""

from optx_safe._engine.gradient import Gradient
from optx_safe._ir.building import Builder
from optx_safe._ir.loops import Body, In, Out, as_a_stack, body_of, carries, with_body
from optx_safe._ir.program import SCANNED, Op, Rows, Var, closed
from optx_safe._ir.pruning import can_run_again, part
from optx_safe._ir.rewriting import without_replays


def with_carries_only(gradient: Gradient) -> Gradient:
    ops = list(gradient.program.ops)
    loops = [i for i, op in enumerate(ops) if op.loop]
    for j in loops:
        # A `jax.checkpoint` round the body asks for the same.
        is_checkpointed = any(op.is_replay for op in ops[j].bodies[0].ops)
        if gradient.cotangents.isdisjoint(ops[j].inputs):
            continue
        for i in loops:
            is_forward = gradient.cotangents.isdisjoint(ops[i].inputs)
            if is_forward and (ops[i].is_stack or is_checkpointed) and _are_a_pair(ops[i], ops[j]):
                ops[i], ops[j] = _recomputing(ops[i], ops[j])
    return gradient.with_terms(ops, gradient.terms)


def _are_a_pair(forward: Op, backward: Op) -> bool:
    assert forward.loop and backward.loop
    written = {(out.outer, out.how) for out in body_of(forward).outs if isinstance(out.how, Rows)}
    reads_it = any((port.outer, port.rows) in written for port in body_of(backward).ins)
    return reads_it and forward.loop.turns == backward.loop.turns and can_run_again(forward)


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
    replayed = set(builder.ops)
    for out, result in zip(first.outs, results, strict=False):
        if isinstance(out.how, Rows):
            inner[out.outer, out.how] = result

    ins += carries(second)
    arguments = [port.inner if port in carries(second) else given(*port) for port in second.ins]
    results = builder.inline(backward.bodies[0], arguments)
    body = without_replays(closed(builder.ops, results))
    # The forward body has printed already.
    effects = [op for op in body.ops[len(replayed) :] if op.has_effects]
    body = part(body, body.outputs, effects=effects)
    outs = [out._replace(inner=var) for out, var in zip(second.outs, body.outputs, strict=True)]
    ops = [op.replace(is_replay=False) for op in body.ops]
    backward = with_body(backward, Body(ins, ops, outs))
    if forward.is_stack and can_run_again(backward):  # It now reads the weights too.
        backward = as_a_stack(backward)
    return with_body(forward, first), backward
