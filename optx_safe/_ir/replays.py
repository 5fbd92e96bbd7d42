"""What the backward half of a `jax.checkpoint` computes a second time."""

from collections.abc import Hashable

from optx_safe._ir.building import renamed
from optx_safe._ir.fingerprint import Fingerprints
from optx_safe._ir.program import Op, Program, Var, once_for_each_program
from optx_safe._ir.pruning import pruned_op
from optx_safe._ir.rewriting import mapped_bodies

_RECOMPUTED = "rematted_computation"  # JAX's name for it, in a profile.


def is_recomputed(op: Op) -> bool:
    """The backward half of a checkpoint has such operations, and then those of the gradient."""
    return _RECOMPUTED in str(op.scope)


def without_replays(program: Program) -> Program:
    """Has what a `jax.checkpoint` would compute again read from where it was first computed."""
    if not any(op.is_replay for op in program.ops):
        return program
    fingerprints = Fingerprints()
    first: dict[Hashable, Op] = {}
    equal: dict[Var, Var] = {}  # The first variable that has the same value.
    names: dict[Var, Var] = {}
    ops = []
    for op in program.ops:
        operands = [fingerprints.of_operand(var) for var in renamed(op.inputs, equal)]
        original = first.setdefault((fingerprints.of_op(op), *operands), op)
        same = dict(zip(op.outputs, original.outputs, strict=True))
        if op.is_replay and original is not op and not op.touches_a_ref:
            names |= same
            equal |= same
            continue
        if not op.has_effects:
            equal |= same
        ops.append(op.replace(inputs=renamed(op.inputs, names)))
    return Program(program.inputs, ops, renamed(program.outputs, names))


@once_for_each_program
def without_replayed_prints(program: Program) -> Program:
    """At any depth. They have happened in the forward half."""
    ops = []
    for op in program.ops:
        if not op.has_effects:
            ops.append(op)
        elif not is_recomputed(op) or op.touches_a_ref:
            ops.append(mapped_bodies(op, without_replayed_prints))
        elif op.outputs:
            ops.append(pruned_op(op, op.outputs, with_effects=False))
    return program if ops == list(program.ops) else Program(program.inputs, ops, program.outputs)
