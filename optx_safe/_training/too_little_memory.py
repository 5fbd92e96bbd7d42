"""Refusing a budget that no plan fits, with what could help in this case."""

from collections.abc import Iterator
from typing import Any

import jax

from optx_safe._base.dtypes import is_array, is_trainable, shape_of
from optx_safe._base.sizes import bytes_of, size_text
from optx_safe._base.trees import Tree
from optx_safe._training import plan_display
from optx_safe._training.plan_data import PlanData

_WORTH_SAYING = 0.05  # Of the peak.


def refusal(
    who: str, memory: Any, leanest: PlanData, batch: Tree, count: int, state: Tree
) -> ValueError:
    lines = [
        f"{who}: `memory` is {size_text(memory)}, and the leanest step needs "
        f"{size_text(leanest.peak_bytes)}, of which its arguments take "
        f"{size_text(leanest.held_bytes)}.",
        plan_display.largest_piece(leanest),
        *(f"{what} is held whole: {why}." for what, why in leanest.whole),
        *plan_display.on_the_mesh(leanest),
        f"Pass memory={leanest.peak_bytes:_} or more.",
    ]
    if remedies := [*_remedies(leanest, batch, count, state)]:
        lines[-1] += f" To need less, {', or '.join(remedies)}."
    return ValueError("\n".join(lines))


def _remedies(plan: PlanData, batch: Tree, count: int, state: Tree) -> Iterator[str]:
    shapes = [shape_of(leaf) for leaf in jax.tree.leaves(batch) if is_array(leaf)]
    piece = max(plan.pieces, key=lambda own: own.kept_bytes + own.working_bytes)
    activations = (
        piece.kept_bytes + piece.working_bytes - 2 * piece.gradient_bytes / (piece.layers or 1)
    )
    if activations > _WORTH_SAYING * plan.peak_bytes:
        has_rows = all(shape and shape[0] > count for shape in shapes)
        yield "raise `count`" if has_rows else "use shorter or smaller examples"
    wide = [x for x in jax.tree.leaves(state) if is_array(x) and is_trainable(x.dtype)]
    if bytes_of(wide) > _WORTH_SAYING * plan.peak_bytes:
        yield "use 8-bit state"
