"""Norms that do not overflow. They are inf or NaN only if some element is."""

import jax
import jax.numpy as jnp
from jax import lax

from optx_safe._base.dtypes import FLOAT32, widened
from optx_safe._base.trees import Tree
from optx_safe._ir.outline import unseen
from optx_safe._numerics import devices

# Exact scales. With the second, the square of the largest float32 can be summed 2**60 times.
_SCALES = (1.0, 2.0**-96)
_LARGEST = float(jnp.finfo(FLOAT32).max)


@unseen
def _squares(array: jax.Array) -> jax.Array:
    array = devices.reduced(jnp.asarray(array))
    size = jnp.abs(array.astype(widened(array.dtype)))
    # The maximum keeps XLA from squaring first and scaling afterwards.
    squares = tuple(jnp.maximum(size * scale, 0) ** 2 for scale in _SCALES)
    if array.ndim and devices.on_one_device(array):
        # For a plain sum, the CPU stores a widened gradient. A sum of pairs fuses with the cast.
        zeros, last = (jnp.zeros((), size.dtype),) * 2, array.ndim - 1
        squares = lax.reduce(squares, zeros, lambda a, b: tuple(map(lax.add, a, b)), [last])
    return jnp.stack([square.sum().astype(FLOAT32) for square in squares])


def sums_of_squares(tree: Tree) -> jax.Array:
    """Two sums over all leaves, at two scales. Those of several devices can be added."""
    return sum(map(_squares, jax.tree.leaves(lax.stop_gradient(tree))), jnp.zeros(2, FLOAT32))


def norm_from(sums: jax.Array) -> jax.Array:
    plain, scaled = jnp.sqrt(sums)
    large = jnp.where(jnp.isfinite(scaled), jnp.minimum(scaled / _SCALES[1], _LARGEST), scaled)
    return jnp.where(jnp.isfinite(plain), plain, large)
