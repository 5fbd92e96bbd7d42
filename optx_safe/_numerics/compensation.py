"""Carrying what rounding leaves out of a weight over to its next update.

```text
wanted   = residual + update
step     = what takes the weight nearest to weight + wanted
residual = wanted - what that step really moved
```

A residual is never more than half of its weight's last place. So a larger one must belong to a
weight that the user has since replaced, and is dropped.

XLA's CPU backend makes one pass for each result, and computes in each pass all that it needs. Each
workaround here says what XLA would otherwise do. `test_memory.py` shows when one may go.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optx_safe._base.dtypes import FLOAT32, Dtype
from optx_safe._ir.outline import kernel
from optx_safe._numerics import devices, noise
from optx_safe._numerics.leaf_order import never
from optx_safe._numerics.rounding import (
    as_float32,
    in_last_places,
    limited,
    narrowed,
    nearest_integer,
    nearest_step,
    rounded,
    spacing,
)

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


def _count_unit(stored: Dtype) -> float:
    """An integer residual counts this fraction of its weight's last place."""
    return 2.0 ** -jnp.iinfo(stored).bits


def _carried(weight: jax.Array, residual: jax.Array, dtype: Dtype, sign: float = 1) -> jax.Array:
    if residual.dtype.kind == "i":
        return residual.astype(FLOAT32) * spacing(weight, dtype, sign * _count_unit(residual.dtype))
    value = _without_last_bit(residual).astype(FLOAT32) * (sign / _scale(residual.dtype))
    return jnp.where(jnp.abs(value) <= spacing(weight, dtype, 0.5), value, 0)


def _stored(left: jax.Array, weight: jax.Array, dtype: Dtype, stored: Dtype) -> jax.Array:
    """`left` as the residual of `weight`. It is too large only if the update was too coarse."""
    finite = jnp.isfinite(left)
    if stored.kind == "i":
        counts = in_last_places(left, weight, dtype) * (1 / _count_unit(stored))
        return jnp.where(finite, nearest_integer(counts, stored), 0)
    left = limited(left, spacing(weight, dtype, 0.5))
    if stored != FLOAT32:
        info = jnp.finfo(stored)
        left = lax.reduce_precision(left * _scale(stored), 8, info.nmant - 1)
        left = jnp.clip(left, -float(info.max), float(info.max)).astype(stored)
    return jnp.where(finite, _without_last_bit(left), 0)


@jax.jit
@kernel
def true_weight(param: jax.Array, residual: jax.Array) -> jax.Array:
    """`param` plus its residual, in float32."""
    param, residual = devices.sharded_alike(param, lax.stop_gradient(residual))
    weight = as_float32(param)
    # Spelled differently from the same sum in `_compensated`, or XLA would store it for the two.
    return weight - _carried(lax.stop_gradient(weight), residual, param.dtype, sign=-1)


@functools.partial(jax.jit, static_argnames="dtype")
def split(wide: jax.Array, like: jax.Array, dtype: Dtype) -> tuple[jax.Array, jax.Array]:
    """The inverse of `true_weight`, with a residual of the dtype and sharding of `like`."""
    wide = wide.astype(FLOAT32)
    weight = rounded(wide, dtype)
    if like.dtype.kind == "i":  # Counts reach minus one half but not plus, so ties go up.
        is_a_tie = wide - weight == spacing(weight, dtype) / 2
        weight = rounded(wide + jnp.where(is_a_tie, wide - weight, 0), dtype)
    residual = _stored(wide - weight, weight, dtype, like.dtype)
    return weight.astype(dtype), devices.resharded_like(residual, like)


@jax.custom_jvp
def _compensated(
    update: jax.Array,
    param: jax.Array,
    residual: jax.Array,
    uniform: jax.Array | None,
    waiting: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    dtype, weight = param.dtype, as_float32(param)
    wanted = _wanted(update, weight, residual, uniform, waiting, dtype)
    is_idle = (_bits(wanted) & 1) == 1
    aim = wanted if uniform is None else _aim_for_counts(wanted, weight, residual.dtype, dtype)
    step = jnp.where(jnp.isfinite(weight), nearest_step(weight, aim, dtype), wanted)

    def residual_after(step: jax.Array) -> jax.Array:
        landed = rounded(weight + step, dtype)
        return _stored(wanted - (landed - weight), landed, dtype, residual.dtype)

    if dtype.itemsize != 2:  # Narrower dtypes may lack a minus zero, or fill only part of a byte.
        step = jnp.where(is_idle, -0.0, step)
        return step.astype(dtype), residual_after(step)

    # XLA would keep a half-precision step in float32. As bits, it stays two bytes wide.
    minus_zero = _bits(jnp.array(-0.0, dtype))
    step_bits = jnp.where(is_idle, minus_zero, _bits(narrowed(step, dtype)))
    # `apply_updates` widens the step too, and XLA would store that once for the two of us.
    # Negated twice, it is another expression.
    new = residual_after(-as_float32((step_bits ^ minus_zero).view(dtype)))
    # XLA would write the new weight first, and so copy the old one for the residual's pass.
    # A step that seems to depend on the residual has to wait for it.
    return jnp.where(never(new), minus_zero, step_bits).view(dtype), new


def _wanted(
    update: jax.Array,
    weight: jax.Array,
    residual: jax.Array,
    uniform: jax.Array | None,
    waiting: jax.Array | None,
    dtype: Dtype,
) -> jax.Array:
    """The residual plus the update. Its last bit says that the update is zero."""
    wanted, is_idle = _carried(weight, residual, dtype) + update, update == 0
    if uniform is not None:  # Dither keeps updates below one count from stalling.
        dither = (uniform - 0.5) * _count_unit(residual.dtype) * spacing(weight, dtype)
        wanted += jnp.where(is_idle, 0, dither)
    # XLA would run the whole optimizer again in each later pass. It stores a select that has two
    # users, here in the buffer of a float32 residual, and the flag spares those passes the update.
    return _with_flag(wanted, is_idle if waiting is None else is_idle | waiting)


def _aim_for_counts(wanted: jax.Array, weight: jax.Array, counts: Dtype, dtype: Dtype) -> jax.Array:
    """The weight must move on where the counts end, half a count short of the tie."""
    # One more place of float32 keeps the sum from rounding back to the tie.
    beyond = jnp.copysign(2.0 ** (jnp.finfo(dtype).nmant - 23), wanted)
    return wanted + (_count_unit(counts) / 2 + beyond) * spacing(weight, dtype)


@_compensated.defjvp
def _compensated_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    step, residual = _compensated(*primals)
    unchanging = jax.custom_derivatives.zero_from_primal(residual)
    return (step, residual), (tangents[0].astype(step.dtype), unchanging)


@jax.jit
@kernel
def compensated(
    update: jax.Array,
    param: jax.Array,
    residual: jax.Array,
    seeds: noise.Seeds | None,
    waiting: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    """The update to emit, and the next residual. Only an integer one needs `seeds`."""
    uniform = None if seeds is None else noise.as_uniform(noise.dither(seeds.pair(), param.shape))
    step, new = _compensated(*devices.sharded_alike(update, param, residual), uniform, waiting)
    return step, devices.resharded_like(new, residual)
