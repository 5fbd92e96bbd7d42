"""Accumulate-then-step around any transformation."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optx_safe._base import hyperparams as hyper
from optx_safe._base.by_value import Transformation, by_value
from optx_safe._base.dtypes import BOOL, INT32, dtype_of, scalar_dtype, storage_dtypes, to_record
from optx_safe._base.trees import Tree, find, flatten
from optx_safe._compose import window
from optx_safe._compose.inner import Inner, refuse_rounding_inside
from optx_safe._contract.step import (
    Leaves,
    Step,
    cast_leaves,
    check_scalars,
    check_state_type,
    check_step,
)
from optx_safe._numerics import devices
from optx_safe._numerics.kernels import apply_if, idle_update, leaf_kernel, run_if
from optx_safe._numerics.replicas import Replicas
from optx_safe._states import AccumulateState

_WHO = "accumulate"

# Runs the inner transformation on (reduced gradients, total weight, inner state).
_RunInner = Callable[[Leaves, jax.Array, Tree], tuple[Leaves, Tree]]


@by_value
def accumulate(
    inner: optax.GradientTransformation,
    every_k: int | jax.Array | optax.Schedule,
    *,
    reduction: str = "mean",
    accumulator_dtype: Any = None,
    max_staleness: int = 0,
    axis_name: Hashable | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Gathers a window of micro-batch gradients, then runs `inner` once on their mean or sum.

    ```text
    mean = sum(weight * gradient) / sum(weight)
    sum  = sum(weight * gradient)
    ```

    The other steps return zero updates, and `inner` does not run in them. `update` takes three
    more keyword arguments, and passes any others on to `inner`:

    - `weight=1.0`: the size of this micro-batch, for gradients of a mean loss. A weight of 0
      adds nothing, not even a NaN, but fills a place in the window.
    - `flush=False`: whether to close the window now, however full it is.
    - `local_step=None`: the `state.gradient_step` at which the gradient was computed. A stale
      gradient fills no place, and is counted in `state.dropped`.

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
    hyper.check_choice(_WHO, "reduction", reduction, window.REDUCTIONS)
    hyper.check_integer(_WHO, "max_staleness", max_staleness, 0)
    sum_dtype = hyper.float_dtype(_WHO, "accumulator_dtype", accumulator_dtype)
    replicas = None if axis_name is None else Replicas(axis_name)

    def init(params: Tree) -> AccumulateState:
        inner_state = wrapped.init(params)
        refuse_rounding_inside(_WHO, inner_state)
        leaves, treedef = flatten(params)
        dtypes = [*map(dtype_of, leaves)]
        local = {
            "dropped": jnp.zeros((), INT32),
            "total_weight": jnp.zeros((), scalar_dtype(dtypes)),
            "acc_grads": treedef.unflatten(
                devices.zeros_like(leaves, storage_dtypes(dtypes, sum_dtype))
            ),
        }
        state = AccumulateState(
            mini_step=jnp.zeros((), INT32),
            gradient_step=jnp.zeros((), INT32),
            inner_ran=jnp.zeros((), BOOL),
            inner_opt_state=inner_state,
            dtypes=to_record(dtypes),
            **(local if replicas is None else replicas.spread(local, params)),
        )
        return devices.place(state, params)

    def update(
        updates: Tree,
        state: Any,
        params: Tree | None = None,
        *,
        weight: jax.typing.ArrayLike = 1.0,
        flush: jax.typing.ArrayLike = False,
        local_step: jax.typing.ArrayLike | None = None,
        **extra_args: Any,
    ) -> tuple[Tree, AccumulateState]:
        state = check_state_type(_WHO, state, AccumulateState)
        leading = () if replicas is None else replicas.leading_shape(state.total_weight)
        step = check_step(
            _WHO, updates, params, state.dtypes, like=state.acc_grads, leading=len(leading)
        )
        state = _check_counters(step, state)
        stored = storage_dtypes(step.dtypes, sum_dtype)
        sums = step.state_leaves("acc_grads", state.acc_grads, stored, leading)
        hyper.check_flag(_WHO, "flush", flush)
        flush = jnp.asarray(flush, BOOL)
        oldest = state.gradient_step - jnp.asarray(max_staleness, INT32)
        entry = window.entry(_WHO, weight, local_step, oldest, state.total_weight.dtype)
        counts = extra_args.pop(window.COUNTS, jnp.asarray(True))
        entry = entry._replace(weight=jnp.where(counts, entry.weight, 0))

        # Replicas must fill their windows in step, even if only some of them are stale.
        filled = window.count_if(counts & (entry.fresh | (replicas is not None)), state.mini_step)
        length = every_k(state.gradient_step) if callable(every_k) else every_k
        closes = flush | (counts & (filled >= jnp.asarray(length).astype(INT32)))
        first = (state.mini_step == 0) & (counts | flush)
        nested = bool(find(state.inner_opt_state, AccumulateState))

        def runs_with(total: jax.Array) -> jax.Array:
            # A flush must reach an inner window even when this one is empty.
            return closes & ((total != 0) | (flush & nested))

        def run_inner(grads: Leaves, total: jax.Array, inner_state: Tree) -> tuple[Leaves, Tree]:
            handed_on = {}
            if nested:
                handed_on = {"weight": total if reduction == "mean" else total != 0, "flush": flush}
            grads = cast_leaves(step.present(grads), step.dtypes)
            steps, new = wrapped.update(step, grads, inner_state, extra_args | handed_on)
            return cast_leaves(steps, step.dtypes), new

        if replicas is None:
            total = state.total_weight + entry.weight
            ran = runs_with(total)
            divisor = jnp.where(ran, window.divisor(reduction, total), 1)
            grads = [grad if grad is None else devices.reduced(grad) for grad in step.grads]
            sums = window.gather(sums, grads, entry.weight, first, divisor)
            steps, sums, inner_state = _close(step, ran, run_inner, sums, total, state)
        else:
            total = state.total_weight + replicas.share_of(entry.weight, leading)
            sums = window.gather(sums, replicas.terms(step.grads, sums), entry.weight, first)

            def reduce_and_run(inner_state: Tree, group: Replicas = replicas) -> tuple[Tree, Tree]:
                all_sums, all_weight = group.sum((step.present(sums), total))
                grads = window.divided(all_sums, window.divisor(reduction, all_weight))
                ran = runs_with(all_weight)
                steps, new = run_if(ran, lambda s: run_inner(grads, all_weight, s), inner_state)
                return (steps, ran), new

            (steps, ran), inner_state = run_if(closes, reduce_and_run, state.inner_opt_state)

        return step.updates(steps), state._replace(
            mini_step=jnp.where(closes, 0, filled),
            gradient_step=window.count_if(ran, state.gradient_step),
            dropped=window.count_if(counts & ~entry.fresh, state.dropped),
            total_weight=jnp.where(closes, 0, total),
            inner_ran=jnp.where(counts | flush, ran, state.inner_ran),
            acc_grads=step.tree(sums),
            inner_opt_state=inner_state,
        )

    return Transformation(init, update)


def _check_counters(step: Step, state: AccumulateState) -> AccumulateState:
    return check_scalars(
        _WHO,
        state,
        mini_step=INT32,
        gradient_step=INT32,
        dropped=INT32,
        total_weight=scalar_dtype(step.dtypes),
        inner_ran=BOOL,
    )


def _close(
    step: Step,
    runs: jax.Array,
    run_inner: _RunInner,
    sums: Leaves,
    total: jax.Array,
    state: AccumulateState,
) -> tuple[Leaves, Leaves, Tree]:
    """Runs the inner transformation if `runs`. Returns updates, buffers and the inner state.

    The window's own buffers carry the updates out of the `cond`: zeros made on the idle branch
    would be a temporary as large as the model. The next window's first gradient overwrites them.
    """
    carriers = step.present(sums)
    pairs = zip(carriers, step.dtypes, strict=True)
    if not all(carrier is None or _holds(carrier.dtype, dtype) for carrier, dtype in pairs):
        steps, new = run_if(runs, lambda s: run_inner(sums, total, s), state.inner_opt_state)
        return steps, sums, new

    def run(operand: tuple[Leaves, Tree]) -> tuple[Leaves, Tree]:
        steps, new = run_inner(operand[0], total, operand[1])
        return cast_leaves(steps, [*map(dtype_of, carriers)]), new

    carriers, new = apply_if(runs, run, (carriers, state.inner_opt_state))
    steps = [None if carrier is None else _update_if(runs, carrier) for carrier in carriers]
    buffers = [old if used is None else used for old, used in zip(sums, carriers, strict=True)]
    return steps, buffers, new


def _holds(buffer: Any, update: Any) -> bool:
    return buffer == update or buffer.itemsize > update.itemsize


@leaf_kernel
def _update_if(runs: jax.Array, carrier: jax.Array) -> jax.Array:
    return jnp.where(runs, carrier, idle_update(carrier))
