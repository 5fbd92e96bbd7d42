"""Stochastic gradient descent."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from optx_safe._base import hyperparams as hyper
from optx_safe._base.by_value import Transformation, by_value
from optx_safe._base.dtypes import INT32, cast, is_half, scalar_dtype, storage_dtype
from optx_safe._base.hyperparams import Scalar
from optx_safe._base.trees import Leaves, Tree, record_of
from optx_safe._contract import checks
from optx_safe._contract.checks import STATE
from optx_safe._contract.step import check_step, checked_state
from optx_safe._numerics import devices, marks
from optx_safe._numerics.kernels import leaf_kernel
from optx_safe._states import SgdState
from optx_safe._transforms.optimizers.weight_decay import decayed_weights, rate_unless_undecayed

_WHO = "sgd"


@by_value
def sgd(
    learning_rate: optax.ScalarOrSchedule,
    momentum: jax.typing.ArrayLike | None = None,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
    *,
    dampening: jax.typing.ArrayLike = 0.0,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Any = None,
) -> Transformation:
    """Gradient descent with optional momentum, checked gradients and state of at least float32.

    ```text
    g      = gradient + weight_decay * parameter
    trace  = momentum * trace + (1 - dampening) * g
    update = -learning_rate * trace
    update = -learning_rate * (g + momentum * trace)     with nesterov
    ```

    Args:
        learning_rate: A number or a schedule.
        momentum: From 0 to 1. With `None` there is no per-parameter state.
        nesterov: Whether to look ahead. It needs momentum and no dampening.
        accumulator_dtype: The dtype of `trace` for real leaves. By default it is the
            parameter's, and at least float32.
        dampening: From 0 to 1. As in PyTorch, it does not apply to a leaf's first gradient,
            nor without momentum.
        weight_decay: Coupled (L2) decay, a number or a schedule. It needs `params`.
        weight_decay_mask: A tree of booleans that is a prefix of the parameters, or a
            function that returns one. Leaves marked `False` do not decay.

    Raises:
        ValueError: If a hyper-parameter is out of range, or `nesterov` cannot apply.
        DtypeError: If `momentum` is in half precision.

    Examples:
        >>> tx = optx_safe.sgd(0.5, momentum=0.5)
        >>> state = tx.init(jnp.zeros(1))
        >>> for _ in range(2):
        ...     updates, state = tx.update(jnp.ones(1), state)
        ...     print(updates)
        [-0.5]
        [-0.75]
    """
    hyper.check_schedulable(_WHO, "learning_rate", learning_rate)
    hyper.check_schedulable(_WHO, "weight_decay", weight_decay)
    _check_momentum(momentum, nesterov, dampening)
    trace_dtype = hyper.float_dtype(_WHO, "accumulator_dtype", accumulator_dtype)
    stored = functools.partial(storage_dtype, requested=trace_dtype)
    dampened = momentum is not None and hyper.known_value(dampening) != 0

    def init(params: Tree) -> SgdState:
        trace = None if momentum is None else devices.buffers_like(params, stored)
        if dampened:
            trace = marks.marked(trace)
        return devices.place(SgdState(jnp.zeros((), INT32), trace, record_of(params)), params)

    def update(
        updates: Tree, state: Any, params: Tree | None = None, **extra_args: Any
    ) -> tuple[Tree, SgdState]:
        state = checked_state(_WHO, state, SgdState, count=INT32)
        step = check_step(_WHO, updates, state, params, extra_args, like=state.trace)
        dtype = scalar_dtype(step.dtypes)
        rate = hyper.coefficient(learning_rate, dtype, state.count)
        kept = None if momentum is None else hyper.coefficient(momentum, dtype)
        share = None
        if dampened:
            damped = jnp.asarray(1 - hyper.coefficient(dampening, dtype), dtype)
            share = jnp.where((state.count == 0) | (kept == 0), 1, damped)
        coefficients = _Coefficients(
            scale=-rate_unless_undecayed(step, rate, weight_decay),
            decay=hyper.coefficient(weight_decay, dtype, state.count),
            momentum=kept,
            share=share,
            lookahead=kept if nesterov else None,
        )
        decayed = decayed_weights(step, weight_decay, weight_decay_mask)

        traces: Leaves = [None] * len(step.grads)
        if momentum is None:
            checks.require_alike(_WHO, STATE, {"trace": state.trace}, {"trace": None})
        else:
            traces = step.state_leaves("trace", state.trace, stored)
        steps: Leaves = [None] * len(step.grads)
        for i, grad in enumerate(step.grads):
            if grad is not None:
                steps[i], trace = _leaf(coefficients, grad, traces[i], decayed[i])
                traces[i] = cast(trace, stored(step.leaves[i].dtype))
                if dampened and is_half(traces[i].dtype):  # It may have rounded to minus zero.
                    traces[i] = jnp.where(traces[i] == 0, 0, traces[i])
        trace = state.trace if momentum is None else step.tree(traces)
        count = optax.safe_increment(state.count)
        return step.updates(steps), state._replace(count=count, trace=trace)

    return Transformation(init, update)


def _check_momentum(momentum: Any, nesterov: bool, dampening: Any) -> None:
    if momentum is not None:
        hyper.check_precise(_WHO, "momentum", momentum, hyper.UNIT_INTERVAL)
    hyper.check_number(_WHO, "dampening", dampening, hyper.UNIT_INTERVAL)
    hyper.check_flag(_WHO, "nesterov", nesterov)
    # An array of 0 may be a point on a schedule, so only a literal 0 counts as no momentum.
    if nesterov and (momentum is None or (isinstance(momentum, int | float) and momentum == 0)):
        raise ValueError(f"{_WHO}: `nesterov` needs a `momentum` above 0, got {momentum}.")
    if nesterov and hyper.known_value(dampening):
        raise ValueError(f"{_WHO}: `nesterov` needs a `dampening` of 0, got {dampening}.")


class _Coefficients(NamedTuple):
    """`None` leaves a term out of the traced kernel."""

    scale: Scalar
    decay: Scalar
    momentum: Scalar | None
    share: Scalar | None  # Of the gradient that enters the trace.
    lookahead: Scalar | None


@leaf_kernel
def _leaf(
    c: _Coefficients, grad: jax.Array, trace: jax.Array | None, weight: jax.Array | None
) -> tuple[jax.Array, jax.Array | None]:
    g = grad if weight is None else grad + c.decay * weight
    if trace is None or c.momentum is None:
        return c.scale * g, None
    if c.share is None:
        new_trace = g + c.momentum * trace
    else:
        share = jnp.where(marks.is_marked(trace), 1, c.share)
        new_trace = share * g + marks.unmarked(c.momentum * trace, c.share >= 0)
    if c.lookahead is None:
        return c.scale * new_trace, new_trace
    # Spelled differently from `g`, or XLA would store it between the two passes.
    again = grad if weight is None else grad - -c.decay * weight
    return c.scale * (again + c.lookahead * new_trace), new_trace
