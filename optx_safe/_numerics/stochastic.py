"""Rounding an update up or down at random, so that it is exact on average."""

from typing import Any

import jax
import jax.numpy as jnp

from optx_safe._ir.outline import kernel
from optx_safe._numerics import devices, noise
from optx_safe._numerics.rounding import as_float32, narrowed, nearest_step, rounded, spacing


def _larger(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.where(jnp.abs(a) > jnp.abs(b), a, b)


@jax.custom_jvp
def _stochastic(update: jax.Array, param: jax.Array, uniform: jax.Array) -> jax.Array:
    dtype = param.dtype
    weight = as_float32(param)

    def moved(step: jax.Array) -> jax.Array:
        return rounded(weight + step, dtype) - weight

    near = nearest_step(weight, update, dtype)
    short = update - moved(near)
    # Only an update in `dtype` can be emitted, so the next place to land may be as far away as
    # the update's own spacing. The extra eighth keeps a tie from rounding back.
    gap = spacing(_larger(weight + update, update), dtype, 1.125)
    far = rounded(moved(near) + jnp.copysign(gap, short), dtype)
    in_range = jnp.abs(weight + moved(far)) <= float(jnp.finfo(dtype).max)
    goes_far = uniform * jnp.abs(moved(far) - moved(near)) < jnp.abs(short)
    step = jnp.where(goes_far & in_range, far, near)
    step = jnp.where(jnp.isfinite(weight), step, update)
    return narrowed(jnp.where(update == 0, -0.0, step), dtype)


@_stochastic.defjvp
def _stochastic_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    step = _stochastic(*primals)
    return step, tangents[0].astype(step.dtype)


@jax.jit
@kernel
def stochastic(update: jax.Array, param: jax.Array, seeds: noise.Seeds) -> jax.Array:
    """An update that lands on a neighbour of `param + update`, and on average exactly there."""
    update, param = devices.sharded_alike(update, param)
    return _stochastic(update, param, noise.uniform(seeds.pair(), param.shape))
