"""Verifying a restored state."""

import optax

from optx_safe._base.differences import Difference, path_rows
from optx_safe._base.dtypes import from_record
from optx_safe._base.errors import DtypeError, StructureError, message
from optx_safe._base.trees import Tree, abstract_call, path_name
from optx_safe._contract import checks
from optx_safe._contract.checks import STATE
from optx_safe._inspection import ownership
from optx_safe._stages import walk

_WHO = "check_state"
_RESTORED = STATE._replace(
    remedy="Restore into tx.init(params), with the optimizer and the parameters that were saved.",
    always=True,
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
    nodes = zip(walk.nodes(state), ownership.params_seen(expected, params), strict=False)
    for (_, saved), ((_, wanted), seen) in nodes:
        if saved.name != wanted.name:
            return
        for what, old, new in (
            ("parameters", from_record(saved.dtypes), from_record(wanted.dtypes)),
            ("gradients", from_record(saved.grad_dtypes), from_record(wanted.grad_dtypes)),
        ):
            if checks.refused([(len(old), len(new))], always=True):
                headline = (
                    f"{_WHO}: `state` was made for {len(old)} leaves, and there are {len(new)}"
                )
                rows = path_rows(state, expected)
                raise StructureError(message(headline, rows, _RESTORED.remedy))
            if len(seen) == len(new) and checks.refused(zip(new, old, strict=True), always=True):
                leaves = map(Difference, map(path_name, seen), new, old)
                rows = [leaf.row("was") for leaf in leaves if leaf.found != leaf.expected]
                headline = f"{_WHO}: `state` was made for {what} of other dtypes"
                raise DtypeError(message(headline, rows, _RESTORED.remedy))
