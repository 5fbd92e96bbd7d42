"""Where state lives on a mesh, and how replicas agree."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from optx_safe._base.dtypes import Dtype, dtype_of, is_numeric, is_trainable, shape_of
from optx_safe._base.hyperparams import is_traced
from optx_safe._base.trees import Tree, flatten, owners

Axes = tuple[Hashable, ...]


def zeros_like(leaves: Sequence[Any], dtypes: Sequence[Dtype]) -> list[Any]:
    """A new buffer for each trainable entry of `dtypes`."""
    pairs = zip(leaves, dtypes, strict=True)
    return [jnp.zeros_like(leaf, dtype) if is_trainable(dtype) else None for leaf, dtype in pairs]


def full_of_type(like: Any, value: Any) -> jax.Array:
    """A constant with the whole type of `like`, as both branches of a `cond` need."""
    kind = jax.typeof(like)
    sharding = kind.sharding if kind.sharding.mesh.explicit_axes else None
    filled = lax.full(kind.shape, value, kind.dtype, sharding=sharding)
    return varying(filled, tuple(varying_axes(like)))


def _on_mesh(params: Tree) -> Any:
    """A parameter that lives on a mesh, if there is one."""
    arrays = (leaf for leaf in jax.tree.leaves(params) if isinstance(leaf, jax.Array))
    return next((leaf for leaf in arrays if not jax.typeof(leaf).sharding.mesh.empty), None)


def mesh_of(params: Tree) -> jax.sharding.AbstractMesh:
    """The mesh of the parameters, or else the current one. It may be empty."""
    anchor = _on_mesh(params)
    return jax.sharding.get_abstract_mesh() if anchor is None else jax.typeof(anchor).sharding.mesh


def place(state: Tree, params: Tree) -> Tree:
    """Puts a new state on the parameters' mesh: buffers beside their parameter, scalars on all."""
    anchor = _on_mesh(params)
    if anchor is None or jax.typeof(anchor).sharding.mesh.manual_axes:
        return state
    if not is_traced(anchor):
        everywhere = NamedSharding(anchor.sharding.mesh, PartitionSpec())
        return jax.tree.map(lambda leaf: _replicated_if_local(leaf, everywhere), state)
    leaves, treedef = flatten(state)
    weights = flatten(params)[0]
    return treedef.unflatten(
        leaf if owner is None else _sharded_like(leaf, weights[owner])
        for leaf, owner in zip(leaves, owners(state, params), strict=True)
    )


def _replicated_if_local(leaf: Any, everywhere: NamedSharding) -> Any:
    local = isinstance(leaf, jax.Array) and not is_traced(leaf) and _on_mesh(leaf) is None
    return jax.device_put(leaf, everywhere) if local else leaf


def _sharded_like(leaf: Any, weight: Any) -> Any:
    """Zeros depend on nothing, so an automatic mesh has no sharding to propagate to them.

    A select that never picks the weight carries it over, and is then compiled away.
    """
    numeric = is_numeric(dtype_of(leaf)) and is_numeric(dtype_of(weight))
    if not numeric or shape_of(leaf) != shape_of(weight):
        return leaf
    return jnp.where(False, jnp.real(weight).astype(leaf.dtype), leaf)


def is_bound(axes: Axes) -> bool:
    """Whether this code runs inside a `shard_map`, `pmap` or `vmap` over `axes`."""
    try:
        lax.axis_size(axes)
    except NameError:
        return False
    return True


def varying_axes(array: Any) -> frozenset[Hashable]:
    """The `shard_map` axes along which `array` may differ between devices."""
    return jax.typeof(array).manual_axis_type.varying


def varying(array: jax.Array, axes: Axes) -> jax.Array:
    manual = set(axes) & set(jax.sharding.get_abstract_mesh().manual_axes)
    missing = tuple(manual - varying_axes(array))
    return lax.pcast(array, missing, to="varying") if missing else array


def agreed(flag: jax.Array, shared: jax.Array, declared: Axes) -> jax.Array:
    """Whether `flag` holds on all devices that have one copy of `shared` between them."""
    mesh = jax.sharding.get_abstract_mesh()
    axes = [axis for axis in declared if axis not in mesh.manual_axes and is_bound((axis,))]
    for axis in mesh.manual_axes:
        # `pmap` and `check_vma=False` do not track what varies, so anything may.
        tracked = axis in varying_axes(lax.axis_index(axis))
        if not tracked or axis in varying_axes(flag) - varying_axes(shared):
            axes.append(axis)
    return lax.pmin(flag.astype(jnp.int32), tuple(axes)) > 0 if axes else flag


def unreduced_axes(grad: jax.Array) -> Axes:
    """The explicit mesh axes over which `grad` is a sum that has not been carried out."""
    sharding = jax.typeof(grad).sharding
    return tuple(axis for axis in sharding.mesh.axis_names if axis in sharding.spec.unreduced)


def partial_sums(grad: jax.Array, axes: Axes) -> jax.Array:
    """Each device's term of an unreduced gradient along a new leading axis. Moves no data."""
    sharding = jax.typeof(grad).sharding
    stacked = PartitionSpec(axes, *sharding.spec.partitions)
    return jax.shard_map(
        lambda term: term[None],
        mesh=sharding.mesh,
        in_specs=sharding.spec,
        out_specs=stacked,
        check_vma=False,
    )(grad)


def reduced(grad: jax.Array) -> jax.Array:
    """`grad` with any pending sum over devices carried out."""
    if not unreduced_axes(grad):
        return grad
    sharding = jax.typeof(grad).sharding
    return jax.reshard(grad, NamedSharding(sharding.mesh, PartitionSpec(*sharding.spec.partitions)))


def scaled(grad: jax.Array, factor: jax.Array) -> jax.Array:
    """`grad * factor`, which leaves an unreduced gradient unreduced."""
    factor = factor.astype(grad.dtype)
    if axes := unreduced_axes(grad):
        mesh = jax.typeof(grad).sharding.mesh
        factor = jax.reshard(factor, NamedSharding(mesh, PartitionSpec(reduced=frozenset(axes))))
    return grad * factor
