"""A gradient accumulator that is not tied to an optimizer."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from optx_safe._base import hyperparams as hyper
from optx_safe._base.by_value import by_value, describe
from optx_safe._base.dtypes import (
    INT32,
    cast,
    dtype_of,
    from_record,
    is_trainable,
    scalar_dtype,
    shape_of,
    storage_dtype,
)
from optx_safe._base.rows import is_rows
from optx_safe._base.trees import Leaves, Tree, flatten, record_of
from optx_safe._contract import checks, sparse
from optx_safe._contract.checks import ErrorWording
from optx_safe._contract.step import WIDEST_FLOAT, check_step, checked_state
from optx_safe._numerics import devices
from optx_safe._numerics.kernels import count_if
from optx_safe._states import AccumulatorState
from optx_safe._transforms.accumulation.window import REDUCTIONS, Reduction, WeightedSum, entry

_DECLARED = ErrorWording(
    "`like`", "leaves", "the declaration", "declared", "Change the leaves or the declaration."
)
_GRADS = ErrorWording(
    "`grads`",
    "gradients",
    "what `init` saw",
    "init saw",
    "Add gradients like the tree given to `init`. Another dtype or shape needs a new `init`.",
)


class Accumulator(NamedTuple):
    """Three pure functions. See `accumulator`."""

    init: Callable[[Tree], AccumulatorState]
    add: Callable[..., AccumulatorState]
    take: Callable[[AccumulatorState], tuple[Tree, AccumulatorState]]

    def __repr__(self) -> str:
        return describe(self)


@by_value
def accumulator(
    reduction: Reduction = "mean",
    *,
    dtype: DTypeLike | None = None,
    shape: Sequence[int | None] | None = None,
    name: str | None = None,
) -> Accumulator:
    """Gathers gradients, from asynchronous workers for instance, until you take them.

    - `init(like)` makes an empty state for gradients like the tree `like`.
    - `add(state, grads, *, weight=1.0, local_step=None)` returns the state with `grads` added.
      If `local_step` is below `state.global_step`, it only adds 1 to `state.dropped`. A leaf
      may be `Rows`.
    - `take(state)` returns the weighted mean or sum of all `state.count` gradients, and an empty
      state at the next `global_step`. With nothing gathered it returns zeros and the same state.
      The result has the dtypes of `like`.

    Args:
        reduction: `"mean"` or `"sum"`.
        dtype: The dtype that every leaf must have. The sum is kept in at least float32.
        shape: The shape that every leaf must have; `None` stands for any size.
        name: A name for error messages.

    Examples:
        >>> gradients = optx_safe.accumulator(dtype=jnp.float32, shape=(None,))
        >>> state = gradients.init(jnp.zeros(2))
        >>> state = gradients.add(state, jnp.array([1.0, 2.0]), local_step=0)
        >>> state = gradients.add(state, jnp.array([3.0, 4.0]), local_step=0)
        >>> mean, state = gradients.take(state)
        >>> state = gradients.add(state, jnp.ones(2), local_step=0)
        >>> print(mean, state.global_step, state.count, state.dropped)
        [2. 3.] 1 0 1
    """
    who = "accumulator" if name is None else f"accumulator {name!r}"
    hyper.check_choice(who, "reduction", reduction, REDUCTIONS)
    declared_dtype = hyper.float_dtype(who, "dtype", dtype, is_trainable)
    declared_shape = _partial_shape(who, shape)

    def check_declared(tree: Tree, leaves: Leaves) -> None:
        dtypes, shapes = [], []
        for leaf in leaves:
            dtype, shape = dtype_of(leaf), shape_of(leaf)
            any_dtype = leaf is None or declared_dtype is None
            fits = leaf is None or declared_shape is None or _fits(shape, declared_shape)
            dtypes.append((dtype, dtype if any_dtype else declared_dtype))
            shapes.append((shape, shape if fits else declared_shape))
        checks.require_dtypes(who, _DECLARED, tree, dtypes)
        checks.require_shapes(who, _DECLARED, tree, shapes)

    def checked(state: Any) -> AccumulatorState:
        counters = dict.fromkeys(("count", "global_step", "dropped"), INT32)
        return checked_state(who, state, AccumulatorState, total_weight=WIDEST_FLOAT, **counters)

    def init(like: Tree) -> AccumulatorState:
        check_declared(like, flatten(like)[0])
        record = record_of(like)
        state = AccumulatorState(
            count=jnp.zeros((), INT32),
            global_step=jnp.zeros((), INT32),
            dropped=jnp.zeros((), INT32),
            total_weight=jnp.zeros((), scalar_dtype(from_record(record))),
            acc_grads=devices.buffers_like(like, storage_dtype),
            dtypes=record,
        )
        return devices.place(state, like)

    def add(
        state: AccumulatorState,
        grads: Tree,
        *,
        weight: jax.typing.ArrayLike = 1.0,
        local_step: jax.typing.ArrayLike | None = None,
    ) -> AccumulatorState:
        state = checked(state)
        dense = sparse.as_dense(who, grads, state.acc_grads)
        step = check_step(who, dense, state, None, {}, like=state.acc_grads, wording=_GRADS)
        check_declared(dense, step.grads)
        sums = step.state_leaves("acc_grads", state.acc_grads, storage_dtype)
        new = entry(who, state.total_weight.dtype, weight, local_step, state.global_step)
        given = step.treedef.flatten_up_to(grads)
        terms = step.map(lambda leaf, grad: grad if is_rows(grad) else leaf.grad, given)
        window = WeightedSum(sums, state.total_weight).add(terms, new)
        return state._replace(
            count=count_if(new.fresh, state.count),
            dropped=count_if(new.stale, state.dropped),
            total_weight=window.weight,
            acc_grads=step.tree(window.sums),
        )

    def take(state: AccumulatorState) -> tuple[Tree, AccumulatorState]:
        state = checked(state)
        sums, treedef = flatten(state.acc_grads)
        window = WeightedSum(sums, state.total_weight)
        result = map(cast, window.reduced(reduction), from_record(state.dtypes))
        empty = window.emptied()
        return treedef.unflatten(result), state._replace(
            count=jnp.zeros_like(state.count),
            global_step=count_if(state.count > 0, state.global_step),
            total_weight=empty.weight,
            acc_grads=treedef.unflatten(empty.sums),
        )

    return Accumulator(init, add, take)


def _partial_shape(who: str, shape: Any) -> tuple[int | None, ...] | None:
    if shape is None:
        return None
    try:
        sizes = tuple(None if size is None else operator.index(size) for size in shape)
        if all(size is None or size >= 0 for size in sizes):
            return sizes
    except TypeError:
        pass
    raise ValueError(f"{who}: `shape` must be a sequence of sizes or None, got {shape!r}.")


def _fits(shape: tuple[int, ...], declared: tuple[int | None, ...]) -> bool:
    pairs = zip(shape, declared, strict=False)
    return len(shape) == len(declared) and all(wanted in (None, size) for size, wanted in pairs)
