"""Putting the operations of a call in the place of that call."""

import dataclasses
from collections.abc import Callable, Sequence

from optx_safe._ir.program import Op, Program, Var


def inlined(program: Program, opens: Callable[[Op], bool], inputs: Sequence[Var] = ()) -> Program:
    """Opens each call that `opens` accepts, at any depth.

    `opens` is shown every operation once, in order, with the variables of the new program.
    `inputs` may give that program variables that another one already has.
    """
    ops: list[Op] = []

    def add(body: Program, arguments: Sequence[Var]) -> list[Var]:
        renamed = dict(zip(body.inputs, arguments, strict=True))
        for old in body.ops:
            # One body may be called many times, so each call gets variables of its own.
            inputs = [renamed.get(var, var) for var in old.inputs]
            op = dataclasses.replace(old, inputs=inputs, outputs=[Var(x.aval) for x in old.outputs])
            if opens(op):
                results = add(op.bodies[0], inputs)
            else:
                results = op.outputs
                ops.append(op)
            renamed.update(zip(old.outputs, results, strict=True))
        return [renamed.get(var, var) for var in body.outputs]

    inputs = inputs or program.inputs
    return Program(inputs, ops, add(program, inputs))
