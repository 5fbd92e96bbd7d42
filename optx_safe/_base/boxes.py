"""The wrappers in which frameworks keep one array together with how it is to be sharded."""

import functools
from typing import Any

import jax

from optx_safe._base.trees import Tree, flatten

# By name, since none of these libraries need be installed. Other nodes with one array, such as
# an Equinox `Embedding`, are no boxes.
_BOXES = {("flax", "Variable"), ("flax", "AxisMetadata"), ("haliax", "NamedArray")}


@functools.cache
def _bases(kind: type) -> frozenset[tuple[str, str]]:
    return frozenset((base.__module__.split(".")[0], base.__name__) for base in kind.__mro__)


def is_box(node: Any) -> bool:
    return not _BOXES.isdisjoint(_bases(type(node)))


def is_flax(node: Any, *classes: str) -> bool:
    """Whether `node` is an instance of one of Flax's classes with these names."""
    return any(("flax", name) in _bases(type(node)) for name in classes)


def holds_one(node: Any) -> bool:
    """Whether `node` is a box around a single leaf. NNX also allows a tree in one."""
    return is_box(node) and len(flatten(node)[0]) == 1


def children(node: Any) -> tuple[list[Any], Any]:
    """Flattens one level."""
    return jax.tree.flatten(node, is_leaf=lambda other: other is not node)


def unboxed(tree: Tree) -> Tree:
    def content(node: Any) -> Any:
        return unboxed(children(node)[0][0]) if is_box(node) else node

    return jax.tree.map(content, tree, is_leaf=is_box)


def boxed_like(box: Any, content: Any) -> Any:
    """`content` in a copy of `box`, or as it is if that is no box."""
    return children(box)[1].unflatten([content]) if is_box(box) else content
