"""Keeping in float32 a half-precision sum that a loop carries from turn to turn.

Such a running sum is only added to. It may go through selects, calls, conditionals and inner loops,
and nothing else reads it. So its dtype can change from its first use to its last.
"""

from collections.abc import Collection, Sequence

import jax
from jax import lax

from optx_safe._base.dtypes import FLOAT32, is_half
from optx_safe._ir import contexts
from optx_safe._ir.building import Builder, renamed
from optx_safe._ir.program import Op, Program, Var, once_for_each_program
from optx_safe._ir.rewriting import with_bodies
from optx_safe._ir.rules import first_operand, result_bodies, rule_of

Positions = frozenset[int]


def running_sums(op: Op) -> list[int]:
    """Their positions among the outputs of a loop."""
    half = [i for i in op.overwrites if is_half(op.outputs[i].dtype)]
    return [i for i in half if _passed_on(op, op.overwrites[i]) is not None]


def with_wide_results(builder: Builder, op: Op, running: Collection[int]) -> Op:
    """`op`, which has bodies, with float32 for its `running` inputs and for all that they lead to.

    It adds to `builder` any casts that have to come first.
    """
    results = frozenset().union(*(_passed_on(op, i) or () for i in running))
    inside = frozenset(i - first_operand(op) for i in running)
    bodies = [_retyped(body, inside, results) for body in result_bodies(op)]
    if rule_of(op).control == "while":
        bodies.insert(0, _retyped(op.bodies[0], inside, frozenset()))
    inputs = [
        builder.cast(var, FLOAT32) if i in running else var for i, var in enumerate(op.inputs)
    ]
    return with_bodies(op.replace(inputs=inputs, outputs=_wide(op.outputs, results)), bodies)


def in_float32(builder: Builder, op: Op) -> Sequence[Var]:
    """Adds a primitive with one result, and with float32 in place of half precision."""
    inputs = [builder.cast(var, FLOAT32) if is_half(var.dtype) else var for var in op.inputs]
    params = op.params
    if "update_jaxpr" in params:  # A scatter carries its addition with it.
        scalar = jax.ShapeDtypeStruct((), FLOAT32)
        with contexts.entered(op.context, ()):
            params = {**params, "update_jaxpr": jax.make_jaxpr(lax.add)(scalar, scalar).jaxpr}
    return builder.add(op.replace(inputs=inputs, outputs=_wide(op.outputs, [0]), params=params))


def _passed_on(op: Op, position: int) -> Positions | None:
    """The outputs that carry on the sum in this input. `None` if `op` does more with it."""
    rule = rule_of(op)
    if not op.bodies:
        return frozenset([0]) if rule.passes_sums_on and len(op.outputs) == 1 else None
    if rule.control == "custom" or op.name == "composite":  # Others rely on their types.
        return None
    ends = [_ends(body, position - first_operand(op)) for body in op.bodies]
    if None in ends:
        return None
    found = frozenset().union(*(own for own in ends if own))
    if rule.control in ("loop", "while") and [op.overwrites.get(i) for i in found] != [position]:
        return None
    return found


@once_for_each_program
def _ends(program: Program, position: int) -> Positions | None:
    running = {program.inputs[position]}
    for op in program.ops:
        for i in _among(op.inputs, running):
            if (results := _passed_on(op, i)) is None:
                return None
            running.update(op.outputs[j] for j in results)
    return frozenset(_among(program.outputs, running))


@once_for_each_program
def _retyped(program: Program, inputs: Positions, outputs: Positions) -> Program:
    builder, given = Builder(), _wide(program.inputs, inputs)
    names = {program.inputs[i]: given[i] for i in inputs}
    for op in program.ops:
        running = _among(op.inputs, names)
        if not running:
            builder.add(op)
            continue
        with builder.in_place_of(op):
            new = op.replace(inputs=renamed(op.inputs, names))
            if op.bodies:
                results = builder.add(with_wide_results(builder, new, running))
            else:
                results = in_float32(builder, new)
        names.update(pair for pair in zip(op.outputs, results, strict=True) if pair[0] != pair[1])
    results = renamed(program.outputs, names)
    results = [builder.cast(var, FLOAT32) if i in outputs else var for i, var in enumerate(results)]
    return Program(given, builder.ops, results)


def _among(variables: Sequence[Var], chosen: Collection[Var]) -> list[int]:
    return [i for i, var in enumerate(variables) if var in chosen]


def _wide(variables: Sequence[Var], positions: Collection[int]) -> list[Var]:
    return [var.with_dtype(FLOAT32) if i in positions else var for i, var in enumerate(variables)]
