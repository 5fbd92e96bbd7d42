"""Carrying what rounding leaves out of a weight over to its next update.

A residual is never more than half of its weight's last place. So a larger one must belong to a
weight that the user has since replaced, and is dropped.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optx_safe._base.dtypes import FLOAT32, Dtype
from optx_safe._numerics import devices
from optx_safe._numerics.rounding import as_float32, nearest_step, rounded, spacing

# A float16 residual is stored times this, or it would be subnormal for any weight below 0.25.
_FLOAT16_SCALE = 2.0**10


def _bits(x: jax.Array) -> jax.Array:
    return x.view(f"uint{8 * x.dtype.itemsize}")


def _without_last_bit(x: jax.Array) -> jax.Array:
    """The last bit of a residual is not part of its value: the first format kept a flag in it."""
    return (_bits(x) >> 1 << 1).view(x.dtype)


def _with_flag(x: jax.Array, flag: jax.Array) -> jax.Array:
    """Keeps a boolean in the last bit of `x`, so that it needs no buffer of its own.

    That bit is first folded into its neighbour (rounding to odd), so that losing it adds no bias.
    """
    x = (_bits(x) | (_bits(x) & 1) << 1).view(x.dtype)
    return jnp.where(flag, (_bits(x) | 1).view(x.dtype), _without_last_bit(x))


def _scale(dtype: Dtype) -> float:
    return _FLOAT16_SCALE if dtype == jnp.float16 else 1.0


def _carried(weight: jax.Array, residual: jax.Array, dtype: Dtype) -> jax.Array:
    value = _without_last_bit(residual).astype(FLOAT32) * (1 / _scale(residual.dtype))
    return jnp.where(jnp.abs(value) <= spacing(weight, dtype) / 2, value, 0)


def _stored(left: jax.Array, weight: jax.Array, dtype: Dtype, stored: Dtype) -> jax.Array:
    """`left` as the residual of `weight`. It is too large only if the update was too coarse."""
    half = spacing(weight, dtype) / 2
    finite, left = jnp.isfinite(left), jnp.clip(left, -half, half)
    if stored != FLOAT32:
        info = jnp.finfo(stored)
        left = lax.reduce_precision(left * _scale(stored), 8, info.nmant - 1)
        left = jnp.clip(left, -float(info.max), float(info.max)).astype(stored)
    return jnp.where(finite, _without_last_bit(left), 0)


@jax.jit
def true_weight(param: jax.Array, residual: jax.Array) -> jax.Array:
    """`param` plus its residual, in float32."""
    param, residual = devices.sharded_alike(param, lax.stop_gradient(residual))
    weight = as_float32(param)
    return weight + _carried(lax.stop_gradient(weight), residual, param.dtype)


@jax.custom_jvp
def _compensated(
    update: jax.Array, param: jax.Array, residual: jax.Array, waiting: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    # The CPU makes four passes: `wanted` (in the residual's buffer), `step_bits` (the only
    # temporary), the residual, the weight. XLA keeps a value between passes only if it ends in a
    # select that has two users; tests/test_memory.py pins the result.
    dtype = param.dtype
    weight = as_float32(param)
    wanted = _with_flag(_carried(weight, residual, dtype) + update, update == 0)
    idle = (_bits(wanted) & 1) == 1
    idle = idle if waiting is None else idle | waiting
    step = jnp.where(jnp.isfinite(weight), nearest_step(weight, wanted, dtype), wanted)

    def residual_after(step: jax.Array) -> jax.Array:
        landed = rounded(weight + step, dtype)
        return _stored(wanted - (landed - weight), landed, dtype, residual.dtype)

    if dtype.itemsize != 2:  # Narrower dtypes may lack a minus zero, or fill only part of a byte.
        step = jnp.where(idle, -0.0, step)
        return step.astype(dtype), residual_after(step)
    # As bits, the step stays two bytes wide. Read back negated, it is not the expression that
    # `apply_updates` widens, which XLA would otherwise store in float32 for the two of them.
    minus_zero = _bits(jnp.array(-0.0, dtype))
    step_bits = jnp.where(idle, minus_zero, _bits(step.astype(dtype)))
    new = residual_after(-(step_bits ^ minus_zero).view(dtype).astype(FLOAT32))
    # The residual is never NaN, but asking makes its pass read the weight before it changes.
    return jnp.where(jnp.isnan(new), minus_zero, step_bits).view(dtype), new


@_compensated.defjvp
def _compensated_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    step, residual = _compensated(*primals)
    return (step, residual), (tangents[0].astype(step.dtype), jnp.zeros_like(residual))


@jax.jit
def compensated(
    update: jax.Array, param: jax.Array, residual: jax.Array, waiting: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """The update to emit, and the next residual. `waiting` is from `Turns.wait`."""
    step, new = _compensated(*devices.sharded_alike(update, param, residual), waiting)
    return step, devices.resharded_like(new, residual)
