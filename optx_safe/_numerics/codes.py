"""Floats in 8 or 16 bits. This is a checkpoint format.

A code is the leading bits of the float itself, less an offset. Each row has a header with its own
offset and number of mantissa bits, so a narrow row gets precision and a wide one range.

```text
header    1 bit    whether the row is new, and all minus zero (see `marks.py`)
         10 bits   the row's largest finite magnitude, rounded up to 2 mantissa bits
          3 bits   the number of mantissa bits, above the least
          1 bit    whether a value is negative; if none is, the sign bit of a code adds range
code     0 is zero, the largest magnitude is NaN, and the one below it is infinity
```

No value is ever multiplied by a scale, so one that has not changed is stored again exactly.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx_safe._base.coded import Codes, is_codes
from optx_safe._base.dtypes import FLOAT32, INT32, Dtype, dtype_of, shape_of
from optx_safe._base.trees import Shape
from optx_safe._numerics import devices, marks, noise

_SHORTEST_ROW = 32
# The least and the most mantissa bits. A signed row usually takes one more at least.
_MANTISSA = {8: (2, 6), 16: (7, 14)}
_COARSE = 21  # The bits of a float32 below its first two mantissa bits.
_SIXTEENTH = 2**19  # Of a binade, in the bits of a float32.
_LOST_VOTE = np.float32(127)  # A value out of reach outweighs so many within it.
_MARKED = 2**14  # In a header.
_INFINITY, _MAGNITUDE = 0x7F800000, 0x7FFFFFFF


class _Row(NamedTuple):
    """A header, unpacked."""

    shift: jax.Array  # The bits of a float32 that a code leaves out.
    offset: jax.Array
    largest: jax.Array  # The mask of a code's magnitude.
    zero: jax.Array  # The bits for which code 0 stands.


def key_for(dtype: Dtype, bits: int) -> str:
    return f"{dtype}_in_{bits}_bits"


def dtype_and_bits(stored: Codes) -> tuple[Dtype, int]:
    name, _, bits = next(iter(stored.codes)).removesuffix("_bits").rpartition("_in_")
    return jnp.dtype(name), int(bits)


def abstract(stored: Any) -> jax.ShapeDtypeStruct:
    """The shape and dtype of an array, or of what codes stand for."""
    if not is_codes(stored):
        return jax.ShapeDtypeStruct(shape_of(stored), dtype_of(stored))
    (code,) = stored.codes.values()
    return jax.ShapeDtypeStruct(shape_of(code), dtype_and_bits(stored)[0])


def widest_step(stored: Codes) -> float:
    """The most by which neighbouring codes differ, as a share of their value."""
    return 2.0 ** -_MANTISSA[dtype_and_bits(stored)[1]][0]


def is_finite(code: jax.Array, header: jax.Array) -> jax.Array:
    largest = _largest(header.astype(INT32) & 1, 8 * code.dtype.itemsize)
    return code.astype(INT32) & largest < largest - 1


def _header_shape(shape: Shape) -> Shape:
    """A row is the last axis, and those before it for as long as it is short."""
    kept = max(len(shape) - 1, 0)
    while kept and math.prod(shape[kept:]) < _SHORTEST_ROW:
        kept -= 1
    return shape[:kept] + (1,) * (len(shape) - kept)


def _largest(signed: jax.Array, bits: int) -> jax.Array:
    return np.int32(2**bits - 1) >> signed


def _unpacked(header: jax.Array, bits: int) -> _Row:
    header = header.astype(INT32)
    mantissa, largest = (header >> 1 & 7) + _MANTISSA[bits][0], _largest(header & 1, bits)
    offset = (_top(header) << (mantissa - 2)) - (largest - 2)
    return _Row(23 - mantissa, offset, largest, zero=(header & _MARKED) << 17)


def _top(header: jax.Array) -> jax.Array:
    return header.astype(INT32) >> 4 & 1023


def _as_bits(values: jax.Array) -> jax.Array:
    return lax.stop_gradient(values).astype(FLOAT32).view(INT32)


@functools.partial(jax.jit, static_argnames="bits")
def header_for(
    values: jax.Array, like: jax.Array, old: jax.Array | None = None, *, bits: int
) -> jax.Array:
    """The header of `values`. `like` is their last one, from which it takes its shape and a hint.

    A signed row gives up a mantissa bit for range if it would otherwise lose one value, since some
    momentum is always crossing zero, and one in 128 besides. Values that shrink fast from `old`, as
    momentum does that gets no gradient, buy no range. They do keep it: a row's small values often
    shrink together for a step, and would all be lost.
    """
    least, most = _MANTISSA[bits]
    floats = _as_bits(values)
    magnitude = floats & _MAGNITUDE
    magnitude = jnp.where(magnitude < _INFINITY, magnitude, 0)
    # One pass cannot count against the top that it is still looking for, so the last one serves.
    reach = (2 ** (bits - 1) - 4) >> (least - 1)
    lost = magnitude < (_top(like) - reach) << _COARSE
    if old is not None:
        was_wide = like & 15 == 1  # Signed, and with the least mantissa.
        lost &= was_wide | (magnitude >= (_as_bits(old) & _MAGNITUDE) - _SIXTEENTH)
    votes = jnp.where(magnitude == 0, 0, jnp.where(lost, _LOST_VOTE, np.float32(-1)))
    # Less 1, zero wraps round to the top, and so cannot be the smallest.
    terms = magnitude, -((magnitude - 1) & _MAGNITUDE)
    negative = (floats >> 31) & magnitude != 0
    axes = [axis for axis, size in enumerate(like.shape) if size == 1]
    high, low, signed, tally = devices.maxima_any_and_sum(terms, negative, votes, axes, like)

    signed = signed.astype(INT32)
    top = jnp.minimum((high + (2**_COARSE - 1)) >> _COARSE, (_INFINITY >> _COARSE) - 1)
    span = jnp.maximum(top - (-low >> _COARSE), 1)
    # The most mantissa bits with which the codes reach from the top down to the smallest value.
    room = _largest(signed, bits) - 3
    mantissa = 2 + lax.clz(span) - lax.clz(room)
    mantissa -= (span << jnp.maximum(mantissa - 2, 0) > room).astype(INT32)
    mantissa = jnp.clip(mantissa, least + jnp.where(tally > _LOST_VOTE, 0, signed), most)
    return (top << 4 | (mantissa - least) << 1 | signed).astype(jnp.uint16)


@functools.partial(jax.jit, static_argnames="bits")
def encode(
    values: jax.Array, header: jax.Array, seeds: jax.Array, waiting: jax.Array | None, *, bits: int
) -> Codes:
    """`values` as codes. Rounding is dithered, so it has no bias."""
    seeds = seeds if waiting is None else seeds + waiting.astype(seeds.dtype)  # See `LeafOrder`.
    floats = _as_bits(values)
    row, magnitude = _unpacked(header, bits), floats & _MAGNITUDE
    dither = (noise.dither(seeds, values.shape) >> 9).view(INT32) >> (23 - row.shift)
    # Below the range, a signed value becomes zero. An unsigned one may be a divisor, and does not.
    floor = jnp.minimum(magnitude, row.largest >> (bits - 1))
    code = jnp.clip(((magnitude + dither) >> row.shift) - row.offset, floor, row.largest - 2)
    code = jnp.where(
        magnitude < _INFINITY, code, row.largest - (magnitude == _INFINITY).astype(INT32)
    )
    code = jnp.where(magnitude == 0, 0, code | (floats >> 31 & ~row.largest))
    return Codes({key_for(values.dtype, bits): code.astype(f"uint{bits}")}, header)


@functools.partial(jax.jit, static_argnames="bits")
def first_codes(values: jax.Array, like: jax.Array | None, seeds: jax.Array, *, bits: int) -> Codes:
    """`encode` for values that have no last header. `like` is one of the shape to use."""
    # Under `jit`, XLA would spend minutes folding the header of a large constant.
    values = jnp.where(lax.optimization_barrier(True), values, 0)
    if like is None:
        header = header_for(values, jnp.zeros(_header_shape(values.shape), jnp.uint16), bits=bits)
    else:
        header = header_for(values, header_for(values, like, bits=bits), bits=bits)
    axes = tuple(axis for axis, size in enumerate(header.shape) if size == 1)
    marked = marks.is_marked(values).all(axes, keepdims=True)
    header |= devices.resharded_like(marked, header).astype(header.dtype) * np.uint16(_MARKED)
    return encode(values, header, seeds, None, bits=bits)


@jax.jit
def decode(stored: Codes) -> jax.Array:
    (code,), (dtype, bits) = stored.codes.values(), dtype_and_bits(stored)
    code, row = jnp.asarray(code, INT32), _unpacked(stored.header, bits)
    magnitude = code & row.largest
    beyond = magnitude - (row.largest - 1)
    floats = jnp.where(beyond < 0, (magnitude + row.offset) << row.shift, _INFINITY | beyond << 22)
    floats = jnp.where(magnitude == 0, row.zero, floats | (code ^ magnitude) << (32 - bits))
    return floats.view(FLOAT32).astype(dtype)
