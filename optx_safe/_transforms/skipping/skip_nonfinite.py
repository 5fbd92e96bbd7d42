"""Skipping steps whose gradients are not finite."""

from collections.abc import Hashable

import optax

from optx_safe._base.by_value import Transformation, by_value
from optx_safe._base.trees import Leaves, Tree
from optx_safe._contract.step import Step
from optx_safe._inner.inner import Inner
from optx_safe._inner.wrapper import wrapper
from optx_safe._states import SkipNonfiniteState
from optx_safe._transforms.skipping.gate import Gate
from optx_safe._transforms.skipping.nonfinite import SCALARS, initial_fields, step_if_finite

_WHO = "skip_nonfinite"


@by_value
def skip_nonfinite(
    inner: optax.GradientTransformation, *, axis_name: Hashable | None = None
) -> Transformation:
    """Skips each step whose gradients hold an inf or a NaN, however many come in a row.

    A skipped step returns zero updates and leaves the state of `inner` as it was.
    `state.notfinite_count` counts skips in a row, and `state.total_notfinite` all of them.

    Outside `accumulate` it drops one micro-batch; if that call has `flush=True`, the window still
    closes on what it holds. A micro-batch that would overflow the window's sum is dropped too,
    and padding (`weight=0`) is never a skip. Inside `accumulate` it drops the whole window.

    Args:
        inner: Any Optax transformation.
        axis_name: The `vmap` axis, or a tuple of them, of replicas that must skip together. The
            axes of `shard_map`, of `pmap` and of a window inside are found without it.

    Examples:
        >>> tx = optx_safe.skip_nonfinite(optx_safe.adadelta())
        >>> updates, state = tx.update(jnp.array([1.0, jnp.nan]), tx.init(jnp.zeros(2)))
        >>> print(abs(updates), state.total_notfinite)
        [0. 0.] 1
    """
    wrapped = Inner(_WHO, inner)

    def init(params: Tree) -> SkipNonfiniteState:
        return SkipNonfiniteState(**initial_fields(wrapped, params))

    def advance(step: Step, state: SkipNonfiniteState) -> tuple[Leaves, SkipNonfiniteState]:
        gate = Gate(wrapped, step, state.inner_state, axis_name)
        outcome, state = step_if_finite(gate, step, state)
        return outcome.updates, state

    return wrapper(_WHO, SkipNonfiniteState, init, advance, **SCALARS)
