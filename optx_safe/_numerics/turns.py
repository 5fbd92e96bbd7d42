"""Making large leaves take turns on the CPU.

Left alone, XLA makes the first pass over every leaf, then the second. Leaf by leaf, the later
passes find their data in the cache, and all leaves share one temporary.
"""

import jax
import jax.numpy as jnp
from jax import lax

from optx_safe._base.dtypes import is_traced
from optx_safe._numerics.devices import mesh_of

_WORTH_WAITING = 2**16  # Weights in a leaf.


class Turns:
    def __init__(self) -> None:
        self._last: jax.Array | None = None

    def wait(self, leaf: jax.Array) -> jax.Array | None:
        """A flag for the kernel of `leaf` to read: false, but only known after the last turn."""
        return _never(self._last) if self._last is not None and _takes_turns(leaf) else None

    def done(self, result: jax.Array) -> None:
        if _takes_turns(result):
            self._last = result


def _takes_turns(leaf: jax.Array) -> bool:
    # Waiting reads one element of another leaf, which on a mesh would be communication.
    large = isinstance(leaf.size, int) and leaf.size >= _WORTH_WAITING  # Not if it is symbolic.
    return large and is_traced(leaf) and mesh_of(leaf).empty


@jax.jit
def _never(result: jax.Array) -> jax.Array:
    def on_cpu(result: jax.Array) -> jax.Array:
        first = jnp.real(result[(0,) * result.ndim])
        return (first < 0) & (first > 0)  # False, but XLA does not see that.

    return lax.platform_dependent(result, cpu=on_cpu, default=lambda _: jnp.asarray(False))
