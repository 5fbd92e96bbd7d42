"""Adadelta, arranged so that XLA updates every buffer in place."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optx_safe._base import hyperparams as hyper
from optx_safe._base.by_value import Transformation, by_value
from optx_safe._base.dtypes import INT32, scalar_dtype, storage_dtype
from optx_safe._base.hyperparams import Scalar
from optx_safe._base.trees import Leaves, Tree, record_of
from optx_safe._contract.step import Step, check_step, checked_state
from optx_safe._numerics import devices
from optx_safe._numerics.kernels import leaf_kernel
from optx_safe._numerics.leaf_order import LeafOrder
from optx_safe._states import AdadeltaState, ScaleByAdadeltaState
from optx_safe._transforms.optimizers.weight_decay import decayed_weights, rate_unless_undecayed


@by_value
def adadelta(
    learning_rate: optax.ScalarOrSchedule = 1.0,
    rho: jax.typing.ArrayLike = 0.9,
    eps: jax.typing.ArrayLike = 1e-6,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Any = None,
) -> Transformation:
    """Adadelta (Zeiler, 2012), with checked gradients and state of at least float32.

    ```text
    g      = gradient + weight_decay * parameter
    e_g    = rho * e_g + (1 - rho) * g**2
    step   = g * sqrt(e_x + eps) / sqrt(e_g + eps)
    e_x    = rho * e_x + (1 - rho) * step**2
    update = -learning_rate * step
    ```

    The two parts of a complex leaf are treated as two real numbers. A gradient too large to
    square (above 2**62 in float32) counts as that bound, so the state stays finite.

    Args:
        learning_rate: A number or a schedule. It does not enter the state.
        rho: The decay of both moving averages, from 0 to 1.
        eps: A positive number. It sets the size of the first steps.
        weight_decay: Coupled (L2) decay, a number or a schedule. It needs `params`.
        weight_decay_mask: A tree of booleans that is a prefix of the parameters, or a
            function that returns one. Leaves marked `False` do not decay.

    Raises:
        ValueError: If a hyper-parameter is out of range.
        DtypeError: If `rho` or `eps` is in half precision.

    Examples:
        >>> tx = optx_safe.adadelta()
        >>> x = jnp.array(1.0)
        >>> updates, state = tx.update(2 * x, tx.init(x))
        >>> print(f"{optx_safe.apply_updates(x, updates):.6f}")
        0.996838
    """
    who = "adadelta"
    hint = " For steps that are not scaled, use scale_by_adadelta." if learning_rate is None else ""
    hyper.check_schedulable(who, "learning_rate", learning_rate, hint=hint)
    hyper.check_schedulable(who, "weight_decay", weight_decay)
    _check_rho_and_eps(who, rho, eps)

    def init(params: Tree) -> AdadeltaState:
        return devices.place(AdadeltaState(jnp.zeros((), INT32), *_averages(params)), params)

    def update(
        updates: Tree, state: Any, params: Tree | None = None, **extra_args: Any
    ) -> tuple[Tree, AdadeltaState]:
        state = checked_state(who, state, AdadeltaState, count=INT32)
        step = check_step(who, updates, state, params, extra_args, like=state.e_g)
        dtype = scalar_dtype(step.dtypes)
        rate = hyper.coefficient(learning_rate, dtype, state.count)
        rate = rate_unless_undecayed(step, rate, weight_decay)
        decay = hyper.coefficient(weight_decay, dtype, state.count)
        weights = decayed_weights(step, weight_decay, weight_decay_mask)
        updates, state = _advance(step, state, _coefficients(step, rho, eps, -rate, decay), weights)
        return updates, state._replace(count=optax.safe_increment(state.count))

    return Transformation(init, update)


@by_value
def scale_by_adadelta(
    rho: jax.typing.ArrayLike = 0.9, eps: jax.typing.ArrayLike = 1e-6
) -> Transformation:
    """The `step` of `adadelta`, with no learning rate and no change of sign, for use in a chain.

    Args:
        rho: The decay of both moving averages, from 0 to 1.
        eps: A positive number. It sets the size of the first steps.

    Examples:
        >>> tx = optax.chain(optx_safe.scale_by_adadelta(), optax.scale(-0.5))
        >>> x = jnp.array(1.0)
        >>> updates, state = tx.update(2 * x, tx.init(x))
        >>> print(f"{updates:.6f}")
        -0.001581
    """
    who = "scale_by_adadelta"
    _check_rho_and_eps(who, rho, eps)

    def init(params: Tree) -> ScaleByAdadeltaState:
        return devices.place(ScaleByAdadeltaState(*_averages(params)), params)

    def update(
        updates: Tree, state: Any, params: Tree | None = None, **extra_args: Any
    ) -> tuple[Tree, ScaleByAdadeltaState]:
        state = checked_state(who, state, ScaleByAdadeltaState)
        step = check_step(who, updates, state, params, extra_args, like=state.e_g)
        no_decay = [None] * len(step.grads)
        return _advance(step, state, _coefficients(step, rho, eps, 1.0, 0.0), no_decay)

    return Transformation(init, update)


def _check_rho_and_eps(who: str, rho: Any, eps: Any) -> None:
    hyper.check_precise(who, "rho", rho, hyper.UNIT_INTERVAL)
    hyper.check_precise(who, "eps", eps, hyper.POSITIVE)


def _averages(params: Tree) -> tuple[Tree, Tree, Any]:
    e_g, e_x = (devices.buffers_like(params, storage_dtype) for _ in range(2))
    return e_g, e_x, record_of(params)


class _Coefficients(NamedTuple):
    rho: Scalar
    rest: Scalar  # 1 - rho
    eps: Scalar
    scale: Scalar
    decay: Scalar
    waiting: jax.Array | None = None


def _coefficients(step: Step, rho: Any, eps: Any, scale: Scalar, decay: Scalar) -> _Coefficients:
    dtype = scalar_dtype(step.dtypes)
    rho = hyper.coefficient(rho, dtype)
    return _Coefficients(rho, 1 - rho, hyper.coefficient(eps, dtype), scale, decay)


def _advance(
    step: Step, state: Any, coefficients: _Coefficients, decayed: Leaves
) -> tuple[Tree, Any]:
    e_g = step.state_leaves("e_g", state.e_g, storage_dtype)
    e_x = step.state_leaves("e_x", state.e_x, storage_dtype)
    updates: Leaves = [None] * len(step.grads)
    order = LeafOrder()
    for i, grad in enumerate(step.grads):
        if grad is not None:
            scalars = coefficients._replace(waiting=order.wait(grad))
            updates[i], e_g[i], e_x[i] = _leaf(scalars, e_g[i], e_x[i], grad, decayed[i])
            order.done(e_x[i])
    return step.updates(updates), state._replace(e_g=step.tree(e_g), e_x=step.tree(e_x))


@leaf_kernel
def _leaf(
    c: _Coefficients, e_g: jax.Array, e_x: jax.Array, grad: jax.Array, weight: jax.Array | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    # XLA's CPU backend makes one pass for each output. It stores a value that two passes share,
    # unless that is a function of one array, as `g` and its square are. So the step reads the new
    # state, which is stored anyway. tests/test_memory.py pins the result.
    if weight is not None:
        grad = grad + c.decay * weight
    limits = jnp.finfo(grad.dtype)
    bound = jnp.asarray(2.0 ** (limits.maxexp // 2 - 2), grad.dtype)
    g = lax.clamp(-bound, grad, bound)
    eps = jnp.maximum(c.eps, limits.tiny)

    rest = c.rest if c.waiting is None else jnp.where(c.waiting, 0, c.rest)
    e_g = c.rho * e_g + rest * (g * g)
    e_x = c.rho * e_x + (e_x + eps) * (c.rest * (g * g) / (e_g + eps))

    # (old e_x + eps) / (e_g + eps), rewritten in the new e_x. Every term is positive.
    above = e_x + c.rho * eps
    below = c.rho * e_g + (c.rest * (g * g) + jnp.maximum(c.rho * eps, limits.tiny))
    # Two roots, because the quotient underflows after a huge gradient.
    step = g * lax.rsqrt(below) * lax.sqrt(above)
    # The bound must not hide an infinite gradient: 0 * inf is NaN.
    return c.scale * step + 0 * grad, e_g, e_x
