"""Float32 optimizers for half-precision weights."""

import contextlib
import dataclasses
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from optx_safe._base import hyperparams as hyper
from optx_safe._base.by_value import Transformation, by_value
from optx_safe._base.differences import leaf_differences
from optx_safe._base.dtypes import (
    FLOAT32,
    Dtype,
    cast,
    dtype_of,
    from_record,
    is_half,
    overridden,
    to_record,
)
from optx_safe._base.errors import DtypeError, StructureError, message
from optx_safe._base.trees import Leaves, Tree, flatten, record_of, spread_prefix, trainable, widen
from optx_safe._contract import checks
from optx_safe._contract.checks import STATE
from optx_safe._contract.step import LeafStep, Step, check_step, checked_state
from optx_safe._inner.inner import Inner
from optx_safe._inner.wrapper import checked_init
from optx_safe._numerics import compensation, devices, noise, stochastic
from optx_safe._numerics.leaf_order import LeafOrder
from optx_safe._states import MixedPrecisionState

_WHO = "mixed_precision"
Rounding = Literal["compensated", "stochastic", "nearest"]
_RESIDUAL_DTYPES = ("float32", "bfloat16", "float16", "int16", "int8")
_KEY = jax.ShapeDtypeStruct((2,), jnp.uint32)
_SETTINGS = STATE._replace(
    remedy="The state was made with another `rounding` or `residual_dtype`. To change them, move "
    "the weights with full_precision and from_full_precision."
)


@by_value
def mixed_precision(
    inner: optax.GradientTransformation,
    *,
    rounding: Rounding = "compensated",
    grad_dtype: DTypeLike | Tree = None,
    residual_dtype: DTypeLike | None = None,
    key: jax.Array | int | None = None,
) -> Transformation:
    """Runs `inner` in float32 for half-precision parameters, and keeps their small updates.

    ```text
    compensated   new = round(parameter + residual + update); residual = what that left out
    stochastic    new = a neighbour of parameter + update, chosen so that the mean is exact
    nearest       new = round(parameter + round(update))
    ```

    Updates leave in each parameter's dtype. A zero update leaves its weight bit for bit as it
    was. `inner` sees each parameter plus its residual. Leaves of float32 or wider pass through.
    `update` needs `params`, and nothing may scale its result, so put this around the whole chain.

    Args:
        inner: Any Optax transformation.
        rounding: `"compensated"`, `"stochastic"` or `"nearest"`.
        grad_dtype: The dtype in which the gradients of real leaves arrive, if it is not their
            parameters'. It may be a tree of dtypes, or `None`s, that is a prefix of the parameters.
        residual_dtype: For compensated rounding: float32 (the default), bfloat16, float16, or
            int16 or int8, which count fractions of the weight's last place.
        key: For stochastic rounding and integer residuals: a PRNG key or a seed, 0 by default.
            Replicas must share it.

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
    hyper.check_choice(_WHO, "rounding", rounding, get_args(Rounding))
    declared = jax.tree.map(lambda dtype: hyper.float_dtype(_WHO, "grad_dtype", dtype), grad_dtype)
    residual = _residual_dtype(residual_dtype)
    compensates = rounding == "compensated"
    # The name of the entry that holds the key, if an integer residual needs one for its dither.
    key_name = f"{residual}_residual" if compensates and residual.kind == "i" else None
    hyper.check_key(_WHO, key)

    def stored(dtype: Dtype) -> Dtype | None:
        return residual if is_half(dtype) else None

    def packed(key_data: Any) -> Tree:
        if key_name:
            return {key_name: key_data}
        return key_data if rounding == "stochastic" else None

    @checked_init
    def init(params: Tree) -> MixedPrecisionState:
        _refuse_unsigned(params)
        return MixedPrecisionState(
            residual=devices.buffers_like(params, stored) if compensates else None,
            rounding_key=packed(noise.key_data(key)),
            inner_state=wrapped.init(widen(trainable(params))),
            dtypes=record_of(params),
            grad_dtypes=to_record(_grad_dtypes(declared, params)),
        )

    def update(
        updates: Tree, state: Any, params: Tree | None = None, **extra_args: Any
    ) -> tuple[Tree, MixedPrecisionState]:
        state = checked_state(_WHO, state, MixedPrecisionState)
        if params is None:
            raise ValueError(
                f"{_WHO}: `params` is missing, and rounding depends on the weights. "
                "Call update(grads, state, params)."
            )
        expected = from_record(state.grad_dtypes)
        if jax.tree_util.treedef_is_leaf(jax.tree.structure(declared)):
            expected = [overridden(dtype, declared) for dtype in from_record(state.dtypes)]
        step = check_step(_WHO, updates, state, params, extra_args, grad_dtypes=expected)
        like = {"rounding_key": packed(_KEY)}
        checks.require_alike(_WHO, _SETTINGS, {"rounding_key": state.rounding_key}, like)
        residuals = seeds = [None] * len(step.leaves)
        if compensates:
            residuals = step.state_leaves("residual", state.residual, stored)
        if state.rounding_key is not None:
            next_key, seeds = noise.draw(jax.tree.leaves(state.rounding_key)[0], len(step.leaves))
            state = state._replace(rounding_key=packed(next_key))

        wide = step.with_leaves(map(_with_true_weight, step.leaves, residuals))
        steps, inner_state = wrapped.update(wide, state.inner_state)
        steps = wide.map(lambda leaf, update: cast(update, leaf.dtype), steps)
        if compensates:
            steps, residuals = _compensated(step, steps, residuals, seeds)
            state = state._replace(residual=step.tree(residuals))
        elif rounding == "stochastic":
            steps = step.map(_stochastic, steps, seeds)
        return step.updates(steps), state._replace(inner_state=inner_state)

    return Transformation(init, update)


def _grad_dtypes(declared: Tree, params: Tree) -> list[Dtype]:
    try:
        overrides = spread_prefix(declared, params)
    except ValueError as error:
        raise StructureError(
            f"{_WHO}: `grad_dtype` is not a prefix of the parameters: {error!s:.200}\n"
            "Pass one dtype, or a tree of dtypes shaped like `params`."
        ) from None
    return [*map(overridden, map(dtype_of, flatten(params)[0]), overrides)]


def _refuse_unsigned(params: Tree) -> None:
    dtypes = map(dtype_of, flatten(params)[0])
    pairs = [(d, FLOAT32 if is_half(d) and float(jnp.finfo(d).min) >= 0 else d) for d in dtypes]
    if checks.refused(pairs, always=True):
        raise DtypeError(
            message(
                f"{_WHO}: these parameters' dtype has no sign, so it cannot hold a negative update",
                [(leaf.path, str(leaf.found)) for leaf in leaf_differences(params, pairs)],
                "Cast them to bfloat16, or leave them out with optax.partition around this.",
            )
        )


def _residual_dtype(requested: Any) -> Dtype:
    name = "float32" if requested is None else requested
    with contextlib.suppress(TypeError):
        name = jax.dtypes.canonicalize_dtype(jnp.dtype(name)).name
    hyper.check_choice(_WHO, "residual_dtype", name, _RESIDUAL_DTYPES)
    return jnp.dtype(name)


def _with_true_weight(leaf: LeafStep, residual: jax.Array | None) -> LeafStep:
    """The leaf as the inner stage sees it. Decay and constraints need the true weight."""
    if residual is None or leaf.param is None:
        return leaf.widened()
    return dataclasses.replace(leaf.widened(), param=compensation.true_weight(leaf.param, residual))


def _compensated(
    step: Step, steps: Leaves, residuals: Leaves, seeds: Leaves
) -> tuple[Leaves, Leaves]:
    steps, residuals, order = list(steps), list(residuals), LeafOrder()
    for i, leaf in enumerate(step.leaves):
        if leaf.grad is not None and is_half(leaf.dtype):
            steps[i], residuals[i] = compensation.compensated(
                steps[i], leaf.param, residuals[i], seeds[i], order.wait(leaf.param)
            )
            order.done(residuals[i])
    return steps, residuals


def _stochastic(leaf: LeafStep, update: jax.Array, seeds: noise.Seeds) -> jax.Array:
    return stochastic.stochastic(update, leaf.param, seeds) if is_half(leaf.dtype) else update
