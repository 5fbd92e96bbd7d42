"""The problems that an audit can report, and the words for each."""

from collections.abc import Iterable

from optx_safe._base.differences import Row
from optx_safe._base.errors import MismatchError
from optx_safe._diagnostics.entries import Finding

_WRAP = "Wrap the whole optimizer: mixed_precision(tx)."
_WORDING = {
    "gradient-mismatch": (
        "The gradients do not match the parameters",
        "Compute them with jax.grad of these parameters, or declare another dtype: "
        "mixed_precision(tx, grad_dtype=...).",
    ),
    "state-drift": (
        "The state changes between steps, so jit traces again and scan fails",
        f"{_WRAP} If that is not enough, cast the result of the stage that drifts.",
    ),
    "update-mismatch": (
        "Updates do not match their parameters; optax.apply_updates would cast them silently",
        _WRAP,
    ),
    "half-precision-state": (
        "Moving averages and sums in half precision stop moving when the increment is small",
        f"{_WRAP} Leave dtype options such as accumulator_dtype unset.",
    ),
    "half-precision-weights": (
        "Half-precision weights lose every update below half a unit in their last place",
        'Use mixed_precision(tx), with "compensated" or "stochastic" rounding.',
    ),
    "rounding-not-last": (
        "A later stage changes updates that are already rounded, so small ones are lost again",
        "Put it around the whole chain: mixed_precision(optax.chain(...)).",
    ),
    "depends-on-loss-scale": (
        "The step depends on the loss scale, so some stage sees gradients that are still scaled",
        "Put every stage inside it: loss_scaling(optax.chain(...)).",
    ),
    "moves-while-idle": (
        "Weights move on steps that are idle or skipped, while has_updated is False",
        "Put the later stages inside the wrapper, as in accumulate(optax.chain(...), k).",
    ),
    "schedule-counts-calls": (
        "A schedule outside a window advances on every micro-batch, so it runs too fast",
        "Put the stage that has the schedule inside the window: accumulate(optax.chain(...), k).",
    ),
    "frozen-but-wrapped": (
        "Frozen weights get state of their own, or their gradients can make a step be skipped",
        "Put optax.partition outermost, and the wrappers inside the group that is trained.",
    ),
    "not-narrowed": (
        "quantize_state saves nothing on state that does not have the parameters' structure",
        "Put it inside the stage that reshapes them, as in optax.flatten(quantize_state(tx)).",
    ),
    "lost-updates": (
        "Rounding drops at least half of the first step's updates",
        "For half-precision weights use mixed_precision(tx); otherwise raise the learning rate.",
    ),
    "nonfinite-gradients": (
        "Gradients hold inf or NaN",
        "Find their source in the loss. To ride out rare ones, use skip_nonfinite(tx).",
    ),
    "underflowed-gradients": (
        "Gradients are below the normal range of their dtype",
        "Scale the loss: mixed_precision(loss_scaling(tx)) with scale_loss. Or use bfloat16.",
    ),
}


def about(kind: str, rows: Iterable[Row]) -> list[Finding]:
    """The finding of this `kind`, or none if no leaf is concerned."""
    summary, remedy = _WORDING[kind]
    leaves = tuple(rows)
    return [Finding(kind, summary, leaves, remedy)] if leaves else []


def failure(function: str, error: Exception) -> Finding:
    """For a transformation that raises. Our own messages end in their remedy."""
    summary = f"`{function}` raises {type(error).__name__}: {error}"
    if isinstance(error, MismatchError):
        summary, _, remedy = summary.rpartition("\n")
    else:
        remedy = (
            "If the cause is half precision, wrap the optimizer: mixed_precision(tx). "
            "If it needs extra arguments, pass them to audit."
        )
    return Finding("raises", summary, (), remedy)
