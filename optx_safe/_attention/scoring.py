"""What a model does to the products of queries and keys before its softmax, element by element."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optx_safe._attention.layouts import Layout
from optx_safe._base.dtypes import Dtype
from optx_safe._ir.program import Var

# A score that is this far below another has no weight. It is just above -10,000 in bfloat16.
MASKED = -9000.0
DTYPES = jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64  # A cast to any other is on purpose.
CAST = "convert_element_type"
FUNCTIONS: dict[str, Callable[..., jax.Array]] = {
    CAST: lambda scores: scores,
    "neg": jnp.negative,
    "mul": jnp.multiply,
    "div": jnp.divide,
    "add": jnp.add,
    "sub": jnp.subtract,
    "where": lambda scores, flags, fill: jnp.where(flags, scores, fill),
    "unless": lambda scores, flags, fill: jnp.where(flags, fill, scores),
    "tanh": jnp.tanh,
    "max": jnp.maximum,
    "min": jnp.minimum,
}


class Change(NamedTuple):
    name: str  # Of one of the `FUNCTIONS`, whose first argument is the scores.
    operands: tuple[Var, ...]  # The other arguments: factors, biases, masks and fills.
    dtype: Dtype  # Of the result.
    layout: Layout = ()  # Of the scores at that point. The operands broadcast against it.

    @property
    def selects(self) -> bool:
        return self.name in ("where", "unless")

    @property
    def adds(self) -> bool:
        return self.name in ("add", "sub")

    @property
    def scales(self) -> bool:
        return self.name in ("neg", "mul", "div")


def without_casts(changes: Iterable[Change]) -> list[Change]:
    return [change for change in changes if change.name != CAST]


def operands_of(changes: Iterable[Change]) -> list[Var]:
    return [var for change in changes for var in change.operands]


def changed(scores: jax.Array, changes: Iterable[Change], operands: Sequence[Any]) -> jax.Array:
    """`operands` has a value for each of `operands_of(changes)`."""
    values = iter(operands)
    for change in changes:
        own = [next(values) for _ in change.operands]
        scores = FUNCTIONS[change.name](scores, *own).astype(change.dtype)
    return scores


def offsets(changes: Sequence[Change], operands: Sequence[Any]) -> jax.Array:
    """The scores that products of zero would get. They show what is masked, however it is spelt."""
    zero = jnp.zeros((1,) * 5, changes[0].dtype)
    return changed(zero, changes, operands)
