"""Gathering a weighted sum of gradients, as `accumulate` and `accumulator` share it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optx_safe._base import hyperparams as hyper
from optx_safe._base.dtypes import INT32, Dtype
from optx_safe._contract.step import Leaves
from optx_safe._numerics.kernels import leaf_kernel

REDUCTIONS = ("mean", "sum")
# A private extra argument of `accumulate`. If it is false, the call changes nothing but may flush.
COUNTS = "_optx_safe_counts"


class Entry(NamedTuple):
    """How one gradient enters the window."""

    weight: jax.Array  # 0 for a stale gradient.
    fresh: jax.Array


def check_weight(who: str, weight: Any) -> None:
    hyper.check_number(who, "weight", weight, hyper.NON_NEGATIVE, kinds="biufV")


def entry(who: str, weight: Any, local_step: Any, oldest_step: jax.Array, dtype: Dtype) -> Entry:
    """Checks the arguments of one call. A `local_step` below `oldest_step` is stale."""
    check_weight(who, weight)
    weight = jnp.asarray(weight, dtype)
    if local_step is None:
        return Entry(weight, jnp.asarray(True))
    hyper.check_integer(who, "local_step", local_step, 0)
    fresh = jnp.asarray(local_step, INT32) >= oldest_step
    return Entry(jnp.where(fresh, weight, 0), fresh)


def count_if(condition: jax.Array, count: jax.Array) -> jax.Array:
    return jnp.where(condition, optax.safe_increment(count), count)


def divisor(reduction: str, total_weight: jax.Array) -> jax.Array:
    """What turns the weighted sum into the result. With no weight the sum is 0, and stays so."""
    return jnp.where((total_weight != 0) & (reduction == "mean"), total_weight, 1)


def gather(
    sums: Leaves, grads: Leaves, weight: jax.Array, first: Any, divide_by: jax.Array | None = None
) -> Leaves:
    """Adds `weight * grads` to `sums`, which are discarded if this is the `first` entry."""
    scalars = (weight, first, divide_by)
    return [
        None if total is None else _gather_leaf(scalars, total, grad).astype(total.dtype)
        for total, grad in zip(sums, grads, strict=True)
    ]


def divided(sums: Leaves, divide_by: jax.Array) -> Leaves:
    return [None if total is None else _divide_leaf(divide_by, total) for total in sums]


@leaf_kernel
def _gather_leaf(
    scalars: tuple[jax.Array, jax.Array, jax.Array | None], total: jax.Array, grad: jax.Array | None
) -> jax.Array:
    weight, first, divide_by = scalars
    # Selects, not products with 0, so that a NaN is dropped.
    total = jnp.where(first, 0, total)
    if grad is not None:
        total += jnp.where(weight == 0, -0.0, weight * grad)
    return total if divide_by is None else total / divide_by


@leaf_kernel
def _divide_leaf(divide_by: jax.Array, total: jax.Array) -> jax.Array:
    return total / divide_by
