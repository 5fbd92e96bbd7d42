"""One sum for each data-parallel replica, along a leading axis of the state."""

import functools
import math
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from optx_safe._base.dtypes import shape_of
from optx_safe._base.trees import Shape, Tree
from optx_safe._numerics import devices
from optx_safe._numerics.devices import Axes


class Replicas:
    """Inside `shard_map` a replica sees its own entry; under plain `jit` all are in view."""

    def __init__(self, who: str, axis_name: Hashable) -> None:
        self._who = who
        self.axes: Axes = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)

    def bound_axes(self) -> Axes:
        """The axes, if this code is mapped over them. Under plain `jit` there is no need."""
        return self.axes if self._inside() else ()

    def spread(self, zeros: Tree, params: Tree) -> Tree:
        """Gives each leaf of a new state its leading axis."""
        if self._inside():
            return jax.tree.map(lambda leaf: devices.varying(leaf[None], self.axes), zeros)
        mesh = devices.mesh_of(params)
        if mesh.empty:
            return jax.tree.map(lambda leaf: leaf[None], zeros)
        self._require_in(mesh.axis_names)
        placed = devices.place(zeros, params)
        return jax.tree.map(lambda leaf: _spread(leaf, self.axes, mesh), placed)

    def leading_shape(self, per_replica_scalar: jax.Array) -> Shape:
        """The leading axis that the state must have here."""
        return (1,) if self._inside() else shape_of(per_replica_scalar)[:1] or (1,)

    def share_of(self, weight: jax.Array, leading: Shape) -> jax.Array:
        """Each entry's part of `weight`, which outside `shard_map` is that of all replicas."""
        return (weight / leading[0])[None]

    def sum(self, tree: Tree) -> Tree:
        """Adds up the entries of all replicas: the only communication."""
        local = jax.tree.map(lambda leaf: leaf.sum(0), tree)
        return lax.psum(local, self.axes) if self._inside() else local

    def terms(self, grad: jax.Array, total: jax.Array) -> jax.Array:
        """A gradient as terms along the leading axis, which add up to it."""
        if set(devices.unreduced_axes(grad)) == set(self.axes):
            return devices.partial_sums(grad, self.axes)
        return (devices.reduced(grad).astype(total.dtype) / len(total))[None]

    def _inside(self) -> bool:
        if devices.is_bound(self.axes):
            return True
        if manual := jax.sharding.get_abstract_mesh().manual_axes:
            self._require_in(manual)
        return False

    def _require_in(self, available: Axes) -> None:
        if not set(self.axes) <= set(available):
            raise ValueError(
                f"{self._who}: `axis_name` is {', '.join(map(repr, self.axes))}, "
                f"but the axes here are {', '.join(map(repr, available))}."
            )


@functools.partial(jax.jit, static_argnums=(1, 2))
def _spread(zeros: jax.Array, axes: Axes, mesh: jax.sharding.AbstractMesh) -> jax.Array:
    shape = (math.prod(mesh.shape[axis] for axis in axes), *zeros.shape)
    if set(axes) <= set(mesh.explicit_axes):
        spec = PartitionSpec(axes, *jax.typeof(zeros).sharding.spec)
        return jnp.broadcast_to(zeros, shape, out_sharding=NamedSharding(mesh, spec))
    spec = PartitionSpec(axes, *[PartitionSpec.UNCONSTRAINED] * zeros.ndim)
    return lax.with_sharding_constraint(jnp.broadcast_to(zeros, shape), NamedSharding(mesh, spec))
