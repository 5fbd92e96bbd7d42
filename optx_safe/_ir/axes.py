"""How the axes of an operation's inputs become those of its outputs, written as for `einsum`.

Axes with the same label can be cut into tiles together. `None` marks an axis that must stay whole.
A label that no output has is reduced over.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from optx_safe._ir.program import Op, Var

Labels = list[Hashable | None]


class Signature(NamedTuple):
    inputs: Sequence[Labels]
    outputs: Sequence[Labels]


Axes = Callable[[Op], Signature]


def unknown(op: Op) -> Signature:
    return Signature([*map(_whole, op.inputs)], [*map(_whole, op.outputs)])


def elementwise(op: Op) -> Signature:
    return _apart_from(op, ())


def pairwise(op: Op) -> Signature:
    """Its arrays may differ in shape. If they do, a tile of one says nothing of the others."""
    return elementwise(op) if len({var.shape for var in op.inputs}) == 1 else unknown(op)


def along(param: str) -> Axes:
    """For an operation that works along the axes in `param`, and alike across all others."""
    return lambda op: _apart_from(op, _as_axes(op.params[param]))


def top_k(op: Op) -> Signature:
    last = len(op.inputs[0].shape) - 1  # Older JAX has no choice of axis.
    return _apart_from(op, [op.params.get("axis", last)])


def collective(op: Op) -> Signature:
    over_devices = all(isinstance(axis, str) for axis in op.params["axes"])
    return elementwise(op) if over_devices and len(op.inputs) == 1 else unknown(op)


def exchange(params: Sequence[str]) -> Axes:
    """For a collective that cuts or joins along the axes in `params`."""

    def signature(op: Op) -> Signature:
        is_tiled = len(op.inputs[0].shape) == len(op.outputs[0].shape) and len(op.inputs) == 1
        return _apart_from(op, [op.params[name] for name in params]) if is_tiled else unknown(op)

    return signature


def bitcast(op: Op) -> Signature:
    return elementwise(op) if op.inputs[0].shape == op.outputs[0].shape else unknown(op)


def window(op: Op) -> Signature:
    """For a slice, or an update of one: the axes that it takes in full."""
    shapes = [var.shape for var in (*op.inputs, *op.outputs) if var.shape]
    lengths = enumerate(zip(*shapes, strict=True))
    return _apart_from(op, [axis for axis, own in lengths if len(set(own)) > 1])


def pad(op: Op) -> Signature:
    padding = enumerate(op.params["padding_config"])
    return _apart_from(op, [axis for axis, amounts in padding if any(amounts)])


def reduce_window(op: Op) -> Signature:
    """The axes along which each window has one element."""
    names = "window_dimensions", "window_strides", "base_dilation", "padding"
    settings = enumerate(zip(*(op.params[name] for name in names), strict=True))
    return _apart_from(op, [axis for axis, own in settings if own != (1, 1, 1, (0, 0))])


def dropping(param: str) -> Axes:
    """For an operation whose results lack the axes in `param`."""

    def signature(op: Op) -> Signature:
        dropped = _as_axes(op.params[param])
        kept: Labels = [axis for axis in _own(op.inputs[0]) if axis not in dropped]
        return Signature([*map(_own, op.inputs)], [kept] * len(op.outputs))

    return signature


def stack(op: Op) -> Signature:
    labels = _own(op.inputs[0])
    stacked = [*labels[: op.params["axis"]], None, *labels[op.params["axis"] :]]
    return Signature([labels] * len(op.inputs), [stacked])


def transpose(op: Op) -> Signature:
    return Signature([_own(op.inputs[0])], [list(op.params["permutation"])])


def broadcast(op: Op) -> Signature:
    result, inputs = op.outputs[0], []
    for var in op.inputs:  # An `iota` has none.
        places = zip(op.params["broadcast_dimensions"], var.shape, strict=True)
        inputs.append([axis if size == result.shape[axis] else None for axis, size in places])
    return Signature(inputs, [_own(result)])


def dot_general(op: Op) -> Signature:
    contracted, batch = op.params["dimension_numbers"]
    inputs: list[Labels] = []
    result: Labels = [("batch", i) for i in range(len(batch[0]))]
    for side, var in enumerate(op.inputs):
        named: dict[int, Hashable] = {axis: ("batch", i) for i, axis in enumerate(batch[side])}
        named |= {axis: ("sum", i) for i, axis in enumerate(contracted[side])}
        free = {axis: (side, axis) for axis in range(len(var.shape)) if axis not in named}
        inputs.append([(named | free)[axis] for axis in range(len(var.shape))])
        result += free.values()
    return Signature(inputs, [result])


def gather(op: Op) -> Signature:
    numbers = op.params["dimension_numbers"]
    operand, indices, slices = _indexed(
        op.inputs[0],
        op.inputs[1],
        op.outputs[0],
        window_axes=numbers.offset_dims,
        collapsed=numbers.collapsed_slice_dims,
        batch=zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True),
    )
    return Signature([operand, indices], [slices])


def scatter(op: Op) -> Signature:
    numbers = op.params["dimension_numbers"]
    batch = numbers.operand_batching_dims, numbers.scatter_indices_batching_dims
    operand, indices, slices = _indexed(
        *op.inputs,
        window_axes=numbers.update_window_dims,
        collapsed=numbers.inserted_window_dims,
        batch=zip(*batch, strict=True),
    )
    return Signature([operand, indices, slices], [operand])


def _indexed(
    operand: Var,
    indices: Var,
    slices: Var,
    window_axes: Sequence[int],
    collapsed: Sequence[int],
    batch: Iterable[tuple[int, int]],
) -> tuple[Labels, Labels, Labels]:
    """The labels of an array, of indices into it, and of the slices at those indices."""
    of_operand, of_slices = _whole(operand), _whole(slices)
    of_indices: Labels = [("index", axis) for axis in range(len(indices.shape) - 1)]
    batched = dict(batch)
    for axis, index_axis in batched.items():
        of_operand[axis] = of_indices[index_axis]

    windows = [axis for axis in range(len(of_operand)) if axis not in (*collapsed, *batched)]
    for axis, slice_axis in zip(windows, window_axes, strict=True):
        if operand.shape[axis] == slices.shape[slice_axis]:
            of_operand[axis] = of_slices[slice_axis] = "window", axis
    others = [axis for axis in range(len(of_slices)) if axis not in window_axes]
    for slice_axis, label in zip(others, of_indices, strict=True):
        of_slices[slice_axis] = label
    return of_operand, [*of_indices, None], of_slices


def _apart_from(op: Op, whole: Sequence[int]) -> Signature:
    result = op.outputs[0]

    def labels(var: Var) -> Labels:
        """An axis of size 1 is broadcast."""
        sizes = enumerate(zip(var.shape, result.shape, strict=False))
        return [axis if own == size and axis not in whole else None for axis, (own, size) in sizes]

    return Signature([*map(labels, op.inputs)], [*map(labels, op.outputs)])


def _own(var: Var) -> Labels:
    return list(range(len(var.shape)))


def _whole(var: Var) -> Labels:
    return [None] * len(var.shape)


def _as_axes(param: int | Sequence[int]) -> Sequence[int]:
    return np.ravel(param).tolist()
