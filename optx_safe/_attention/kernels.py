"""Calling a fused kernel that has the signature of `jax.nn.dot_product_attention`.

Kernels differ on a row with no key. So none is given such a row, and its result is put in after.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optx_safe._attention import scoring
from optx_safe._attention.masks import WEIGHTS_OF_THE_MEAN, Reading
from optx_safe._attention.scoring import MASKED
from optx_safe._base.dtypes import widened
from optx_safe._ir.program import Var

Kernel = Callable[..., jax.Array]
Values = Mapping[Var, Any]
_LOWEST_BIAS = 3 * MASKED  # It still masks, and overflows in no kernel, even in float16.


def settings_of(reading: Reading, lengths: tuple[int, int]) -> dict[str, Any]:
    """Those that are no arrays. They leave out what a dense mask says."""
    (lowest, highest, is_exact), (queries, keys) = reading.band, lengths
    settings: dict[str, Any] = {"scale": reading.scale if reading.scale > 0 else 1.0}
    # Libraries disagree on where the diagonal of a rectangle lies.
    if queries == keys and highest <= 0:
        settings["is_causal"] = True
    has_a_window = lowest > 1 - queries or 0 < highest < keys - 1
    if queries == keys and is_exact and has_a_window:
        settings["local_window_size"] = -lowest, highest
    return settings


def has_a_dense_mask(reading: Reading, lengths: tuple[int, int]) -> bool:
    (lowest, highest, is_exact), (queries, keys) = reading.band, lengths
    return not is_exact or (queries != keys and (lowest, highest) != (1 - queries, keys - 1))


def attend(
    kernel: Kernel,
    reading: Reading,
    values: Values,
    qkv: tuple[jax.Array, jax.Array, jax.Array],
    in_blocks: Callable[[jax.Array], jax.Array],
) -> jax.Array:
    """`values` are those of the operands. `in_blocks` computes the rows that are flagged."""
    q, k, v = qkv
    lengths = q.shape[1], k.shape[1]
    shape = q.shape[0], k.shape[2], q.shape[2] // k.shape[2], *lengths
    q = _scaled(q, reading, values, shape)
    settings = settings_of(reading, lengths)
    offsets = scoring.offsets(
        reading.masks, [values[x] for x in scoring.operands_of(reading.masks)]
    )
    offsets = lax.stop_gradient(offsets)
    bias = _bias(reading, values)
    flags = _is_odd(reading, offsets, bias)
    if has_a_dense_mask(reading, lengths):
        settings["mask"] = _by_head((offsets > MASKED) | flags, shape)
    if bias is not None:
        settings["bias"] = _by_head(jnp.where(flags, 0, jnp.maximum(bias, _LOWEST_BIAS)), shape)
    result = kernel(q, k, v, **settings)
    if reading.keyless == "absent":
        return result
    flags = jnp.broadcast_to(flags, (*flags.shape[:3], lengths[0], 1))
    is_odd = _by_head(flags, flags.shape[:1] + shape[1:3] + flags.shape[3:]).swapaxes(1, 2)
    if reading.keyless == "unknown":
        other = in_blocks(flags)
    else:
        other = _without_keys(reading, is_odd, q * settings["scale"], k, v)
    return jnp.where(is_odd, other.astype(result.dtype), result)


def _scaled(q: jax.Array, reading: Reading, values: Values, shape: tuple[int, ...]) -> jax.Array:
    if not reading.factors and reading.scale > 0:
        return q
    one = jnp.full((1,) * 5, 1 if reading.scale > 0 else reading.scale, widened(q.dtype))
    changes = [change._replace(dtype=one.dtype) for change in reading.factors]
    factor = scoring.changed(one, changes, [values[x] for x in scoring.operands_of(changes)])
    return (q * _by_head(factor, (*shape[:3], *factor.shape[3:])).swapaxes(1, 2)).astype(q.dtype)


def _bias(reading: Reading, values: Values) -> jax.Array | None:
    """A sum or a multiple is in at least float32."""
    terms = [(jnp.array(values[var], ndmin=5), multiplier) for var, multiplier in reading.biases]
    if not terms or [multiplier for _, multiplier in terms] == [1]:
        return terms[0][0] if terms else None
    return jnp.asarray(sum(term.astype(widened(term.dtype)) * own for term, own in terms))


def _is_odd(reading: Reading, offsets: jax.Array, bias: jax.Array | None) -> jax.Array:
    """Flags each row that has no key, or whose mask turns out to be something else."""
    if reading.keyless == "absent":
        return jnp.zeros((1,) * 5, bool)
    total = offsets if bias is None else offsets.astype(widened(offsets.dtype)) + bias
    flags = ~(total > MASKED / 2).any(-1, keepdims=True)
    if reading.keyless == "unknown":
        flags |= ~((offsets == 0) | (offsets <= MASKED)).all(-1, keepdims=True)
    return flags


def _by_head(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """From the five axes of scores of this `shape` to four. Rows and heads may stay 1."""
    heads = (1, 1) if array.shape[1:3] == (1, 1) else shape[1:3]
    array = jnp.broadcast_to(array, (array.shape[0], *heads, *shape[3:]))
    return array.reshape(array.shape[0], math.prod(heads), *shape[3:])


def _without_keys(
    reading: Reading, is_odd: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array
) -> jax.Array:
    groups, wide = q.shape[2] // k.shape[2], widened(v.dtype)
    mean = v.mean(1, wide, keepdims=True)
    weight = WEIGHTS_OF_THE_MEAN[reading.keyless]
    result = jnp.where(is_odd, weight, 0) * _for_each_group(mean, groups, 2)
    if reading.keyless != "moving mean":
        return result
    # The mask has swallowed the scores, but not their gradient: that of a softmax at zero.
    centred = lax.stop_gradient(v - mean).astype(v.dtype)
    slope = jnp.einsum("bkhd,bkhe->bhde", k, centred, preferred_element_type=wide)
    slope = _for_each_group(slope / k.shape[1], groups, 1).astype(q.dtype)
    change = jnp.einsum("bqhd,bhde->bqhe", q, slope)
    return result + (change - lax.stop_gradient(change))


def _for_each_group(array: jax.Array, groups: int, axis: int) -> jax.Array:
    """As `jnp.repeat`, which refuses an axis that an explicit mesh splits."""
    before, after = array.shape[: axis + 1], array.shape[axis + 1 :]
    repeated = jnp.broadcast_to(jnp.expand_dims(array, axis + 1), (*before, groups, *after))
    return repeated.reshape(*before[:-1], -1, *after)
