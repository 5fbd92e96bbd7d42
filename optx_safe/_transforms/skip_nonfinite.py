"""Skipping steps whose gradients are not finite."""

import functools
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax

from optx_safe._base.by_value import Transformation, by_value, recipe_of
from optx_safe._base.dtypes import BOOL, INT32, dtype_of, to_record
from optx_safe._base.hyperparams import check_flag, is_traced
from optx_safe._base.trees import Tree, find, flatten
from optx_safe._compose.inner import Inner
from optx_safe._compose.window import COUNTS, check_weight, count_if
from optx_safe._contract.expected_grads import check_wrapped_step
from optx_safe._contract.step import Leaves, Step, cast_leaves, check_scalars, check_state_type
from optx_safe._numerics import devices
from optx_safe._numerics.kernels import run_if
from optx_safe._numerics.replicas import Replicas
from optx_safe._states import AccumulateState, LossScalingState, SkipNonfiniteState

_WHO = "skip_nonfinite"
_State = TypeVar("_State", SkipNonfiniteState, LossScalingState)


@by_value
def skip_nonfinite(inner: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Skips each step whose gradients hold an inf or a NaN, however many come in a row.

    A skipped step returns zero updates and leaves the state of `inner` as it was.
    `state.notfinite_count` counts skips in a row, and `state.total_notfinite` all of them.

    Outside `accumulate` it drops one micro-batch; if that call has `flush=True`, the window still
    closes on what it holds. Inside `accumulate` it drops the whole window.

    Args:
        inner: Any Optax transformation.

    Examples:
        >>> tx = optx_safe.skip_nonfinite(optx_safe.adadelta())
        >>> updates, state = tx.update(jnp.array([1.0, jnp.nan]), tx.init(jnp.zeros(2)))
        >>> print(abs(updates), state.total_notfinite)
        [0. 0.] 1
    """
    wrapped = Inner(_WHO, inner)

    def init(params: Tree) -> SkipNonfiniteState:
        return devices.place(SkipNonfiniteState(**initial_fields(wrapped, params)), params)

    def update(
        updates: Tree, state: Any, params: Tree | None = None, **extra_args: Any
    ) -> tuple[Tree, SkipNonfiniteState]:
        state = check_state_type(_WHO, state, SkipNonfiniteState)
        step = check_wrapped_step(_WHO, updates, params, state)
        return step_if_finite(wrapped, step, step.grads, state, extra_args)

    return Transformation(init, update)


def initial_fields(inner: Inner, params: Tree) -> dict[str, Any]:
    """The part of a new state that `step_if_finite` looks after."""
    return {
        "notfinite_count": jnp.zeros((), INT32),
        "total_notfinite": jnp.zeros((), INT32),
        "inner_ran": jnp.zeros((), BOOL),
        "inner_state": inner.init(params),
        "dtypes": to_record([*map(dtype_of, flatten(params)[0])]),
    }


def step_if_finite(
    inner: Inner, step: Step, grads: Leaves, state: _State, extra_args: dict[str, Any]
) -> tuple[Tree, _State]:
    """Runs `inner` unless some replica's `grads` are not finite, and counts the skips."""
    state = check_scalars(
        step.who, state, notfinite_count=INT32, total_notfinite=INT32, inner_ran=BOOL
    )
    flags = [_all_finite(grad) for grad in grads if grad is not None]
    accumulates = bool(find(state.inner_state, AccumulateState))
    weight = extra_args.get("weight", 1.0)
    if accumulates and is_traced(weight):  # `accumulate` refuses any other that is not finite.
        flags.append(_all_finite(weight))
    finite = functools.reduce(jnp.logical_and, flags, jnp.asarray(True))
    finite = devices.agreed(finite, state.notfinite_count, _replica_axes(inner.tx))

    runs = finite
    flushable = accumulates and "flush" in extra_args
    if flushable:
        check_flag(step.who, "flush", extra_args["flush"])
        runs = finite | jnp.asarray(extra_args["flush"], BOOL)

    def run(inner_state: Tree) -> tuple[Leaves, Tree]:
        given, arguments = grads, extra_args
        if flushable:
            # The window must close all the same, so the bad micro-batch enters as an empty one.
            given = jax.tree.map(lambda g: jnp.where(finite, g, jnp.zeros_like(g)), grads)
            check_weight("accumulate", weight)
            arguments = arguments | {"weight": jnp.where(finite, weight, jnp.zeros_like(weight))}
        steps, new = inner.update(step, given, inner_state, arguments)
        return cast_leaves(steps, step.dtypes), new

    if recipe_of(inner.tx) and isinstance(state.inner_state, AccumulateState):
        # It can ignore a micro-batch in place, while a `cond` around it would need temporaries.
        arguments = extra_args | {COUNTS: finite}
        steps, inner_state = inner.update(step, grads, state.inner_state, arguments)
    else:
        steps, inner_state = run_if(runs, run, state.inner_state)
    return step.updates(steps), state._replace(
        notfinite_count=jnp.where(finite, 0, optax.safe_increment(state.notfinite_count)),
        total_notfinite=count_if(~finite, state.total_notfinite),
        inner_ran=runs,
        inner_state=inner_state,
    )


@jax.jit
def _all_finite(grad: jax.Array) -> jax.Array:
    axes = devices.unreduced_axes(grad)
    return jnp.isfinite(devices.partial_sums(grad, axes) if axes else grad).all()


def _replica_axes(tx: Any) -> devices.Axes:
    """The axes that an `accumulate` among our wrappers names. `vmap` shows them nowhere else."""
    arguments = recipe.arguments if (recipe := recipe_of(tx)) else {}
    if arguments.get("axis_name") is not None:
        return Replicas(arguments["axis_name"]).axes
    return _replica_axes(arguments["inner"]) if "inner" in arguments else ()
