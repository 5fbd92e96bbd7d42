"""A lookup into a tile of its array, and the scatter that is its gradient.

Each index belongs to the tile that it falls into. One that is out of range belongs to the nearest
tile, for which it is out of range too, and so does what it always did.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx_safe._base.dtypes import is_trainable
from optx_safe._ir.building import Builder
from optx_safe._ir.program import Op, Var


def is_indexed(op: Op, axis: int) -> bool:
    """Whether each index picks one row along this axis of the first operand."""
    if op.name not in ("gather", "scatter-add") or not is_trainable(op.outputs[0].dtype):
        return False
    indexed, collapsed, _ = _numbers(op)
    return axis in indexed and axis in collapsed


def on_a_tile(builder: Builder, op: Op, axis: int, start: Var, shape: tuple[int, int, int]) -> Var:
    """Adds `op`, whose first operand has only some rows from `start` on. Returns its result.

    The whole `axis` is one of this `shape`, flattened. The rows are along the middle of the three.
    """
    indexed, _, window_axes = _numbers(op)
    operand, indices, *updates = op.inputs
    size = operand.shape[axis] // (shape[0] * shape[2])
    shift = functools.partial(_shifted, indexed.index(axis), size, shape)
    indices, is_here = builder.apply(shift, indices, start)
    masked = functools.partial(_masked, window_axes)

    # Indices of other tiles all become 0, so they are no longer unique or sorted.
    params = {**op.params, "unique_indices": False, "indices_are_sorted": False}
    updates = [builder.apply(masked, var, is_here) for var in updates]
    (result,) = builder.add(op.replace(inputs=[operand, indices, *updates], params=params))
    return result if updates else builder.apply(masked, result, is_here)


def _numbers(op: Op) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
    """The indexed axes of the operand, those that the slices lack, and the slices' own axes."""
    own = op.params["dimension_numbers"]
    if op.name == "gather":
        return own.start_index_map, own.collapsed_slice_dims, own.offset_dims
    return own.scatter_dims_to_operand_dims, own.inserted_window_dims, own.update_window_dims


def _shifted(
    column: int, size: int, shape: tuple[int, int, int], indices: jax.Array, start: jax.Array
) -> tuple[jax.Array, jax.Array]:
    indices, last = _in_int32(indices), indices.ndim - 1
    columns = [lax.index_in_dim(indices, i, last, False) for i in range(indices.shape[last])]
    own = columns[column]
    nearest = jnp.clip(own, 0, math.prod(shape) - 1)
    outer, row, inner = nearest // (shape[1] * shape[2]), nearest // shape[2], nearest % shape[2]
    row = row % shape[1] - start
    is_here = (row >= 0) & (row < size)
    shifted = (outer * size + row) * shape[2] + inner + (own - nearest)
    columns[column] = lax.select(is_here, shifted, jnp.zeros_like(shifted))
    return jnp.stack(columns, last), is_here


def _in_int32(indices: jax.Array) -> jax.Array:
    """One that does not fit stays out of range, on the same side."""
    own, int32 = np.iinfo(indices.dtype), np.iinfo(np.int32)
    low, high = np.array([max(own.min, int32.min), min(own.max, int32.max)], indices.dtype)
    return jnp.clip(indices, low, high).astype(jnp.int32)


def _masked(window_axes: tuple[int, ...], slices: jax.Array, is_here: jax.Array) -> jax.Array:
    sharding = jax.typeof(slices).sharding
    sharding = sharding if sharding.mesh.explicit_axes else None
    axes = [axis for axis in range(slices.ndim) if axis not in window_axes]
    mask = lax.broadcast_in_dim(is_here, slices.shape, axes, out_sharding=sharding)
    return lax.select(mask, slices, jnp.zeros_like(slices))
