"""The large values that a plan holds whole, each with the reason."""

from collections.abc import Iterable, Iterator

from optx_safe._ir import cost, tiling
from optx_safe._ir.program import Op, Program, Var, all_ops
from optx_safe._planning.drafts import Costed

_SHARE = 1 / 32  # Of the peak. A smaller value is named only if an operation has no rule for it.
Reasons = Iterator[tuple[Var, str]]


def held_whole(plan: Costed) -> dict[str, str]:
    """By their types. Weights and their gradients are left out, and so is what a stack stacks."""
    forward, tasks = plan.schedule.pieces.forward, plan.draft.in_the_smallest_tiles()
    weights, program = forward.gradient.weights, forward.gradient.program
    of_weights = {var.size // length for var in weights if var.size for length in (1, *var.shape)}
    types = {_type(var) for op in all_ops(program) for var in op.outputs}  # No tile is among them.
    types -= {_type(var) for op in forward.ops if op.is_stack for var in op.outputs}

    found = {_type(x): f"its {op} has no rule for tiles" for task in tasks for x, op in task.whole}
    for var, reason in _reasons(plan, [task.body for task in tasks]):
        is_large = var.size > tiling.SMALLEST and cost.device_bytes(var) >= _SHARE * plan.peak
        if is_large and var.size not in of_weights and _type(var) in types:
            found.setdefault(_type(var), reason)
    return found


def _reasons(plan: Costed, leanest_tasks: Iterable[Program]) -> Reasons:
    """The first for each type counts."""
    pieces = plan.schedule.pieces
    yield from ((var, "the loss returns it") for var in pieces.gradient.results)
    yield from ((var, "it is a checkpoint") for var in pieces.checkpoints)
    for body in leanest_tasks:
        for var, maker in _stored_in(body):
            yield var, "a loop makes it" if maker.loop else f"no tiles spare its {maker.name}"
    yield from ((var, "there is room for it") for var, _ in _stored_in(plan.schedule.program))


def _stored_in(program: Program) -> Iterator[tuple[Var, Op]]:
    for op in program.ops:
        if not (op.task and op.task.is_update):
            yield from ((var, op) for var in op.outputs if var in cost.stored(program))
            for body in op.bodies:
                yield from _stored_in(body)


def _type(var: Var) -> str:
    return var.aval.str_short()
