"""The bytes that a program needs, from its types alone."""

import math
from collections.abc import Iterator, Sequence

import jax

from optx_safe._base.dtypes import is_half
from optx_safe._ir.cost.fusion import buffers_of, stored
from optx_safe._ir.platforms import branch_for, platform_of
from optx_safe._ir.program import Loop, Op, Program, Var, last_uses, once_for_each_program
from optx_safe._ir.rewriting import Inliner
from optx_safe._ir.rules import rule_of
from optx_safe._ir.turns import widens_to_slice

_ALIGNMENT = 64  # Bytes.
_MARGIN = 1.2  # XLA orders the operations of a task as it likes, and leaves gaps between buffers.


def device_bytes(var: Var) -> int:
    """On one device of an explicit mesh."""
    if var.memory_space == jax.memory.Space.Host:
        return 0
    if not var.nbytes or var.is_ref:
        return var.nbytes
    sharding = var.aval.sharding
    if sharding.mesh.explicit_axes:
        spec = sharding.spec.update(unreduced=frozenset(), reduced=frozenset())
        return var.nbytes // math.prod(sharding.mesh.shape[x] for x in jax.tree.leaves(tuple(spec)))
    return var.nbytes


def _buffer_bytes(var: Var) -> int:
    return -(-device_bytes(var) // _ALIGNMENT) * _ALIGNMENT


def timeline(program: Program, donated: frozenset[Var]) -> Iterator[tuple[Op, int, int]]:
    """For each operation, the bytes that are held when it starts, and the further ones it needs.

    The program's inputs are not counted. An operation may overwrite those that are `donated`.
    """
    for op, held, needs in _timeline(program, donated):
        yield op, held, math.ceil(_MARGIN * needs)


def _timeline(program: Program, donated: frozenset[Var]) -> Iterator[tuple[Op, int, int]]:
    written = stored(program)
    last_read = last_uses([*(buffers_of(op, program) for op in program.ops), program.outputs])
    early = _filled_early(program)
    held: dict[Var, int] = dict.fromkeys(donated, 0) | early
    total = sum(early.values())
    for position, op in enumerate(program.ops):
        new = {var: _buffer_bytes(var) for var in op.outputs if var in written and var not in early}
        needs = sum(new.values()) + _inside(op) + _transposed_twice(op, program)
        start = total
        for output, source in op.overwrites.items():
            old, var = op.inputs[source], op.outputs[output]
            if old in held and last_read[old] == position and var in new:
                needs -= new[var]
                new[var] = held.pop(old)
                total -= new[var]
        yield op, start, needs
        held |= new
        total += sum(new.values())
        for var in [var for var in buffers_of(op, program) if var in held]:
            if last_read.get(var, position) <= position:
                total -= held.pop(var, 0)


def _filled_early(program: Program) -> dict[Var, int]:
    """A CPU starts by filling, with zeros, the arrays that any of the loops will write by rows."""
    loops = [op for op in program.ops if op.loop and platform_of(op.inputs) == "cpu"]
    return {var: _buffer_bytes(var) for op in loops for var in op.new_buffers}


@once_for_each_program
def _peak(program: Program, donated: frozenset[int]) -> int:
    program = _OnOnePlatform(platform_of(program.inputs)).rewritten(program)
    own = frozenset(program.inputs[i] for i in donated)
    peak = max((held + needs for _, held, needs in _timeline(program, own)), default=0)
    return peak + max(map(_copied_scores, program.ops), default=0)


class _OnOnePlatform(Inliner):
    def __init__(self, platform: str) -> None:
        super().__init__()
        self._platform = platform

    def expand(self, op: Op) -> Sequence[Var]:
        if body := branch_for(op, self._platform):
            return self.inline(body, op.inputs[1:])
        return super().expand(op)


def _inside(op: Op) -> int:
    """What an operation needs besides its inputs and its outputs."""
    if not op.bodies:
        return rule_of(op).scratch(op) + _widened_operands(op)
    offset = len(op.inputs) - len(op.bodies[0].inputs)
    donated = frozenset(position - offset for position in op.overwrites.values())
    if op.loop is None:
        inside = max(_peak(body, donated) for body in op.bodies)
        return max(inside - sum(map(_buffer_bytes, op.new_buffers)), 0)

    body, copies = op.bodies[0], 0
    for outer, rows in zip(op.inputs, op.loop.reads, strict=True):
        copies += _buffer_bytes(outer) if rows and widens_to_slice(outer) else 0
    changing = [i for i, rows in enumerate(op.loop.reads) if rows or i in donated]
    turn = _peak(_with_slices(body, op.loop), donated - _sliced(op.loop))
    at_once = min(op.loop.unroll or op.loop.turns, max(op.loop.turns, 1))
    return copies + _hoisted(body, tuple(changing)) + at_once * turn


def _transposed_twice(op: Op, program: Program) -> int:
    """A CPU transposes a loop's input and then copies it, with the loop's results in place."""
    if op.loop is None or platform_of(op.inputs) != "cpu":
        return 0
    made = {var for var in op.inputs if var in program.makers}
    return sum(_buffer_bytes(var) for var in made if program.makers[var].name == "transpose")


def _sliced(loop: Loop) -> frozenset[int]:
    return frozenset(i for i, rows in enumerate(loop.reads) if rows)


@once_for_each_program
def _with_slices(body: Program, loop: Loop) -> Program:
    """With an operation for each copy of some rows.

    A GPU takes rows when it needs them, and writes them back at once. A CPU may hold them all.
    """
    inputs = list(body.inputs)
    slices = {inputs[i]: Op("dynamic_update_slice", [], [inputs[i]]) for i in _sliced(loop)}
    for i in _sliced(loop):
        inputs[i] = inputs[i].fresh()
    if platform_of(body.inputs) == "cpu":
        return Program(inputs, [*slices.values(), *body.ops], [*body.outputs, *slices])
    written = {var for var, how in zip(body.outputs, loop.writes, strict=True) if how}
    ops = []
    for op in body.ops:
        ops += [slices.pop(var) for var in op.inputs if var in slices]
        ops.append(op)
        if rows := [var for var in op.outputs if var in written]:
            ops.append(Op("dynamic_update_slice", rows, []))
    return Program(inputs, ops, [var for var in body.outputs if var not in written])


@once_for_each_program
def _hoisted(body: Program, changing: tuple[int, ...]) -> int:
    """XLA moves out of a loop what all turns share, unless it is larger than its sources."""
    varying, found = body.reached([body.inputs[i] for i in changing]), 0
    for op in body.ops:
        for var in op.outputs:
            is_invariant = var not in varying and var in stored(body)
            if is_invariant and var.nbytes <= sum(source.nbytes for source in op.inputs):
                found += _buffer_bytes(var)
    return found


def _widened_operands(op: Op) -> int:
    """A CPU multiplies half precision in float32."""
    if not rule_of(op).flops(op) or platform_of(op.inputs) != "cpu":
        return 0
    return sum(2 * _buffer_bytes(var) for var in (*op.inputs, *op.outputs) if is_half(var.dtype))


def _copied_scores(op: Op) -> int:
    """A CPU holds the largest array of a batched product, as in attention, in a second layout."""
    is_batched = op.name == "dot_general" and any(op.params["dimension_numbers"][1])
    if not is_batched or platform_of(op.inputs) != "cpu":
        return 0
    scores = max(*op.inputs, *op.outputs, key=lambda var: var.size)
    # A compiler that widens to slice also stores each step of a softmax in both dtypes.
    return (4 if widens_to_slice(scores) else 1) * _buffer_bytes(scores)
