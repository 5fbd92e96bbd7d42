"""Computing a program's large values in tiles, so that none of them is ever held whole.

A large value starts a loop along one of its axes, which takes in all that can be followed from it.
If something after that loop needs a large value too, it is computed again, in a loop of its own.
For attention that is left as written, that gives two loops over its scores.
"""

import math
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from optx_safe._ir import axes
from optx_safe._ir.building import is_zeros
from optx_safe._ir.loops import Body
from optx_safe._ir.program import Op, Program, Var, closed
from optx_safe._ir.row_loops import Turn, layouts_after, step_for, with_a_loop
from optx_safe._ir.rules import rule_of
from optx_safe._ir.slicing import Axis, Slicing, after_a_reshape

# Elements. A value with no more costs little, and a loop for it would take time to compile.
SMALLEST = 2**23
_SUMS_OF_GRADIENTS = "accumulate", "reduce_scatter", "psum"


class Sizes(NamedTuple):
    """In elements."""

    large: int  # A value with more is not held whole.
    tile: int


class Whole(NamedTuple):
    """A large value that could not be tiled."""

    var: Var
    reader: str  # The primitive that needs it whole.


def tiled(program: Program, sizes: Sizes) -> tuple[Program, list[Whole]]:
    """It leaves the bodies of the program's own loops as they are."""
    whole: dict[Var, Whole] = {}
    given = set(program.ops)

    # A weight is gathered once, and not tile by tile.
    gathered = {var for op in program.ops if op.name == "all_gather" for var in op.outputs}

    def is_large(var: Var) -> bool:
        return var.size > sizes.large and var not in whole and var not in gathered

    while start := next((op for op in program.ops if _starts_tiles(op, program, is_large)), None):
        slicings = list(_slicings(program, start, is_large))
        useful = [one for one in slicings if _spares_its_start(one, start)]
        if useful:
            program = _in_tiles(min(useful, key=_drawbacks), sizes)
        else:
            readers = [op.name for one in slicings for op in one.blocked]
            whole[start.outputs[0]] = Whole(start.outputs[0], (readers or [start.name])[0])
    return program, [*whole.values(), *_made_whole(program, given, is_large)]


def _made_whole(
    program: Program, given: Collection[Op], is_large: Callable[[Var], bool]
) -> Iterator[Whole]:
    """The large values that an operation with no rule makes of small ones, as random bits are."""
    for op in program.ops:
        has_no_rule = op.name != "reshape" and rule_of(op).signature is axes.unknown
        if op in given and has_no_rule:
            largest = max((var.size for var in op.inputs), default=0)
            for var in op.outputs:
                if is_large(var) and var.size > largest and not _must_be_held(var, program):
                    yield Whole(var, op.name)


def _starts_tiles(op: Op, program: Program, is_large: Callable[[Var], bool]) -> bool:
    """Whether it makes a large value out of smaller ones, as a product does."""
    if len(op.outputs) != 1 or not is_large(op.outputs[0]) or op.bodies:
        return False
    arrays = [var for var in op.inputs if var.size > 1]
    is_outer_product = len(arrays) > 1 and all(var.size < op.outputs[0].size for var in arrays)
    is_scattered = op.name == "scatter-add" and is_zeros(op.inputs[0], program)
    if not (rule_of(op).flops(op) or is_scattered or (is_outer_product and rule_of(op).fuses)):
        return False
    return not _must_be_held(op.outputs[0], program)


def _must_be_held(var: Var, program: Program) -> bool:
    """Whether it is a result or a weight's gradient, which may be large too."""
    last = layouts_after(var, program)[-1:]
    result = last[0].outputs[0] if last else var
    readers = program.readers.get(result, ())
    return result in program.outputs or all(x.name in _SUMS_OF_GRADIENTS for x in readers)


def _slicings(program: Program, start: Op, is_large: Callable[[Var], bool]) -> Iterator[Slicing]:
    def takes(op: Op) -> bool:
        """A product of small values is faster whole."""
        return not rule_of(op).flops(op) or any(map(is_large, op.inputs))

    (var,) = start.outputs
    ways: list[tuple[int, Axis | None]] = [*_axes_of(var)]
    # A product on flattened rows is split again by a reshape, of whose axes one must do.
    for view in (op.outputs[0] for op in layouts_after(var, program) if op.name == "reshape"):
        for length, axis in _axes_of(view):
            ways.append((length, after_a_reshape(view, axis, var, max(length, 1))))
    for length, axis in dict.fromkeys(ways):
        slicing = Slicing(program, length, is_large)
        if length > 1 and axis and slicing.way(start, {}, {0: axis}):
            yield slicing.follow({var: axis}, takes)


def _axes_of(var: Var) -> Iterator[tuple[int, Axis]]:
    """With their lengths. An automatic mesh may split any, so a tile takes rows of each shard."""
    mesh = var.aval.sharding.mesh
    devices = math.prod(mesh.shape[axis] for axis in mesh.auto_axes)
    for position, length in enumerate(var.shape):
        shards = math.gcd(length, devices)
        yield length // shards, Axis(position, outer=shards)


def _spares_its_start(slicing: Slicing, start: Op) -> bool:
    """Whether the loop finishes something, and leaves no large value to what has no rule."""
    results, after = slicing.split(slicing.program.outputs)
    for op in set(slicing.blocked).intersection(after):
        has_a_rule = op.name == "reshape" or any(
            label is not None for labels in rule_of(op).signature(op).inputs for label in labels
        )
        if not has_a_rule and any(map(slicing.is_large, op.inputs)):
            return False
    finishes = any(not slicing.is_large(var) or var in slicing.reductions for var in results)
    return finishes or start not in after


def _drawbacks(slicing: Slicing) -> tuple[int, int, int]:
    """Best are the fewest large values before the loop, then after it, then the longest axis."""
    results, after = slicing.split(slicing.program.outputs)
    turn = Turn(slicing)
    turn.hand_out_results(results, {})
    sliced = [port.outer for port in turn.rows_read if port.outer in slicing.program.makers]
    left_over = [op for op in after if any(map(slicing.is_large, op.inputs))]
    return sum(map(slicing.is_large, sliced)), len(left_over), -slicing.length


def _in_tiles(slicing: Slicing, sizes: Sizes) -> Program:
    row = max(var.size for var in slicing.axes) // slicing.length
    size = step_for(slicing.length, sizes.tile // row)

    def finished(body: Body) -> Body:
        if size > 1:
            return body
        # Even one row may be too large.
        inside, _ = tiled(closed(body.ops, [out.inner for out in body.outs]), sizes)
        return body._replace(ops=list(inside.ops))

    return with_a_loop(slicing, size, {}, finished)
