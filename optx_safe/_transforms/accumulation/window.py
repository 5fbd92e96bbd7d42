"""A weighted sum of gradients, as a pure value."""

from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp

from optx_safe._base import hyperparams as hyper
from optx_safe._base.dtypes import INT32, Dtype
from optx_safe._base.keywords import checked_flag, checked_weight
from optx_safe._base.rows import is_rows
from optx_safe._base.trees import Leaves
from optx_safe._numerics import marks, rows
from optx_safe._numerics.kernels import leaf_kernel

Reduction = Literal["mean", "sum"]
REDUCTIONS = get_args(Reduction)


class Entry(NamedTuple):
    """How one gradient enters a window. A discarded one is neither fresh nor stale."""

    weight: jax.Array  # 0 unless it is fresh.
    fresh: jax.Array
    stale: jax.Array


def entry(
    who: str, dtype: Dtype, weight: Any, local_step: Any, oldest_step: Any, discard: Any = False
) -> Entry:
    """Checks the keywords of one call. A `local_step` below `oldest_step` is stale."""
    weight = checked_weight(who, weight, dtype)
    counts, late = ~checked_flag(who, "discard", discard), jnp.asarray(False)
    if local_step is not None:
        hyper.check_integer(who, "local_step", local_step, 0)
        late = jnp.asarray(local_step, INT32) < oldest_step
    return Entry(jnp.where(counts & ~late, weight, 0), counts & ~late, counts & late)


class WeightedSum(NamedTuple):
    sums: Leaves
    weight: jax.Array

    def add(
        self, grads: Leaves, new: Entry, restart: Any = False, divide_by: Any = None
    ) -> "WeightedSum":
        """Adds the weighted `grads`. For arrays, the same pass can clear and divide the sums."""
        scalars = (new, restart, divide_by)

        def added(total: Any, grad: Any) -> Any:
            if not is_rows(grad):
                return (
                    None if total is None else _add_leaf(scalars, total, grad).astype(total.dtype)
                )
            indices, values = rows.merged(grad, len(total))
            return rows.scatter(total, indices, added(rows.gather(total, indices), values))

        sums = [*map(added, self.sums, grads)]
        return WeightedSum(sums, self.weight + new.weight)

    def emptied(self) -> "WeightedSum":
        nothing = jnp.zeros_like(self.weight)
        new = Entry(nothing, jnp.asarray(False), jnp.asarray(False))
        return self.add([None] * len(self.sums), new, restart=True)._replace(weight=nothing)

    def reduced(self, reduction: Reduction) -> Leaves:
        by = divisor(reduction, self.weight)
        return [None if total is None else _divide_leaf(by, total) for total in self.sums]


def divisor(reduction: Reduction, weight: jax.Array) -> jax.Array:
    """What turns the weighted sum into the result. With no weight the sum is 0, and stays so."""
    return jnp.where((weight != 0) & (reduction == "mean"), weight, 1)


@leaf_kernel
def _add_leaf(
    scalars: tuple[Entry, jax.Array, jax.Array | None], total: jax.Array, grad: jax.Array | None
) -> jax.Array:
    new, restart, divide_by = scalars
    # Selects, not products with 0, so that a NaN is dropped. Adding -0 changes no bit.
    # Any gradient that counts takes the mark of an empty sum away.
    total = marks.unmarked(jnp.where(restart, 0, total), new.fresh)
    if grad is not None:
        total += jnp.where(new.weight == 0, -0.0, new.weight * grad)
    return total if divide_by is None else total / divide_by


@leaf_kernel
def _divide_leaf(divide_by: jax.Array, total: jax.Array) -> jax.Array:
    return total / divide_by
