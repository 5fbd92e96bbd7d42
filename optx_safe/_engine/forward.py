"""The forward operations of a loss, in an order that lets it be cut. No order changes a result."""

import math
from collections.abc import Collection, Iterable, Sequence

from optx_safe._base.dtypes import is_key
from optx_safe._engine.gradient import Gradient
from optx_safe._ir.program import SMALL, Op, Var
from optx_safe._ir.rules import rule_of

Place = tuple[float, int]  # The rank of a weight, and the depth after that weight's use.
_FIRST, _LAST = (-1, 0), (math.inf, 0)


class Forward:
    """The operations that the loss and `aux` need, in the order in which they meet the weights.

    A view comes cheaply from one weight, or from the arguments alone, as a cast or a mask does.
    It is never kept: whatever reads it computes it again. Any other value is an activation.

    Attributes:
        ops: Those that make activations. The one that gives the loss is the last.
        keys: Those that make random keys, which come before all pieces.
        weight_of: For each weight and each view of one.
        backward: The operations that depend on the seed, and the effects that come after those.
    """

    def __init__(self, gradient: Gradient) -> None:
        self.gradient, program = gradient, gradient.program
        self.backward = _backward(gradient)
        self._from_batch = program.reached([gradient.number, *gradient.batch])
        self.weight_of = {weight: weight for weight in gradient.weights}
        self.views = {*program.inputs, *program.constants}
        for op in program.ops:
            if op not in self.backward and self._makes_views(op):
                self.views.update(op.outputs)
                for weight in self.weights_in(op):
                    self.weight_of.update(dict.fromkeys(op.outputs, weight))

        self.keys = [op for op in program.ops if self._makes_keys(op)]
        always = [op for op in program.ops if op.runs_once or op.is_stack or _offloads(op)]
        ops = program.live(
            gradient.results, always, narrowed=lambda op, _: None if op in self.backward else op
        )
        ops = [op for op in ops if not (op.outputs and op.outputs[0] in self.views)]
        final = program.makers[gradient.results[0]]
        self.ops = [*self._ordered([op for op in ops if op is not final]), final]

    def weights_in(self, op: Op) -> list[Var]:
        return list(dict.fromkeys(self.weight_of[x] for x in op.inputs if x in self.weight_of))

    def positions(self, cuts: Collection[Var]) -> list[int]:
        """Where each piece starts, and then the end of the last. A stack is a piece of its own."""
        found = {0, len(self.ops)}
        for i, op in enumerate(self.ops):
            if op.is_stack:
                found.add(i)
            if op.is_stack or any(var in cuts for var in op.outputs):
                found.add(i + 1)
        return sorted(found)

    def _makes_views(self, op: Op) -> bool:
        rule, weights = rule_of(op), self.weights_in(op)
        if op.runs_once or op.name == "result" or rule.flops(op) or len(weights) > 1:
            return False
        if rule.control not in (None, "cond") or (rule.control and weights):
            return False
        if not all(var in self.views or var.is_literal for var in op.inputs):
            return False
        # A weight's share of an L2 term is an activation, so that it stays beside its weight.
        is_a_total = _are_scalars(op.outputs) and not _are_scalars(op.inputs)
        return not (weights and (is_a_total or not self._from_batch.isdisjoint(op.inputs)))

    def _makes_keys(self, op: Op) -> bool:
        """Each layer folds in another number, and would otherwise be another program."""
        is_view = bool(op.outputs) and op.outputs[0] in self.views and not self.weights_in(op)
        return is_view and all(is_key(var.dtype) and var.size <= SMALL for var in op.outputs)

    def _ordered(self, ops: Sequence[Op]) -> list[Op]:
        """Two calls of one model come to run side by side, and an L2 term beside its weight."""
        places = self._earliest(ops)
        # What needs no weight waits until it is used, and so does what is cheaper to keep unmade.
        used_at: dict[Var, Place] = {}
        for op in reversed(ops):
            can_wait = places[op][0] < 0 or (_grows(op) and not self.weights_in(op))
            if can_wait and not (op.runs_once or _offloads(op)) and op.name != "result":
                places[op] = min(used_at.get(var, _LAST) for var in op.outputs)
            for var in op.inputs:
                used_at[var] = min(used_at.get(var, _LAST), places[op])
        return sorted(ops, key=places.__getitem__)

    def _earliest(self, ops: Sequence[Op]) -> dict[Op, Place]:
        ranks = self._ranks(ops)
        places: dict[Op, Place] = {}
        made_at: dict[Var, Place] = {}
        last_effect: Place = _FIRST
        for op in ops:
            after = [made_at.get(var, _FIRST) for var in op.inputs]
            after += [(ranks[weight], 0) for weight in self.weights_in(op)]
            if op.has_effects:
                after.append(last_effect)
            rank, depth = max(after, default=_FIRST)
            places[op] = rank, depth + 1
            made_at.update(dict.fromkeys(op.outputs, places[op]))
            if op.has_effects:
                last_effect = places[op]
        return places

    def _ranks(self, ops: Sequence[Op]) -> dict[Var, int]:
        """By first use on the batch. Weights that are merged first rank where the merge is used."""
        ranked: list[Var] = []
        merged_from: dict[Var, list[Var]] = {}
        for op in ops:
            weights = [weight for var in op.inputs for weight in merged_from.get(var, ())]
            weights = list(dict.fromkeys(weights + self.weights_in(op)))
            if not self._from_batch.isdisjoint(op.inputs):
                ranked += weights
            elif not _are_scalars(op.outputs):
                merged_from.update(dict.fromkeys(op.outputs, weights))
        ranked += [weight for weights in merged_from.values() for weight in weights]
        ranked += [weight for op in ops for weight in self.weights_in(op)]
        return {weight: rank for rank, weight in enumerate(dict.fromkeys(ranked))}


def _backward(gradient: Gradient) -> set[Op]:
    found, values = set(), {gradient.seed}
    for op in gradient.program.ops:
        if (
            op.name in ("term", "kept")
            or (found and op.has_effects)
            or not values.isdisjoint(op.inputs)
        ):
            found.add(op)
            values.update(op.outputs)
    return found


def _offloads(op: Op) -> bool:
    """As the policy of a `jax.checkpoint` may."""
    return any(var.is_on_the_host for var in op.outputs)


def _grows(op: Op) -> bool:
    """Whether it reads only scalars, or repeats the elements of one array."""
    if _are_scalars(op.inputs):
        return True
    return len(op.inputs) == len(op.outputs) == 1 and op.outputs[0].size > op.inputs[0].size


def _are_scalars(variables: Iterable[Var]) -> bool:
    return all(var.size == 1 for var in variables)
