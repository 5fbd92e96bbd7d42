"""Taking a slice before the product that makes a large value, as in `logits[:, :-1]`.

Tiles cannot follow an axis through a slice of it, nor through the padding that is its gradient.

```text
z = slice (dot x w)        z = dot (slice x) w
dx = dot (pad dz) w   ->   dx = pad (dot dz w)
dw = dot (pad dz) x        dw = dot dz (slice x)
```
"""

import functools
from collections.abc import Sequence

import numpy as np

from optx_safe._ir import cost
from optx_safe._ir.building import is_zeros, literal, renamed, with_inputs_renamed
from optx_safe._ir.program import Op, Program, Var
from optx_safe._ir.pruning import without_dead_code
from optx_safe._ir.rewriting import Inliner, in_order
from optx_safe._ir.rules import rule_of
from optx_safe._ir.slicing import Axis, Slicing, Tile
from optx_safe._ir.turns import rows_of, with_rows


def with_slices_first(program: Program, large: int) -> Program:
    """For each slice of over `large` elements, if that spares some products."""
    for op in [op for op in program.ops if op.name == "slice" and op.outputs[0].size > large]:
        own = program.makers.get(op.outputs[0])
        if own and (new := _with_a_slice_first(program, own)):
            program = new if cost.flops(new) < cost.flops(program) else program
    return program


def _with_a_slice_first(program: Program, window: Op) -> Program | None:
    (source,), (result,) = window.inputs, window.outputs
    axes = [i for i, length in enumerate(source.shape) if length != result.shape[i]]
    is_plain = set(window.params["strides"] or [1]) == {1}
    # Less would be a share of several readers, as with the queries of one joint projection.
    if len(axes) != 1 or not is_plain or 2 * result.size <= source.size:
        return None
    axis, start = Axis(axes[0]), window.params["start_indices"][axes[0]]
    if source.is_sharded(axis.position):
        return None

    def is_large(var: Var) -> bool:
        return var.size >= source.size

    def takes(op: Op) -> bool:
        return any(map(is_large, op.inputs)) and _keeps_zeros(op, slicing, program)

    pads = [op for op in program.ops if _undoes(op, window, program)]
    slicing = Slicing(program, source.shape[axis.position], is_large)
    slicing.follow({op.outputs[0]: axis for op in pads}, takes, is_given=True)
    first = literal(np.asarray(start, np.int32))
    tile, builder = Tile(slicing, result.shape[axis.position], first), Inliner()
    for op in pads:
        tile.give(op.outputs[0], axis, op.inputs[0])

    names = {result: tile.of(source, axis)}
    with builder.in_place_of(window):
        for var in slicing.split(program.outputs)[0]:
            names[var], how = tile.result(var), slicing.how(var)
            if isinstance(how, Axis):
                padded = functools.partial(with_rows, rows=how.rows(1))
                names[var] = builder.apply(padded, builder.zeros(var), names[var], first)
        for var, tiles in tile.reads.items():
            for how, own in tiles.items():
                if how is not None:
                    taken = functools.partial(rows_of, rows=how.rows(1), like=own)
                    names[own] = builder.apply(taken, var, first)
    ops = in_order(with_inputs_renamed([*program.ops, *tile.ops, *builder.ops], names))
    return without_dead_code(Program(program.inputs, ops, renamed(program.outputs, names)))


def _undoes(op: Op, window: Op, program: Program) -> bool:
    if op.name != "pad" or not is_zeros(op.inputs[1], program):
        return False
    starts, limits = window.params["start_indices"], window.params["limit_indices"]
    ends: Sequence[int] = np.subtract(window.inputs[0].shape, limits).tolist()
    amounts = [(low, high, 0) for low, high in zip(starts, ends, strict=True)]
    is_alike = op.inputs[0].shape == window.outputs[0].shape
    return is_alike and [*map(tuple, op.params["padding_config"])] == amounts


def _keeps_zeros(op: Op, slicing: Slicing, program: Program) -> bool:
    """Whether it makes zeros of the rows that are padding."""
    are_zeros = [var in slicing.axes or is_zeros(var, program) for var in op.inputs]
    if op.name in ("add_any", "select_n"):
        return all(are_zeros[op.name == "select_n" :])
    if op.name == "div":
        return are_zeros[0]
    is_linear = op.name in ("mul", "neg", "dot_general", "reduce_sum", "sharding_constraint")
    return is_linear or rule_of(op).is_layout
