"""The contract for `Rows`."""

from typing import Any

import jax

from optx_safe._base.dtypes import INT32, dtype_of, shape_of
from optx_safe._base.errors import StructureError, message
from optx_safe._base.rows import is_rows
from optx_safe._base.trees import Tree, path_name
from optx_safe._contract import checks
from optx_safe._contract.checks import ErrorWording

_INDICES = ErrorWording(
    "`Rows`",
    "leaves",
    "what `Rows` needs",
    "the indices must be integers such as",
    "Cast the indices.",
)
_VALUES = _INDICES._replace(
    label="the indices need values of shape",
    remedy="Pass Rows(indices, values) with values.shape == indices.shape + table.shape[1:].",
)


def as_dense(who: str, tree: Tree, tables: Tree) -> Tree:
    """`tree` with an abstract dense array for each `Rows`, whose own form is checked here."""
    leaves, treedef = jax.tree.flatten(tree, is_leaf=lambda node: node is None or is_rows(node))
    if not any(map(is_rows, leaves)):
        return tree
    named = treedef.unflatten([0] * len(leaves))
    checks.require_structure(
        who,
        _VALUES._replace(
            argument="the tree",
            reference="the parameters",
            remedy="Pass one array or `Rows` for each parameter.",
        ),
        named,
        tables,
    )
    dense, dtypes, shapes = [], [], []
    for leaf, table in zip(leaves, treedef.flatten_up_to(tables), strict=True):
        dtype, shape, wanted = INT32, (), ()
        if is_rows(leaf):
            dtype, shape = dtype_of(leaf.indices), shape_of(leaf.values)
            wanted = (
                shape_of(leaf.indices) + shape_of(table)[1:]
                if shape_of(table)
                else "none: it has no rows"
            )
            leaf = jax.ShapeDtypeStruct(shape_of(table), dtype_of(leaf.values))
        dense.append(leaf)
        dtypes.append((dtype, dtype if getattr(dtype, "kind", None) in ("i", "u") else INT32))
        shapes.append((shape, wanted))
    checks.require_dtypes(who, _INDICES, named, dtypes)
    checks.require_shapes(who, _VALUES, named, shapes)
    return treedef.unflatten(dense)


def refuse_sparse(who: str, grads: Tree) -> None:
    """For a stage that takes only dense gradients."""

    def is_sparse(node: Any) -> bool:
        return is_rows(node) or type(node).__module__.startswith("jax.experimental.sparse")

    leaves = jax.tree.leaves_with_path(grads, is_leaf=is_sparse)
    if rows := [(path_name(path), type(leaf).__name__) for path, leaf in leaves if is_sparse(leaf)]:
        remedy = "Pass Rows(indices, values), and put row_sparse(tx) around the whole optimizer."
        raise StructureError(message(f"{who}: these gradients are sparse", rows, remedy))
