"""The values of a narrow dtype, in float32 arithmetic.

XLA may skip the rounding in a cast to half precision and back, so every rounding here is spelled
out in float32, where the compiler must keep it.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx_safe._base.dtypes import FLOAT32, Dtype

_EXPONENT_BITS = np.int32(0x7F800000)
_LARGEST_POWER = np.int32(0x7F000000)


def rounded(x: jax.Array, dtype: Dtype) -> jax.Array:
    """The nearest value of `dtype`, ties to even, as float32. It does not overflow."""
    info = jnp.finfo(dtype)
    normal = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=info.nmant)
    if info.minexp == jnp.finfo(FLOAT32).minexp:
        return normal
    unit = float(info.smallest_subnormal)
    return jnp.where(jnp.abs(x) < float(info.tiny), jnp.round(x * (1 / unit)) * unit, normal)


@jax.custom_jvp
def as_float32(param: jax.Array) -> jax.Array:
    """`param` in float32. If it is a sum from earlier in the same `jit`, it may be unrounded."""
    if param.dtype == jnp.bfloat16:  # The upper half of a float32.
        return (param.view(jnp.uint16).astype(jnp.uint32) << 16).view(FLOAT32)
    return lax.reduce_precision(param.astype(FLOAT32), 8, jnp.finfo(param.dtype).nmant)


as_float32.defjvps(lambda tangent, _, __: tangent.astype(FLOAT32))


@jax.custom_jvp
def as_stored(param: jax.Array) -> jax.Array:
    """`as_float32`, which at some cost also rounds what is subnormal in the narrow dtype."""
    return rounded(as_float32(param), param.dtype)


as_stored.defjvps(lambda tangent, _, __: tangent.astype(FLOAT32))


def narrowed(x: jax.Array, dtype: Dtype) -> jax.Array:
    """`x.astype(dtype)` for an `x` that is rounded already, or not finite."""
    if dtype == jnp.bfloat16:
        return (x.view(jnp.uint32) >> 16).astype(jnp.uint16).view(dtype)
    return x.astype(dtype)


def _binade(x: jax.Array, dtype: Dtype) -> jax.Array:
    """The bits of the power of two at or below `abs(x)`, kept finite and normal in `dtype`.

    Integers are clipped in one operation each way. Floats take several, to pass a NaN on.
    """
    info = jnp.finfo(dtype)
    lowest, highest = np.array([info.tiny, info.max], FLOAT32).view(np.int32) & _EXPONENT_BITS
    return jnp.clip(x.view(jnp.int32) & _EXPONENT_BITS, lowest, highest)


def spacing(x: jax.Array, dtype: Dtype, times: float = 1) -> jax.Array:
    """The distance between the two values of `dtype` around `x`: its last place."""
    return _binade(x, dtype).view(FLOAT32) * (float(jnp.finfo(dtype).eps) * times)


def in_last_places(x: jax.Array, weight: jax.Array, dtype: Dtype) -> jax.Array:
    """`x / spacing(weight)`. Negating the exponent inverts a power of two without a division."""
    inverse = (_LARGEST_POWER - _binade(weight, dtype)).view(FLOAT32)
    return x * inverse * (1 / float(jnp.finfo(dtype).eps))


def limited(x: jax.Array, limit: jax.Array) -> jax.Array:
    """`clip(x, -limit, limit)` for a finite `x`."""
    bits = x.view(jnp.int32)
    magnitude = bits & np.int32(0x7FFFFFFF)
    return (jnp.minimum(magnitude, limit.view(jnp.int32)) | bits ^ magnitude).view(FLOAT32)


def nearest_integer(x: jax.Array, dtype: Dtype) -> jax.Array:
    """`x` rounded and clipped to `dtype`. Adding 1.5 * 2**23 leaves it in a float's last bits."""
    shift, limits = np.float32(1.5 * 2**23), jnp.iinfo(dtype)
    zero = int(shift.view(np.int32))
    return (
        jnp.clip((x + shift).view(jnp.int32), zero + limits.min, zero + limits.max) - zero
    ).astype(dtype)


def nearest_step(weight: jax.Array, wanted: jax.Array, dtype: Dtype) -> jax.Array:
    """The update in `dtype` that takes `weight` nearest to `weight + wanted`."""
    return rounded(rounded(weight + wanted, dtype) - weight, dtype)
