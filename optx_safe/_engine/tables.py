"""Computing a large table's gradient in blocks of rows, so that it never exists whole.

All its terms, from a lookup and from a head that is tied to it, go into one loop over the blocks.
The loop counts as a stack, so each block is stepped as a layer would be. What a block needs of the
logits is computed again, from the small values that are kept.
"""

import math
from typing import NamedTuple

from optx_safe._base.dtypes import widened
from optx_safe._engine.gradient import Gradient, marker
from optx_safe._ir.building import renamed
from optx_safe._ir.loops import Body, as_a_stack
from optx_safe._ir.program import Var
from optx_safe._ir.rewriting import in_order
from optx_safe._ir.row_loops import Turn, loop_by_rows, step_for
from optx_safe._ir.slicing import Axis, Slicing

_KEPT_SHARE = 1 / 16  # Of the table. A smaller value of all micro-batches is simply kept.


class Table(NamedTuple):
    weight: Var
    axis: int
    blocks: int


def in_blocks(gradient: Gradient, which: Table, count: int) -> Gradient:
    """Unless a term needs something large whole."""
    table, axis, blocks = which
    program, length = gradient.program, table.shape[axis]
    small = int(_KEPT_SHARE * table.size) // count

    def is_large(var: Var) -> bool:
        """It has the table's axis, and would cost too much to keep."""
        return var.size > small and any(size % length == 0 for size in var.shape)

    slicing, terms = Slicing(program, length, is_large), gradient.terms[table]
    whole = terms[0].with_dtype(terms[0].dtype if len(terms) == 1 else widened(table.dtype))

    def write(turn: Turn) -> Body:
        total, *others = (turn.of(term, Axis(axis)) for term in terms)
        for term in others:
            total = turn.wide_sum(total, term)
        turn.hand_out(whole, total, Axis(axis))
        return turn.body

    trial = Turn(slicing)
    write(trial)
    for var, axes in trial.reads.items():
        if is_large(var) and (var in program.makers or None in axes):
            return gradient
    step = step_for(length, math.ceil(length / blocks))

    # Left to itself, the loop would have the whole of the last piece computed again for these.
    kept = {var: marker("kept", var) for var in trial.reads if var in program.makers}
    names = {var: op.outputs[0] for var, op in kept.items()}
    op = loop_by_rows(slicing, step, write)
    op = as_a_stack(op.replace(inputs=renamed(op.inputs, names)))
    ops = in_order([*program.ops, *kept.values(), op])
    return gradient.with_terms(ops, gradient.terms | {table: [whole]})
