"""Skipping steps whose gradient norm stands out."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optx_safe._base import hyperparams as hyper
from optx_safe._base.by_value import Transformation, by_value, public_path
from optx_safe._base.dtypes import BOOL, FLOAT32, INT32, Record
from optx_safe._base.trees import Tree, record_of
from optx_safe._contract import checks
from optx_safe._contract.expected_grads import check_wrapped_step
from optx_safe._contract.step import check_scalars, check_state_type
from optx_safe._contract.wordings import STATE
from optx_safe._inner.inner import Inner
from optx_safe._numerics import devices, norms
from optx_safe._numerics.kernels import count_if
from optx_safe._stages.stage import Stage
from optx_safe._transforms.skipping.gate import Gate

_WHO = "skip_spikes"
_LEAST_SPREAD = 1e-3  # Of the mean, so that rounding is no spike in a constant norm.


@public_path
class SkipSpikesState(NamedTuple):
    """The state of `skip_spikes`."""

    norms: jax.Array
    """The last finite norms, newest first; -1 where there is none yet."""
    spiked: jax.Array
    """Which of them were skipped."""
    total_spikes: jax.Array
    inner_ran: jax.Array
    inner_state: Tree
    dtypes: Record

    def stage(self) -> Stage:
        return Stage(
            _WHO,
            inner="inner_state",
            dtypes=self.dtypes,
            ran=lambda: self.inner_ran,
            skips=True,
            metrics=lambda: {"skipped": self.total_spikes},
        )


@by_value
def skip_spikes(
    inner: optax.GradientTransformation,
    *,
    window: int = 128,
    sigmas: jax.typing.ArrayLike = 6.0,
    axis_name: Hashable | None = None,
) -> Transformation:
    """Skips each step whose global gradient norm is a spike, or is not finite.

    A spike is more than `sigmas` standard deviations above the mean norm of the last `window`
    steps, less the skipped ones. A skipped step returns zero updates and leaves the state of
    `inner` as it was. Once half of the window has been skipped, the rise is taken to last: the
    skipped norms count too, and training goes on.

    Args:
        inner: Any Optax transformation.
        window: At least 2. No spike is skipped until half as many steps have passed, nor before
            32 or `window`, whichever is less.
        sigmas: A positive number.
        axis_name: The `vmap` axis, or a tuple of them, of replicas that must skip together.

    Examples:
        >>> tx = optx_safe.skip_spikes(optx_safe.sgd(1.0), window=4)
        >>> state = tx.init(0.0)
        >>> for grad in [1.0, 1.2, 0.9, 1.1, 50.0]:
        ...     update, state = tx.update(grad, state)
        >>> print(abs(update), state.total_spikes)
        0.0 1
    """
    wrapped = Inner(_WHO, inner)
    hyper.check_static_integer(_WHO, "window", window, 2)
    hyper.check_number(_WHO, "sigmas", sigmas, hyper.POSITIVE)

    def init(params: Tree) -> SkipSpikesState:
        state = SkipSpikesState(
            norms=jnp.full(window, -1, FLOAT32),
            spiked=jnp.zeros(window, BOOL),
            total_spikes=jnp.zeros((), INT32),
            inner_ran=jnp.zeros((), BOOL),
            inner_state=wrapped.init(params),
            dtypes=record_of(params),
        )
        return devices.place(state, params)

    def update(
        updates: Tree, state: Any, params: Tree | None = None, **extra_args: Any
    ) -> tuple[Tree, SkipSpikesState]:
        state = check_state_type(_WHO, state, SkipSpikesState)
        state = check_scalars(_WHO, state, total_spikes=INT32, inner_ran=BOOL)
        history = {"norms": jax.ShapeDtypeStruct((window,), FLOAT32)}
        checks.require_alike(_WHO, STATE, {"norms": state.norms}, history)
        step = check_wrapped_step(_WHO, updates, state, params, extra_args)
        gate = Gate(wrapped, step, state.inner_state, axis_name)

        own = norms.sums_of_squares(step.grads)
        sums = jnp.where(gate.weight == 0, 0, own)  # Another replica's padding is no spike.
        norm = norms.norm_from(jax.lax.psum(sums, gate.replica_axes(sums, state.total_spikes)))
        usual = (norm <= _threshold(state, jnp.asarray(sigmas, FLOAT32))) & jnp.isfinite(own[1])
        outcome = gate.run(~(usual & jnp.isfinite(gate.weight)), state.total_spikes)
        noted = (outcome.passed | outcome.skipped) & jnp.isfinite(norm)

        def pushed(history: jax.Array, newest: jax.Array) -> jax.Array:
            return jnp.where(noted, jnp.append(newest, history[:-1]), history)

        return step.updates(outcome.updates), state._replace(
            norms=pushed(state.norms, norm),
            spiked=pushed(state.spiked, outcome.skipped),
            total_spikes=count_if(outcome.skipped, state.total_spikes),
            inner_ran=outcome.ran,
            inner_state=outcome.inner_state,
        )

    return Transformation(init, update)


def _threshold(state: SkipSpikesState, sigmas: jax.Array) -> jax.Array:
    window, known = len(state.norms), state.norms >= 0
    lasting = 2 * jnp.sum(state.spiked) >= window
    counted = known & (lasting | ~state.spiked)
    # In units of the largest norm, no square overflows.
    unit = jnp.max(state.norms, where=counted, initial=jnp.finfo(FLOAT32).tiny)
    values, count = (
        jnp.where(counted, state.norms, 0) / unit,
        jnp.maximum(counted.sum(dtype=FLOAT32), 1),
    )
    mean = values.sum() / count
    spread = jnp.sqrt(jnp.sum((values - mean) ** 2, where=counted) / count)
    threshold = unit * (mean + sigmas * jnp.maximum(spread, _LEAST_SPREAD * mean))
    ready = jnp.sum(known) >= max(window // 2, min(window, 32))
    return jnp.minimum(jnp.where(ready, threshold, jnp.inf), jnp.finfo(FLOAT32).max)
