"""The words for the three arguments of `update`, when a check refuses one."""

from collections.abc import Sequence

from optx_safe._base.differences import Difference
from optx_safe._base.dtypes import is_real_float
from optx_safe._contract.checks import ErrorWording


def _gradient_remedy(wrong: Sequence[Difference]) -> str:
    found, expected = {leaf.found for leaf in wrong}, {leaf.expected for leaf in wrong}
    target = expected.pop() if len(expected) == 1 else "their parameters' dtypes"
    dtype = wrong[0].found
    if len(found) == 1 and is_real_float(dtype) and is_real_float(wrong[0].expected):
        return (
            f"Compute the gradients in {target}, or declare the mix: "
            f"mixed_precision(tx, grad_dtype=jnp.{dtype})."
        )
    return f"Compute the gradients in {target}."


GRADS = ErrorWording(
    "`grads`",
    "gradients",
    "the parameters",
    "parameter is",
    "Call update(grads, state, params), with `grads` as jax.grad returns them for these `params`.",
    dtype_remedy=_gradient_remedy,
    shape_remedy="Gradients are not broadcast. Look for a batch axis that was not averaged, "
    "or a stray axis of size 1.",
)
DECLARED_GRADS = GRADS._replace(
    reference="the declared `grad_dtype`",
    label="declared",
    dtype_remedy=lambda wrong: (
        f"Compute the gradients in {wrong[0].expected}, or change `grad_dtype` in mixed_precision."
    ),
)
PARAMS = ErrorWording(
    "`params`",
    "parameters",
    "those that `init` saw",
    "init saw",
    "Cast the parameters first, then call `init` with them.",
)
STATE = ErrorWording(
    "`state`",
    "state leaves",
    "what `init` builds",
    "init builds",
    "Pass the state that this transformation made for these parameters. Do not cast a state "
    "along with the model; check_state(tx, state, params) verifies a restored one.",
)
