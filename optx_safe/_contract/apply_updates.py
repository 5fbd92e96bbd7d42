"""Adding updates to parameters."""

from typing import Any, TypeVar

from optx_safe._base.dtypes import as_array, dtype_of
from optx_safe._base.rows import is_rows
from optx_safe._base.trees import Tree, flatten, map_leaves
from optx_safe._contract import checks, sparse
from optx_safe._contract.checks import ErrorWording
from optx_safe._contract.step import is_absent
from optx_safe._numerics import rows

Params = TypeVar("Params")
_WHO = "apply_updates"
_UPDATES = ErrorWording(
    "`updates`",
    "updates",
    "the parameters",
    "parameter is",
    "Call apply_updates(params, updates), with the first of the two results of `update`.",
    dtype_remedy=lambda _: (
        "A cast here would hide the stage that changed the dtype. Find it "
        "with guard(stage), or mix dtypes on purpose with mixed_precision(tx, grad_dtype=...)."
    ),
    shape_remedy="Updates are not broadcast. Pass `params` to `update` to find the gradient "
    "with the wrong shape.",
)


def apply_updates(params: Params, updates: Tree) -> Params:
    """Adds `updates` to `params`, and refuses to cast or broadcast.

    Args:
        params: The parameters. Leaves that are not updated may be anything, and `None`
            stays `None`.
        updates: A tree of the same structure. `None` or float0 leaves a parameter as it is,
            and `Rows` changes only those rows.

    Raises:
        StructureError: If the trees differ.
        DtypeError: If an update does not have its parameter's dtype.
        ShapeError: If an update does not have its parameter's shape.

    Examples:
        >>> params = {"w": jnp.ones(2), "activation": "relu"}
        >>> optx_safe.apply_updates(params, {"w": jnp.ones(2), "activation": None})
        {'activation': 'relu', 'w': Array([2., 2.], dtype=float32)}
    """
    dense = sparse.as_dense(_WHO, updates, params)
    checks.require_structure(_WHO, _UPDATES, dense, params)
    weights, treedef = flatten(params)
    stand_ins = map_leaves(
        lambda w, step: w if w is None or is_absent(step) else step, params, dense
    )
    checks.require_alike(_WHO, _UPDATES, stand_ins, params)
    return treedef.unflatten(map(_added, weights, treedef.flatten_up_to(updates)))


def _added(weight: Any, step: Any) -> Any:
    if weight is None or is_absent(step):
        return weight
    if is_rows(step):
        return rows.add(as_array(weight), step)
    return (as_array(weight) + step).astype(dtype_of(weight))
