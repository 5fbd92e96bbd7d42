"""Telling the arrays in a tree from its settings.

A leaf is a setting if `jit` would refuse it, if it is a Python boolean, or if it is a Python number
in a field of a dataclass, as the rate of an Equinox dropout layer is. Any other is an array.
Each leaf is known by its index, where `None` counts as one.
"""

import dataclasses
from collections.abc import Iterator

import jax

from optx_safe._base.dtypes import as_array, dtype_of, is_array, is_trainable, strong
from optx_safe._base.trees import Tree, flatten


def is_number(leaf: object) -> bool:
    return type(leaf) in (int, float, complex)


def arrays_in(tree: Tree) -> list[int]:
    leaves, _ = flatten(tree)
    found = [i for i, leaf in enumerate(leaves) if is_array(leaf) and type(leaf) is not bool]
    if not any(map(is_number, leaves)):  # The usual case needs no walk.
        return found
    is_a_field = list(_are_fields(tree, is_a_field=False))
    return [i for i in found if not (is_number(leaves[i]) and is_a_field[i])]


def weights_of(params: Tree) -> dict[int, jax.Array]:
    leaves, _ = flatten(params)
    trained = [i for i in arrays_in(params) if is_trainable(dtype_of(leaves[i]))]
    return {i: strong(as_array(leaves[i])) for i in trained}


def _are_fields(node: Tree, is_a_field: bool) -> Iterator[bool]:
    if node is None or jax.tree_util.all_leaves([node]):
        yield is_a_field
        return
    for child in jax.tree.leaves(node, is_leaf=lambda child: child is not node):
        yield from _are_fields(child, dataclasses.is_dataclass(node))
