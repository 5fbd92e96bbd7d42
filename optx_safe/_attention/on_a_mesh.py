"""Running a kernel inside each shard of rows and heads. A kernel knows nothing of the mesh."""

import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax

from optx_safe._attention.kernels import Kernel
from optx_safe._ir.contexts import reshard
from optx_safe._ir.program import all_ops
from optx_safe._ir.tracing import trace
from optx_safe._spmd.running import Mesh
from optx_safe._spmd.splits import MeshAxes

_FOR_A_MESH = "shard_map", "sharding_constraint", "reshard", "custom_partitioning"


class Spread(NamedTuple):
    mesh: Mesh
    row_axes: MeshAxes  # Those that split the batch, if that is known. Otherwise the first does.


def in_each_shard(
    spread: Spread, kernel: Kernel, q: jax.Array, k: jax.Array, v: jax.Array, **settings: Any
) -> jax.Array:
    rows, heads = _rows_and_heads(spread, q.shape[0], k.shape[2])
    dense = {name: settings.pop(name) for name in ("mask", "bias") if name in settings}
    spec = jax.P(rows, None, heads, None)
    specs = (
        [spec] * 3,
        {
            name: jax.P(rows if len(array) > 1 else None, heads if array.shape[1] > 1 else None)
            for name, array in dense.items()
        },
    )

    def on_shards(qkv: Sequence[jax.Array], dense: dict[str, jax.Array]) -> jax.Array:
        return kernel(*qkv, **dense, **settings)

    mesh = spread.mesh
    arrays = jax.tree.map(functools.partial(_typed_as, mesh), ([q, k, v], dense), specs)
    mapped = jax.shard_map(on_shards, mesh=mesh, in_specs=specs, out_specs=spec, check_vma=False)
    return _typed_as(mesh, mapped(*arrays), jax.typeof(q).sharding.spec)


def unless_it_shards_itself(
    spread: Spread, kernel: Kernel, *qkv: jax.Array, **settings: Any
) -> jax.Array:
    program, _ = trace(lambda: kernel(*qkv, **settings))
    if any(op.name in _FOR_A_MESH for op in all_ops(program)):
        return kernel(*qkv, **settings)
    return in_each_shard(spread, kernel, *qkv, **settings)


def _rows_and_heads(spread: Spread, rows: int, heads: int) -> tuple[MeshAxes | None, ...]:
    """Heads take the axes that the batch leaves, and rows take any that heads cannot."""
    sizes = spread.mesh.shape

    def dividing(length: int, axes: Iterable[Hashable]) -> MeshAxes:
        found: MeshAxes = ()
        for axis in dict.fromkeys(axes):
            found += (axis,) if length % math.prod(sizes[x] for x in (*found, axis)) == 0 else ()
        return found

    every = [axis for axis, size in sizes.items() if size > 1]
    first = dividing(rows, spread.row_axes or every[:1])
    of_heads = dividing(heads, (axis for axis in every if axis not in first))
    of_rows = dividing(rows, (axis for axis in (*first, *every) if axis not in of_heads))
    return of_rows or None, of_heads or None


def _typed_as(mesh: Mesh, array: jax.Array, spec: jax.P) -> jax.Array:
    """Types have only the explicit axes."""
    explicit = mesh.abstract_mesh.explicit_axes
    if not explicit:
        return array
    entries = (tuple(x for x in jax.tree.leaves(own) if x in explicit) or None for own in spec)
    return reshard(array, jax.NamedSharding(mesh.abstract_mesh, jax.P(*entries)))
