"""Turning a float32 update into one that a half-precision weight can take.

XLA may skip the rounding in a cast to half precision and back, so every rounding here is spelled
out in float32, where the compiler must keep it.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx_safe._base.dtypes import FLOAT32, Dtype

# A float16 residual is stored times this, or it would be subnormal for any weight below 0.25.
_FLOAT16_RESIDUAL_SCALE = 2.0**10
_EXPONENT_BITS = np.uint32(0x7F800000)


def rounded(x: jax.Array, dtype: Dtype) -> jax.Array:
    """The nearest value of `dtype`, ties to even, as float32. It does not overflow."""
    info = jnp.finfo(dtype)
    normal = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=info.nmant)
    if info.minexp == jnp.finfo(FLOAT32).minexp:
        return normal
    unit = float(info.smallest_subnormal)
    return jnp.where(jnp.abs(x) < float(info.tiny), jnp.round(x * (1 / unit)) * unit, normal)


def _weight(param: jax.Array) -> jax.Array:
    """`param` in float32. If it is a sum from earlier in the same `jit`, it may be unrounded."""
    return lax.reduce_precision(param.astype(FLOAT32), 8, jnp.finfo(param.dtype).nmant)


def _spacing(x: jax.Array, dtype: Dtype) -> jax.Array:
    """The distance between the two values of `dtype` around `x`."""
    info = jnp.finfo(dtype)
    power_of_two = (x.view(jnp.uint32) & _EXPONENT_BITS).view(FLOAT32)
    return jnp.maximum(power_of_two, float(info.tiny)) * float(info.eps)


def _nearest_step(weight: jax.Array, wanted: jax.Array, dtype: Dtype) -> jax.Array:
    """The update in `dtype` that takes `weight` nearest to `weight + wanted`."""
    return rounded(rounded(weight + wanted, dtype) - weight, dtype)


def _bits(x: jax.Array) -> jax.Array:
    return x.view(f"uint{8 * x.dtype.itemsize}")


def _unflagged(x: jax.Array) -> jax.Array:
    return (_bits(x) >> 1 << 1).view(x.dtype)


def _flagged(x: jax.Array, flag: jax.Array) -> jax.Array:
    """Keeps a boolean in the last bit of `x`, so that it needs no buffer of its own."""
    return jnp.where(flag, (_bits(x) | 1).view(x.dtype), _unflagged(x))


def _rounded_to_odd(x: jax.Array) -> jax.Array:
    """Folds the last bit into its neighbour, so that giving it up to a flag adds no bias."""
    return (_bits(x) | (_bits(x) & 1) << 1).view(x.dtype)


def _flag_of(x: jax.Array) -> jax.Array:
    return (_bits(x) & 1) == 1


def _residual_scale(dtype: Dtype) -> float:
    return _FLOAT16_RESIDUAL_SCALE if dtype == jnp.float16 else 1.0


def _packed(residual: jax.Array, dtype: Dtype) -> jax.Array:
    """`residual` in `dtype` with the last bit clear."""
    if dtype != FLOAT32:
        info = jnp.finfo(dtype)
        residual = lax.reduce_precision(residual * _residual_scale(dtype), 8, info.nmant - 1)
        residual = jnp.clip(residual, -float(info.max), float(info.max)).astype(dtype)
    return _unflagged(residual)


def _unpacked(residual: jax.Array) -> jax.Array:
    return residual.astype(FLOAT32) * (1 / _residual_scale(residual.dtype))


def _rounds_back(weight: jax.Array, residual: jax.Array, dtype: Dtype) -> jax.Array:
    return rounded(weight + residual, dtype) == weight


@jax.custom_jvp
def _compensated(
    update: jax.Array, param: jax.Array, residual: jax.Array, waiting: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    # The CPU makes four passes: `wanted` (in the residual's buffer), `step_bits` (the only
    # temporary), the residual, the weight. XLA keeps a value between passes only if it ends in a
    # select that has two users; tests/test_memory.py pins the result.
    dtype = param.dtype
    weight = _weight(param)
    # A residual is smaller than its weight's rounding, unless its flag says that the last update
    # missed. Any other large one belongs to a weight that the user has since replaced.
    carried = _unpacked(_unflagged(residual))
    carried = jnp.where(_flag_of(residual) | _rounds_back(weight, carried, dtype), carried, 0)
    wanted = _flagged(_rounded_to_odd(carried + update), update == 0)

    minus_zero = _bits(jnp.array(-0.0, dtype))
    step = jnp.where(jnp.isfinite(weight), _nearest_step(weight, wanted, dtype), wanted)
    idle = _flag_of(wanted) if waiting is None else _flag_of(wanted) | waiting
    step_bits = jnp.where(idle, minus_zero, _bits(step.astype(dtype)))

    step_back = (step_bits ^ minus_zero).view(dtype).astype(FLOAT32)
    landed = rounded(weight - step_back, dtype)
    left = wanted - (landed - weight)
    left = _packed(jnp.where(jnp.isfinite(left), left, 0), residual.dtype)
    residual = _flagged(left, ~_rounds_back(landed, _unpacked(left), dtype) & (left != 0))
    # The residual is never NaN, but asking makes its pass read the weight before it changes.
    return jnp.where(jnp.isnan(residual), minus_zero, step_bits).view(dtype), residual


@_compensated.defjvp
def _compensated_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    step, residual = _compensated(*primals)
    return (step, residual), (tangents[0].astype(step.dtype), jnp.zeros_like(residual))


# Takes an update, its weight, the residual and a flag from `Turns.wait`. Returns the update to
# emit, and what that leaves over for later steps.
compensated = jax.jit(_compensated)


def _mix(x: jax.Array) -> jax.Array:
    """The 32-bit finaliser of MurmurHash3."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _uniform(seeds: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Numbers in [0, 1) hashed from each position. `jax.random` does not fuse on the CPU."""
    axes = (lax.broadcasted_iota(jnp.uint32, shape, axis) for axis in range(len(shape)))
    index = functools.reduce(
        lambda flat, pair: flat * np.uint32(pair[0]) + pair[1],
        zip(shape, axes, strict=True),
        jnp.zeros(shape, jnp.uint32),
    )
    bits = _mix(_mix(index + seeds[0]) ^ seeds[1])
    return (bits >> 8).astype(jnp.int32).astype(FLOAT32) * 2.0**-24


@jax.custom_jvp
def _stochastic(update: jax.Array, param: jax.Array, uniform: jax.Array) -> jax.Array:
    dtype = param.dtype
    weight = _weight(param)

    def moved(step: jax.Array) -> jax.Array:
        return rounded(weight + step, dtype) - weight

    near = _nearest_step(weight, update, dtype)
    short = update - moved(near)
    # Only an update in `dtype` can be emitted, so the next place to land may be as far away as
    # the update's own spacing. The extra eighth keeps a tie from rounding back.
    gap = jnp.maximum(_spacing(weight + update, dtype), _spacing(update, dtype))
    far = rounded(moved(near) + jnp.sign(short) * 1.125 * gap, dtype)
    step = jnp.where(uniform * jnp.abs(moved(far) - moved(near)) < jnp.abs(short), far, near)
    step = jnp.where(jnp.isfinite(weight), step, update)
    return jnp.where(update == 0, -0.0, step).astype(dtype)


@_stochastic.defjvp
def _stochastic_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    step = _stochastic(*primals)
    return step, tangents[0].astype(step.dtype)


@jax.jit
def stochastic(update: jax.Array, param: jax.Array, seeds: jax.Array) -> jax.Array:
    """An update that lands on a neighbour of `param + update`, and on average exactly there."""
    return _stochastic(update, param, _uniform(seeds, param.shape))
