"""What each axis of an array is made of, so that transposes and reshapes only regroup it.

```text
scores[b, k, g, t, s]   ((b,), (k,), (g,), (t,), (s,))
.reshape(b, k * g, ...) ((b,), (k, g), (t,), (s,))
```
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from optx_safe._base.trees import Shape


@dataclasses.dataclass(eq=False)
class Factor:
    """An axis of a product. A reshape may split it later, which every layout then sees."""

    size: int
    parts: tuple["Factor", ...] = ()


Group = tuple[Factor, ...]  # One axis, from its outer factor to its inner. It is empty for size 1.
Layout = tuple[Group, ...]


def new_group(size: int) -> Group:
    return (Factor(size),) if size != 1 else ()


def factors(groups: Iterable[Group]) -> Group:
    """The finest ones, in order."""
    found: list[Factor] = []
    for group in groups:
        for factor in group:
            found += factors([factor.parts]) if factor.parts else [factor]
    return tuple(found)


def size_of(group: Group) -> int:
    return math.prod(factor.size for factor in group)


def after_a_reshape(layout: Layout, shape: Shape) -> Layout | None:
    """`None` if an axis would end in the middle of a factor, as from (2, 3) to (3, 2)."""
    waiting, found = list(factors(layout)), []
    for size in shape:
        group = []
        while size > 1:
            factor = waiting.pop(0)
            if size % factor.size:
                if factor.size % size:
                    return None
                factor.parts = Factor(size), Factor(factor.size // size)
                waiting[:0] = factor.parts
                continue
            group.append(factor)
            size //= factor.size
        found.append(tuple(group))
    return tuple(found)


def arranged(array: jax.Array, layout: Layout, target: Layout) -> jax.Array:
    """It is repeated along each factor that only the `target` has."""
    own, wanted = factors(layout), factors(target)
    array = _regrouped(array, [factor.size for factor in own])
    array = array.transpose([own.index(factor) for factor in wanted if factor in own])
    if len(own) < len(wanted):
        places = [i for i, factor in enumerate(wanted) if factor in own]
        array = lax.broadcast_in_dim(array, [factor.size for factor in wanted], places)
    return _regrouped(array, [*map(size_of, target)])


def _regrouped(array: jax.Array, shape: Sequence[int]) -> jax.Array:
    """An explicit mesh follows a reshape only if axes of size 1 come and go by themselves."""
    array = jnp.squeeze(array).reshape([size for size in shape if size != 1])
    return jnp.expand_dims(array, [axis for axis, size in enumerate(shape) if size == 1])
