"""Random numbers that fuse into a kernel, and do not depend on sharding or on JAX's settings."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx_safe._base.dtypes import FLOAT32, dtype_of, is_key, shape_of
from optx_safe._base.trees import Shape
from optx_safe._numerics.kernels import apart_on_gpu

_KEY_IMPL = "threefry2x32"
_GOLDEN_RATIO = np.uint32(0x9E3779B9)  # Its fractional part, times 2**32.


class Seeds(NamedTuple):
    """One leaf's row of a table of seeds.

    The row's number is an array, and so no part of any program, which like leaves can then share.
    """

    table: jax.Array
    row: Any

    @classmethod
    def of(cls, table: jax.Array, leaf: int) -> "Seeds":
        return cls(table, np.array([leaf], np.uint32))

    def pair(self) -> jax.Array:
        return apart_on_gpu(self.table[apart_on_gpu(self.row)[0]])


def _random_bits(key: jax.Array, shape: Shape) -> jax.Array:
    with jax.threefry_partitionable(True):  # A saved key must mean the same under either setting.
        return jax.random.bits(key, shape, jnp.uint32)


def key_data(key: Any) -> jax.Array:
    """Raw data from a key or a seed. Typed keys do not pass through every checkpoint library."""
    if not is_key(dtype_of(key)) and not shape_of(key):
        key = jax.random.key(0 if key is None else key, impl=_KEY_IMPL)
    elif not is_key(dtype_of(key)):
        key = jax.random.wrap_key_data(key)
    return _random_bits(key, (2,))


def draw(data: Any, leaves: int) -> tuple[jax.Array, list[Seeds]]:
    """The next key, and two seeds for each leaf."""
    key = jax.random.wrap_key_data(jnp.asarray(data), impl=_KEY_IMPL)
    bits = _random_bits(key, (leaves + 1, 2))
    return bits[0], [Seeds.of(bits, i + 1) for i in range(leaves)]


def _mix(x: jax.Array) -> jax.Array:
    """The 32-bit finaliser of MurmurHash3."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _positions(shape: Shape) -> jax.Array:
    index = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape):
        index = index * jnp.asarray(size, jnp.uint32) + lax.broadcasted_iota(
            jnp.uint32, shape, axis
        )
    return index


def uniform(seeds: jax.Array, shape: Shape) -> jax.Array:
    """Numbers in [0, 1) hashed from each position. `jax.random` does not fuse on the CPU."""
    return as_uniform(_mix(_mix(_positions(shape) + seeds[0]) ^ seeds[1]))


def as_uniform(bits: jax.Array) -> jax.Array:
    return (bits >> 8).astype(jnp.int32).astype(FLOAT32) * 2.0**-24


def dither_table(seed: jax.Array, leaves: int, step: jax.Array) -> jax.Array:
    """For each leaf, an odd stride that is fixed, and a start that moves with the step."""
    stride = _mix(seed + jnp.arange(1, leaves + 1, dtype=jnp.uint32)) | 1
    return jnp.stack([stride, stride + step * _GOLDEN_RATIO], 1)


def dither(seeds: jax.Array, shape: Shape) -> jax.Array:
    """32 bits for each position. Over the steps they spread evenly, as random ones do not.

    Steps of the golden ratio fill the unit interval with the least clumping, so the rounding errors
    of a slow average cancel sooner than a random walk's.
    """
    spread = _positions(shape) * seeds[0]
    return spread * (spread | 1) + seeds[1]
