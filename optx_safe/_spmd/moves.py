"""The collectives that lead from one split of a value to another."""

import itertools
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

from optx_safe._ir.building import Builder
from optx_safe._ir.program import Var
from optx_safe._ir.targets import target_of
from optx_safe._spmd.splits import MeshAxes, Split, devices_along, in_mesh_order, starts_with


class Move(NamedTuple):
    kind: Literal["slice", "scatter", "exchange", "sum", "gather", "keep on the first"]
    axes: MeshAxes
    position: int = 0  # The axis of the array that is cut, or that a gather joins.
    joined: int = 0  # The one that an exchange joins.

    def __call__(self, shard: jax.Array) -> jax.Array:
        kind, axes, position, joined = self
        if kind == "slice":
            size = shard.shape[position] // devices_along(axes)
            return lax.dynamic_slice_in_dim(shard, lax.axis_index(axes) * size, size, position)
        if kind == "scatter":
            return lax.psum_scatter(shard, axes, scatter_dimension=position, tiled=True)
        if kind == "exchange":
            return lax.all_to_all(shard, axes, position, joined, tiled=True)
        if kind == "sum":
            return lax.psum(shard, axes)
        if kind == "gather":
            return lax.all_gather(shard, axes, axis=position, tiled=True)
        return lax.select(lax.axis_index(axes) == 0, shard, jnp.zeros_like(shard))


def moved(builder: Builder, shard: Var, old: Split, new: Split) -> Var:
    for move, _ in _moves(old, new):
        if move.kind == "gather" and move.position:
            shard = in_its_plain_layout(builder, shard)
        shard = builder.apply(move, shard)
    return shard


def in_its_plain_layout(builder: Builder, shard: Var) -> Var:
    """It keeps a collective's layout from spreading to the stack of which this is a layer."""
    return builder.apply(_in_rows, shard) if target_of([shard]).spreads_layouts else shard


def _in_rows(shard: jax.Array) -> jax.Array:
    return with_layout_constraint(shard, Layout(tuple(range(shard.ndim))))


def bytes_sent(var: Var, old: Split, new: Split) -> int:
    """By each device, roughly."""
    total = 0
    for move, after in _moves(old, new):
        size = max(math.prod(split.shard_shape(var.shape)) for split in (old, after))
        total += size * {"slice": 0, "keep on the first": 0, "sum": 2}.get(move.kind, 1)
        old = after
    return total * var.dtype.itemsize


def _moves(now: Split, goal: Split) -> Iterator[tuple[Move, Split]]:
    """Each with the split that it leaves. Those that shrink a shard come first."""
    while now != goal:
        options = *_cuts(now, goal), *_sums(now, goal), *_gathers(now, goal)
        if not options:
            rest = in_mesh_order(set(goal.unreduced).difference(now.unreduced))
            options = [(Move("keep on the first", rest), goal)]
        yield options[0]
        now = options[0][1]


def _cuts(now: Split, goal: Split) -> Iterator[tuple[Move, Split]]:
    for i, (own, wanted) in enumerate(zip(now.axes, goal.axes, strict=True)):
        missing = wanted[len(own) :] if starts_with(wanted, own) else ()
        busy = {*now.used, *now.unreduced}
        if axes := tuple(itertools.takewhile(lambda x, busy=busy: x not in busy, missing)):
            yield Move("slice", axes, i), now.with_axis(i, own + axes)
        elif axes := tuple(itertools.takewhile(now.unreduced.__contains__, missing)):
            yield Move("scatter", axes, i), _summed(now, axes).with_axis(i, own + axes)
        for j, other in enumerate(now.axes if missing else ()):
            if other[-1:] == missing[:1]:
                after = now.with_axis(i, own + other[-1:]).with_axis(j, other[:-1])
                yield Move("exchange", other[-1:], i, j), after


def _sums(now: Split, goal: Split) -> Iterator[tuple[Move, Split]]:
    if axes := in_mesh_order(set(now.unreduced).difference(goal.unreduced, goal.used)):
        yield Move("sum", axes), _summed(now, axes)


def _gathers(now: Split, goal: Split) -> Iterator[tuple[Move, Split]]:
    for i, (own, wanted) in enumerate(zip(now.axes, goal.axes, strict=True)):
        kept = own
        while not starts_with(wanted, kept):
            kept = kept[:-1]
        if kept != own:
            yield Move("gather", own[len(kept) :], i), now.with_axis(i, kept)


def _summed(split: Split, axes: MeshAxes) -> Split:
    return split._replace(unreduced=tuple(axis for axis in split.unreduced if axis not in axes))
