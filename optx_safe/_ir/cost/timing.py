"""The seconds that a program takes.

Each stored value is made by a kernel, which takes a launch and the longest of its products, its
elementwise work and its traffic. A collective takes the time of its bytes on the links.
No two of them overlap.
"""

from optx_safe._base.dtypes import is_half
from optx_safe._ir.cost.fusion import (
    COPY_OF_ROWS,
    as_compiled,
    buffers_behind,
    device_bytes,
    stored,
    turns_of,
)
from optx_safe._ir.cost.products import flops_of
from optx_safe._ir.program import Op, Program, Var, once_for_each_program
from optx_safe._ir.rules import rule_of
from optx_safe._ir.targets import Target, target_of

# With the position of the operand that says how much is written.
_IN_PLACE = {"dynamic_update_slice": 1, "scatter": 2, "scatter-add": 2}
_LAUNCHES_IN_A_COLLECTIVE = 5  # The devices have to meet.


def seconds_of(op: Op) -> float:
    """Of an operation with bodies. A conditional counts as its slowest branch."""
    target = target_of(op.inputs)
    if op.loop is None:
        return max(_seconds(as_compiled(body)) for body in op.bodies)
    zeroing = sum(map(device_bytes, op.new_buffers)) / target.bandwidth
    parts = zip(op.loop.parts, turns_of(op), strict=True)
    return zeroing + sum(len(turns) * (_seconds(turn) + target.launch) for turns, turn in parts)


def seconds_to_keep(var: Var, program: Program, by_rows: bool) -> float:
    """The traffic that is added if `program` reads this value, and does not compute it."""
    written_and_read = 0 if var in stored(program) else 2 * device_bytes(var)
    return written_and_read / target_of([var]).bandwidth + (seconds_to_stack(var) if by_rows else 0)


def seconds_to_stack(var: Var) -> float:
    """Its rows of an array are zeroed. One loop copies it into them, and another copies it out."""
    target = target_of([var])
    return 5 * device_bytes(var) / target.bandwidth + 2 * target.launch


@once_for_each_program
def seconds_by_op(program: Program) -> dict[Op, float]:
    target, written = target_of(program.inputs), stored(program)
    found: dict[Op, float] = {}
    at_hand: set[Var] = set()  # What the latest kernel reads, if its siblings can join it.
    for op in program.ops:
        if op.bodies:
            found[op], at_hand = seconds_of(op), set()
            continue
        if sent := rule_of(op).sends(op):
            found[op] = _LAUNCHES_IN_A_COLLECTIVE * target.launch + sent / target.link
            at_hand = set()
            continue
        found[op] = _arithmetic(op, target)
        if op.outputs and written.isdisjoint(op.outputs):
            continue
        reads = {var for var in buffers_behind(op.inputs, program) if var.size > 1}
        can_join = target.fuses_freely and (rule_of(op).fuses or rule_of(op).reduces)
        joins = can_join and not reads.isdisjoint(at_hand)
        traffic = _traffic(op, reads - at_hand if joins else reads)
        found[op] = max(found[op], traffic / target.bandwidth) + (0 if joins else target.launch)
        at_hand = (at_hand if joins else set()) | reads if can_join else set()
    return found


@once_for_each_program
def _seconds(program: Program) -> float:
    return sum(seconds_by_op(program).values())


def _arithmetic(op: Op, target: Target) -> float:
    if flops := flops_of(op):
        return flops / (target.half_flops if is_half(op.inputs[0].dtype) else target.float32_flops)
    if rule_of(op).fuses and not rule_of(op).is_layout:
        return sum(var.size for var in op.outputs) / target.elements
    return 0


def _traffic(op: Op, reads: set[Var]) -> int:
    written = sum(map(device_bytes, op.outputs))
    if op.name in _IN_PLACE:
        return 2 * device_bytes(op.inputs[_IN_PLACE[op.name]])
    if op.name == COPY_OF_ROWS:
        return 2 * sum(map(device_bytes, (*op.inputs, *op.outputs)))
    if op.name == "gather":
        return 2 * written
    # Of a larger buffer, a slice has been taken.
    most = max((var.size for var in (*op.inputs, *op.outputs)), default=0)
    if op.name in ("slice", "dynamic_slice"):
        most = op.outputs[0].size
    return written + sum(device_bytes(var) * min(var.size, most) // var.size for var in reads)
