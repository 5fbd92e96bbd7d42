"""Any optimizer's state in 8 or 16 bits."""

import functools
import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optx_safe._base import hyperparams as hyper
from optx_safe._base.by_value import Transformation, by_value, public_path
from optx_safe._base.dtypes import FLOAT32, Record, dtype_of, shape_of, widened
from optx_safe._base.trees import Tree, abstract_call, flatten, record_of, trainable, widen
from optx_safe._contract import checks
from optx_safe._contract.expected_grads import check_wrapped_step, rounding_stages
from optx_safe._contract.step import LeafStep, check_scalars, check_state_type
from optx_safe._contract.wordings import STATE
from optx_safe._inner.inner import Inner
from optx_safe._numerics import codes, devices, noise
from optx_safe._numerics.codes import Codes, is_codes
from optx_safe._stages import walk
from optx_safe._stages.stage import Stage
from optx_safe._transforms.quantize_state import coded_step
from optx_safe._transforms.quantize_state.weight_copies import holding_weights

_WHO = "quantize_state"
_UINT32 = jnp.dtype("uint32")
_SETTINGS = STATE._replace(remedy="Use the `bits` with which the state was made.")


@public_path
class QuantizedState(NamedTuple):
    """The state of `quantize_state`."""

    dither_seed: jax.Array
    dither_step: jax.Array
    inner_state: Tree
    """The inner state, with `Codes` in place of the arrays that are narrowed."""
    dtypes: Record

    def stage(self) -> Stage:
        return Stage(_WHO, inner="inner_state", dtypes=self.dtypes, widens_state=True)


@by_value
def quantize_state(
    inner: optax.GradientTransformation,
    *,
    bits: Literal[8, 16] = 8,
    min_size: int = 4096,
    key: jax.Array | int | None = None,
) -> Transformation:
    """Keeps the per-parameter state of `inner` in 8 or 16 bits, and runs `inner` in float32.

    It narrows each real array of state that has its parameter's shape, such as Adam's moments.
    These stay as they are: small leaves, counters, factored statistics, the sums of a window,
    residuals, complex and float64 leaves, and state that holds weights.
    `audit` shows which is which.

    Args:
        inner: Any Optax transformation.
        bits: 8 or 16.
        min_size: The number of weights from which a leaf's state is narrowed.
        key: A PRNG key or a seed for the dither, 0 by default. Replicas must share it.

    Examples:
        >>> params = {"w": jnp.ones((1024, 1024), jnp.bfloat16)}
        >>> tx = optx_safe.quantize_state(optax.adamw(1e-3))
        >>> tx = optx_safe.mixed_precision(tx, residual_dtype=jnp.int8)
        >>> round(optx_safe.audit(tx, params).state_bytes_per_weight, 2)
        3.0
    """
    wrapped = Inner(_WHO, inner)
    hyper.check_static_integer(_WHO, "bits", bits, 1)
    hyper.check_number(
        _WHO, "bits", bits, hyper.Range("8 or 16", lambda x: x in (8, 16)), kinds="iu"
    )
    hyper.check_static_integer(_WHO, "min_size", min_size, 0)
    hyper.check_key(_WHO, key)
    width = int(bits)

    def init(params: Tree) -> QuantizedState:
        weights = trainable(params)
        # A stage that rounds for half-precision weights has to see them as they are.
        if not rounding_stages(abstract_call(wrapped.tx.init, weights)):
            weights = widen(weights)
        state = QuantizedState(
            dither_seed=noise.key_data(key)[0],
            dither_step=jnp.zeros((), _UINT32),
            inner_state=wrapped.init(weights),
            dtypes=record_of(params),
        )
        chosen = _narrowable(wrapped, weights, state.inner_state, min_size)

        def narrow(i: int, leaf: Any) -> Any:
            if i not in chosen:
                return leaf
            # Under `jit`, XLA would spend minutes folding the header of a large constant.
            leaf = jnp.where(jax.lax.optimization_barrier(True), leaf, 0)
            like = jnp.zeros(codes.header_shape(leaf.shape), jnp.uint16)
            header = codes.header_for(leaf, like, bits=width)
            return codes.encode(leaf, header, _seeds(state, i), None, bits=width)

        leaves, treedef = jax.tree.flatten(state.inner_state)
        narrowed = treedef.unflatten(map(narrow, range(len(leaves)), leaves))
        return devices.place(state._replace(inner_state=narrowed), params)

    def update(
        updates: Tree, state: Any, params: Tree | None = None, **extra_args: Any
    ) -> tuple[Tree, QuantizedState]:
        state = check_state_type(_WHO, state, QuantizedState)
        state = check_scalars(_WHO, state, dither_seed=_UINT32, dither_step=_UINT32)
        step = check_wrapped_step(_WHO, updates, state, params, extra_args)
        _check_codes(state.inner_state, width)
        wide = (
            step if rounding_stages(state) else step.with_leaves(map(LeafStep.widened, step.leaves))
        )
        state = state._replace(dither_step=state.dither_step + 1)
        seeds = functools.partial(_seeds, state)
        steps, new = coded_step.update(wrapped, wide, state.inner_state, seeds, width)
        return step.updates(steps), state._replace(inner_state=new)

    return Transformation(init, update)


def _seeds(state: QuantizedState, index: int) -> jax.Array:
    return noise.dither_seeds(state.dither_seed, index, state.dither_step)


def _narrowable(inner: Inner, params: Tree, state: Tree, min_size: int) -> set[int]:
    """The indices, among the leaves of `state`, of those that can do with fewer bits."""
    leaves, treedef = jax.tree.flatten(state)
    weights, indices = flatten(params)[0], treedef.unflatten(range(len(leaves)))
    chosen: set[int] = set()

    def consider(owner: int, part: Tree) -> None:
        for i in jax.tree.leaves(part) if not is_codes(part) else ():
            dtype, shape = dtype_of(leaves[i]), shape_of(leaves[i])
            large = shape and math.prod(shape) >= max(min_size, 1)
            if large and shape == shape_of(weights[owner]) and widened(dtype) == FLOAT32:
                chosen.add(i)

    if jax.tree.leaves(params):
        inner.map_owned(consider, params, indices)
    for own, stage in walk.nodes(indices):
        if stage.exact:
            chosen -= set(jax.tree.leaves([getattr(own, field) for field in stage.per_param]))
    # An error in a copy of the weights is an error in the weights, however small their steps are.
    return chosen - holding_weights(inner.tx, params, state) if chosen else chosen


def _check_codes(state: Tree, bits: int) -> None:
    def well_formed(node: Any) -> Any:
        if not is_codes(node):
            return node
        (code,), (dtype, _) = node.codes.values(), codes.dtype_and_bits(node)
        return Codes(
            {codes.key_for(dtype, bits): jax.ShapeDtypeStruct(shape_of(code), f"uint{bits}")},
            jax.ShapeDtypeStruct(shape_of(node.header), jnp.uint16),
        )

    checks.require_alike(_WHO, _SETTINGS, state, jax.tree.map(well_formed, state, is_leaf=is_codes))
