"""Pytree helpers. `None` counts as a leaf, so that frozen leaves keep their place."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax

from optx_safe._base.dtypes import is_array

Tree = Any
TreeDef = Any
Path = tuple[Any, ...]
T = TypeVar("T")


def is_none(node: Any) -> bool:
    return node is None


def flatten(tree: Tree) -> tuple[list[Any], TreeDef]:
    return jax.tree.flatten(tree, is_leaf=is_none)


def key_paths(tree: Tree) -> list[Path]:
    return [path for path, _ in jax.tree.leaves_with_path(tree, is_leaf=is_none)]


def path_name(path: Path) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/") or "(root)"


def path_names(tree: Tree) -> list[str]:
    return [path_name(path) for path in key_paths(tree)]


def find(tree: Tree, kind: type[T] | tuple[type[T], ...]) -> list[T]:
    """The outermost nodes of type `kind`, in leaf order."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def owners(state: Tree, params: Tree) -> list[int | None]:
    """For each leaf of any optimizer's state, the index of its parameter, if it has one.

    Per-parameter state mirrors the parameter tree, so its path ends in the parameter's.
    """
    index = {path: i for i, path in enumerate(key_paths(params))}

    def owner(path: Path) -> int | None:
        endings = (path[start:] for start in range(len(path) + 1))
        return next((index[ending] for ending in endings if ending in index), None)

    return [owner(path) for path in key_paths(state)]


def split_arrays(tree: Tree) -> tuple[list[Any], Callable[[Sequence[Any]], Tree]]:
    """The leaves that `jit` accepts, and a function that rebuilds `tree` around new ones."""
    leaves, treedef = flatten(tree)
    dynamic = [is_array(leaf) for leaf in leaves]

    def rebuild(arrays: Sequence[Any]) -> Tree:
        new = iter(arrays)
        return treedef.unflatten(
            next(new) if traced else leaf for leaf, traced in zip(leaves, dynamic, strict=True)
        )

    return [leaf for leaf, traced in zip(leaves, dynamic, strict=True) if traced], rebuild


def abstract_call(function: Callable[..., Tree], *arguments: Tree) -> Tree:
    """`jax.eval_shape` for arguments that may hold functions or strings."""
    arrays, rebuild = split_arrays(arguments)
    return jax.eval_shape(lambda arrays: function(*rebuild(arrays)), arrays)
