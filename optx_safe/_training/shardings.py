"""What can be known, while a step is traced, of how its arrays are sharded."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding

from optx_safe._base.dtypes import is_array, is_traced, shape_of
from optx_safe._base.trees import Shape, Tree
from optx_safe._ir.program import SMALL
from optx_safe._spmd.running import Mesh
from optx_safe._spmd.splits import MeshAxes, NotPartitionedError

# By the `id` of each tracer, the sharding of the array behind it. `None` if that is on no mesh.
Seen = Mapping[int, NamedSharding | None]


def check_in_shardings(who: str, in_shardings: Any) -> None:
    for leaf in jax.tree.leaves(in_shardings, is_leaf=_is_a_leaf):
        if not _is_a_leaf(leaf):
            raise TypeError(
                f"{who}: `in_shardings` holds {leaf!r:.80}.\n"
                "Each leaf must be a NamedSharding, a PartitionSpec or None."
            )


def on_a_mesh(array: Any) -> NamedSharding | None:
    """It may be a shape."""
    sharding = None if is_traced(array) else getattr(array, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


class Shardings:
    """`arguments` are the parameters, the state, the batch and any further ones.

    An array's own sharding comes first, and then what `in_shardings` says of it.
    """

    def __init__(self, who: str, arguments: Sequence[Tree], seen: Seen, in_shardings: Any) -> None:
        self._known: dict[int, Any] = dict.fromkeys(seen, jax.P())
        self._known |= said(who, arguments, in_shardings)
        self._known |= {key: own for key, own in seen.items() if own is not None}
        self._is_told = bool(self._known)
        self._batch = [leaf for leaf in jax.tree.leaves(arguments[2]) if is_array(leaf)]

        arrays = [leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, jax.Array)]
        shardings = [*self._known.values(), *map(on_a_mesh, arrays)]
        meshes = [own.mesh for own in shardings if isinstance(own, NamedSharding)]
        meshes += [jax.typeof(array).sharding.mesh for array in arrays]
        current = jax.sharding.get_abstract_mesh()
        meshes = [mesh for mesh in (*meshes, current) if mesh.size > 1]
        # Inside the user's own `shard_map`, the arrays are shards already.
        self.mesh: Mesh | None = meshes[0] if meshes and not current.manual_axes else None
        self._is_one_mesh = len({mesh.abstract_mesh for mesh in meshes}) == 1

    def carry_over(self, old: Sequence[Any], new: Sequence[Any]) -> None:
        """A weakly typed array is cast before the step reads it."""
        pairs = zip(map(id, old), map(id, new), strict=True)
        self._known |= {new: self._known[old] for old, new in pairs if old in self._known}

    @property
    def row_axes(self) -> MeshAxes:
        """Those that split the rows of the batch, as far as that is known."""
        specs = [own for own in map(self._spec_of, self._batch) if own]
        return max((tuple(jax.tree.leaves(own[0])) for own in specs), key=len, default=())

    def spec_of(self, array: Any) -> jax.P:
        """A small array of which nothing is known counts as whole.

        If something is known of others, the batch counts as split along the mesh's first axis.
        """
        assert self.mesh is not None
        if not self._is_one_mesh:
            raise NotPartitionedError("its arrays are on different meshes")
        spec, is_of_the_batch = self._spec_of(array), any(array is own for own in self._batch)
        if spec is None and is_of_the_batch and self._is_told:
            spec = jax.P(next(axis for axis, size in self.mesh.shape.items() if size > 1))
        if spec is None and (array.size > SMALL or is_of_the_batch):
            raise NotPartitionedError(
                f"tracing cannot see how an array of shape {shape_of(array)} is sharded. "
                "Pass `in_shardings`"
            )
        if spec is not None and (spec.reduced or spec.unreduced):
            raise NotPartitionedError("one of its arrays is typed as reduced or unreduced")
        return jax.P() if spec is None else _dividing(spec, array.shape, self.mesh)

    def _spec_of(self, array: Any) -> jax.P | None:
        assert self.mesh is not None
        if not any(self.mesh.shape[axis] > 1 for axis in self.mesh.abstract_mesh.auto_axes):
            return jax.typeof(array).sharding.spec
        known = on_a_mesh(array) or self._known.get(id(array))
        if known is None and not is_traced(array):
            return jax.P()
        return known.spec if isinstance(known, NamedSharding) else known


def _dividing(spec: jax.P, shape: Shape, mesh: Mesh) -> jax.P:
    """A weight's sharding may have been given for all its state, such as one number a row."""
    if unknown := set(jax.tree.leaves(tuple(spec))).difference(mesh.axis_names):
        raise NotPartitionedError(f"its mesh has no axis {min(map(str, unknown))!r}")
    parts = (math.prod(mesh.shape[axis] for axis in jax.tree.leaves(own)) for own in spec)
    return jax.P(
        *(None if size % n else own for own, size, n in zip(spec, shape, parts, strict=False))
    )


def _is_a_leaf(node: Any) -> bool:
    return node is None or isinstance(node, NamedSharding | jax.P)


def said(who: str, arguments: Sequence[Tree], in_shardings: Any) -> Iterator[tuple[int, Any]]:
    """The `id` of each array for which `in_shardings` has one, with that."""
    if _is_a_leaf(in_shardings):
        in_shardings = [in_shardings] * len(arguments)
    if not isinstance(in_shardings, tuple | list) or not 3 <= len(in_shardings) <= len(arguments):
        raise ValueError(
            f"{who}: `in_shardings` must be a tuple with an entry for `params`, `state` and "
            "`batch`, and may have one for each further argument."
        )
    for position, (prefix, argument) in enumerate(zip(in_shardings, arguments, strict=False)):
        shardings, treedef = jax.tree.flatten(prefix, is_leaf=_is_a_leaf)
        try:
            subtrees = treedef.flatten_up_to(argument)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{who}: `in_shardings[{position}]` is no prefix of that argument.\n{error}"
            ) from error
        for sharding, subtree in zip(shardings, subtrees, strict=True):
            spec = sharding.spec if isinstance(sharding, NamedSharding) else sharding
            for leaf in jax.tree.leaves(subtree):
                if spec is not None and len(spec) <= len(shape_of(leaf)):
                    yield id(leaf), sharding
