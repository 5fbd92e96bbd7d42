"""What each primitive does. One that is not in the table is still run correctly, but only whole.

`tests/ir/test_rules.py` has the reason for each primitive of `jax.lax` that is left out.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from optx_safe._ir import axes
from optx_safe._ir.program import Op, Program, Reduction
from optx_safe._ir.targets import target_of

Params = Mapping[str, Any]
_RAGGED_COPIES = 3  # As many as the compilers were seen to hold at once.
# What an operation does with its bodies.
Control = Literal[
    "call",
    "custom",  # A call with its own rule for a derivative, or for another transformation.
    "checkpoint",
    "annotated",  # A call that tells the compiler something, and so is never opened.
    "sealed",  # A call of ours that is never opened.
    "task",
    "shard_map",
    "cond",
    "loop",
    "while",
]


class Rule(NamedTuple):
    signature: axes.Axes = axes.unknown
    reduction: Reduction | None = None  # What joins the tiles of an axis that no output has.
    # The parameters that spell out shapes, for an operation whose variables have been resized.
    resized: Callable[[Op], Params] = lambda _: {}
    flops: Callable[[Op], int] = lambda _: 0  # Of matrix products only.
    scratch: Callable[[Op], int] = lambda _: 0  # The bytes that it may need while it runs.
    sends: Callable[[Op], int] = lambda _: 0  # The bytes that go over a device's links.
    fuses: bool = False  # Whether XLA can compute it inside the operation that reads it.
    is_sum: bool = False  # Whether it adds up terms in the dtype of its result.
    reduces: bool = False  # Whether it joins many elements into each one of its result.
    passes_sums_on: bool = False  # Whether a running sum goes through it, and is only added to.
    is_layout: bool = False  # Whether it only moves or casts the elements of one array.
    is_pairwise: bool = False  # Whether each output comes from the input in its place alone.
    control: Control | None = None
    bodies: str = ""  # The parameters that may hold them. Releases differ in the name.


def has_a_rule(primitive: str) -> bool:
    return primitive in _RULES


def rule_of(op: Op) -> Rule:
    return _RULES.get(op.name, _UNKNOWN)


def reduction_of(op: Op) -> Reduction | None:
    if op.name != "reduce":
        return rule_of(op).reduction
    reducer = op.params["jaxpr"]
    return "sum" if all(own.primitive.name == "add" for own in reducer.eqns) else None


def body_params(op: Op) -> list[str]:
    return [name for name in rule_of(op).bodies.split() if name in op.params]


def result_bodies(op: Op) -> Sequence[Program]:
    """Those that give its results. The first body of a `while` is its test."""
    return op.bodies[1:] if rule_of(op).control == "while" else op.bodies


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
    widest = 4 if target_of(op.inputs).widens_products else op.outputs[0].dtype.itemsize
    return _RAGGED_COPIES * op.inputs[2].size * widest * sum(var.size for var in arrays)


def _indices_of_windows(op: Op) -> int:
    """XLA finds each window's winner with an index for each axis, and then scatters to those."""
    windows, operand = op.inputs
    elements = operand.size if target_of(op.inputs).stores_indices else 0
    return 4 * len(operand.shape) * (2 * windows.size + elements)


def _words_for_each_element(words: int) -> Callable[[Op], int]:
    def scratch(op: Op) -> int:
        size = max(var.size for var in (*op.inputs, *op.outputs))
        return 4 * words * size if target_of(op.inputs).stores_indices else 0

    return scratch


def _largest_array(op: Op) -> int:
    return max(var.nbytes for var in (*op.inputs, *op.outputs))


def _exchange(*params: str) -> Rule:
    """`params` name the axes along which it cuts or joins. Any but the first needs a copy."""

    def scratch(op: Op) -> int:
        return _largest_array(op) if any(op.params[name] for name in params) else 0

    return Rule(axes.exchange(params), sends=_largest_array, scratch=scratch)


def _each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


def _reducing(reduction: Reduction | None) -> Rule:
    return Rule(axes.dropping("axes"), reduction, is_sum=reduction == "sum", reduces=True)


_UNKNOWN = Rule(scratch=_a_copy_of_each)
_ELEMENTWISE = Rule(axes.elementwise, fuses=True)
_LAYOUT = Rule(fuses=True, is_layout=True, passes_sums_on=True)
_CUMULATIVE = Rule(axes.along("axis"), scratch=_a_copy_of_each)
_ALL_REDUCE = Rule(axes.collective, sends=lambda op: 2 * sum(var.nbytes for var in op.inputs))
_WINDOWS = Rule(axes.reduce_window, scratch=_a_copy_of_each, reduces=True)
_RULES: dict[str, Rule] = {
    **_each(
        """
        abs acos acosh acospi and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e
        bessel_i1e cbrt ceil clamp clz complex conj cos cosh cospi digamma div eq eq_to erf erf_inv
        erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma igamma_grad_a igammac imag
        integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic lt lt_to max min mul
        mulhi ne nextafter not one_minus_square or polygamma polynomial population_count pow real
        reduce_precision regularized_incomplete_beta rem round rsqrt shift_left
        shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square stage
        stop_gradient tan tanh tanpi xor zeta
        """,
        _ELEMENTWISE,
    ),
    **_each(
        "copy copy_p mesh_cast name neg pvary reshard select_n sharding_constraint",
        _ELEMENTWISE._replace(passes_sums_on=True),
    ),
    **_each("add add_any sub", _ELEMENTWISE._replace(is_sum=True, passes_sums_on=True)),
    "convert_element_type": _ELEMENTWISE._replace(is_layout=True),
    "bitcast_convert_type": Rule(axes.bitcast, fuses=True),
    "optimization_barrier": Rule(axes.pairwise, is_pairwise=True, passes_sums_on=True),
    "layout_constraint": Rule(axes.elementwise),
    "device_put": Rule(is_pairwise=True),
    # Shapes. `slicing` follows an axis through a reshape itself, since axes may merge there.
    "reshape": _LAYOUT._replace(resized=_shape_in("new_sizes")),
    "transpose": _LAYOUT._replace(signature=axes.transpose),
    "squeeze": _LAYOUT._replace(signature=axes.dropping("dimensions")),
    **_each("broadcast_in_dim iota", Rule(axes.broadcast, resized=_shape_in("shape"), fuses=True)),
    "tile": Rule(axes.window, fuses=True),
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
    "approx_top_k": Rule(axes.along("reduction_dimension"), scratch=_a_copy_of_each),
    "cumsum": _CUMULATIVE._replace(is_sum=True),
    **_each("cumprod cummax cummin cumlogsumexp", _CUMULATIVE),
    "gather": Rule(axes.gather, resized=_slice_sizes),
    **_each("scatter scatter-sub scatter-mul scatter-max scatter-min", Rule(axes.scatter)),
    "scatter-add": Rule(axes.scatter, is_sum=True, passes_sums_on=True),
    "random_bits": Rule(scratch=_words_for_each_element(3)),
    # Reductions.
    "reduce_sum": _reducing("sum"),
    "reduce_max": _reducing("max"),
    "reduce_min": _reducing("min"),
    "reduce_and": _reducing("and"),
    "reduce_or": _reducing("or"),
    **_each("reduce_prod reduce_xor", _reducing(None)),
    **_each("argmax argmin", _reducing(None)._replace(scratch=_words_for_each_element(1))),
    "reduce": Rule(axes.dropping("dimensions"), reduces=True),
    "reduce_window_sum": _WINDOWS._replace(is_sum=True),
    **_each("reduce_window_max reduce_window_min", _WINDOWS),
    # The gradient of max pooling.
    "select_and_scatter_add": Rule(scratch=_indices_of_windows, is_sum=True),
    # Collectives. `slicing` also follows the axis that one gathers or scatters.
    **_each("psum psum_invariant", _ALL_REDUCE._replace(is_sum=True)),
    **_each("pmax pmin", _ALL_REDUCE),
    **_each("all_gather all_gather_invariant", _exchange("all_gather_dimension")),
    "reduce_scatter": _exchange("scatter_dimension")._replace(is_sum=True),
    "all_to_all": _exchange("split_axis", "concat_axis"),
    "ppermute": _exchange(),
    **_each("unreduced_psum unreduced_reduce_scatter", Rule(is_sum=True, sends=_largest_array)),
    # Matrix products.
    "dot_general": Rule(axes.dot_general, "sum", flops=_dot_flops),
    "conv_general_dilated": Rule(flops=_convolution_flops, scratch=_a_copy_of_each),
    "ragged_dot_general": Rule(flops=_ragged_dot_flops, scratch=_rows_for_each_group),
    # Control flow.
    **_each("jit call closed_call eval_jaxpr", Rule(control="call", bodies="jaxpr call_jaxpr")),
    **_each(
        """
        custom_jvp_call custom_vjp_call custom_vmap_call custom_dce_call custom_transpose_call
        linear_call remat_opt
        """,
        Rule(control="custom", bodies="call_jaxpr call fun_jaxpr callee fwd_jaxpr"),
    ),
    **_each(
        "composite compute_on xla_metadata_call",
        Rule(control="annotated", bodies="jaxpr call_jaxpr"),
    ),
    "remat2": Rule(control="checkpoint", bodies="jaxpr"),
    "cond": Rule(control="cond", bodies="branches"),
    "scan": Rule(control="loop", bodies="jaxpr"),
    "while": Rule(control="while", bodies="cond_jaxpr body_jaxpr"),
    "shard_map": Rule(control="shard_map", bodies="jaxpr"),
    # Our own. `accumulate` adds its second input, times any further scalars, to its first.
    "with_refs": Rule(control="sealed"),
    "task": Rule(control="task"),
    **_each("zeros result term kept rounding", _ELEMENTWISE),
    **_each("accumulate copy_of_rows", Rule(axes.elementwise)),
}
