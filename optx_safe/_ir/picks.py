"""The gradient of picking one element from each row, such as a label's logit, as a select.

XLA stores what it scatters into, in float32 if the logits were cast to that. A select it fuses.

```text
scatter-add zeros labels cotangents   ->   where(iota == labels, cotangents, 0)
```
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from optx_safe._base.dtypes import INT32
from optx_safe._base.trees import Shape
from optx_safe._ir.building import is_zeros
from optx_safe._ir.program import SMALL, Op, Program
from optx_safe._ir.rewriting import Inliner


def with_picks_as_selects(program: Program) -> Program:
    ops = [new for op in program.ops for new in _as_a_select(op, program) or [op]]
    return program if ops == list(program.ops) else Program(program.inputs, ops, program.outputs)


def _as_a_select(op: Op, program: Program) -> list[Op]:
    if op.name != "scatter-add" or not _is_a_pick(op) or not is_zeros(op.inputs[0], program):
        return []
    (result,), builder = op.outputs, Inliner()
    (axis,) = op.params["dimension_numbers"].scatter_dims_to_operand_dims
    clips = op.params["mode"] == lax.GatherScatterMode.CLIP
    with builder.in_place_of(op):
        new = builder.apply(functools.partial(_spread, result.shape, axis, clips), *op.inputs[1:])
    *before, last = builder.ops
    return [*before, last.replace(outputs=[result])] if new.aval == result.aval else []


def _is_a_pick(scatter: Op) -> bool:
    """Whether a large array has one index for each of its rows, in their order."""
    result, indices, picked = scatter.inputs
    numbers = scatter.params["dimension_numbers"]
    axes, rows = numbers.scatter_dims_to_operand_dims, numbers.operand_batching_dims
    if result.size <= SMALL or len(axes) != 1 or indices.dtype != INT32:
        return False
    has_all_rows = all(i in (*axes, *rows) or size == 1 for i, size in enumerate(result.shape))
    is_in_order = all([*x] == sorted(x) for x in (rows, numbers.scatter_indices_batching_dims))
    has_one_a_row = indices.size == picked.size == result.size // result.shape[axes[0]]
    return has_all_rows and is_in_order and has_one_a_row and not result.is_sharded(axes[0])


def _spread(
    shape: Shape, axis: int, clips: bool, indices: jax.Array, picked: jax.Array
) -> jax.Array:
    rows, length = (*shape[:axis], 1, *shape[axis + 1 :]), shape[axis]
    indices = jnp.clip(indices, 0, length - 1) if clips else indices
    places = lax.broadcasted_iota(
        INT32, [length if i == axis else 1 for i in range(len(shape))], axis
    )
    return jnp.where(places == indices.reshape(rows), picked.reshape(rows), 0)
