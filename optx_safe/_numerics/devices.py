"""Where state lives on a mesh, and how replicas agree."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from optx_safe._base.dtypes import (
    Dtype,
    as_array,
    dtype_of,
    is_numeric,
    is_traced,
    shape_of,
)
from optx_safe._base.trees import Tree, map_leaves
from optx_safe._ir.contexts import reshard, varying_axes_of

Axes = tuple[Hashable, ...]
_UNREDUCED_SINCE = (0, 10, 2)
# Older releases of JAX have it under another name.
_to_varying: Callable[..., Any] = (
    functools.partial(lax.pcast, to="varying") if hasattr(lax, "pcast") else vars(lax)["pvary"]
)


def buffers_like(params: Tree, stored: Callable[[Dtype], Dtype | None]) -> Tree:
    """Zeros beside each parameter, of the dtype that `stored` gives for its own, if any."""

    def zeros(leaf: Any) -> Any:
        dtype = stored(dtype_of(leaf))
        if dtype is None:
            return None
        leaf = as_array(leaf)
        buffer = jnp.zeros_like(leaf, dtype)
        return sharded_like(buffer, leaf) if traced_on_mesh(leaf) else buffer

    return map_leaves(zeros, params)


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


def traced_on_mesh(params: Tree) -> bool:
    anchor = _on_mesh(params)
    return is_traced(anchor) and not jax.typeof(anchor).sharding.mesh.manual_axes


def place(state: Tree, params: Tree) -> Tree:
    """Puts what is still on one device, such as a new state's counters, on the parameters' mesh."""
    anchor = _on_mesh(params)
    if anchor is None or is_traced(anchor) or jax.typeof(anchor).sharding.mesh.manual_axes:
        return state
    everywhere = NamedSharding(anchor.sharding.mesh, PartitionSpec())
    return jax.tree.map(lambda leaf: _replicated_if_local(leaf, everywhere), state)


def _replicated_if_local(leaf: Any, everywhere: NamedSharding) -> Any:
    local = isinstance(leaf, jax.Array) and not is_traced(leaf) and _on_mesh(leaf) is None
    return jax.device_put(leaf, everywhere) if local else leaf


@jax.jit
def sharded_like(leaf: Any, weight: Any) -> Any:
    """Zeros depend on nothing, so an automatic mesh has no sharding to propagate to them.

    A select that never picks the weight carries it over, and is then compiled away.
    """
    numeric = is_numeric(dtype_of(leaf)) and is_numeric(dtype_of(weight))
    if not numeric or shape_of(leaf) != shape_of(weight):
        return leaf
    return jnp.where(False, jnp.real(weight).astype(leaf.dtype), leaf)


def _explicit_spec(array: Any) -> PartitionSpec | None:
    if not isinstance(array, jax.Array) or not jax.typeof(array).sharding.mesh.explicit_axes:
        return None
    return jax.typeof(array).sharding.spec.update(unreduced=frozenset(), reduced=frozenset())


def sharded_axes(array: Any, dimensions: int | None = None) -> Axes:
    """The explicit mesh axes over which the first `dimensions` of `array` are spread."""
    return tuple(jax.tree.leaves(tuple(_explicit_spec(array) or ())[:dimensions]))


def explicit_sharding(array: Any, replicate: bool = False) -> NamedSharding | None:
    if (spec := _explicit_spec(array)) is None:
        return None
    return NamedSharding(jax.typeof(array).sharding.mesh, PartitionSpec() if replicate else spec)


def replicated(array: jax.Array) -> jax.Array:
    return (
        reshard(array, explicit_sharding(array, replicate=True)) if sharded_axes(array) else array
    )


def resharded_like(array: Any, like: Any) -> Any:
    """On an explicit mesh, `array` laid out as `like` is. They differ if only state is sharded."""
    spec = _explicit_spec(like)
    if spec is None or not isinstance(array, jax.Array) or _explicit_spec(array) == spec:
        return array
    return reshard(array, NamedSharding(jax.typeof(like).sharding.mesh, spec))


def sharded_alike(*arrays: Any) -> list[Any]:
    """`arrays`, all laid out like the first that is sharded, so that no data moves."""
    sharded = (array for array in arrays if sharded_axes(array))
    like = next(sharded, None)
    return [resharded_like(as_array(array), like) for array in arrays]


def is_bound(axes: Axes) -> bool:
    """Whether this code runs inside a `shard_map`, `pmap` or `vmap` over `axes`."""
    try:
        lax.axis_size(axes)
    except NameError:
        return False
    return True


def varying_axes(array: Any) -> frozenset[Hashable]:
    """The `shard_map` axes along which `array` may differ between devices."""
    return varying_axes_of(jax.typeof(array))


def varying(array: jax.Array, axes: Axes) -> jax.Array:
    manual = set(axes) & set(jax.sharding.get_abstract_mesh().manual_axes)
    missing = tuple(manual - varying_axes(array))
    return _to_varying(array, missing) if missing else array


def varying_alike(arrays: Sequence[jax.Array], others: Tree) -> list[jax.Array]:
    """Each of `arrays`, made to vary wherever any of them or of the `others` does."""
    axes = frozenset().union(*map(varying_axes, jax.tree.leaves((arrays, others))))
    return [varying(array, tuple(axes)) for array in arrays]


def replica_axes(value: jax.Array, shared: jax.Array, declared: Axes) -> Axes:
    """The mapped axes along which `value` may differ, although `shared` has one copy."""
    mesh = jax.sharding.get_abstract_mesh()
    axes = [axis for axis in declared if axis not in mesh.manual_axes and is_bound((axis,))]
    for axis in mesh.manual_axes:
        # `pmap` and `check_vma=False` do not track what varies, so anything may.
        tracked = axis in varying_axes(lax.axis_index(axis))
        if not tracked or axis in varying_axes(value) - varying_axes(shared):
            axes.append(axis)
    return tuple(dict.fromkeys(axes))


def on_one_device(arrays: Tree) -> bool:
    return mesh_of(arrays).size <= 1


def on_any(flag: jax.Array, axes: Axes) -> jax.Array:
    return lax.pmax(flag.astype(jnp.int32), axes) > 0 if axes else flag


def require_unreduced() -> None:
    if jax.__version_info__ < _UNREDUCED_SINCE:
        raise NotImplementedError(
            f"Unreduced gradients need JAX 0.10.2 or newer, and this is {jax.__version__}."
        )


def unreduced_axes(grad: jax.Array) -> Axes:
    """The explicit mesh axes over which `grad` is a sum that has not been carried out."""
    sharding = jax.typeof(grad).sharding
    axes = tuple(axis for axis in sharding.mesh.axis_names if axis in sharding.spec.unreduced)
    if axes:
        require_unreduced()
    return axes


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
    return reshard(grad, NamedSharding(sharding.mesh, PartitionSpec(*sharding.spec.partitions)))


def scaled(grad: jax.Array, factor: jax.Array) -> jax.Array:
    """`grad * factor`, which leaves an unreduced gradient unreduced."""
    factor = factor.astype(grad.dtype)
    if axes := unreduced_axes(grad):
        mesh = jax.typeof(grad).sharding.mesh
        factor = reshard(factor, NamedSharding(mesh, PartitionSpec(reduced=frozenset(axes))))
    return grad * factor
