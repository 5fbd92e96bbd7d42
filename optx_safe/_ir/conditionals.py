"""Keeping large values inside conditionals, where they can be tiled.

JAX turns a `cond` into a pair on one index. The first hands its residuals to the second.
"""

from optx_safe._ir.building import Builder, renamed
from optx_safe._ir.platforms import depends_on_the_platform
from optx_safe._ir.program import Op, Program, Var
from optx_safe._ir.pruning import can_run_again, pruned_op, without_dead_code
from optx_safe._ir.rewriting import with_bodies
from optx_safe._ir.rules import rule_of


def without_large_residuals(program: Program, large: int) -> Program:
    """A branch computes again each value of over `large` elements that it got from its twin."""
    ops = []
    for op in program.ops:
        residuals = [var for var in op.inputs if var.size > large and var in program.makers]
        twins = [own for own in map(program.makers.get, residuals) if own and _are_a_pair(own, op)]
        ops.append(_recomputing(twins[0], op, residuals) if twins else op)
    if ops == list(program.ops):
        return program
    return without_dead_code(Program(program.inputs, ops, program.outputs))


def _are_a_pair(forward: Op, backward: Op) -> bool:
    if not rule_of(forward).control == rule_of(backward).control == "cond":
        return False
    if depends_on_the_platform(forward):  # `slicing` follows rows through those.
        return False
    is_alike = len(forward.bodies) == len(backward.bodies)
    return is_alike and forward.inputs[0] is backward.inputs[0] and can_run_again(forward)


def _recomputing(forward: Op, backward: Op, residuals: list[Var]) -> Op:
    forward = pruned_op(forward, residuals, with_effects=False)
    index, *first_operands = forward.inputs
    _, *second_operands = backward.inputs
    recomputed = set(residuals).intersection(forward.outputs)
    operands = [x for x in dict.fromkeys(first_operands + second_operands) if x not in recomputed]

    bodies = []
    for first, second in zip(forward.bodies, backward.bodies, strict=True):
        builder, inner = Builder(), {var: var.fresh() for var in operands}
        results = builder.inline(first, renamed(first_operands, inner))
        given = dict(zip(forward.outputs, results, strict=True)) | inner
        outputs = builder.inline(second, renamed(second_operands, given))
        bodies.append(Program([*inner.values()], builder.ops, outputs))
    return with_bodies(backward, bodies).replace(inputs=[index, *operands])
