"""Minus zero as the mark of a sum or a momentum that has had no gradient yet.

It adds like zero, and needs no room in the state, whose structure is fixed.
"""

import jax
import jax.numpy as jnp

from optx_safe._base.trees import Tree


def marked(zeros: Tree) -> Tree:
    return jax.tree.map(jnp.negative, zeros)


def is_marked(x: jax.Array) -> jax.Array:
    return (x == 0) & jnp.signbit(jnp.real(x))


def unmarked(x: jax.Array, when: jax.Array) -> jax.Array:
    """`x` with plus zero for minus zero. `when` must be traced, or XLA drops the addition."""
    return x + jnp.where(when, 0.0, -0.0).astype(x.dtype)
