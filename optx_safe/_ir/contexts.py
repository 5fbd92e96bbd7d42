"""The settings under which an operation is traced, and the memory in which its values live."""

import contextlib
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax

from optx_safe._ir.program import MemorySpace, Var

Manager = contextlib.AbstractContextManager[Any]
DEVICE = jax.memory.Space.Device
# Older releases of JAX have it under another name.
reshard: Callable[..., Any] = getattr(jax, "reshard", None) or jax.sharding.reshard


def entered(context: Any, variables: Iterable[Var]) -> Manager:
    """An equation's context. With none, the mesh of the `variables`.

    That may not be the current mesh: `out_sharding=` makes its axes automatic for a few equations.
    """
    if context is not None:
        return context.manager
    current = jax.sharding.get_abstract_mesh()
    for var in () if current.empty else variables:
        mesh = getattr(getattr(var.aval, "sharding", None), "mesh", current)
        if not mesh.empty and mesh != current:
            return jax.sharding.use_abstract_mesh(mesh)
    return contextlib.nullcontext()


def on_this_mesh(scalar: Any) -> Any:
    """A turn's number has the mesh of its loop, and may be read where other axes are automatic."""
    current = jax.sharding.get_abstract_mesh()
    own = current if current.empty else jax.typeof(scalar).sharding.mesh
    if own.empty or own == current or own.manual_axes != current.manual_axes:
        return scalar
    return reshard(scalar, jax.NamedSharding(current, jax.P()))


def varying_axes_of(kind: Any) -> frozenset[Hashable]:
    """The `shard_map` axes along which an array of this type may differ between devices."""
    return kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma


def moved_to(space: MemorySpace, array: Any) -> Any:
    return array if jax.typeof(array).memory_space == space else jax.device_put(array, space)
