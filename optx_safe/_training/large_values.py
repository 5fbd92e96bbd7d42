"""The large values that a plan holds whole, each with the reason."""

from collections.abc import Iterator

from optx_safe._engine.decisions import Way
from optx_safe._ir import cost, tiling
from optx_safe._ir.program import Op, Program, Var, all_ops
from optx_safe._planning.drafts import Costed

_SHARE = 1 / 32  # Of the peak. A smaller value is named only if an operation has no rule for it.


def held_whole(plan: Costed) -> dict[str, str]:
    """By their types. Weights and their gradients are left out, and so are a stack's carries."""
    pieces, gradient = plan.schedule.pieces, plan.schedule.pieces.gradient
    of_weights = {x.size // length for x in gradient.weights if x.size for length in (1, *x.shape)}
    untiled = {_name(var) for op in all_ops(gradient.program) for var in op.outputs}

    def is_named(var: Var) -> bool:
        is_large = var.size > tiling.SMALLEST and cost.device_bytes(var) >= _SHARE * plan.peak
        return is_large and var.size not in of_weights and _name(var) in untiled

    reasons = {_name(var): f"its {reader} has no rule for tiles" for var, reader in plan.whole}
    stacked = {_name(var) for op in pieces.forward.ops if op.is_stack for var in op.outputs}
    known = [
        *((var, "the loss returns it") for var in gradient.results),
        *((var, "it is a checkpoint") for var in pieces.checkpoints if _name(var) not in stacked),
        *((var, "it is kept, which is faster") for var in sorted(plan.schedule.decisions.kept)),
    ]
    for op, way in plan.ways.items():
        if op.task and not op.task.is_update:
            found = _stored_in(op.bodies[0])
            known += [(x, _reason(x, maker, way)) for x, maker in found if _name(x) not in stacked]
    for var, reason in known:
        if is_named(var):
            reasons.setdefault(_name(var), reason)
    return reasons


def _name(var: Var) -> str:
    return var.aval.str_short()


def _stored_in(program: Program) -> Iterator[tuple[Var, Op]]:
    for op in program.ops:
        yield from ((var, op) for var in op.outputs if var in cost.stored(program))
        for body in () if op.task and op.task.is_update else op.bodies:
            yield from _stored_in(body)


def _reason(var: Var, maker: Op, way: Way) -> str:
    if maker.loop:
        return "a loop makes it"
    if isinstance(way, tiling.Sizes) and var.size > way.large:
        return f"no loop of tiles takes its {maker.name}"
    return "tiles would not make the step leaner, or it has the room"
