"""Telling a stack from any other loop, and finding it again after a rewrite."""

from collections.abc import Sequence

from optx_safe._ir.program import Op, Program, Var


def as_a_stack(op: Op) -> Op:
    """It is not unrolled, since XLA would then copy each stack that it steps."""
    assert op.loop is not None
    return op.replace(params={"is_stack": True}, loop=op.loop._replace(unroll=1))


def is_stack(op: Op) -> bool:
    """Whether it is a loop over layers, which the engine runs for all micro-batches at once."""
    return "is_stack" in op.params


def maker_of_any(outputs: Sequence[Var], program: Program) -> Op:
    """Pruning may have dropped some of them, and replaced their operation."""
    return next(program.makers[var] for var in outputs if var in program.makers)
