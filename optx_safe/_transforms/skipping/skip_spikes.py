"""Skipping steps whose gradient norm stands out."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
import optax

from optx_safe._base import hyperparams as hyper
from optx_safe._base.by_value import Transformation, by_value
from optx_safe._base.dtypes import BOOL, FLOAT32, INT32
from optx_safe._base.trees import Leaves, Tree, record_of
from optx_safe._contract import checks
from optx_safe._contract.checks import STATE
from optx_safe._contract.step import Step
from optx_safe._inner.inner import Inner
from optx_safe._inner.wrapper import wrapper
from optx_safe._numerics import norms
from optx_safe._numerics.kernels import count_if
from optx_safe._states import SkipSpikesState
from optx_safe._transforms.skipping.gate import Gate

_WHO = "skip_spikes"
_LEAST_SPREAD = 1e-3  # Of the mean, so that rounding is no spike in a constant norm.


@by_value
def skip_spikes(
    inner: optax.GradientTransformation,
    *,
    window: int = 128,
    sigmas: jax.typing.ArrayLike = 6.0,
    axis_name: Hashable | None = None,
) -> Transformation:
    """Skips each step whose global gradient norm is a spike, or is not finite.

    A spike is more than `sigmas` standard deviations above the mean of the last `window` norms,
    less the skipped ones and the zeros. A skipped step returns zero updates and leaves the state
    of `inner` as it was. Two things are taken as normal, so that training never stops for good:

    - A rise that lasts. Of the steps with a finite gradient that is not zero, no more than half
      a window are ever skipped in a row.
    - A rise that recurs, as with a second source of data: one that the last `window` norms show
      on three separate occasions, or `window // 32` if that is more, at half its size or above.

    Args:
        inner: Any Optax transformation.
        window: At least 2. No spike is skipped until it has seen half as many norms, nor before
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
        return SkipSpikesState(
            norms=jnp.full(window, -1, FLOAT32),
            spiked=jnp.zeros(window, BOOL),
            total_spikes=jnp.zeros((), INT32),
            inner_ran=jnp.zeros((), BOOL),
            inner_state=wrapped.init(params),
            dtypes=record_of(params),
        )

    def advance(step: Step, state: SkipSpikesState) -> tuple[Leaves, SkipSpikesState]:
        history = {"norms": jax.ShapeDtypeStruct((window,), FLOAT32)}
        checks.require_alike(_WHO, STATE, {"norms": state.norms}, history)
        gate = Gate(wrapped, step, state.inner_state, axis_name)

        own = norms.sums_of_squares(step.grads)
        sums = jnp.where(gate.weight == 0, 0, own)  # Another replica's padding is no spike.
        norm = norms.norm_from(jax.lax.psum(sums, gate.replica_axes(sums, state.total_spikes)))
        spike = _is_spike(norm, state, jnp.asarray(sigmas, FLOAT32))
        usual = ~spike & jnp.isfinite(norm) & jnp.isfinite(own[1])
        outcome = gate.run(~(usual & jnp.isfinite(gate.weight)), state.total_spikes)
        noted = (outcome.passed | outcome.skipped) & jnp.isfinite(norm) & (norm > 0)

        def pushed(history: jax.Array, newest: jax.Array) -> jax.Array:
            return jnp.where(noted, jnp.append(newest, history[:-1]), history)

        return outcome.updates, state._replace(
            norms=pushed(state.norms, norm),
            spiked=pushed(state.spiked, outcome.skipped),
            total_spikes=count_if(outcome.skipped, state.total_spikes),
            inner_ran=outcome.ran,
            inner_state=outcome.inner_state,
        )

    return wrapper(_WHO, SkipSpikesState, init, advance, total_spikes=INT32, inner_ran=BOOL)


def _is_spike(norm: jax.Array, state: SkipSpikesState, sigmas: jax.Array) -> jax.Array:
    window, threshold = len(state.norms), _threshold(state, sigmas)
    alike = (state.norms > threshold) & (state.norms >= norm / 2)
    occasions = jnp.sum(alike[1:] & ~alike[:-1])  # A burst counts once, and only when it is over.
    recurs = occasions >= max(3, window // 32)
    lasts = jnp.all(state.spiked[: window // 2])
    return (norm > threshold) & ~recurs & ~lasts


def _threshold(state: SkipSpikesState, sigmas: jax.Array) -> jax.Array:
    window, known = len(state.norms), state.norms > 0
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
    return jnp.where(ready, threshold, jnp.inf)
