"""The bytes that a program holds at each of its operations."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from optx_safe._base.dtypes import is_half
from optx_safe._ir.building import is_zeros
from optx_safe._ir.cost.fusion import as_compiled, buffers_behind, device_bytes, stored, turns_of
from optx_safe._ir.operands import transposes_its_left
from optx_safe._ir.program import Op, Program, Var, all_ops, last_uses, once_for_each_program
from optx_safe._ir.rules import first_operand, rule_of
from optx_safe._ir.targets import target_of, widens_to_slice

_ALIGNMENT = 64  # Bytes.


class Moment(NamedTuple):
    op: Op
    waiting: int  # The bytes that are held when it starts.
    results: int  # Those that it adds. It needs its `temporaries` too.


def timeline(
    program: Program, donated: frozenset[Var], in_place: frozenset[Var] = frozenset()
) -> Iterator[Moment]:
    """The program's inputs are not counted, and nor are the results that are written `in_place`.

    An operation may overwrite the inputs that are `donated`.
    """
    written = stored(program) - in_place
    uses = [buffers_behind(op.inputs, program).union(op.outputs) for op in program.ops]
    last_read = last_uses([*uses, program.outputs])
    early = _filled_early(program)
    held: dict[Var, int] = dict.fromkeys(donated, 0) | early
    total = sum(early.values())
    for position, op in enumerate(program.ops):
        new = {var: _buffer_bytes(var) for var in op.outputs if var in written and var not in early}
        results, waiting = sum(new.values()) + _transposed_twice(op, program), total
        for output, source in op.overwrites.items():
            old, var = op.inputs[source], op.outputs[output]
            if old in held and last_read[old] == position and var in new:
                results -= new[var]
                new[var] = held.pop(old)
                total -= new[var]
        yield Moment(op, waiting, results)
        held |= new
        total += sum(new.values())
        total -= sum(held.pop(var, 0) for var in uses[position] if last_read[var] == position)


def temporaries(op: Op) -> int:
    """What an operation needs besides its inputs and its results."""
    if not op.bodies:
        return rule_of(op).scratch(op)
    donated = frozenset(position - first_operand(op) for position in op.overwrites.values())
    if op.loop:
        return _temporaries_of_a_loop(op, donated)
    bodies = [*map(as_compiled, op.bodies)]
    in_place = _written_in_place(op, bodies[0])
    peak = max(_peak(body, donated, in_place) for body in bodies)
    inside = max(peak - sum(map(_buffer_bytes, op.new_buffers)), 0)
    if op.task and not _has_tasks(op.bodies[0]):
        return math.ceil(margin_of(op) * inside)
    return inside


def margin_of(task: Op) -> float:
    target = target_of(task.inputs)
    return target.margin * (target.margin_in_half if _multiplies_half(task.bodies[0]) else 1)


@once_for_each_program
def _multiplies_half(program: Program) -> bool:
    return any(rule_of(op).flops(op) and is_half(op.inputs[0].dtype) for op in all_ops(program))


def _written_in_place(op: Op, body: Program) -> frozenset[Var]:
    """The elementwise results that take their operands' places. XLA may still copy one."""
    if not op.task:
        return frozenset()
    results = [body.outputs[i] for i in op.overwrites]
    fused = [var for var in results if var in body.makers and rule_of(body.makers[var]).fuses]
    return frozenset(sorted(fused, key=_buffer_bytes)[:-1])


def _buffer_bytes(var: Var) -> int:
    return -(-device_bytes(var) // _ALIGNMENT) * _ALIGNMENT


@once_for_each_program
def _has_tasks(program: Program) -> bool:
    return any(op.task or any(map(_has_tasks, op.bodies)) for op in program.ops)


@once_for_each_program
def _peak(program: Program, donated: frozenset[int], in_place: frozenset[Var] = frozenset()) -> int:
    moments = timeline(program, frozenset(program.inputs[i] for i in donated), in_place)
    each = zip(moments, _widened_copies(program), strict=True)
    peak = max((x.waiting + x.results + temporaries(x.op) + wide for x, wide in each), default=0)
    return peak + max(
        [
            _held_too_long(program),
            *map(_in_a_second_layout, program.ops),
            *map(_in_flight, program.ops),
        ]
    )


def _temporaries_of_a_loop(op: Op, donated: frozenset[int]) -> int:
    assert op.loop is not None
    sliced = frozenset(i for i, rows in enumerate(op.loop.reads) if rows)
    copies = sum(_buffer_bytes(op.inputs[i]) for i in sliced if widens_to_slice(op.inputs[i]))
    at_once = min(op.loop.unroll or op.loop.turns, max(op.loop.turns, 1))
    hoisted = max(_hoisted(body, sliced | donated) for body in op.bodies)
    return copies + hoisted + at_once * max(_peak(turn, donated - sliced) for turn in turns_of(op))


def _filled_early(program: Program) -> dict[Var, int]:
    found = []
    for op in program.ops:
        if op.loop and target_of(op.inputs).fills_early:
            starts = (op.inputs[position] for position in op.overwrites.values())
            found += [*op.new_buffers, *(var for var in starts if is_zeros(var, program))]
    return {var: _buffer_bytes(var) for var in found if var in program.makers}


def _transposed_twice(op: Op, program: Program) -> int:
    """A loop's input is transposed and then copied, with the loop's results in place."""
    if op.loop is None or not target_of(op.inputs).copies_layouts:
        return 0
    made = {var for var in op.inputs if var in program.makers}
    return sum(_buffer_bytes(var) for var in made if program.makers[var].name == "transpose")


@once_for_each_program
def _hoisted(body: Program, changing: frozenset[int]) -> int:
    """XLA moves out of a loop what all turns share, unless it is larger than its sources."""
    varying, found = body.reached([body.inputs[i] for i in changing]), 0
    for op in body.ops:
        for var in op.outputs:
            is_invariant = var not in varying and var in stored(body)
            if is_invariant and var.nbytes <= sum(source.nbytes for source in op.inputs):
                found += _buffer_bytes(var)
    return found


def _widened_copies(program: Program) -> Iterator[int]:
    """At each operation. One float32 copy of an operand serves all the products that read it."""
    widens = target_of(program.inputs).widens_products
    uses = [
        [var for var in (*op.inputs, *op.outputs) if is_half(var.dtype)]
        if widens and rule_of(op).flops(op)
        else []
        for op in program.ops
    ]
    last_use, copies = last_uses(uses), {}
    for position, own in enumerate(uses):
        copies |= {var: _as_multiplied(var) for var in own}
        yield sum(copies.values())
        for var in {var for var in own if last_use[var] == position}:
            del copies[var]


def _held_too_long(program: Program) -> int:
    """A product's result, such as the logits, may wait for a small reader that is run late."""
    if not target_of(program.inputs).runs_readers_late:
        return 0
    products = (op.outputs[0] for op in program.ops if rule_of(op).flops(op))
    return max((_as_multiplied(var) for var in products if var not in program.outputs), default=0)


def _as_multiplied(var: Var) -> int:
    is_widened = is_half(var.dtype) and target_of([var]).widens_products
    return (2 if is_widened else 1) * _buffer_bytes(var)


def _in_flight(op: Op) -> int:
    """A collective may run beside other work, and so start early or end late."""
    return max(map(_buffer_bytes, (*op.inputs, *op.outputs))) if rule_of(op).sends(op) else 0


def _in_a_second_layout(op: Op) -> int:
    """A product's left operand, or the largest array of a batched one. It may be made early."""
    if transposes_its_left(op):
        return _as_multiplied(op.inputs[0])
    is_batched = op.name == "dot_general" and any(op.params["dimension_numbers"][1])
    if not is_batched or not target_of(op.inputs).copies_layouts:
        return 0
    scores = max(*op.inputs, *op.outputs, key=lambda var: var.size)
    # A compiler that widens to slice also stores each step of a softmax in both dtypes.
    return (4 if widens_to_slice(scores) else 1) * _buffer_bytes(scores)
