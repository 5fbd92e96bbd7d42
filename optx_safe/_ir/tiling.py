"""Computing a program's large values in tiles, so that none of them is ever held whole.

A large value starts a loop along one of its axes, which takes in all that can be followed from it.
If something after that loop needs a large value too, it is computed again, in a loop of its own.
For attention that gives the two loops of FlashAttention, though nothing here knows of attention.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from optx_safe._base.dtypes import is_half, widened
from optx_safe._ir import axes
from optx_safe._ir.building import conversion, is_zeros
from optx_safe._ir.loops import Body, In, Out, loop_op
from optx_safe._ir.program import Op, Program, Var, free_variables
from optx_safe._ir.rewriting import in_order
from optx_safe._ir.rules import rule_of
from optx_safe._ir.slicing import Axis, Slicing, Tile, first_row, first_rows

# Each turn reads and writes the loop's sums. A tile has at least this share of their elements,
# or that traffic would take longer than the turn's arithmetic.
_SHARE_OF_SUMS = 1 / 8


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

    def is_large(var: Var) -> bool:
        return var.size > sizes.large and var not in whole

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
    last = _layouts_after(var, program)[-1:]
    result = last[0].outputs[0] if last else var
    readers = program.readers.get(result, ())
    return result in program.outputs or all(x.name == "accumulate" for x in readers)


def _slicings(program: Program, start: Op, is_large: Callable[[Var], bool]) -> Iterator[Slicing]:
    def takes(op: Op) -> bool:
        """A product of small values is faster whole."""
        return not rule_of(op).flops(op) or any(map(is_large, op.inputs))

    (var,) = start.outputs
    for position, length in enumerate(var.shape):
        if length > 1:
            slicing = Slicing(program, length, is_large)
            if slicing.way(start, {}, {0: Axis(position)}):
                yield slicing.follow({var: Axis(position)}, takes)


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
    tile = Tile(slicing, 1, first_row())
    for var in results:
        tile.result(var)
    sliced = [port.outer for port in tile.ins(1) if port.outer in slicing.program.makers]
    left_over = [op for op in after if any(map(slicing.is_large, op.inputs))]
    return sum(map(slicing.is_large, sliced)), len(left_over), -slicing.length


def _in_tiles(slicing: Slicing, sizes: Sizes) -> Program:
    sums = sum(var.size for var in slicing.reductions)
    row = max(var.size for var in slicing.axes) // slicing.length
    size = tile_size(slicing.length, max(sizes.tile, int(_SHARE_OF_SUMS * sums)) // row)

    def finished(body: Body) -> Body:
        if size > 1:
            return body
        # Even one row may be too large.
        outputs = [out.inner for out in body.outs]
        inside, _ = tiled(Program(free_variables(body.ops, outputs), body.ops, outputs), sizes)
        return body._replace(ops=list(inside.ops))

    return with_a_loop(slicing, size, {}, finished)


def tile_size(length: int, most: int) -> int:
    """One that divides the length if any is near, so that no second body need be compiled."""
    most = max(1, min(most, length // 2))
    for size in range(most, most // 2, -1):
        if length % size == 0:
            return size
    return 1 << most.bit_length() - 1


def with_a_loop(
    slicing: Slicing,
    size: int,
    overwrites: Mapping[Var, Var],
    finished: Callable[[Body], Body],
) -> Program:
    """The program, with the followed operations in a loop over tiles of `size` rows."""
    program = slicing.program
    results, after = slicing.split(program.outputs)
    chains = _sums_taken_over(slicing, results)
    taken = {op for chain in chains.values() for op in chain}
    after = [op for op in after if op not in taken]
    # Each turn's term is rounded once, as JAX rounds the whole. Their sum is in float32.
    unrounded = {var: var.with_dtype(widened(var.dtype)) for var in _half_sums(slicing, results)}
    after = [conversion(wide, var) for var, wide in unrounded.items() if var not in chains] + after
    starts = first_rows(first_row(), size, slicing.length)

    def loop(rows: int) -> Op:
        tile = Tile(slicing, rows, starts.inner)
        plain = [var for var in results if var not in chains]
        ins, outs = tile_ports(tile, slicing, plain, overwrites, size)
        outs = [out._replace(outer=unrounded.get(out.outer, out.outer)) for out in outs]
        for var, chain in chains.items():
            total, new = _added_in_each_turn(tile, tile.result(var), chain)
            ins.append(total)
            outs.append(Out(chain[-1].outputs[0], new, None, total))
        body = Body([*tile.ins(size), *ins, starts], tile.ops, outs)
        return loop_op(slicing.length // size, finished(body))

    op = with_a_last_turn(loop, size, slicing.length)
    before = slicing.before(free_variables([op, *after], program.outputs))

    # All keep their places, and the loop takes that of its first operation.
    place = min(map(program.order.__getitem__, slicing.followed))
    ops = sorted([op, *after, *before], key=lambda own: program.order.get(own, place))
    return Program(program.inputs, in_order(ops), program.outputs)


def tile_ports(
    tile: Tile, slicing: Slicing, results: Sequence[Var], overwrites: Mapping[Var, Var], step: int
) -> tuple[list[In], list[Out]]:
    """Writes the `results` into `tile`. A result that `overwrites` a value does so by rows."""
    ins, outs = [], []
    for var in results:
        if var in slicing.reductions:
            outs.append(Out(var, tile.result(var), slicing.reductions[var]))
            continue
        axis, old = slicing.axes[var], None
        if var in overwrites:
            old = In(overwrites[var], tile.of(overwrites[var], axis), axis.rows(step))
            ins.append(old)
        outs.append(Out(var, tile.result(var), axis.rows(step), old))
    return ins, outs


def with_a_last_turn(loop: Callable[[int], Op], size: int, length: int) -> Op:
    """`loop(size)`, with the body of `loop(rest)` for any rows that are left."""
    op = loop(size)
    if not length % size:
        return op
    other = loop(length % size)
    assert op.loop is not None and other.loop is not None
    (body,) = other.bodies
    # The two may list their inputs in different orders.
    inner = dict(zip(zip(other.inputs, other.loop.reads, strict=True), body.inputs, strict=True))
    inputs = [inner[port] for port in zip(op.inputs, op.loop.reads, strict=True)]
    return op.replace(bodies=[*op.bodies, Program(inputs, body.ops, body.outputs)])


def _half_sums(slicing: Slicing, results: Sequence[Var]) -> list[Var]:
    return [var for var in results if slicing.reductions.get(var) == "sum" and is_half(var.dtype)]


def _layouts_after(var: Var, program: Program) -> list[Op]:
    chain = []
    while (op := program.only_reader(var)) and rule_of(op).is_layout:
        chain.append(op)
        var = op.outputs[0]
    return chain


def _sums_taken_over(slicing: Slicing, results: Sequence[Var]) -> dict[Var, list[Op]]:
    """The sums over tiles that are only added to a total. The turns add to that total instead."""
    program, found = slicing.program, {}
    from_the_loop = program.reached(list(slicing.axes))
    for var in results:
        if slicing.reductions.get(var) == "sum":
            chain = _layouts_after(var, program)
            last = program.only_reader(chain[-1].outputs[0] if chain else var)
            if last and last.name == "accumulate":
                total, _, *scalars = last.inputs
                if from_the_loop.isdisjoint([total, *scalars]):
                    found[var] = [*chain, last]
    return found


def _added_in_each_turn(tile: Tile, term: Var, chain: Sequence[Op]) -> tuple[In, Var]:
    *layouts, addition = chain
    for op in layouts:
        if op.name != "convert_element_type":
            (term,) = tile.add(
                op.replace(inputs=[term], outputs=[op.outputs[0].with_dtype(term.dtype)])
            )
    total, _, *scalars = addition.inputs
    carry = In(total, total.fresh())
    (new,) = tile.add(
        addition.replace(inputs=[carry.inner, term, *scalars], outputs=[total.fresh()])
    )
    return carry, new
