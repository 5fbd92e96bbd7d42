"""Reading a schedule for `step.plan`."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from optx_safe._base.by_value import public_path
from optx_safe._engine.gradient import gradient_bytes
from optx_safe._engine.schedule import Schedule, Step
from optx_safe._ir import cost
from optx_safe._ir.loops import bodies_of
from optx_safe._ir.program import Var
from optx_safe._planning.drafts import Costed
from optx_safe._training import plan_display
from optx_safe._training.large_values import held_whole
from optx_safe._training.plan_data import PieceSummary, PlanData


@public_path
@dataclasses.dataclass(frozen=True, repr=False)
class Plan(PlanData):
    """What `step.plan` returns. It prints as a table, and shows as a picture in a notebook.

    Attributes:
        peak_bytes: On each device, with all arguments, if `params` and `state` are donated.
        work: The step's matrix products, over those of one plain gradient of the batch.
        seconds: The estimate by which the plan was chosen, for an H100, a TPU v5p or two CPU cores.
        pieces: Into which the loss is cut, each with its weights and its bytes.
        late: The path of each gradient that is held for longer than its piece runs, and why.
        whole: The type of each large value that is held whole, and why.
        frozen: The paths of the weights that are not differentiated.
        attention: For each one in the loss, its size as `what`, `how` it runs, and `why` if that
            is not in a kernel.
        left_to_xla: On a mesh, why XLA partitions the step, if it does. The peak is then too high.
    """

    def __repr__(self) -> str:
        return plan_display.as_text(self)

    def _repr_html_(self) -> str:
        return plan_display.as_html(self)


def plan_of(
    chosen: Costed,
    step: Step,
    names: Mapping[Var, str],
    differentiated: Collection[Var],
    plain_flops: int,
    **known: Any,
) -> Plan:
    """`known` are the fields that do not depend on the schedule."""
    schedule = chosen.schedule
    pieces = schedule.pieces
    late = {weight: _reason_to_wait(weight, schedule) for weight in sorted(pieces.gradient.terms)}
    return Plan(
        pieces=_summaries(schedule, step, names),
        late=tuple((names[weight], reason) for weight, reason in late.items() if reason),
        whole=tuple(held_whole(chosen).items()),
        frozen=tuple(name for var, name in names.items() if var not in differentiated),
        peak_bytes=chosen.peak,
        work=cost.flops(schedule.program) / plain_flops if plain_flops else 1.0,
        seconds=chosen.seconds,
        **known,
    )


def _summaries(
    schedule: Schedule, step: Step, names: Mapping[Var, str]
) -> tuple[PieceSummary, ...]:
    pieces = schedule.pieces
    # A leaf's job counts towards the piece before it. The pieces of a group share one peak.
    peaks = [(0, 0)] * len(pieces.ops)
    group = schedule.groups[-1]
    for op, held, results in cost.timeline(schedule.program, step.donated):
        needs = results + cost.temporaries(op)
        if op.task and op.task.piece is not None:
            group = next(own for own in schedule.groups if op.task.piece in own)
        for piece in group:
            peaks[piece] = max(peaks[piece], (held, needs), key=sum)

    summaries = []
    for ops, (held, needs) in zip(pieces.ops, peaks, strict=True):
        used = {weight for op in ops for weight in pieces.forward.weights_in(op)}
        weights = sorted(used.intersection(pieces.gradient.terms))
        layers = None
        if ops[0].is_stack and ops[0].loop:
            layers = max(
                port.outer.shape[port.rows.axis] for port in bodies_of(ops[0])[0].ins if port.rows
            )
        summaries.append(
            PieceSummary(
                weights=tuple(names[weight] for weight in weights),
                layers=layers,
                gradient_bytes=sum(map(gradient_bytes, weights)),
                kept_bytes=held,
                working_bytes=needs,
            )
        )
    return tuple(summaries)


def _reason_to_wait(weight: Var, schedule: Schedule) -> str | None:
    pieces = schedule.pieces
    users = pieces.users(weight)
    # An L2 term of a stack is computed outside it, but its gradient is not.
    is_one_term_of_a_stack = (
        len(pieces.gradient.terms[weight]) == 1 and weight in schedule.in_stacks
    )
    if is_one_term_of_a_stack or not users:
        return schedule.in_stacks.get(weight)
    if users[0] != users[-1]:
        return f"it is used from piece {users[0] + 1} to piece {users[-1] + 1}"
    for op in pieces.ops[users[0]]:
        weights = pieces.forward.weights_in(op)
        if weight not in weights:
            continue
        if op.loop and (len(schedule.groups) == 1 or not schedule.decisions.form.has_stacks):
            continue  # This schedule has not tried to take it apart.
        if op.is_stack and weight in schedule.in_stacks:
            return schedule.in_stacks[weight]
        if op.bodies:
            return f"it is stepped whole, since the {op.name} that reads it cannot be cut"
        if op.name in ("concatenate", "stack") and len(weights) > 1:
            return "the loss joins it to other weights before it uses them"
    return None
