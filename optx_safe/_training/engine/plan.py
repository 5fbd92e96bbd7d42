"""The report of `step.plan`: the pieces, what is kept, what waits, and the expected peak."""

import dataclasses
from collections.abc import Mapping

from optx_safe._ir.part import Request
from optx_safe._ir.program import Var
from optx_safe._training.engine import cutting, plan_display
from optx_safe._training.engine.layout import Layout
from optx_safe._training.engine.pieces import Piece, Stack
from optx_safe._training.engine.plan_data import PieceSummary, PlanData

_NOT_CUT = ("scan", "while", "cond", "shard_map")


@dataclasses.dataclass(frozen=True, repr=False)
class Plan(PlanData):
    def __repr__(self) -> str:
        return plan_display.as_text(self)

    def _repr_html_(self) -> str:
        return plan_display.as_html(self)


def plan(
    layout: Layout, names: Mapping[Var, str], held_bytes: int, count: int, clips: bool
) -> Plan:
    pieces, roles = layout.loss.pieces, layout.loss.roles
    numbers = {piece: i for i, piece in enumerate(pieces)}
    read_again = {
        need.var for piece in (*layout.differentiated_pieces, pieces[-1]) for need in piece.needs
    }

    def own_bytes(weight: Var, piece: Piece) -> int:
        """Of the gradient that one micro-batch gives."""
        if isinstance(piece, Stack) and Request(weight) not in piece.needs:
            return cutting.gradient_bytes(weight) // piece.length
        return cutting.gradient_bytes(weight)

    sums, late = [0] * len(pieces), {}
    for weight, users in layout.users.items():
        first, last = numbers[users[0]], numbers[users[-1]]
        if reason := _reason_to_wait(weight, layout, first, last):
            late[weight] = reason
        elif clips and first == len(pieces) - 1 and layout.differentiated_pieces:
            late[weight] = "it waits for the norm, which spares the last piece a second pass"
            first = 0
        is_whole = weight not in layout.stepped_by_layer
        for i in range(first, last + 1):
            sums[i] += cutting.gradient_bytes(weight) if is_whole else own_bytes(weight, users[0])

    summaries = []
    for piece, open_sums in zip(pieces, sums, strict=True):
        kept = sum(var.nbytes for var in piece.outputs if var in read_again)
        values = cutting.activation_bytes(piece.ops, roles)
        if isinstance(piece, Stack):
            kept += piece.length * sum(var.nbytes for var in piece.carries)
        gradient = sum(own_bytes(weight, piece) for weight in piece.weights)
        summaries.append(
            PieceSummary(
                weights=tuple(names[weight] for weight in sorted(piece.weights)),
                layers=piece.length if isinstance(piece, Stack) else None,
                gradient_bytes=gradient,
                kept_bytes=count * kept,
                working_bytes=open_sums + gradient + values,
            )
        )
    return Plan(
        pieces=tuple(summaries),
        late=tuple((names[weight], late[weight]) for weight in sorted(late)),
        frozen=tuple(
            name for var, name in names.items() if var not in layout.updates.differentiated
        ),
        weights=sum(var.size for var in names),
        held_bytes=held_bytes,
    )


def _reason_to_wait(weight: Var, layout: Layout, first: int, last: int) -> str | None:
    piece, roles = layout.users[weight][0], layout.loss.roles
    if layout.loss.has_side_effects:
        return "the loss has side effects, so no part of it can be computed again"
    if first != last:
        return f"it is used from piece {first + 1} to piece {last + 1}"
    if weight in layout.stepped_by_layer:
        return None
    if weight in layout.layered:
        return "it is stepped whole, since the optimizer does not treat each layer alone"
    if isinstance(piece, Stack):
        return "all layers of the stack share it"
    for op in piece.ops:
        if op.name in _NOT_CUT and weight in roles.differentiated_in(op):
            return f"it is stepped whole, since the {op.name} that reads it cannot be cut"
        if op.name in ("concatenate", "stack") and {weight} < roles.differentiated_in(op):
            return "the loss joins it to other weights before it uses them"
    return None
