"""Computing a large table's gradient in blocks of rows, so that it never exists whole.

All its terms, from a lookup and from a head that is tied to it, go into one loop over the blocks.
The loop counts as a stack, so each block is stepped as a layer would be. What a block needs of the
logits is computed again, from the small values that are kept.
"""

import math
from collections.abc import Sequence

from optx_safe._base.dtypes import widened
from optx_safe._engine.gradient import Gradient, marker
from optx_safe._ir.building import addition, renamed
from optx_safe._ir.loops import Body, Out, as_a_stack, loop_op
from optx_safe._ir.program import Op, Var
from optx_safe._ir.rewriting import in_order
from optx_safe._ir.slicing import Axis, Slicing, Tile, first_row, first_rows
from optx_safe._ir.tiling import tile_size, with_a_last_turn

_FEWEST_BLOCKS = 16


def in_blocks(gradient: Gradient, table: Var, axis: int, count: int, tile: int) -> Gradient | None:
    """`None` if a term needs something large whole. No value of a block has more than `tile`."""
    program, length = gradient.program, table.shape[axis]
    small = table.size // (_FEWEST_BLOCKS * count)

    def is_large(var: Var) -> bool:
        """It has the table's axis, and would cost more to keep than a block does."""
        return var.size > small and any(size % length == 0 for size in var.shape)

    slicing, starts = Slicing(program, length, is_large), first_row()
    trial, _ = _block(slicing, gradient.terms[table], axis, 1, starts)
    for var, axes in trial.reads.items():
        if is_large(var) and (var in program.makers or None in axes):
            return None
    size = tile_size(length, min(math.ceil(length / _FEWEST_BLOCKS), tile // trial.largest_row))

    # Left to itself, the loop would have the whole of the last piece computed again for these.
    kept = {var: marker("kept", var) for var in trial.reads if var in program.makers}
    names = {var: op.outputs[0] for var, op in kept.items()}
    rows, ports = Axis(axis).rows(size), first_rows(starts, size, length)
    dtype = (
        gradient.terms[table][0].dtype if len(gradient.terms[table]) == 1 else widened(table.dtype)
    )
    whole = gradient.terms[table][0].with_dtype(dtype)

    def loop(own_size: int) -> Op:
        block, total = _block(slicing, gradient.terms[table], axis, own_size, starts)
        body = Body([*block.ins(size), ports], block.ops, [Out(whole, total, rows)])
        return loop_op(length // size, body)

    op = with_a_last_turn(loop, size, length)
    op = as_a_stack(op.replace(inputs=renamed(op.inputs, names)))
    ops = in_order([*program.ops, *kept.values(), op])
    return gradient.with_terms(ops, gradient.terms | {table: [whole]})


def _block(
    slicing: Slicing, terms: Sequence[Var], axis: int, size: int, start: Var
) -> tuple[Tile, Var]:
    tile = Tile(slicing, size, start)
    total, *others = (tile.of(term, Axis(axis)) for term in terms)
    for term in others:
        left, right = (tile.cast(var, widened(var.dtype)) for var in (total, term))
        (total,) = tile.add(addition(left, right, left.fresh()))
    return tile, total
