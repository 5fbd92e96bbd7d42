"""A gradient accumulator that is not tied to an optimizer."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optx_safe._base import hyperparams as hyper
from optx_safe._base.by_value import by_value, describe
from optx_safe._base.dtypes import (
    INT32,
    dtype_of,
    from_record,
    is_trainable,
    scalar_dtype,
    shape_of,
    storage_dtypes,
    to_record,
)
from optx_safe._base.trees import Tree, flatten
from optx_safe._compose import window
from optx_safe._contract import checks
from optx_safe._contract.checks import Subject
from optx_safe._contract.step import (
    Leaves,
    cast_leaves,
    check_scalars,
    check_state_type,
    check_step,
)
from optx_safe._numerics import devices
from optx_safe._states import AccumulatorState

_DECLARED = Subject(
    "`like`", "leaves", "the declaration", "declared", "Change the leaves or the declaration."
)
_GRADS = Subject(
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
    reduction: str = "mean",
    *,
    dtype: Any = None,
    shape: Sequence[int | None] | None = None,
    name: str | None = None,
) -> Accumulator:
    """Gathers gradients, from asynchronous workers for instance, until you take them.

    - `init(like)` makes an empty state for gradients like the tree `like`.
    - `add(state, grads, *, weight=1.0, local_step=None)` returns the state with `grads` added.
      If `local_step` is below `state.global_step`, it only adds 1 to `state.dropped`.
    - `take(state)` returns the weighted mean or sum of all `state.count` gradients, and an empty
      state at the next `global_step`. With nothing gathered it returns zeros and the same state.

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
    hyper.check_choice(who, "reduction", reduction, window.REDUCTIONS)
    declared_dtype = hyper.float_dtype(who, "dtype", dtype, is_trainable)
    declared_shape = _partial_shape(who, shape)

    def check_declared(tree: Tree, leaves: Leaves) -> None:
        if declared_dtype is not None:
            found = [declared_dtype if leaf is None else dtype_of(leaf) for leaf in leaves]
            checks.require_dtypes(who, _DECLARED, tree, found, [declared_dtype] * len(leaves))
        if declared_shape is not None:
            found = [*map(shape_of, leaves)]
            expected = [
                own if leaf is None or _fits(own, declared_shape) else declared_shape
                for leaf, own in zip(leaves, found, strict=True)
            ]
            checks.require_shapes(who, _DECLARED, tree, found, expected)

    def checked(state: Any) -> AccumulatorState:
        state = check_state_type(who, state, AccumulatorState)
        weight = scalar_dtype(from_record(state.dtypes))
        counters = dict.fromkeys(("count", "global_step", "dropped"), INT32)
        return check_scalars(who, state, total_weight=weight, **counters)

    def init(like: Tree) -> AccumulatorState:
        leaves, treedef = flatten(like)
        check_declared(like, leaves)
        dtypes = [*map(dtype_of, leaves)]
        state = AccumulatorState(
            count=jnp.zeros((), INT32),
            global_step=jnp.zeros((), INT32),
            dropped=jnp.zeros((), INT32),
            total_weight=jnp.zeros((), scalar_dtype(dtypes)),
            acc_grads=treedef.unflatten(devices.zeros_like(leaves, storage_dtypes(dtypes))),
            dtypes=to_record(dtypes),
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
        step = check_step(who, grads, None, state.dtypes, like=state.acc_grads, subject=_GRADS)
        check_declared(grads, step.grads)
        sums = step.state_leaves("acc_grads", state.acc_grads, storage_dtypes(step.dtypes))
        entry = window.entry(who, weight, local_step, state.global_step, state.total_weight.dtype)
        return state._replace(
            count=window.count_if(entry.fresh, state.count),
            dropped=window.count_if(~entry.fresh, state.dropped),
            total_weight=state.total_weight + entry.weight,
            acc_grads=step.tree(window.gather(sums, step.grads, entry.weight, first=False)),
        )

    def take(state: AccumulatorState) -> tuple[Tree, AccumulatorState]:
        state = checked(state)
        sums, treedef = flatten(state.acc_grads)
        result = window.divided(sums, window.divisor(reduction, state.total_weight))
        nothing = [None] * len(sums)
        emptied = state._replace(
            count=jnp.zeros_like(state.count),
            global_step=window.count_if(state.count > 0, state.global_step),
            total_weight=jnp.zeros_like(state.total_weight),
            acc_grads=treedef.unflatten(window.gather(sums, nothing, state.total_weight, True)),
        )
        return treedef.unflatten(cast_leaves(result, from_record(state.dtypes))), emptied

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
