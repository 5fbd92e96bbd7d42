"""Floats in 8 or 16 bits. This is a checkpoint format.

A code is the leading bits of the float itself, less an offset. Each row has a header with its own
offset and number of mantissa bits, so a narrow row gets precision and a wide one range.

```text
header    1 bit    whether the row is tapered: its top four binades have one more mantissa bit
          1 bit    whether the row is new, and all minus zero (see `marks.py`)
         10 bits   the row's largest finite magnitude, rounded up to 2 mantissa bits
          3 bits   the number of mantissa bits, above the least
          1 bit    whether a value is negative; if none is, the sign bit of a code adds range
code     0 is zero, the largest magnitude is NaN, and the one below it is infinity
```

Formats 2 and 3 left the first two bits clear, so their codes mean what they always did.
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
from optx_safe._ir.outline import kernel
from optx_safe._numerics import devices, marks, noise
from optx_safe._numerics.kernels import apart_on_gpu

_SHORTEST_ROW = 32
_MANTISSA = {8: (2, 6), 16: (7, 14)}  # The least and the most bits.
_COARSE = 21  # The bits of a float32 below its first two mantissa bits.
_MARKED, _TAPERED = 2**14, 2**15  # In a header.
_INFINITY, _MAGNITUDE = 0x7F800000, 0x7FFFFFFF


class _Row(NamedTuple):
    """A header, unpacked."""

    shift: jax.Array  # The bits of a float32 that a code leaves out.
    offset: jax.Array
    largest: jax.Array  # The mask of a code's magnitude.
    zero: jax.Array  # The bits for which code 0 stands.
    top: jax.Array  # The bits of the largest value.
    taper: jax.Array  # How far below the top the codes are twice as dense: four binades, or none.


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
    top = header >> 4 & 1023
    row = _Row(
        shift=23 - mantissa,
        offset=(top << (mantissa - 2)) - (largest - 2),
        largest=largest,
        zero=(header & _MARKED) << 17,
        top=top << _COARSE,
        taper=(header & _TAPERED) << 10,
    )

    def on_gpu(row: _Row) -> _Row:
        # The compiler counts each field as read for every weight. If they are all wide, or fused
        # into the large kernels, it stores a small leaf's new values and does not recompute them.
        narrow = row._replace(
            shift=row.shift.astype(jnp.uint8),
            offset=row.offset.astype(f"int{2 * bits}"),
            largest=row.largest.astype(f"uint{bits}"),
        )
        return _Row(*(field.astype(INT32) for field in lax.optimization_barrier(narrow)))

    return lax.platform_dependent(row, cuda=on_gpu, rocm=on_gpu, default=lambda same: same)


def _as_bits(values: jax.Array) -> jax.Array:
    return lax.stop_gradient(values).astype(FLOAT32).view(INT32)


@functools.partial(jax.jit, static_argnames="bits")
@kernel
def header_for(values: jax.Array, like: jax.Array, *, bits: int) -> jax.Array:
    """A row gets the most mantissa bits with which its codes reach its smallest value.

    In 8 bits, a row with a negative value is tapered instead. Some momentum is always crossing
    zero, and its smallest value would cost the large ones a bit. Only the type of `like` matters.
    """
    least, most = _MANTISSA[bits]
    floats = _as_bits(values)
    magnitude = floats & _MAGNITUDE
    magnitude = jnp.where(magnitude < _INFINITY, magnitude, 0)
    # As integers, negative floats are negative, and positive ones keep their order. So in 8 bits
    # one minimum serves, and a third reduction would make the GPU store what they all read.
    nonzero = [jnp.where(magnitude == 0, _MAGNITUDE, floats)]
    if bits == 16:
        nonzero.append(nonzero[0] & _MAGNITUDE)
    high, *lows = apart_on_gpu(_row_extremes(magnitude, nonzero, like))

    signed = (lows[0] < 0).astype(INT32)
    top = jnp.minimum((high + (2**_COARSE - 1)) >> _COARSE, (_INFINITY >> _COARSE) - 1)
    span, room = jnp.maximum(top - (lows[-1] >> _COARSE), 1), _largest(signed, bits) - 3
    mantissa = 2 + lax.clz(span) - lax.clz(room)
    mantissa -= (span << jnp.maximum(mantissa - 2, 0) > room).astype(INT32)
    form = (jnp.clip(mantissa, least, most) - least) << 1
    if bits == 8:
        form = jnp.where(signed, _TAPERED, form)
    return (top << 4 | form | signed).astype(jnp.uint16)


def _row_extremes(first: jax.Array, others: list[jax.Array], like: jax.Array) -> list[jax.Array]:
    """For each row, over all devices: the maximum of `first`, and the minimum of each other."""
    axes = [axis for axis, size in enumerate(like.shape) if size == 1]

    def together() -> list[jax.Array]:
        starts = [np.int32(-_MAGNITUDE - 1), *[np.int32(_MAGNITUDE)] * len(others)]
        return lax.reduce([first, *others], starts, _extremes, axes)

    def apart() -> list[jax.Array]:
        return [first.max(axes), *(other.min(axes) for other in others)]

    # Apart, the CPU would make a pass for each. Together, the GPU would store what they read, and
    # several devices would gather their partial results.
    alone = devices.on_one_device(first)
    found = lax.platform_dependent(cpu=together, default=apart) if alone else apart()
    high, *lows = (jnp.expand_dims(one, axes) for one in found)
    if across := devices.replica_axes(high, like, ()):
        high, lows = lax.pmax(high, across), lax.pmin(lows, across)
    return [high, *lows]


def _extremes(a: list[jax.Array], b: list[jax.Array]) -> list[jax.Array]:
    return [lax.max(a[0], b[0]), *map(lax.min, a[1:], b[1:])]


@functools.partial(jax.jit, static_argnames="bits")
@kernel
def encode(
    values: jax.Array,
    header: jax.Array,
    seeds: noise.Seeds,
    waiting: jax.Array | None,
    *,
    bits: int,
) -> Codes:
    """`values` as codes. Rounding is dithered, so it has no bias."""
    pair = seeds.pair()
    pair = pair if waiting is None else pair + waiting.astype(pair.dtype)  # See `LeafOrder`.
    floats = _as_bits(values)
    row, magnitude = _unpacked(header, bits), floats & _MAGNITUDE
    stretched = magnitude - jnp.minimum(row.top - magnitude, row.taper)
    dither = (noise.dither(pair, values.shape) >> 9).view(INT32) >> (23 - row.shift)
    # Below the range, a signed value becomes zero. An unsigned one may be a divisor, and does not.
    floor = jnp.minimum(magnitude, row.largest >> (bits - 1))
    code = jnp.clip(((stretched + dither) >> row.shift) - row.offset, floor, row.largest - 2)
    code = jnp.where(
        magnitude < _INFINITY, code, row.largest - (magnitude == _INFINITY).astype(INT32)
    )
    code = jnp.where(magnitude == 0, 0, code | (floats >> 31 & ~row.largest))
    return Codes({key_for(values.dtype, bits): code.astype(f"uint{bits}")}, header)


@functools.partial(jax.jit, static_argnames="bits")
def first_codes(
    values: jax.Array, like: jax.Array | None, seeds: noise.Seeds, *, bits: int
) -> Codes:
    """`encode` for values that have no last header. `like` is one of the shape to use."""
    # Under `jit`, XLA would spend minutes folding the header of a large constant.
    values = jnp.where(lax.optimization_barrier(True), values, 0)
    like = jnp.zeros(_header_shape(values.shape), jnp.uint16) if like is None else like
    header = with_marks(header_for(values, like, bits=bits), values)
    return encode(values, header, seeds, None, bits=bits)


def with_marks(header: jax.Array, values: jax.Array) -> jax.Array:
    """Notes the rows that are all minus zero, as a row can be only before its first gradient."""
    axes = tuple(axis for axis, size in enumerate(header.shape) if size == 1)
    marked = marks.is_marked(values).all(axes, keepdims=True)
    marked = ~devices.on_any(~marked, devices.replica_axes(marked, header, ()))
    return header | devices.resharded_like(marked, header).astype(header.dtype) * np.uint16(_MARKED)


@jax.jit
@kernel
def decode(stored: Codes) -> jax.Array:
    (code,), (dtype, bits) = stored.codes.values(), dtype_and_bits(stored)
    code, row = jnp.asarray(code, INT32), _unpacked(stored.header, bits)
    magnitude = code & row.largest
    beyond = magnitude - (row.largest - 1)
    stretched = (magnitude + row.offset) << row.shift
    floats = stretched + jnp.minimum((row.top - stretched) >> 1, row.taper)
    floats = jnp.where(beyond < 0, floats, _INFINITY | beyond << 22)
    floats = jnp.where(magnitude == 0, row.zero, floats | (code ^ magnitude) << (32 - bits))
    return floats.view(FLOAT32).astype(dtype)
