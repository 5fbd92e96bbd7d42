"""The part of a program that some of its results need."""

import functools
from collections.abc import Callable, Collection, Sequence

from optx_safe._ir.program import Op, Program, Var, closed, once_for_each_program
from optx_safe._ir.rewriting import has_shardings, with_bodies
from optx_safe._ir.rules import first_operand, rule_of

_PRUNED_INSIDE = ("call", "checkpoint", "cond", "loop", "task")


def part(
    program: Program,
    wanted: Sequence[Var],
    is_known: Callable[[Var], bool] = lambda _: False,
    effects: Collection[Op] = (),
) -> Program:
    """Works back from what is `wanted` and from the `effects`, as far as what `is_known`.

    The inputs of the result are all that it needs. It keeps no other effect, unless a value comes
    from that effect.
    """
    kept = set(effects)

    def narrowed(op: Op, needed: Collection[Var]) -> Op:
        op = pruned_op(op, needed, with_effects=op in kept)
        # Another output of an operation that runs again may be known. Its readers keep to that.
        if len(op.outputs) > 1 and any(map(is_known, op.outputs)):
            return op.replace(outputs=[var.fresh() if is_known(var) else var for var in op.outputs])
        return op

    return closed(program.live(wanted, effects, is_known, narrowed), wanted)


def without_dead_code(program: Program) -> Program:
    narrowed = functools.partial(pruned_op, with_effects=True)
    ops = program.live(program.outputs, program.effects, narrowed=narrowed)
    return Program(program.inputs, ops, program.outputs)


def can_run_again(op: Op) -> bool:
    """Whether its outputs need no effect and no callback. A print is simply left out."""
    return not (op.runs_once and pruned_op(op, op.outputs, with_effects=False).runs_once)


def pruned_op(op: Op, needed: Collection[Var], with_effects: bool) -> Op:
    if not op.bodies or rule_of(op).control not in _PRUNED_INSIDE or has_shardings(op):
        return op
    outputs = [i for i, var in enumerate(op.outputs) if var in needed]
    offset = first_operand(op)
    while True:
        parts = [_body_part(body, tuple(outputs), with_effects) for body in op.bodies]
        read = set(range(offset))
        for body, own in zip(op.bodies, parts, strict=True):
            used = set(own.inputs)
            read.update(offset + i for i, var in enumerate(body.inputs) if var in used)
        if not op.loop:
            break
        # What one turn reads of a carry, the turn before must have written.
        carried = {i for i, position in op.overwrites.items() if position in read}
        if carried.issubset(outputs):
            read.update(op.overwrites[i] for i in outputs if i in op.overwrites)
            break
        outputs = sorted(carried.union(outputs))

    inputs = sorted(read)
    is_same = len(inputs) == len(op.inputs) and len(outputs) == len(op.outputs)
    is_same &= with_effects or not op.has_effects
    if is_same and (op.equation or all(map(_is_whole, parts, op.bodies))):
        return op
    operands = tuple(i - offset for i in inputs[offset:])
    bodies = [_narrowed(body, operands, tuple(outputs), with_effects) for body in op.bodies]
    return _with_positions(with_bodies(op, bodies), inputs, outputs)


def _is_whole(own: Program, body: Program) -> bool:
    return list(own.ops) == list(body.ops)


@once_for_each_program
def _body_part(body: Program, outputs: tuple[int, ...], with_effects: bool) -> Program:
    wanted = [body.outputs[i] for i in outputs]
    if with_effects or not body.has_effects:
        return closed(without_dead_code(Program(body.inputs, body.ops, wanted)).ops, wanted)
    return part(body, wanted)


@once_for_each_program
def _narrowed(
    body: Program, inputs: tuple[int, ...], outputs: tuple[int, ...], with_effects: bool
) -> Program:
    own = _body_part(body, outputs, with_effects)
    return Program([body.inputs[i] for i in inputs], own.ops, own.outputs)


def _with_positions(op: Op, inputs: Sequence[int], outputs: Sequence[int]) -> Op:
    overwrites = {}
    for new, old in enumerate(outputs):
        if op.overwrites.get(old) in inputs:
            overwrites[new] = inputs.index(op.overwrites[old])
    loop = op.loop and op.loop._replace(
        reads=tuple(op.loop.reads[i] for i in inputs),
        writes=tuple(op.loop.writes[i] for i in outputs),
    )
    return op.replace(
        inputs=[op.inputs[i] for i in inputs],
        outputs=[op.outputs[i] for i in outputs],
        overwrites=overwrites,
        loop=loop,
    )
