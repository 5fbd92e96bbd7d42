"""Accumulate-then-step around any transformation."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from optx_safe._base import hyperparams as hyper
from optx_safe._base import keywords
from optx_safe._base.by_value import Transformation, by_value
from optx_safe._base.dtypes import BOOL, INT32, from_record, scalar_dtype, storage_dtype
from optx_safe._base.trees import Tree, record_of
from optx_safe._contract.step import WIDEST_FLOAT, LeafStep, check_step, checked_state
from optx_safe._inner import flushing, sitting_out
from optx_safe._inner.inner import Inner
from optx_safe._inner.wrapper import checked_init
from optx_safe._numerics import devices, marks
from optx_safe._numerics.kernels import count_if, idle_unless
from optx_safe._numerics.replicas import Replicas
from optx_safe._states import AccumulateState
from optx_safe._transforms.accumulation.micro_step import MicroStep
from optx_safe._transforms.accumulation.window import REDUCTIONS, Reduction, WeightedSum, entry

_WHO = "accumulate"
_SCALARS = {
    "mini_step": INT32,
    "gradient_step": INT32,
    "dropped": INT32,
    "total_weight": WIDEST_FLOAT,
    "inner_ran": BOOL,
}


@by_value
def accumulate(
    inner: optax.GradientTransformation,
    every_k: int | jax.Array | optax.Schedule,
    *,
    reduction: Reduction = "mean",
    accumulator_dtype: DTypeLike | None = None,
    max_staleness: int = 0,
    axis_name: Hashable | None = None,
) -> Transformation:
    """Gathers a window of micro-batch gradients, then runs `inner` once on their mean or sum.

    ```text
    mean = sum(weight * gradient) / sum(weight)
    sum  = sum(weight * gradient)
    ```

    The other steps return zero updates, and `inner` does not run in them. `None` as a leaf's
    gradient adds nothing, and a leaf that gets only `None` in a window stays still.

    `update` takes four more keyword arguments, and passes any others on to `inner`:

    - `weight=1.0`: the size of this micro-batch, for gradients of a mean loss. A weight of 0
      adds nothing, not even a NaN, but counts towards `every_k`.
    - `flush=False`: whether to close the window now, however full it is.
    - `local_step=None`: the `state.gradient_step` at which the gradient was computed. A stale
      gradient is left out, and counted in `state.dropped`.
    - `discard=False`: whether this call does not count at all, except that it may still flush.

    Args:
        inner: Any Optax transformation. `optax.identity()` gives the bare mean.
        every_k: The length of a window: a positive integer, or a schedule of
            `state.gradient_step`, the number of times that `inner` has run.
        reduction: `"mean"` or `"sum"`.
        accumulator_dtype: The dtype of the sum for real leaves. By default it is the
            parameter's, and at least float32.
        max_staleness: How many steps `local_step` may be behind.
        axis_name: The mesh axis, or a tuple of them, of data-parallel replicas. Each keeps its
            own sum, and they communicate once a window.

    Examples:
        >>> tx = optx_safe.accumulate(optx_safe.sgd(1.0), every_k=2)
        >>> state = tx.init(jnp.zeros(1))
        >>> _, state = tx.update(jnp.array([4.0]), state, weight=1)
        >>> updates, state = tx.update(jnp.array([0.0]), state, weight=3)
        >>> print(updates, optx_safe.has_updated(state))
        [-1.] True
    """
    wrapped = Inner(_WHO, inner)
    if not callable(every_k):
        hyper.check_integer(_WHO, "every_k", every_k, 1)
    hyper.check_choice(_WHO, "reduction", reduction, REDUCTIONS)
    hyper.check_integer(_WHO, "max_staleness", max_staleness, 0)
    sum_dtype = hyper.float_dtype(_WHO, "accumulator_dtype", accumulator_dtype)
    stored = functools.partial(storage_dtype, requested=sum_dtype)
    replicas = None if axis_name is None else Replicas(_WHO, axis_name)

    @checked_init
    def init(params: Tree) -> AccumulateState:
        inner_state, record = wrapped.init(params), record_of(params)
        local = {
            "dropped": jnp.zeros((), INT32),
            "total_weight": jnp.zeros((), scalar_dtype(from_record(record))),
            "acc_grads": devices.buffers_like(params, stored),
        }
        if callable(every_k):  # So that `from_plain_state` knows that the count of steps matters.
            local["total_weight"] = marks.marked(local["total_weight"])
        return AccumulateState(
            mini_step=jnp.zeros((), INT32),
            gradient_step=jnp.zeros((), INT32),
            inner_ran=jnp.zeros((), BOOL),
            inner_opt_state=inner_state,
            dtypes=record,
            **(local if replicas is None else replicas.spread(local, params)),
        )

    def update(
        updates: Tree,
        state: Any,
        params: Tree | None = None,
        *,
        weight: ArrayLike = 1.0,
        flush: ArrayLike = False,
        local_step: ArrayLike | None = None,
        discard: ArrayLike = False,
        **extra_args: Any,
    ) -> tuple[Tree, AccumulateState]:
        state = checked_state(_WHO, state, AccumulateState, **_SCALARS)
        leading = () if replicas is None else replicas.leading_shape(state.total_weight)
        step = check_step(
            _WHO, updates, state, params, extra_args, like=state.acc_grads, leading=len(leading)
        )
        if (roll_call := extra_args.get(keywords.ROLL_CALL)) is not None:
            roll_call.tell(() if replicas is None else replicas.axes)
            return step.updates(step.map(lambda leaf: devices.reduced(leaf.grad))), state
        unset = {
            "weight": type(weight) is float and weight == 1,
            "flush": flush is False,
            "local_step": local_step is None,
            "discard": discard is False,
        }
        keywords.refuse_misspellings(_WHO, extra_args, [*filter(unset.get, unset)], inner.update)
        sums = step.state_leaves("acc_grads", state.acc_grads, stored, leading)
        flush = keywords.checked_flag(_WHO, "flush", flush)
        oldest = state.gradient_step - jnp.asarray(max_staleness, INT32)
        new = entry(_WHO, state.total_weight.dtype, weight, local_step, oldest, discard)

        # Replicas must fill their windows in step, even if only some of them are stale.
        counts = ~jnp.asarray(discard, BOOL)
        filled = count_if(new.fresh if replicas is None else counts, state.mini_step)
        length = every_k(state.gradient_step) if callable(every_k) else every_k
        closes = flush | (counts & (filled >= jnp.asarray(length).astype(INT32)))
        restart = (state.mini_step == 0) & (counts | flush)

        step = step.with_leaves(
            _absent_unless_held(leaf, total, state.mini_step)
            for leaf, total in zip(step.leaves, sums, strict=True)
        )
        call = MicroStep(wrapped, step, reduction, new, restart, closes, flush)
        window = WeightedSum(sums, state.total_weight)
        if replicas is None:
            result = call.on_one_sum(window, state.inner_opt_state)
        else:
            result = call.on_replicas(window, state.inner_opt_state, replicas, leading)
        # A flush that only passed through to an empty inner window is no step.
        stepped = result.weighs | flushing.any_window_ran(result.inner_state)
        return step.updates(result.updates), state._replace(
            mini_step=jnp.where(closes, 0, filled),
            gradient_step=count_if(result.ran, state.gradient_step),
            dropped=count_if(new.stale, state.dropped),
            total_weight=jnp.where(closes, 0, result.window.weight),
            inner_ran=result.ran & stepped,
            acc_grads=step.tree([*map(_marked_if_absent, step.leaves, result.window.sums)]),
            inner_opt_state=result.inner_state,
        )

    return Transformation(init, update)


def _absent_unless_held(leaf: LeafStep, total: jax.Array, filled: jax.Array) -> LeafStep:
    if leaf.absent is False:
        return leaf
    return dataclasses.replace(leaf, absent=sitting_out.is_empty(total, filled))


def _marked_if_absent(leaf: LeafStep, total: jax.Array) -> jax.Array:
    return total if leaf.absent is False else idle_unless(~leaf.absent, total)
