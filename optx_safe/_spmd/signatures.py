"""Along which axes each operation can be split between devices.

Most can be split wherever they can be tiled. Those here have further axes.
"""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from optx_safe._ir import axes, contexts, indices
from optx_safe._ir.axes import Labels, Signature
from optx_safe._ir.building import is_zeros
from optx_safe._ir.program import Op, Program, Var
from optx_safe._ir.rules import reduction_of, rule_of

_SUMS = "conv_general_dilated", "ragged_dot_general", "gather", "dot_product_attention_bwd_wrapper"
_THREEFRY = jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32")).dtype


class Indexed(NamedTuple):
    """The label of an axis into which a lookup's indices point."""

    axis: int


def signature_of(op: Op) -> Signature | None:
    """`None` for an operation of which nothing is known."""
    signature = _SIGNATURES.get(op.name, rule_of(op).signature)
    return None if signature is axes.unknown else signature(op)


def joining_of(op: Op, program: Program) -> Literal["sum", "again"] | None:
    """How the devices' results are joined, if they have split an axis that a result lacks."""
    if op.name == "scatter-add":
        return "sum" if is_zeros(op.inputs[0], program) else None
    if op.name in _SUMS or reduction_of(op) == "sum":
        return "sum"
    return "again" if rule_of(op).reduces and op.name.startswith("reduce") else None


def _reshape(op: Op) -> Signature:
    """Two axes are split alike if as many elements come before each."""

    def labels(var: Var, other: Var) -> Labels:
        return [start if start in _starts(other) else None for start in _starts(var)]

    (source,), (result,) = op.inputs, op.outputs
    if op.params.get("dimensions") is not None:
        return axes.unknown(op)
    return Signature([labels(source, result)], [labels(result, source)])


def _starts(var: Var) -> list[int | None]:
    return [math.prod(var.shape[:i]) if size > 1 else None for i, size in enumerate(var.shape)]


def _lookup(op: Op) -> Signature:
    inputs, outputs = rule_of(op).signature(op)
    table = [Indexed(i) if indices.is_indexed(op, i) else x for i, x in enumerate(inputs[0])]
    return Signature([table, *inputs[1:]], outputs if op.name == "gather" else [table])


def _convolution(op: Op) -> Signature:
    has_feature_groups = op.params["feature_group_count"] > 1
    has_batch_groups = op.params["batch_group_count"] > 1
    rows = None if has_batch_groups else "rows"
    summed = None if has_feature_groups else "summed"
    features = None if has_feature_groups or has_batch_groups else "features"
    names = (rows, summed), (features, summed), (rows, features)
    each = zip((*op.inputs, *op.outputs), op.params["dimension_numbers"], names, strict=True)
    *inputs, result = (_at(var, dict(zip(spec, own, strict=False))) for var, spec, own in each)
    return Signature(inputs, [result])


def _ragged_dot(op: Op) -> Signature:
    """Its rows and its groups stay whole."""
    (left, right, *_), numbers = op.inputs, op.params["ragged_dot_dimension_numbers"]
    (_, (summed, *_)), batch = numbers.dot_dimension_numbers
    inputs, outputs = map(list, axes.unknown(op))
    if len(left.shape) != 2 or any(batch) or [*numbers.lhs_ragged_dimensions] != [0]:
        return Signature(inputs, outputs)
    if len(right.shape) == 2:  # The gradient of the matrices.
        return Signature([[None, "in"], [None, "out"], *inputs[2:]], [[None, "in", "out"]])
    (free,) = {0, 1, 2}.difference([summed], numbers.rhs_group_dimensions)
    matrices = _at(right, {summed: "in", free: "out"})
    return Signature([[None, "in"], matrices, *inputs[2:]], [[None, "out"]])


def _cudnn(op: Op) -> Signature | None:
    """By rows and heads. An argument that it has not been given is an empty array."""
    if any(var.size for var in op.inputs[6:10]):  # Offsets and tables of pages.
        return None
    heads = 1 if op.params["layout"] else 2

    def labels(var: Var, is_a_bias: bool) -> Labels:
        names = {0: "rows", 1 if is_a_bias or len(var.shape) == 3 else heads: "heads"}
        return [names.get(i) if size > 1 else None for i, size in enumerate(var.shape)]

    return Signature(
        *([labels(var, i == 3) for i, var in enumerate(own)] for own in (op.inputs, op.outputs))
    )


def _random_bits(op: Op) -> Signature:
    """Threefry's bits depend only on their positions, unless JAX is set otherwise."""
    (keys,), (bits,) = op.inputs, op.outputs
    with contexts.entered(op.context, ()):
        is_by_position = keys.dtype == _THREEFRY and jax.threefry_partitionable.value
    is_by_position &= math.prod(op.params["shape"]) <= jnp.iinfo(jnp.uint32).max
    rank = len((bits if is_by_position else keys).shape)
    return _leading(rank, op)


def _alike_in_leading_axes(op: Op) -> Signature:
    return _leading(min(len(var.shape) for var in (*op.inputs, *op.outputs)), op)


def _leading(rank: int, op: Op) -> Signature:
    names = {axis: axis for axis in range(rank)}
    return Signature(*([_at(var, names) for var in own] for own in (op.inputs, op.outputs)))


def _gradient_of_pooling(op: Op) -> Signature:
    params = {**op.params, "base_dilation": (1,) * len(op.outputs[0].shape)}
    return axes.reduce_window(op.replace(params=params))


def _at(var: Var, names: Mapping[int, Hashable]) -> Labels:
    return [names.get(axis) for axis in range(len(var.shape))]


_SIGNATURES: dict[str, Callable[[Op], Signature | None]] = {
    "reshape": _reshape,
    "gather": _lookup,
    "scatter-add": _lookup,
    "conv_general_dilated": _convolution,
    "select_and_scatter_add": _gradient_of_pooling,
    "ragged_dot_general": _ragged_dot,
    "dot_product_attention_fwd_wrapper": _cudnn,
    "dot_product_attention_bwd_wrapper": _cudnn,
    "random_bits": _random_bits,
    "bitcast_convert_type": _alike_in_leading_axes,
    "random_wrap": _alike_in_leading_axes,
    "random_unwrap": _alike_in_leading_axes,
    **dict.fromkeys(["device_put", "empty", "stand_in", "threefry2x32"], axes.elementwise),
}
