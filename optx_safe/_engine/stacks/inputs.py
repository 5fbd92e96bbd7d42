"""Moving into a stack what JAX computes from all its layers at once, before or beside it."""

from collections.abc import Sequence

import numpy as np

from optx_safe._base.dtypes import is_half
from optx_safe._engine.gradient import Gradient
from optx_safe._ir.building import Builder, reshaping
from optx_safe._ir.loops import Body, In, Out, body_of, carries, with_body
from optx_safe._ir.program import SMALL, Program, Var
from optx_safe._ir.pruning import part
from optx_safe._ir.rewriting import in_order
from optx_safe._ir.rules import rule_of
from optx_safe._ir.slicing import Axis, Slicing, Tile, first_row, first_rows


def with_views_inside(gradient: Gradient) -> Gradient:
    """Moves into each stack what would be large outside: casts and transposes, and masks."""
    program = gradient.program
    varying = program.reached([gradient.number, gradient.seed, *gradient.batch])

    def is_view(var: Var) -> bool:
        return _is_fused(var, program) and var not in varying

    ops = []
    for op in program.ops:
        if op.is_stack and op.loop:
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


def with_totals_inside(gradient: Gradient, outputs: Sequence[Var]) -> Gradient:
    """Has a forward stack add up an L2 term of its weights. A CPU would square them whole."""
    program = gradient.program
    op = program.maker_of_any(outputs)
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
