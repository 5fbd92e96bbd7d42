"""What each primitive does. One that is not in the table is still run correctly, but only whole."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from optx_safe._ir import axes
from optx_safe._ir.platforms import platform_of
from optx_safe._ir.program import Op, Reduction

Params = Mapping[str, Any]
_RAGGED_COPIES = 3  # As many as the compilers were seen to hold at once.
# What an operation does with its bodies. A "custom" one is a call with a rule for its derivative.
# A "sealed" one is a call that is never opened.
Control = Literal[
    "call", "custom", "checkpoint", "cond", "loop", "while", "shard_map", "sealed", "task"
]


class Rule(NamedTuple):
    signature: axes.Axes = axes.unknown
    reduction: Reduction | None = None  # What joins the tiles of an axis that no output has.
    # The parameters that spell out shapes, for an operation whose variables have been resized.
    resized: Callable[[Op], Params] = lambda _: {}
    flops: Callable[[Op], int] = lambda _: 0  # Of matrix products only.
    scratch: Callable[[Op], int] = lambda _: 0  # The bytes that it may need while it runs.
    fuses: bool = False  # Whether XLA can compute it inside the operation that reads it.
    is_sum: bool = False  # Whether it adds up terms in the dtype of its result.
    is_layout: bool = False  # Whether it only moves or casts the elements of one array.
    is_pairwise: bool = False  # Whether each output comes from the input in its place alone.
    control: Control | None = None
    bodies: str | None = None  # The parameter that holds them.


def rule_of(op: Op) -> Rule:
    return _RULES.get(op.name, _UNKNOWN)


def reduction_of(op: Op) -> Reduction | None:
    if op.name != "reduce":
        return rule_of(op).reduction
    reducer = op.params["jaxpr"]
    return "sum" if all(own.primitive.name == "add" for own in reducer.eqns) else None


def first_operand(op: Op) -> int:
    """The position of the first input that the bodies get."""
    return len(op.inputs) - len(op.bodies[0].inputs)


def _shape_in(param: str) -> Callable[[Op], Params]:
    return lambda op: {param: op.outputs[0].shape}


def _slice_limits(op: Op) -> Params:
    return {"limit_indices": tuple(map(min, op.params["limit_indices"], op.inputs[0].shape))}


def _slice_sizes(op: Op) -> Params:
    return {"slice_sizes": tuple(map(min, op.params["slice_sizes"], op.inputs[0].shape))}


def _dot_flops(op: Op) -> int:
    (contracted, _), _ = op.params["dimension_numbers"]
    return 2 * op.outputs[0].size * math.prod(op.inputs[0].shape[axis] for axis in contracted)


def _convolution_flops(op: Op) -> int:
    kernel = op.inputs[1]
    features = kernel.shape[op.params["dimension_numbers"].rhs_spec[0]]
    return 2 * op.outputs[0].size * kernel.size // max(features, 1)


def _ragged_dot_flops(op: Op) -> int:
    """Of its two operands and its result, two have the rows. They have each axis once or twice."""
    groups = op.inputs[2].size
    sizes = math.prod(var.size for var in (*op.inputs[:2], op.outputs[0]))
    return 2 * math.isqrt(sizes // max(groups, 1))


def _a_copy_of_each(op: Op) -> int:
    """A library may want its arrays in another layout."""
    return sum(var.nbytes for var in (*op.inputs, *op.outputs))


def _rows_for_each_group(op: Op) -> int:
    """XLA makes a dense product of it, with a masked copy of the rows for each group."""
    arrays = [var for var in (*op.inputs[:2], *op.outputs) if len(var.shape) == 2]
    widest = 4 if platform_of(op.inputs) == "cpu" else op.outputs[0].dtype.itemsize
    return _RAGGED_COPIES * op.inputs[2].size * widest * sum(var.size for var in arrays)


def _indices_of_windows(op: Op) -> int:
    """XLA finds each window's winner with an index for each axis, and then scatters to those."""
    windows, operand = op.inputs
    # A CPU also stores the indices of all elements.
    elements = operand.size if platform_of(op.inputs) == "cpu" else 0
    return 4 * len(operand.shape) * (2 * windows.size + elements)


def _each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


def _reducing(reduction: Reduction | None) -> Rule:
    return Rule(axes.dropping("axes"), reduction, is_sum=reduction == "sum")


_UNKNOWN = Rule(scratch=_a_copy_of_each)
_ELEMENTWISE = Rule(axes.elementwise, fuses=True)
_RULES: dict[str, Rule] = {
    **_each(
        """
        abs acos acosh add and asin asinh atan atan2 atanh cbrt ceil clamp clz complex conj copy
        copy_p cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt imag integer_pow
        is_finite le lgamma log log1p logistic lt max mesh_cast min mul name ne neg nextafter not
        one_minus_square or pow pvary real reduce_precision rem reshard round rsqrt select_n
        sharding_constraint shift_left shift_right_arithmetic shift_right_logical sign sin sinh
        sqrt square stop_gradient sub tan tanh xor
        """,
        _ELEMENTWISE,
    ),
    "add_any": _ELEMENTWISE._replace(is_sum=True),
    "convert_element_type": _ELEMENTWISE._replace(is_layout=True),
    "bitcast_convert_type": Rule(axes.bitcast, fuses=True),
    "optimization_barrier": Rule(axes.elementwise, is_pairwise=True),
    "device_put": Rule(is_pairwise=True),
    # Shapes. `slicing` follows an axis through a reshape itself, since axes may merge there.
    "reshape": Rule(resized=_shape_in("new_sizes"), fuses=True, is_layout=True),
    "transpose": Rule(axes.transpose, fuses=True, is_layout=True),
    "squeeze": Rule(axes.dropping("dimensions"), fuses=True, is_layout=True),
    **_each("broadcast_in_dim iota", Rule(axes.broadcast, resized=_shape_in("shape"), fuses=True)),
    "slice": Rule(axes.window, resized=_slice_limits, fuses=True),
    "dynamic_slice": Rule(axes.window, resized=_slice_sizes, fuses=True),
    "dynamic_update_slice": Rule(axes.window),
    "pad": Rule(axes.pad, fuses=True),
    "rev": Rule(axes.along("dimensions"), fuses=True),
    "split": Rule(axes.along("axis"), fuses=True),
    "stack": Rule(axes.stack),
    "unstack": Rule(axes.dropping("axis"), fuses=True),
    "concatenate": Rule(axes.along("dimension")),
    "sort": Rule(axes.along("dimension"), scratch=_a_copy_of_each),
    "top_k": Rule(axes.top_k, scratch=_a_copy_of_each),
    **_each(
        "cumsum cumprod cummax cummin cumlogsumexp",
        Rule(axes.along("axis"), scratch=_a_copy_of_each),
    ),
    "gather": Rule(axes.gather, resized=_slice_sizes),
    "scatter": Rule(axes.scatter),
    "scatter-add": Rule(axes.scatter, is_sum=True),
    # Reductions.
    "reduce_sum": _reducing("sum"),
    "reduce_max": _reducing("max"),
    "reduce_min": _reducing("min"),
    "reduce_and": _reducing("and"),
    "reduce_or": _reducing("or"),
    **_each("reduce_prod argmax argmin", _reducing(None)),
    "reduce": Rule(axes.dropping("dimensions")),
    **_each("psum psum_invariant", Rule(axes.collective, is_sum=True)),
    **_each("pmax pmin", Rule(axes.collective)),
    "select_and_scatter_add": Rule(scratch=_indices_of_windows),  # The gradient of max pooling.
    "reduce_scatter": Rule(is_sum=True),
    # Matrix products.
    "dot_general": Rule(axes.dot_general, "sum", flops=_dot_flops),
    "conv_general_dilated": Rule(flops=_convolution_flops, scratch=_a_copy_of_each),
    "ragged_dot_general": Rule(flops=_ragged_dot_flops, scratch=_rows_for_each_group),
    # Control flow.
    "jit": Rule(control="call", bodies="jaxpr"),
    "closed_call": Rule(control="call", bodies="call_jaxpr"),
    **_each("custom_jvp_call custom_vjp_call", Rule(control="custom", bodies="call_jaxpr")),
    "remat2": Rule(control="checkpoint", bodies="jaxpr"),
    "cond": Rule(control="cond", bodies="branches"),
    "scan": Rule(control="loop", bodies="jaxpr"),
    "while": Rule(control="while", bodies="body_jaxpr"),
    "shard_map": Rule(control="shard_map", bodies="jaxpr"),
    # Our own. `accumulate` adds its second input, times any further scalars, to its first.
    "call": Rule(control="call"),
    "with_refs": Rule(control="sealed"),
    "task": Rule(control="task"),
    **_each("zeros result term kept", _ELEMENTWISE),
    "accumulate": Rule(axes.elementwise),
}
