"""How a value is spread over the devices of the current mesh."""

import math
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import jax
from jax.core import ShapedArray

from optx_safe._base.trees import Shape
from optx_safe._ir.program import Var

MeshAxes = tuple[Hashable, ...]  # The first is the major one.


class NotPartitionedError(Exception):
    """The program is left to XLA's partitioner, for the reason in the message."""


def devices_along(axes: Iterable[Hashable]) -> int:
    return math.prod(jax.sharding.get_abstract_mesh().shape[axis] for axis in axes)


def in_mesh_order(axes: Iterable[Hashable]) -> MeshAxes:
    """A set of names has another order in each process."""
    return tuple(filter(set(axes).__contains__, jax.sharding.get_abstract_mesh().axis_names))


class Split(NamedTuple):
    axes: tuple[MeshAxes, ...]  # For each axis of the array.
    unreduced: MeshAxes = ()  # The value is the sum of what the devices along these have.

    @classmethod
    def whole(cls, var: Var) -> "Split":
        return cls(((),) * len(var.shape))

    @classmethod
    def of(cls, spec: jax.P, shape: Shape) -> "Split":
        """Less the axes of the mesh that do not divide."""
        entries = [*spec.update(unreduced=frozenset(), reduced=frozenset())]
        entries += [None] * (len(shape) - len(entries))
        return cls(tuple(map(_dividing, entries, shape)))

    @property
    def used(self) -> MeshAxes:
        return tuple(axis for own in self.axes for axis in own)

    @property
    def spec(self) -> jax.P:
        return jax.P(*(own or None for own in self.axes))

    @property
    def reduced(self) -> "Split":
        return Split(self.axes)

    def refines(self, other: "Split") -> bool:
        """Whether each device's shard is a part of the one that it has under `other`."""
        return all(map(starts_with, self.axes, other.axes))

    def shard_shape(self, shape: Shape) -> Shape:
        return tuple(size // devices_along(own) for size, own in zip(shape, self.axes, strict=True))

    def with_axis(self, position: int, axes: MeshAxes) -> "Split":
        return self._replace(axes=(*self.axes[:position], axes, *self.axes[position + 1 :]))

    def unreduced_over(self, axes: Iterable[Hashable]) -> "Split":
        """Over those of them that do not split it."""
        return Split(self.axes, in_mesh_order({*self.unreduced, *axes}.difference(self.used)))

    def stacked(self) -> "Split":
        return self._replace(axes=((), *self.axes))

    def of_a_row(self, shape: Shape) -> "Split":
        """What splits the first axis splits another one instead, if it divides any."""
        row = self._replace(axes=self.axes[1:])
        for axis in self.axes[0]:
            sizes = row.shard_shape(shape[1:])
            for i in [i for i, size in enumerate(sizes) if size % devices_along([axis]) == 0][:1]:
                row = row.with_axis(i, (*row.axes[i], axis))
        return row


def starts_with(axes: MeshAxes, start: MeshAxes) -> bool:
    return axes[: len(start)] == start


def require_plain_arrays(variables: Iterable[Var]) -> None:
    if any(not isinstance(var.aval, ShapedArray) or var.is_on_the_host for var in variables):
        raise NotPartitionedError("it has a `Ref`, a token or a value on the host")


def shard_of(var: Var, split: Split) -> Var:
    """A new variable. That of a constant has its value."""
    sharding = jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P())
    shape, is_weak = split.shard_shape(var.shape), var.aval.weak_type
    return Var(ShapedArray(shape, var.dtype, is_weak, sharding=sharding))


def whole_constant(var: Var) -> Var:
    return Var(shard_of(var, Split.whole(var)).aval, var.value, var.is_literal)


def declared(var: Var) -> Split | None:
    """What its type says, which is all there is to say on an explicit mesh."""
    mesh = var.aval.sharding.mesh
    if not mesh.explicit_axes or any(mesh.shape[axis] > 1 for axis in mesh.auto_axes):
        return None
    return Split.of(var.aval.sharding.spec, var.shape)


def _dividing(entry: Any, size: int) -> MeshAxes:
    names = () if entry is jax.P.UNCONSTRAINED else jax.tree.leaves(entry)
    axes = tuple(name for name in names if devices_along([name]) > 1)
    while size % devices_along(axes):
        axes = axes[:-1]
    return axes
