"""The values of a narrow dtype, in float32 arithmetic.

XLA may skip the rounding in a cast to half precision and back, so every rounding here is spelled
out in float32, where the compiler must keep it.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx_safe._base.dtypes import FLOAT32, Dtype

_EXPONENT_BITS = np.uint32(0x7F800000)


def rounded(x: jax.Array, dtype: Dtype) -> jax.Array:
    """The nearest value of `dtype`, ties to even, as float32. It does not overflow."""
    info = jnp.finfo(dtype)
    normal = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=info.nmant)
    if info.minexp == jnp.finfo(FLOAT32).minexp:
        return normal
    unit = float(info.smallest_subnormal)
    return jnp.where(jnp.abs(x) < float(info.tiny), jnp.round(x * (1 / unit)) * unit, normal)


def as_float32(param: jax.Array) -> jax.Array:
    """`param` in float32. If it is a sum from earlier in the same `jit`, it may be unrounded."""
    return lax.reduce_precision(param.astype(FLOAT32), 8, jnp.finfo(param.dtype).nmant)


def spacing(x: jax.Array, dtype: Dtype) -> jax.Array:
    """The distance between the two values of `dtype` around `x`."""
    info = jnp.finfo(dtype)
    power_of_two = (x.view(jnp.uint32) & _EXPONENT_BITS).view(FLOAT32)
    return jnp.maximum(power_of_two, float(info.tiny)) * float(info.eps)


def nearest_step(weight: jax.Array, wanted: jax.Array, dtype: Dtype) -> jax.Array:
    """The update in `dtype` that takes `weight` nearest to `weight + wanted`."""
    return rounded(rounded(weight + wanted, dtype) - weight, dtype)
