"""Reading one layer of stacked arrays, and writing it back in place."""

import jax
import jax.numpy as jnp
from jax import lax

from optx_safe._base.trees import Tree
from optx_safe._numerics import devices


class Stacked:
    """Says how a loop is to carry a tree of stacked arrays."""

    def __init__(self, tree: Tree) -> None:
        self._dtypes = jax.tree.map(lambda leaf: leaf.dtype, tree)
        self.carried = jax.tree.map(_as_carried, tree)

    def read(self, carried: Tree, layer: jax.Array) -> Tree:
        """Each leaf keeps a leading axis of 1, so that a mask that looks at `ndim` still agrees."""
        slices = jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, layer, 1), carried)
        return self.restored(slices)

    def written(self, carried: Tree, layer: jax.Array, slices: Tree) -> Tree:
        def write(leaf: jax.Array, new: jax.Array | None) -> jax.Array:
            if new is None:
                return leaf
            return lax.dynamic_update_slice_in_dim(
                leaf, devices.resharded_like(new, leaf), layer, 0
            )

        slices = jax.tree.map(_as_carried, slices)
        return jax.tree.map(write, carried, slices)

    def restored(self, carried: Tree) -> Tree:
        return jax.tree.map(
            lambda x, dtype: x if x.dtype == dtype else x.view(dtype), carried, self._dtypes
        )


def _as_carried(leaf: jax.Array) -> jax.Array:
    # These CPU compilers widen a whole bfloat16 stack to slice it. A copy as integers is smaller.
    widens = jax.__version_info__ < (0, 11) and jax.default_backend() == "cpu"
    return leaf.view(jnp.uint16) if widens and leaf.dtype == jnp.bfloat16 else leaf
