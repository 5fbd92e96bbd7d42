"""How two trees differ, as data. The checks, the audit and the test kit word it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax

from optx_safe._base.dtypes import dtype_of, shape_of
from optx_safe._base.trees import Tree, TreeDef, flatten, key_paths, path_name, path_names

Row = tuple[str, str]
_EXCERPT = 120


class Difference(NamedTuple):
    path: str
    found: Any
    expected: Any

    def row(self, label: str) -> Row:
        found = "float0" if self.found is jax.dtypes.float0 else self.found
        return self.path, f"{found}, {label} {self.expected}"


def leaf_differences(tree: Tree, pairs: Iterable[tuple[Any, Any]]) -> list[Difference]:
    """The unequal ones among pairs that run in the leaf order of `tree`."""
    named = zip(path_names(tree), pairs, strict=False)
    return [Difference(path, *pair) for path, pair in named if pair[0] != pair[1]]


def path_rows(found: Tree, expected: Tree) -> list[Row]:
    """The paths that only one tree has, unless they only differ in the kind of container."""
    found_paths, expected_paths = (dict.fromkeys(key_paths(tree)) for tree in (found, expected))
    extra = [_unexpected(path) for path in found_paths if path not in expected_paths]
    missing = [(path_name(path), "missing") for path in expected_paths if path not in found_paths]
    if {path for path, _ in extra} == {path for path, _ in missing}:
        return []
    # The shorter list goes first, so that the cap on rows cannot hide it.
    return [row for rows in sorted((missing, extra), key=len) for row in rows]


def structure_rows(found: Tree, expected: Tree) -> list[Row]:
    return path_rows(found, expected) or _container_rows(flatten(found)[1], flatten(expected)[1])


def _unexpected(path: tuple[Any, ...]) -> Row:
    return path_name(path), "unexpected" if path else "a single leaf, where a tree was expected"


def _container_rows(found: TreeDef, expected: TreeDef) -> list[Row]:
    if found == expected:
        return []
    if found.node_data() == expected.node_data():
        for found_child, expected_child in zip(found.children(), expected.children(), strict=False):
            if found_child != expected_child:
                return _container_rows(found_child, expected_child)
    texts = _describe(found), _describe(expected)
    # Long descriptions are shown from just before the place where they part.
    parting = next(
        (i for i, (a, b) in enumerate(zip(*texts, strict=False)) if a != b), min(map(len, texts))
    )
    start = max(parting - _EXCERPT // 2, 0)
    shown = [f"{'...' if start else ''}{text[start : start + _EXCERPT]}" for text in texts]
    return [("(container)", ", expected ".join(shown))]


def _describe(treedef: TreeDef) -> str:
    if treedef.node_data() is None:
        return "a leaf"
    kind, metadata = treedef.node_data()
    detail = f"of {len(treedef.children())}" if metadata is None else metadata
    return f"{kind.__name__} {detail}"


def tree_rows(found: Tree, expected: Tree, label: str) -> list[Row]:
    """Every difference in structure or, if there is none, in dtype and shape."""
    found_leaves, found_def = flatten(found)
    expected_leaves, expected_def = flatten(expected)
    if found_def != expected_def:
        return structure_rows(found, expected)
    leaves = list(zip(found_leaves, expected_leaves, strict=True))
    return [
        difference.row(label)
        for aspect in (dtype_of, shape_of)
        for difference in leaf_differences(found, [(aspect(a), aspect(b)) for a, b in leaves])
    ]
