"""Rules for computing only some rows of an operation's result, from some rows of its inputs.

An operation with no rule here may mix rows, and so needs its inputs whole.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import lax

from optx_safe._base.dtypes import INT32
from optx_safe._ir.program import Op, Var, bind

WHOLE = -1  # In place of an axis.
_ELEMENTWISE = frozenset(
    """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bitcast_convert_type cbrt ceil clamp
    clz complex conj convert_element_type copy copy_p cos cosh digamma div eq erf erf_inv erfc exp
    exp2 expm1 floor ge gt imag integer_pow is_finite le lgamma log log1p logistic lt max mesh_cast
    min mul name ne neg nextafter not or pow pvary real reduce_precision rem reshard round rsqrt
    select_n sharding_constraint shift_left shift_right_arithmetic shift_right_logical sign sin
    sinh sqrt square stop_gradient sub tan tanh xor
    """.split()  # noqa: SIM905
)
_COLLECTIVES = ("psum", "psum_invariant", "pmax", "pmin")
_REDUCTIONS = ("reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_prod", "reduce_sum")
# The parameter that lists the axes which an operation drops, or gives the shape of its result.
_DROPPED = dict.fromkeys(_REDUCTIONS, "axes") | {"reduce": "dimensions", "squeeze": "dimensions"}
_SHAPE = {"broadcast_in_dim": "shape", "iota": "shape", "reshape": "new_sizes"}


class Span(NamedTuple):
    """Consecutive rows."""

    start: Any
    size: int

    def of(self, array: jax.Array, axis: int) -> jax.Array:
        if axis == WHOLE:
            return array
        return lax.dynamic_slice_in_dim(array, self.start, self.size, axis)

    def written(self, array: jax.Array, rows: jax.Array, axis: int) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(array, rows, self.start, axis)


def input_axes(op: Op, axis: int) -> list[int] | None:
    """For each input, the axis that becomes `axis` of the result. `None` if there is no rule."""
    result, params = op.outputs[0], op.params
    if is_sharded(result, axis):
        return None

    def unless_broadcast(var: Var, own_axis: int) -> int:
        lines_up = len(var.shape) > own_axis and var.shape[own_axis] == result.shape[axis]
        return own_axis if lines_up else WHOLE

    over_devices = op.name in _COLLECTIVES and all(isinstance(x, str) for x in params["axes"])
    if op.name == "bitcast_convert_type" and op.inputs[0].shape != result.shape:
        return None
    if op.name in _ELEMENTWISE or (over_devices and len(op.inputs) == 1):
        return [unless_broadcast(var, axis) for var in op.inputs]
    if op.name == "iota":
        return []
    if op.name == "transpose":
        return [params["permutation"][axis]]
    if op.name == "broadcast_in_dim":
        places = params["broadcast_dimensions"]
        return [unless_broadcast(op.inputs[0], places.index(axis)) if axis in places else WHOLE]
    if op.name in _DROPPED:
        dropped = params[_DROPPED[op.name]]
        kept = [own for own in range(len(op.inputs[0].shape)) if own not in dropped]
        return [unless_broadcast(var, kept[axis]) for var in op.inputs]
    if op.name == "reshape" and params["dimensions"] is None:
        shape, before = op.inputs[0].shape, math.prod(result.shape[:axis])
        for own, size in enumerate(shape):
            if size == result.shape[axis] and math.prod(shape[:own]) == before:
                return [own]
    return None


def run_on_rows(op: Op, axis: int, span: Span, inputs: Sequence[Any]) -> Sequence[Any]:
    """For an operation that has a rule, and inputs that are cut as `input_axes` says."""
    if op.name not in _SHAPE or op.equation is None:
        return op.run(*inputs)
    shape = list(op.outputs[0].shape)
    shape[axis] = span.size
    resized = {_SHAPE[op.name]: tuple(shape)}
    if op.name == "iota" and op.params["dimension"] == axis:
        (positions,) = bind(op.equation, **resized, dtype=INT32)
        return [(positions + span.start).astype(op.outputs[0].dtype)]
    return bind(op.equation, *inputs, **resized)


def is_sharded(var: Var, axis: int) -> bool:
    """On an explicit mesh."""
    spec = tuple(var.aval.sharding.spec)
    return axis < len(spec) and spec[axis] is not None
