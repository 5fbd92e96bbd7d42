"""`ragged_dot` as a loop, in which each turn multiplies one tile of rows by one group's matrix.

On a GPU and a CPU, XLA multiplies every group's matrix by a masked copy of all rows.
The loop has a turn for each full tile, and one more for each group, whose last tile may be short.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optx_safe._base.dtypes import INT32, is_half, widened
from optx_safe._ir.building import Builder
from optx_safe._ir.program import Op, Program, once_for_each_program
from optx_safe._ir.rewriting import flattened, mapped_bodies
from optx_safe._ir.rules import rule_of
from optx_safe._ir.targets import target_of

Multiply = Callable[..., jax.Array]
_PASSES = 3  # Over a group's matrix, in each turn.


@once_for_each_program
def with_ragged_products_in_loops(program: Program) -> Program:
    ops = []
    for op in program.ops:
        if op.name == "ragged_dot_general":
            ops += _in_a_loop(op) or [op]
        elif rule_of(op).control in ("loop", "cond", "shard_map"):
            ops.append(mapped_bodies(op, with_ragged_products_in_loops))
        else:
            ops.append(op)
    if ops == list(program.ops):
        return program
    return flattened(Program(program.inputs, ops, program.outputs))


def _in_a_loop(op: Op) -> list[Op]:
    (left, right, sizes, *_), (result,) = op.inputs, op.outputs
    numbers = op.params["ragged_dot_dimension_numbers"]
    contracted, batch = numbers.dot_dimension_numbers
    is_plain = (len(left.shape), len(sizes.shape)) == (2, 1) and not any(batch)
    is_plain &= [*numbers.lhs_ragged_dimensions] == [0] and op.params["group_offset"] is None
    is_local = left.devices == 1  # Otherwise a tile could be on other devices.
    if not (is_plain and is_local) or target_of(op.inputs).has_ragged_products:
        return []
    rows, groups, tile = left.shape[0], sizes.size, _tile(op)
    if rows + groups * tile >= groups * rows:
        return []

    dot = functools.partial(lax.dot_general, precision=op.params["precision"])
    if [*map(list, contracted)] == [[0], [0]] and len(right.shape) == 2:
        loop = functools.partial(_sums_of_groups, dot, tile)
    elif [*contracted[0]] == [1] and len(right.shape) == 3:
        (axis,), (group_axis,) = contracted[1], numbers.rhs_group_dimensions
        own = functools.partial(
            dot, dimension_numbers=(((1,), (axis - (axis > group_axis),)), ((), ()))
        )
        loop = functools.partial(_rows_of_groups, own, tile, group_axis)
    else:
        return []
    builder = Builder()
    with builder.in_place_of(op):
        new = builder.apply(loop, builder.zeros(result), left, right, sizes)
    ops = [
        own.replace(outputs=[result if x is new else x for x in own.outputs]) for own in builder.ops
    ]
    return [own.replace(is_replay=op.is_replay, scope=op.scope) for own in ops]


def _tile(op: Op) -> int:
    """A larger one wastes more rows at the end of each group, and moves the matrices less often."""
    (left, _, sizes, *_), target = op.inputs, target_of(op.inputs)
    flops = target.half_flops if is_half(left.dtype) else target.float32_flops
    rows_in_a_pass = left.dtype.itemsize * flops / (2 * target.bandwidth)
    best = math.sqrt(_PASSES * rows_in_a_pass * left.shape[0] / max(sizes.size, 1))
    return 2 ** round(math.log2(max(best, 1)))


def _turns(sizes: jax.Array, rows: int, tile: int) -> tuple[jax.Array, ...]:
    """For each, its group, the first row that it takes, and the range of those that count."""
    ends = jnp.minimum(jnp.cumsum(sizes.astype(INT32)), rows)
    starts = jnp.concatenate([jnp.zeros_like(ends[:1]), ends[:-1]])
    tiles = -((starts - ends) // tile)
    tiles_so_far = jnp.cumsum(tiles, dtype=INT32)
    numbers = jnp.arange(rows // tile + len(sizes), dtype=INT32)
    # The turns that are left over belong to the last group, and have no rows.
    groups = jnp.sum(numbers[:, None] >= tiles_so_far[None, :-1], 1, dtype=INT32)
    firsts = starts[groups] + tile * (numbers - (tiles_so_far - tiles)[groups])
    return groups, jnp.minimum(firsts, rows - tile), firsts, ends[groups]


def _counted(tile: int, start: jax.Array, first: jax.Array, end: jax.Array) -> jax.Array:
    places = start + lax.broadcasted_iota(INT32, (tile, 1), 0)
    return (places >= first) & (places < end)


def _rows_of_groups(
    dot: Multiply,
    tile: int,
    group_axis: int,
    zeros: jax.Array,
    rows: jax.Array,
    matrices: jax.Array,
    sizes: jax.Array,
) -> jax.Array:
    def turn(result: jax.Array, own: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        group, start, *counted = own
        matrix = lax.dynamic_index_in_dim(matrices, group, group_axis, keepdims=False)
        old, taken = (lax.dynamic_slice_in_dim(x, start, tile) for x in (result, rows))
        new = dot(taken, matrix, preferred_element_type=result.dtype)
        new = jnp.where(_counted(tile, start, *counted), new, old)
        return lax.dynamic_update_slice_in_dim(result, new, start, 0), None

    return lax.scan(turn, zeros, _turns(sizes, len(rows), tile))[0]


def _sums_of_groups(
    dot: Multiply, tile: int, zeros: jax.Array, left: jax.Array, right: jax.Array, sizes: jax.Array
) -> jax.Array:
    """The gradient of the matrices. A group's tiles are added up in at least float32."""
    wide = widened(zeros.dtype)

    def turn(state: Any, own: tuple[jax.Array, ...]) -> tuple[Any, None]:
        (result, total), (is_first, group, start, *counted) = state, own
        mask = _counted(tile, start, *counted)
        tiles = (
            jnp.where(mask, lax.dynamic_slice_in_dim(x, start, tile), 0) for x in (left, right)
        )
        term = dot(*tiles, (((0,), (0,)), ((), ())), preferred_element_type=wide)
        total = jnp.where(is_first, term, total + term)
        result = lax.dynamic_update_index_in_dim(result, total.astype(result.dtype), group, 0)
        return (result, total), None

    turns = _turns(sizes, len(left), tile)
    is_first = turns[0] != jnp.roll(turns[0], 1)
    return lax.scan(turn, (zeros, zeros[0].astype(wide)), (is_first, *turns))[0][0]
