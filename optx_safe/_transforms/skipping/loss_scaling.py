"""Dynamic loss scaling."""

import math
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import optax

from optx_safe._base import hyperparams as hyper
from optx_safe._base.by_value import Transformation, by_value
from optx_safe._base.differences import leaf_differences
from optx_safe._base.dtypes import FLOAT32, INT32, dtype_of, is_half, widened
from optx_safe._base.errors import DtypeError, message
from optx_safe._base.trees import Leaves, Tree, flatten
from optx_safe._contract import checks
from optx_safe._contract.step import Step
from optx_safe._inner.flushing import select
from optx_safe._inner.inner import Inner
from optx_safe._inner.wrapper import wrapper
from optx_safe._numerics import devices
from optx_safe._stages.order import wrong_orders
from optx_safe._states import LossScalingState
from optx_safe._transforms.skipping.gate import Gate
from optx_safe._transforms.skipping.skip_nonfinite import (
    SCALARS,
    initial_fields,
    reaches,
    step_if_finite,
)

_WHO = "loss_scaling"
# Above the ceiling, the reciprocal of the scale is subnormal in float32 and may be flushed to 0.
_CEILING = 2.0**126
_FLOOR = 2.0**-14  # The smallest normal float16.
# After more skips in a row than this, each finite step raises the scale by this many factors.
# If the lower scale was needed after all, a few more skips follow, and those are not undone.
_SHORT_RUN = 10
# If no scaled gradient reaches this, float16 has few digits left for most of them.
_TOO_SMALL = 2.0**-10
_SCALES = hyper.Range("a number from 2**-126 to 2**126", lambda x: 1 / _CEILING <= x <= _CEILING)
_FACTORS = hyper.Range("a finite number above 1", lambda x: 1 < x < math.inf)


@by_value
def loss_scaling(
    inner: optax.GradientTransformation,
    *,
    init_scale: jax.typing.ArrayLike = 2.0**15,
    growth_interval: int = 2000,
    factor: jax.typing.ArrayLike = 2.0,
    min_scale: jax.typing.ArrayLike | None = None,
    max_scale: jax.typing.ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> Transformation:
    """Unscales the gradients of a loss that `scale_loss` has scaled, and adapts the scale.

    ```text
    inner sees     gradient / scale
    on inf or NaN  skip the step, as skip_nonfinite does; scale /= factor
    when quiet     scale *= factor, after growth_interval finite steps in a row
    ```

    Bad data can cause skips too. So a run of skips is undone if it is longer than ten, or if it
    leaves every scaled gradient below 2**-10: the next finite steps take the scale back up, by ten
    factors each, until it is where it was or overflows again.

    The scale is `state.scale`. For float16, put `mixed_precision` around this, so that
    gradients are unscaled in float32.

    Args:
        inner: Any Optax transformation.
        init_scale: The first scale.
        growth_interval: The number of finite steps before the scale grows.
        factor: A number above 1. With a power of two, scaling is exact.
        min_scale: The scale does not back off below this, by default 2**-14.
        max_scale: It does not grow above this, by default 2**126. `init_scale` is clipped to the
            bounds that you give, so equal ones fix the scale.
        axis_name: As for `skip_nonfinite`.

    Raises:
        DtypeError: From `init`, for float16 parameters without `mixed_precision` around this.
        ValueError: From `init`, if `mixed_precision` is inside this. From `update` and
            `scale_loss`, if a skip is around this, or a stage of a chain comes before it.

    Examples:
        >>> tx = optx_safe.mixed_precision(optx_safe.loss_scaling(optx_safe.sgd(0.5)))
        >>> x = jnp.float16(0.5)
        >>> state = tx.init(x)
        >>> grad = jax.grad(lambda x: optx_safe.scale_loss(x**2, state))(x)
        >>> print(float(grad), tx.update(grad, state, x)[0])
        32768.0 -0.5
    """
    wrapped = Inner(_WHO, inner)
    hyper.check_number(_WHO, "init_scale", init_scale, _SCALES)
    hyper.check_integer(_WHO, "growth_interval", growth_interval, 1)
    hyper.check_number(_WHO, "factor", factor, _FACTORS)
    # The defaults are `None`, because `inject_hyperparams` would add numbers to its saved state.
    low, high = (
        (_FLOOR if min_scale is None else min_scale),
        (_CEILING if max_scale is None else max_scale),
    )
    hyper.check_number(_WHO, "min_scale", low, _SCALES)
    hyper.check_number(_WHO, "max_scale", high, _SCALES)
    if min_scale is not None and (hyper.known_value(low) or 0) > (
        hyper.known_value(high) or math.inf
    ):
        raise ValueError(f"{_WHO}: `min_scale` is {low}, above a `max_scale` of {high}.")

    def bounded(scale: jax.Array, before: jax.Array) -> jax.Array:
        # The default floor does not raise a scale that started below it.
        floor = jnp.minimum(before, low) if min_scale is None else jnp.asarray(low, FLOAT32)
        return jnp.clip(scale, floor, jnp.asarray(high, FLOAT32))

    def init(params: Tree) -> LossScalingState:
        scale, quiet_steps = jnp.array(init_scale, FLOAT32), jnp.zeros((), INT32)
        fields = initial_fields(wrapped, params)
        state = LossScalingState(bounded(scale, scale), quiet_steps, **fields)
        if not any(wrong.refused_by_init for wrong in wrong_orders(state)):  # That comes first.
            _refuse_short_range(params)
        return state

    def advance(step: Step, state: LossScalingState) -> tuple[Leaves, LossScalingState]:
        unscaled = step.with_grads(step.map(lambda leaf: _unscaled(leaf.grad, state.scale)))
        gate = Gate(wrapped, unscaled, state.inner_state, axis_name)
        outcome, new = step_if_finite(gate, unscaled, state)

        def after_a_skip() -> tuple[jax.Array, jax.Array]:
            scale = bounded(state.scale / by, state.scale)
            # A scale that failed on its first try is not worth coming back to.
            in_a_run, is_first = state.notfinite_count > 0, state.total_notfinite == 0
            owed = (scale < state.scale) & (in_a_run | is_first | (state.quiet_steps > 0))
            return scale, jnp.minimum(state.quiet_steps, 0) - owed.astype(INT32)

        def after_a_finite_step() -> tuple[jax.Array, jax.Array]:
            large = jnp.asarray(False)
            for grad in jax.tree.leaves(step.grads):
                large |= reaches(grad, _TOO_SMALL)
            short_run = (state.notfinite_count > 0) & (state.notfinite_count <= _SHORT_RUN)
            stands = short_run & gate.anywhere(large, state.scale)
            quiet = jnp.where(stands, 0, state.quiet_steps)

            undone = jnp.clip(-quiet, 0, _SHORT_RUN)
            quiet = jnp.where(undone > 0, quiet + undone, optax.safe_increment(quiet))
            grows = quiet >= jnp.asarray(growth_interval, INT32)
            times = undone + grows.astype(INT32)
            factors = jnp.where(jnp.arange(_SHORT_RUN, dtype=INT32) < times, by, 1)
            return bounded(state.scale * factors.prod(), state.scale), jnp.where(grows, 0, quiet)

        by, kept = jnp.asarray(factor, FLOAT32), (state.scale, state.quiet_steps)
        kept = select(outcome.passed, after_a_finite_step(), kept)
        scale, quiet_steps = select(outcome.skipped, after_a_skip(), kept)
        return outcome.updates, new._replace(scale=scale, quiet_steps=quiet_steps)

    return wrapper(
        _WHO, LossScalingState, init, advance, scale=FLOAT32, quiet_steps=INT32, **SCALARS
    )


@jax.jit
def _unscaled(grad: jax.Array, scale: jax.Array) -> jax.Array:
    wide = grad.astype(widened(grad.dtype))
    return devices.scaled(wide, 1 / scale.astype(wide.dtype)).astype(grad.dtype)


def _refuse_short_range(params: Tree) -> None:
    pairs = []
    for dtype in map(dtype_of, flatten(params)[0]):
        short = is_half(dtype) and jnp.finfo(dtype).minexp > jnp.finfo(FLOAT32).minexp
        pairs.append((dtype, FLOAT32 if short else dtype))
    if checks.refused(pairs, always=True):
        raise DtypeError(
            message(
                f"{_WHO}: unscaled gradients would underflow again in these parameters' dtype",
                [(leaf.path, str(leaf.found)) for leaf in leaf_differences(params, pairs)],
                "Unscale in float32: mixed_precision(loss_scaling(tx)).",
            )
        )
