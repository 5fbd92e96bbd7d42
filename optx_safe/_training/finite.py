"""Telling whether a step would write something that is not finite."""

import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from optx_safe._base.dtypes import is_half, is_trainable
from optx_safe._base.trees import Shape
from optx_safe._numerics import codes

# An array of weights or of state, with its header if it holds codes.
Stored = tuple[jax.Array, jax.Array | None]


def _is_finite(stored: Stored) -> jax.Array:
    array, header = stored
    if header is not None:
        return codes.is_finite(array, header)
    if is_half(array.dtype):  # XLA may not have rounded it yet, and so not have overflowed.
        return jnp.abs(array) <= float(jnp.finfo(array.dtype).max)
    return jnp.isfinite(array) if is_trainable(array.dtype) else jnp.asarray(True)


def _stays_finite(old: Stored, new: Stored) -> jax.Array:
    """What was not finite before, such as a mask of minus infinity, may stay so."""
    return _is_finite(new) | ~_is_finite(old)


@jax.jit
def all_stay_finite(pairs: Sequence[tuple[Stored, Stored]]) -> jax.Array:
    """Arrays of one shape share a reduction, and so one pass over the update."""
    by_shape: dict[Shape, jax.Array] = {}
    for flags in itertools.starmap(_stays_finite, pairs):
        by_shape[flags.shape] = by_shape[flags.shape] & flags if flags.shape in by_shape else flags
    return functools.reduce(jnp.logical_and, map(jnp.all, by_shape.values()), jnp.asarray(True))
