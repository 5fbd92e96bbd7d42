"""Putting a loss's operations in the order in which they meet the weights.

Weights are ranked by their first use on the batch. An operation's level is the highest rank that
it depends on. Sorted by level, two calls of one model run side by side, layer by layer, and a
weight's share of an L2 term comes next to that weight's use.
"""

import math
from collections.abc import Sequence

from optx_safe._ir.program import Op, Program, Var
from optx_safe._training.engine.roles import Roles, is_scalar

Place = tuple[float, int]  # A level, and the depth within it.
_FIRST, _LAST = (-1, 0), (math.inf, 0)


def ordered(program: Program, roles: Roles) -> list[Op]:
    """The operations that make activations. The last of the program stays last."""
    *ops, final = _live(program, roles)
    places = _earliest(ops, roles)
    # What needs no weight waits until it is used, and so do scalars, which cost nothing to keep.
    used_at: dict[Var, Place] = {}
    for op in reversed(ops):
        can_wait = places[op][0] < 0 or (is_scalar(op.inputs) and not roles.weights_in(op))
        if can_wait and not op.has_effects:
            places[op] = min(used_at.get(var, _LAST) for var in op.outputs)
        for var in op.inputs:
            used_at[var] = min(used_at.get(var, _LAST), places[op])
    return [*sorted(ops, key=places.__getitem__), final]


def _live(program: Program, roles: Roles) -> list[Op]:
    needed, live = set(program.outputs), []
    for op in reversed(program.ops):
        if op.has_effects or not needed.isdisjoint(op.outputs):
            needed.update(op.inputs)
            if op.has_effects or op.outputs[0] in roles.activations:
                live.append(op)
    return live[::-1]


def _earliest(ops: Sequence[Op], roles: Roles) -> dict[Op, Place]:
    ranks = _ranks(ops, roles)
    places: dict[Op, Place] = {}
    made_at: dict[Var, Place] = {}
    last_effect: Place = _FIRST
    for op in ops:
        after = [made_at.get(var, _FIRST) for var in op.inputs]
        after += [(ranks[weight], 0) for weight in roles.weights_in(op)]
        if op.has_effects:
            after.append(last_effect)
        level, depth = max(after, default=_FIRST)
        places[op] = level, depth + 1
        made_at.update(dict.fromkeys(op.outputs, places[op]))
        if op.has_effects:
            last_effect = places[op]
    return places


def _ranks(ops: Sequence[Op], roles: Roles) -> dict[Var, int]:
    """Weights that are merged first, as adapters may be, are ranked where the merge is used."""
    ranked: list[Var] = []
    merged_from: dict[Var, list[Var]] = {}
    for op in ops:
        weights = [weight for var in op.inputs for weight in merged_from.get(var, ())]
        weights = list(dict.fromkeys(weights + roles.weights_in(op)))
        if not roles.from_batch.isdisjoint(op.inputs):
            ranked += weights
        elif not is_scalar(op.outputs):
            merged_from.update(dict.fromkeys(op.outputs, weights))
    ranked += [weight for weights in merged_from.values() for weight in weights]
    ranked += [weight for op in ops for weight in roles.weights_in(op)]
    return {weight: rank for rank, weight in enumerate(dict.fromkeys(ranked))}
