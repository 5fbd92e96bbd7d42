"""Any optimizer's state in 8 or 16 bits."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax

from optx_safe._base import hyperparams as hyper
from optx_safe._base import keywords
from optx_safe._base.by_value import Transformation, by_value
from optx_safe._base.coded import Codes, boxes_inside, boxes_outside, is_codes
from optx_safe._base.dtypes import shape_of
from optx_safe._base.trees import Leaves, Tree, abstract_call, record_of, trainable, widen
from optx_safe._contract import checks
from optx_safe._contract.checks import STATE
from optx_safe._contract.step import LeafStep, Step
from optx_safe._inner.inner import Inner
from optx_safe._inner.wrapper import wrapper
from optx_safe._inspection.must_stay_wide import FORMATS
from optx_safe._numerics import codes, noise
from optx_safe._stages import walk
from optx_safe._states import QuantizedState
from optx_safe._transforms.quantize_state import coded_step
from optx_safe._transforms.quantize_state.choice import Choice

_WHO = "quantize_state"
_UINT32 = jnp.dtype("uint32")
_SETTINGS = STATE._replace(
    remedy="Use the `bits` with which the state was made, or change them with from_plain_state."
)


@by_value
def quantize_state(
    inner: optax.GradientTransformation,
    *,
    bits: Literal[8, 16] = 8,
    min_size: int = 4096,
    key: jax.Array | int | None = None,
    keep: Callable[[Any], bool] | None = None,
    layout: Literal["format_2", "format_3"] | None = None,
) -> Transformation:
    """Keeps the per-parameter state of `inner` in 8 or 16 bits, and runs `inner` in float32.

    It narrows each real array of state that has its parameter's shape, such as Adam's moments.
    These stay as they are: small leaves, counters, factored statistics, the sums of a window,
    residuals, complex and float64 leaves, state that holds weights, state that enters a
    difference, as in centred RMSprop, and state on which no update depends. `audit` shows which is
    which.

    Args:
        inner: Any Optax transformation.
        bits: 8 or 16.
        min_size: The number of weights from which a leaf's state is narrowed.
        key: A PRNG key or a seed for the dither, 0 by default. Replicas must share it.
        keep: `keep(path)` returns True for each further array of the inner state that is to stay
            wide. `path` is a JAX key path. It also answers `"nu" in path`, and `str(path)` is
            like `"0/nu/dense/kernel"`.
        layout: `"format_2"` or `"format_3"` builds the state as that checkpoint format had it, to
            restore one.

    Raises:
        ValueError: From `update`, if `inner` needs a keyword of its own, and the call shows that
            an array which `init` has narrowed must stay wide. Select it with `keep`.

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
    if layout is not None:
        hyper.check_choice(_WHO, "layout", layout, ["format_2", "format_3"])
    if not (keep is None or callable(keep)):
        raise TypeError(f"{_WHO}: `keep` must be a function of a path, got {keep!r:.80}.")

    def on_decoded_state(grads: Tree, state: Tree, params: Tree = None, **more: Any) -> Tree:
        return wrapped.tx.update(grads, state, params, **more | _for_those_inside(state))

    decoded = optax.GradientTransformationExtraArgs(wrapped.tx.init, on_decoded_state)  # pyright: ignore[reportArgumentType]
    width, choice = int(bits), Choice(decoded, int(min_size), keep, FORMATS[layout])

    def init(params: Tree) -> QuantizedState:
        weights = trainable(params)
        # A stage that rounds for half-precision weights has to see them as they are.
        if not walk.rounding_stages(abstract_call(wrapped.tx.init, weights)):
            weights = widen(weights)
        state = QuantizedState(
            dither_seed=noise.key_data(key)[0],
            dither_step=jnp.zeros((), _UINT32),
            inner_state=wrapped.init(weights),
            dtypes=record_of(params),
        )
        leaves, treedef = jax.tree.flatten(state.inner_state)
        seeds = _seeds(state)
        for i in choice.narrowable(weights, state.inner_state):
            leaves[i] = codes.first_codes(leaves[i], None, noise.Seeds.of(seeds, i), bits=width)
        narrowed = treedef.unflatten(leaves)
        return state._replace(
            inner_state=narrowed if layout == "format_2" else boxes_inside(narrowed)
        )

    def advance(step: Step, state: QuantizedState) -> tuple[Leaves, QuantizedState]:
        stored = boxes_outside(state.inner_state)
        _check_codes(stored, width)
        if not walk.rounding_stages(state):
            step = step.with_leaves(map(LeafStep.widened, step.leaves))
        if keywords.DECODED not in step.keywords:
            choice.check(step, stored)
        step = step.with_keywords(**_for_those_inside(stored))
        state = state._replace(dither_step=state.dither_step + 1)
        steps, new = coded_step.update(wrapped, step, stored, _seeds(state))
        # Moving a box keeps the order of the leaves, so this puts each back where it was.
        new = jax.tree.structure(state.inner_state).unflatten(jax.tree.leaves(new))
        return steps, state._replace(inner_state=new)

    return wrapper(_WHO, QuantizedState, init, advance, dither_seed=_UINT32, dither_step=_UINT32)


def _for_those_inside(state: Tree) -> dict[str, None]:
    """Another `quantize_state` in there will find its codes wide, and need not warn of that."""
    is_nested = walk.first(state, lambda stage: stage.view == "decoded")
    return {keywords.DECODED: None} if is_nested else {}


def _seeds(state: QuantizedState) -> jax.Array:
    leaves = len(jax.tree.leaves(state.inner_state, is_leaf=is_codes))
    return noise.dither_table(state.dither_seed, leaves, state.dither_step)


def _check_codes(state: Tree, bits: int) -> None:
    """Those of another `quantize_state` inside have that one's number of bits."""

    def well_formed(node: Any, bits: int | None) -> Any:
        if isinstance(node, QuantizedState):
            return jax.tree.map(lambda inside: well_formed(inside, None), node, is_leaf=is_codes)
        if not is_codes(node):
            return node
        (code,), (dtype, own) = node.codes.values(), codes.dtype_and_bits(node)
        bits = bits or own
        return Codes(
            {codes.key_for(dtype, bits): jax.ShapeDtypeStruct(shape_of(code), f"uint{bits}")},
            jax.ShapeDtypeStruct(shape_of(node.header), jnp.uint16),
        )

    def is_a_node(node: Any) -> bool:
        return is_codes(node) or isinstance(node, QuantizedState)

    expected = jax.tree.map(lambda node: well_formed(node, bits), state, is_leaf=is_a_node)
    checks.require_alike(_WHO, _SETTINGS, state, expected)
