"""Pytree helpers. `None` counts as a leaf, so that frozen leaves keep their place."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from optx_safe._base.dtypes import (
    Record,
    as_array,
    cast,
    dtype_of,
    is_array,
    is_trainable,
    to_record,
    widened,
)

Tree = Any
TreeDef = Any
Path = tuple[Any, ...]
# One entry for each leaf of the parameters; `None` where there is nothing for that leaf.
Leaves = list[Any]
Shape = tuple[int, ...]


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


def by_path(tree: Tree) -> dict[Path, Any]:
    """The leaves of `tree`. A path stays the same when `optax.partition` hides other leaves."""
    return dict(jax.tree.leaves_with_path(tree, is_leaf=is_none))


def map_leaves(function: Callable[..., Any], tree: Tree, *rest: Tree) -> Tree:
    return jax.tree.map(function, tree, *rest, is_leaf=is_none)


def record_of(params: Tree) -> Record:
    return to_record([*map(dtype_of, flatten(params)[0])])


def trainable(params: Tree) -> Tree:
    """`params` as arrays, with `None` for the leaves that cannot be trained."""
    return map_leaves(lambda x: as_array(x) if is_trainable(dtype_of(x)) else None, params)


def widen(tree: Tree) -> Tree:
    """`tree` with its half-precision leaves in float32."""
    return jax.tree.map(lambda leaf: cast(leaf, widened(dtype_of(leaf))), tree)


def spread_prefix(prefix: Tree, tree: Tree) -> list[Any]:
    """For each leaf of `tree`, the leaf of `prefix` above it. Raises `ValueError` if none is."""
    values, treedef = flatten(prefix)
    parts = treedef.flatten_up_to(tree)
    return [value for value, part in zip(values, parts, strict=True) for _ in flatten(part)[0]]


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
