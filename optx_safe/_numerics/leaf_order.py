"""Making large leaves take turns on the CPU.

Left alone, XLA makes the first pass over every leaf, then the second. Leaf by leaf, the later
passes find their data in the cache, and all leaves share one temporary.
"""

import jax
import jax.numpy as jnp
from jax import lax

from optx_safe._base.dtypes import is_traced
from optx_safe._ir.tracing import always_false
from optx_safe._numerics.devices import on_one_device

_WORTH_WAITING = 2**16  # Weights in a leaf.


class LeafOrder:
    """Its flags are all false, but XLA cannot know that until what they wait for is done."""

    def __init__(self) -> None:
        self._last: jax.Array | None = None

    def wait(self, leaf: jax.Array) -> jax.Array | None:
        """A flag for the kernel of `leaf` to read, which waits for the last turn."""
        return _after(self._last) if self._last is not None and _takes_turns(leaf) else None

    def hold(self, value: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        """`value`, stored when its turn has come, and a flag that waits for it."""
        if not _takes_turns(value):
            return value, None
        value = _held(value, self.wait(value))
        return value, _after(value)

    def done(self, result: jax.Array) -> None:
        if _takes_turns(result):
            self._last = result


def never(x: jax.Array) -> jax.Array:
    """False, but XLA does not see that, and so waits for `x`."""
    return (x < 1) & (x > 1)


def _takes_turns(leaf: jax.Array) -> bool:
    # Waiting reads one element of another leaf, which across devices would be communication.
    large = isinstance(leaf.size, int) and leaf.size >= _WORTH_WAITING  # Not if it is symbolic.
    return large and is_traced(leaf) and on_one_device(leaf)


@always_false
def _after(result: jax.Array) -> jax.Array:
    # To read one element, XLA would compute it a second time from the inputs. It cannot do that
    # for a loop, even one that never runs.
    def on_cpu(result: jax.Array) -> jax.Array:
        def goes_on(i: jax.Array) -> jax.Array:
            return never(jnp.real(result[(i,) * result.ndim]))

        return lax.while_loop(goes_on, lambda i: i + 1, jnp.int32(0)) > 0

    result = lax.stop_gradient(result)
    return lax.platform_dependent(result, cpu=on_cpu, default=lambda _: jnp.asarray(False))


@jax.jit
def _held(value: jax.Array, waiting: jax.Array | None) -> jax.Array:
    # XLA repeats an operation on a single array in each of its users. This select has two.
    def on_cpu(value: jax.Array) -> jax.Array:
        return jnp.where(never(value) if waiting is None else (value < 0) & waiting, 0, value)

    return lax.platform_dependent(value, cpu=on_cpu, default=lambda same: same)
