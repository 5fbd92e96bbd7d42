"""Parameters of which one subtree is a stack of layers."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from optx_safe._base.boxes import children
from optx_safe._base.dtypes import as_array, shape_of
from optx_safe._base.errors import ShapeError, StructureError, message
from optx_safe._base.trees import Tree, is_none, path_name
from optx_safe._contract import checks
from optx_safe._numerics import devices
from optx_safe._training import leaves

# Some of the leaves of a tree, by their index in it.
Arrays = dict[int, Any]


class _Index(int):
    pass


class StackedParams:
    def __init__(self, who: str, params: Tree, layers: Callable[[Tree], Tree]) -> None:
        with_paths, self.treedef = jax.tree.flatten_with_path(params, is_leaf=is_none)
        self.names = [path_name(path) for path, _ in with_paths]
        self.leaves = [leaf for _, leaf in with_paths]

        inside, self._layer_def = jax.tree.flatten_with_path(
            layers(self.treedef.unflatten(map(_Index, range(len(with_paths)))))
        )
        self._inside: list[int] = [i for _, i in inside]
        places = set()
        for path, i in inside:
            whole = with_paths[i][0] if isinstance(i, _Index) else None
            depth = len(whole or ()) - len(path)
            places.add(whole[:depth] if whole is not None and whole[depth:] == path else None)
        if len(places) != 1 or None in places:
            raise StructureError(
                f"{who}: `layers` must return one subtree of the parameters, as it is.\n"
                'Pass a function such as lambda params: params["layers"].'
            )
        self._depth = len(places.pop())
        self.stack: Arrays = {}
        for i in sorted(set(leaves.arrays_in(params)).intersection(self._inside)):
            self.stack[int(i)] = as_array(self.leaves[i])
        self._check_lengths(who)

    def rest(self) -> Tree:
        """The parameters with `None` in the place of the stack."""

        def without_stack(node: Tree, depth: int) -> Tree:
            if self._inside[0] not in jax.tree.leaves(node):
                return node
            if depth == self._depth:
                return None
            inside, container = children(node)
            return container.unflatten(without_stack(child, depth + 1) for child in inside)

        indices = without_stack(self.treedef.unflatten(range(len(self.leaves))), 0)
        return jax.tree.map(self.leaves.__getitem__, indices)

    def layer(self, rows: Mapping[int, Any]) -> Tree:
        """One layer, from a row of each array of the stack."""
        return self._layer_def.unflatten(rows.get(i, self.leaves[i]) for i in self._inside)

    def _check_lengths(self, who: str) -> None:
        lengths = [shape_of(leaf)[:1] for leaf in self.stack.values()]
        usual: Any = max(lengths, key=lengths.count, default=())
        if not any(usual) or checks.refused([(n, usual) for n in lengths], always=True):
            odd_first = sorted(self.stack, key=lambda i: shape_of(self.stack[i])[:1] == usual)
            raise ShapeError(
                message(
                    f"{who}: the arrays of `layers(params)` need one leading axis of layers",
                    [(self.names[i], str(shape_of(self.stack[i]))) for i in odd_first],
                    "Stack the layers, as with jax.vmap, and keep what they share outside.",
                )
            )
        if split := [i for i, leaf in self.stack.items() if devices.sharded_axes(leaf, 1)]:
            raise ShapeError(
                message(
                    f"{who}: the axis of layers is sharded, so no device has a whole layer's shard",
                    [(self.names[i], str(jax.typeof(self.stack[i]))) for i in split],
                    "Shard another axis of these arrays.",
                )
            )
