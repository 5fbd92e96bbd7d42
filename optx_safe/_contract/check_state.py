"""Verifying a restored state."""

import optax

from optx_safe._base.differences import leaf_differences
from optx_safe._base.dtypes import from_record
from optx_safe._base.errors import DtypeError, message
from optx_safe._base.trees import Tree, abstract_call, find, flatten
from optx_safe._contract import checks
from optx_safe._contract.subjects import STATE
from optx_safe._states import ALL_STATES

_WHO = "check_state"
_RESTORED = STATE._replace(
    remedy="Restore into tx.init(params), with the optimizer and the parameters that were saved."
)


def check_state(tx: optax.GradientTransformation, state: optax.OptState, params: Tree) -> None:
    """Checks `state` against what `tx.init(params)` would build, without allocating that.

    Args:
        tx: Any Optax transformation.
        state: A restored state. NumPy leaves are fine.
        params: The parameters, or `jax.ShapeDtypeStruct`s for them.

    Raises:
        StructureError: If leaves are missing or extra.
        DtypeError: If a leaf has another dtype, or the state was made for other parameter dtypes.
        ShapeError: If a leaf has another shape.

    Examples:
        >>> tx = optax.trace(0.9)
        >>> optx_safe.check_state(tx, tx.init({"w": jnp.ones(3)}), {"w": jnp.ones(4)})
        Traceback (most recent call last):
        optx_safe.ShapeError: check_state: 1 of 1 state leaves differs in shape from what `init`...
          trace/w   (3,), init builds (4,)
        Restore into tx.init(params), with the optimizer and the parameters that were saved.
    """
    expected = abstract_call(tx.init, params)
    _check_recorded_dtypes(state, expected, params)
    checks.require_alike(_WHO, _RESTORED, state, expected)


def _check_recorded_dtypes(state: Tree, expected: Tree, params: Tree) -> None:
    """Another record is another structure, but the user needs to hear about the dtypes."""
    pairs = zip(find(state, ALL_STATES), find(expected, ALL_STATES), strict=False)
    for saved, wanted in ((from_record(a.dtypes), from_record(b.dtypes)) for a, b in pairs):
        whole_tree = len(saved) == len(wanted) == len(flatten(params)[0])
        if whole_tree and checks.refused(zip(wanted, saved, strict=True)):
            rows = [leaf.row("was") for leaf in leaf_differences(params, wanted, saved)]
            headline = f"{_WHO}: `state` was made for parameters of other dtypes"
            raise DtypeError(message(headline, rows, _RESTORED.remedy))
