"""Running a leaf's job a few rows at a time: layer by layer, or in blocks if the leaf is large."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from optx_safe._engine.update import Job
from optx_safe._ir.building import task_op
from optx_safe._ir.loops import Body, In, Out
from optx_safe._ir.program import (
    SMALL,
    Program,
    Rows,
    Task,
    Var,
    closed,
    free_variables,
    once_for_each_program,
)
from optx_safe._ir.rewriting import flattened
from optx_safe._ir.row_loops import Turn, with_a_loop
from optx_safe._ir.slicing import Axis, Slicing

_BLOCKS = 16


class Access(NamedTuple):
    """Where a job's program has its gradient, and which outputs overwrite which inputs."""

    gradient: int
    overwrites: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, job: Job, gradient: Var) -> "Access":
        return cls(job.reads.index(gradient), tuple(job.overwrites.items()))

    def old_values(self, job: Program) -> dict[Var, Var]:
        return {job.outputs[output]: job.inputs[position] for output, position in self.overwrites}


class InTurns(NamedTuple):
    """A job as three programs, which read what the ones before have written."""

    before: Program
    turn: Program
    after: Program
    gradient: Var  # The input of `turn` for its rows of the gradient.
    ins: Sequence[In]
    outs: Sequence[Out]


@once_for_each_program
def by_rows(job: Program, access: Access, axis: int) -> Slicing | None:
    """`None` unless the job treats the rows along `axis` alone, as Adam does and LAMB does not."""
    job = flattened(job)
    gradient, overwrites = job.inputs[access.gradient], access.old_values(job)
    length = gradient.shape[axis]

    def is_like_the_gradient(var: Var) -> bool:
        return 2 * var.size > gradient.size

    start = {gradient: Axis(axis)}
    for old in overwrites.values():
        if old.shape[axis : axis + 1] == (length,) and len(old.shape) == len(gradient.shape):
            start[old] = Axis(axis)
    if any(var.is_sharded(axis) for var in start):
        return None
    slicing = Slicing(job, length, lambda var: var.size > SMALL or is_like_the_gradient(var))
    results, after = slicing.follow(start).split(job.outputs)

    turn = Turn(slicing)
    turn.hand_out_results(results, overwrites)
    whole = [var for var, axes in turn.reads.items() if None in axes]
    for op in (*slicing.before([*turn.reads, *free_variables(after, job.outputs)]), *after):
        whole += op.outputs
    for op in after:
        whole += op.inputs
    return slicing if results and not any(map(is_like_the_gradient, whole)) else None


@once_for_each_program
def in_turns(job: Program, access: Access, rows: Rows, size: int) -> InTurns | None:
    """For a loop that has `size` of the gradient's `rows` in each turn."""
    slicing = by_rows(job, access, rows.axis)
    if slicing is None:
        return None
    job, turn, axis = slicing.program, Turn(slicing, rows.step, size), Axis(rows.axis)
    gradient = axis.tile(job.inputs[access.gradient], size)
    turn.give(job.inputs[access.gradient], axis, gradient)

    results, after = slicing.split(job.outputs)
    turn.hand_out_results(results, access.old_values(job))
    before = slicing.before([*turn.reads, *free_variables(after, job.outputs)])
    ins, ops, outs = turn.body
    return InTurns(
        before=closed(before, [var for op in before for var in op.outputs]),
        turn=closed(ops, [out.inner for out in outs]),
        after=closed(after, job.outputs),
        gradient=gradient,
        ins=ins,
        outs=outs,
    )


@once_for_each_program
def in_blocks(job: Program, access: Access) -> Program:
    """For a leaf so large that the temporaries of its whole step would set the peak."""
    slicing = by_rows(job, access, 0)
    if slicing is None:
        return job
    size = math.ceil(slicing.length / _BLOCKS)
    return with_a_loop(slicing, size, access.old_values(slicing.program), _as_one_task)


def _as_one_task(body: Body) -> Body:
    """Otherwise XLA would read whole arrays while it writes their rows, and so copy them."""
    program = closed(body.ops, [out.inner for out in body.outs])
    outs = [out._replace(inner=out.inner.fresh()) for out in body.outs]
    task = task_op(Task(is_update=True), program, program.inputs, [out.inner for out in outs])
    return Body(body.ins, [task], outs)
