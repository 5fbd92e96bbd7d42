"""Scans over stacked layers.

JAX turns such a scan into a pair. The forward one stacks every layer's residuals, and the backward
one reads them and stacks every layer's gradient. Here the forward one keeps only its carries, from
which the backward one computes the residuals again. Both read their weights by rows, on whichever
axis holds the layers, and the backward one hands out its gradients in the same way.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from optx_safe._base.dtypes import is_half, widened
from optx_safe._engine.gradient import Gradient
from optx_safe._ir.building import Builder, addition, reshaping
from optx_safe._ir.loops import Body, In, Out, body_of, carries, in_chunks, with_body
from optx_safe._ir.program import SCANNED, SMALL, Op, Program, Rows, Var, closed
from optx_safe._ir.pruning import can_run_again, part
from optx_safe._ir.rewriting import in_order, without_replays
from optx_safe._ir.rules import rule_of
from optx_safe._ir.slicing import Axis, Slicing, Tile, first_row, first_rows

STACK = {"is_stack": True}


def is_stack(op: Op) -> bool:
    """Whether it is a loop over layers, which the engine runs for all micro-batches at once."""
    return "is_stack" in op.params


def with_stacks(gradient: Gradient) -> Gradient:
    program = gradient.program
    if not any(op.loop for op in program.ops):
        return gradient
    from_weights = program.reached(gradient.weights) - program.reached(gradient.batch)
    ops = []
    for op in program.ops:
        scanned = [port.outer for port in body_of(op).ins if port.rows] if op.loop else []
        if any(var in from_weights and var.size for var in scanned) and can_run_again(op):
            op = with_body(op, body_of(op)).replace(params=STACK)
        ops.append(op)
    gradient = _with_carries_only(gradient.with_terms(ops, gradient.terms))
    gradient = _with_views_inside(gradient)
    for op in filter(is_stack, gradient.program.ops):
        is_forward = gradient.cotangents.isdisjoint(op.inputs)
        gradient = (_with_totals_inside if is_forward else _with_terms_by_rows)(
            gradient, op.outputs
        )
    return gradient


def in_groups(gradient: Gradient, groups: int) -> Gradient:
    """Each turn of a stack takes several layers, and only the carries between turns are kept."""
    ops = []
    for op in gradient.program.ops:
        if is_stack(op) and op.loop:
            layers = op.loop.turns
            size = min(_divisors(layers), key=lambda size: abs(layers / size - groups))
            op = in_chunks(op, size) if size > 1 else op
        ops.append(op)
    return _with_carries_only(gradient.with_program(_with_ops(gradient.program, ops)))


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def _with_ops(program: Program, ops: Sequence[Op]) -> Program:
    return Program(program.inputs, ops, program.outputs)


def _with_carries_only(gradient: Gradient) -> Gradient:
    ops = list(gradient.program.ops)
    loops = [i for i, op in enumerate(ops) if op.loop]
    for j in loops:
        # A `jax.checkpoint` round the body asks for the same.
        is_checkpointed = any(op.is_replay for op in ops[j].bodies[0].ops)
        if gradient.cotangents.isdisjoint(ops[j].inputs):
            continue
        for i in loops:
            is_forward = gradient.cotangents.isdisjoint(ops[i].inputs)
            if is_forward and (is_stack(ops[i]) or is_checkpointed) and _are_a_pair(ops[i], ops[j]):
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
    if is_stack(forward) and can_run_again(backward):  # It now reads the weights too.
        backward = backward.replace(params=STACK)
    return with_body(forward, first), backward


def _with_views_inside(gradient: Gradient) -> Gradient:
    """Moves into each stack what would be large outside: casts and transposes, and masks."""
    program = gradient.program
    varying = program.reached([gradient.number, gradient.seed, *gradient.batch])

    def is_view(var: Var) -> bool:
        return _is_fused(var, program) and var not in varying

    ops = []
    for op in program.ops:
        if is_stack(op) and op.loop:
            body = body_of(op)
            starts = first_rows(first_row(), 1, op.loop.turns)
            tile = Tile(Slicing(program, op.loop.turns, is_view), 1, starts.inner)
            largest = max((port.inner.size for port in carries(body)), default=0)
            kept = []
            for port in body.ins:
                if port.rows and not port.outer.is_sharded(0):
                    tile.add(reshaping(tile.of(port.outer, Axis(0)), port.inner))
                elif port in carries(body) or not _compute(
                    port, program, tile, max(largest, SMALL)
                ):
                    kept.append(port)
            ins = [*kept, *tile.ins(1), starts]
            op = with_body(op, Body(ins, [*tile.ops, *body.ops], body.outs))
        ops.append(op)
    return gradient.with_terms(ops, gradient.terms)


def _compute(port: In, program: Program, builder: Builder, large: int) -> bool:
    """Computes a large value inside the loop, if it comes cheaply from much smaller ones.

    JAX takes such values, an attention mask among them, out of the loop.
    """
    if port.rows or port.outer.size <= large:
        return False

    def is_given(var: Var) -> bool:
        return var.size <= SMALL or not rule_of(program.makers[var]).fuses

    own = part(program, [port.outer], is_given)
    if 2 * sum(var.size for var in own.inputs) > port.outer.size:
        return False
    builder.add(reshaping(builder.inline(own, own.inputs)[0], port.inner))
    return True


def _with_totals_inside(gradient: Gradient, outputs: Sequence[Var]) -> Gradient:
    """Has a forward stack add up an L2 term of its weights. A CPU would square them whole."""
    program = gradient.program
    op = _maker_of_any(outputs, program)
    assert op.loop
    body, sooner = body_of(op), program.sources(op.inputs)
    layered = {(port.outer, port.rows) for port in body.ins if port.outer in gradient.weights}
    slicing = Slicing(program, op.loop.turns, lambda var: _is_fused(var, program))
    starts, moved = first_rows(first_row(), 1, op.loop.turns), set()
    for total in program.ops:
        if total.name != "reduce_sum" or total.outputs[0].shape or total.outputs[0] in sooner:
            continue
        (view,), (result,) = total.inputs, total.outputs
        for axis in np.flatnonzero(np.equal(view.shape, op.loop.turns)).tolist():
            tile = Tile(slicing, 1, starts.inner)
            (term,) = tile.add(
                total.replace(inputs=[tile.of(view, Axis(axis))], outputs=[result.fresh()])
            )
            reads = {(port.outer, port.rows) for port in tile.ins(1)}
            if (
                reads
                and reads <= layered
                and len(reads) == len(tile.reads)
                and not is_half(result.dtype)
            ):
                body.ins.extend([*tile.ins(1), starts])
                body.ops.extend(tile.ops)
                body.outs.append(Out(result, term, "sum"))
                moved.add(total)
                break
    ops = [with_body(op, body) if old is op else old for old in program.ops if old not in moved]
    return gradient.with_terms(in_order(ops), gradient.terms) if moved else gradient


def _is_fused(var: Var, program: Program) -> bool:
    return var in program.makers and rule_of(program.makers[var]).fuses


def _maker_of_any(outputs: Sequence[Var], program: Program) -> Op:
    """Pruning may have dropped some of them, and replaced their operation."""
    return next(program.makers[var] for var in outputs if var in program.makers)


def _with_terms_by_rows(gradient: Gradient, outputs: Sequence[Var]) -> Gradient:
    """Moves what lies between a backward stack and its weights' terms into the stack."""
    program = gradient.program
    op = _maker_of_any(outputs, program)
    assert op.loop
    body, terms = body_of(op), dict(gradient.terms)
    stacked = {out.outer: out.inner for out in body.outs if out.how == SCANNED}
    later = program.reached(op.outputs)
    starts = first_rows(first_row(), 1, op.loop.turns)
    body.ins.append(starts)

    for weight, own in gradient.terms.items():
        finder = _TermsByRows(program, weight, op.loop.turns, starts.inner, stacked, later)
        terms[weight] = finder.moved(own, body)

    new = with_body(op, body)
    ops = in_order([new if old is op else old for old in program.ops])
    gradient = gradient.with_terms(ops, terms)
    return _unless_it_stacks_more(gradient, new.outputs)


class _TermsByRows:
    def __init__(
        self,
        program: Program,
        weight: Var,
        layers: int,
        start: Var,
        stacked: Mapping[Var, Var],
        later: set[Var],
    ) -> None:
        self._program, self._weight, self._layers = program, weight, layers
        self._start, self._stacked, self._later = start, stacked, later

    def moved(self, terms: Sequence[Var], body: Body) -> list[Var]:
        """Adds to `body`, and returns the weight's new terms."""
        rest, found = list(terms), None
        for term in terms:
            if found is None and term in self._later and (found := self._rows(term, None, body)):
                rest.remove(term)
        if found is None:
            return rest
        axis, rows = found
        # An L2 term goes along, or the stack's whole gradient would have to wait for it.
        for term in list(rest):
            if more := self._rows(term, axis, body):
                builder, dtype = Builder(), widened(self._weight.dtype)
                left, right = builder.cast(rows, dtype), builder.cast(more[1], dtype)
                (rows,) = builder.add(addition(left, right, left.fresh()))
                body.ops.extend(builder.ops)
                rest.remove(term)
        whole = rows.with_length(axis.position, self._weight.shape[axis.position])
        body.outs.append(Out(whole, rows, axis.rows(1)))
        return [whole, *rest]

    def _rows(self, term: Var, axis: Axis | None, body: Body) -> tuple[Axis, Var] | None:
        def is_large(var: Var) -> bool:
            return var.size >= self._weight.size

        def is_given(var: Var) -> bool:
            maker = self._program.makers[var]
            return not is_large(var) or bool(maker.bodies or rule_of(maker).flops(maker))

        chain = part(self._program, [term], is_given)
        start = {var: Axis(0) for var in chain.inputs if var in self._stacked}
        slicing = Slicing(chain, self._layers, is_large).follow(start)
        own = slicing.axes.get(term) if start else axis
        if own is None or own.outer > 1 or axis not in (None, own) or term.is_sharded(own.position):
            return None

        tile = Tile(slicing, 1, self._start)
        for var in start:
            inner = self._stacked[var]
            tile.give(var, Axis(0), tile.add(reshaping(inner, inner.stacked(1)))[0])
        rows = tile.of(term, own)
        for var, axes in tile.reads.items():
            is_computed_whole = var in self._program.makers and is_large(var)
            if var in self._later or is_computed_whole or (None in axes and is_large(var)):
                return None
        body.ins.extend(tile.ins(1))
        body.ops.extend(tile.ops)
        return own, rows


def _unless_it_stacks_more(gradient: Gradient, outputs: Sequence[Var]) -> Gradient:
    """It is no stack if most of what it hands out would have to be kept for each micro-batch."""
    program = gradient.program
    op = _maker_of_any(outputs, program)
    by_rows = [out.outer for out in body_of(op).outs if isinstance(out.how, Rows)]
    terms = sum(var.size for var in by_rows if var in program.outputs)
    if 2 * terms >= sum(var.size for var in by_rows):
        return gradient
    ops = [own.replace(params={}) if own is op else own for own in program.ops]
    return gradient.with_program(_with_ops(program, ops))
