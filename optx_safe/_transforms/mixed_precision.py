"""Float32 optimizers for half-precision weights."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optx_safe._base import hyperparams as hyper
from optx_safe._base.by_value import Transformation, by_value
from optx_safe._base.dtypes import (
    FLOAT32,
    NOT_AN_ARRAY,
    Dtype,
    dtype_of,
    from_record,
    is_half,
    is_key,
    overridden,
    shape_of,
    storage_dtypes,
    to_record,
)
from optx_safe._base.trees import Tree, flatten
from optx_safe._compose.inner import Inner, trainable
from optx_safe._contract.step import Leaves, Step, cast_leaves, check_state_type, check_step
from optx_safe._numerics import devices
from optx_safe._numerics import rounding as rounders
from optx_safe._numerics.turns import Turns
from optx_safe._states import MixedPrecisionState

_WHO = "mixed_precision"
_ROUNDINGS = ("compensated", "stochastic", "nearest")
_RESIDUAL_DTYPES = ("float32", "bfloat16", "float16")
_KEY_IMPL = "threefry2x32"  # Fixed, so that a saved key means the same everywhere.


@by_value
def mixed_precision(
    inner: optax.GradientTransformation,
    *,
    rounding: str = "compensated",
    grad_dtype: Any = None,
    residual_dtype: Any = None,
    key: jax.Array | int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Runs `inner` in float32 for half-precision parameters, and keeps their small updates.

    ```text
    compensated   new = round(parameter + residual + update); residual = what that left out
    stochastic    new = a neighbour of parameter + update, chosen so that the mean is exact
    nearest       new = round(parameter + round(update))
    ```

    Updates leave in each parameter's dtype. A zero update leaves its weight bit for bit as it
    was. Leaves of float32 or wider pass through. `update` needs `params`, and nothing may scale
    its result, so put this around the whole chain.

    Args:
        inner: Any Optax transformation.
        rounding: `"compensated"`, `"stochastic"` or `"nearest"`.
        grad_dtype: The dtype in which the gradients of all real leaves arrive, if it is not
            their parameters'.
        residual_dtype: For compensated rounding: float32 (the default), bfloat16 or float16.
        key: For stochastic rounding: a PRNG key or a seed, 0 by default. Replicas must
            share it.

    Examples:
        >>> tx = optx_safe.mixed_precision(optx_safe.sgd(1e-3))
        >>> x = jnp.bfloat16(1.0)
        >>> state = tx.init(x)
        >>> for _ in range(500):
        ...     update, state = tx.update(jnp.bfloat16(1.0), state, x)
        ...     x = optax.apply_updates(x, update)
        >>> print(x)
        0.5
    """
    wrapped = Inner(_WHO, inner)
    hyper.check_choice(_WHO, "rounding", rounding, _ROUNDINGS)
    declared = hyper.float_dtype(_WHO, "grad_dtype", grad_dtype)
    residual = hyper.float_dtype(_WHO, "residual_dtype", residual_dtype)
    residual = FLOAT32 if residual is None else residual
    hyper.check_choice(_WHO, "residual_dtype", residual.name, _RESIDUAL_DTYPES)
    _check_key(key)

    def residual_dtypes(dtypes: Sequence[Dtype]) -> list[Dtype]:
        return [residual if is_half(dtype) else NOT_AN_ARRAY for dtype in dtypes]

    def grad_record(dtypes: Sequence[Dtype]) -> Any:
        return to_record([overridden(dtype, declared) for dtype in dtypes])

    def init(params: Tree) -> MixedPrecisionState:
        leaves, treedef = flatten(params)
        dtypes = [*map(dtype_of, leaves)]
        wide = cast_leaves(flatten(trainable(params))[0], storage_dtypes(dtypes))
        residuals = None
        if rounding == "compensated":
            residuals = treedef.unflatten(devices.zeros_like(leaves, residual_dtypes(dtypes)))
        state = MixedPrecisionState(
            residual=residuals,
            rounding_key=_key_data(key) if rounding == "stochastic" else None,
            inner_state=wrapped.init(treedef.unflatten(wide)),
            dtypes=to_record(dtypes),
            grad_dtypes=grad_record(dtypes),
        )
        return devices.place(state, params)

    def update(
        updates: Tree, state: Any, params: Tree | None = None, **extra_args: Any
    ) -> tuple[Tree, MixedPrecisionState]:
        state = check_state_type(_WHO, state, MixedPrecisionState)
        if params is None:
            raise ValueError(
                f"{_WHO}: `params` is missing, and rounding depends on the weights. "
                "Call update(grads, state, params)."
            )
        expected = grad_record(from_record(state.dtypes))
        step = check_step(_WHO, updates, params, state.dtypes, grad_record=expected)
        wide = _widened(step)
        steps, inner_state = wrapped.update(wide, wide.grads, state.inner_state, extra_args)
        steps = cast_leaves(steps, wide.dtypes)
        state = state._replace(inner_state=inner_state)
        if rounding == "compensated":
            residuals = step.state_leaves("residual", state.residual, residual_dtypes(step.dtypes))
            _compensate(step, steps, residuals)
            state = state._replace(residual=step.tree(residuals))
        elif rounding == "stochastic":
            next_key, seeds = _draw(state.rounding_key, len(steps))
            for i, weight in _half_weights(step):
                steps[i] = rounders.stochastic(steps[i], weight, seeds[i])
            state = state._replace(rounding_key=next_key)
        return step.updates(steps), state

    return Transformation(init, update)


def _widened(step: Step) -> Step:
    dtypes = storage_dtypes(step.dtypes)
    grads, params = (cast_leaves(leaves or [], dtypes) for leaves in (step.grads, step.params))
    return dataclasses.replace(step, dtypes=dtypes, grad_dtypes=dtypes, grads=grads, params=params)


def _half_weights(step: Step) -> list[tuple[int, jax.Array]]:
    weights = enumerate(step.present(step.params or []))
    return [(i, weight) for i, weight in weights if weight is not None and is_half(weight.dtype)]


def _compensate(step: Step, steps: Leaves, residuals: Leaves) -> None:
    """Rounds `steps` and renews `residuals`, in the lists given."""
    turns = Turns()
    for i, weight in _half_weights(step):
        waiting = turns.wait(weight)
        steps[i], residuals[i] = rounders.compensated(steps[i], weight, residuals[i], waiting)
        turns.done(residuals[i])


def _check_key(key: Any) -> None:
    dtype, shape = dtype_of(key), shape_of(key)
    raw = dtype == jnp.uint32 and len(shape) == 1
    single = not shape and (is_key(dtype) or getattr(dtype, "kind", None) in ("i", "u"))
    if not (key is None or raw or single):
        raise ValueError(f"{_WHO}: `key` must be one PRNG key or an integer, got {key!r:.80}.")


def _key_data(key: Any) -> jax.Array:
    """Raw data, because typed keys do not pass through every checkpoint library."""
    if not is_key(dtype_of(key)) and not shape_of(key):
        key = jax.random.key(0 if key is None else key, impl=_KEY_IMPL)
    elif not is_key(dtype_of(key)):
        key = jax.random.wrap_key_data(key)
    return jax.random.bits(key, (2,), jnp.uint32)


def _draw(key_data: Any, leaves: int) -> tuple[jax.Array, jax.Array]:
    """The next key, and two seeds for each leaf."""
    if key_data is None:
        raise ValueError(f"{_WHO}: `state` has no key; it was made with another `rounding`.")
    key = jax.random.wrap_key_data(jnp.asarray(key_data), impl=_KEY_IMPL)
    bits = jax.random.bits(key, (leaves + 1, 2), jnp.uint32)
    return bits[0], bits[1:]
