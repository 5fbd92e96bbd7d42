"""Ordering the forward operations of a loss, and cutting them into pieces.

No choice here changes a result.
"""

import bisect
import itertools
import math
from collections.abc import Iterable, Sequence

from optx_safe._base.dtypes import is_key, widened
from optx_safe._engine.gradient import Gradient
from optx_safe._engine.stacks import is_stack
from optx_safe._ir.program import SMALL, Op, Var
from optx_safe._ir.rules import rule_of

Cuts = Sequence[int]  # The position at which each piece starts, and then the end of the last.
Place = tuple[float, int]  # The rank of a weight, and the depth after that weight's use.
Spans = dict[Var, tuple[int, int]]  # The positions of the first and the last use.
_FIRST, _LAST = (-1, 0), (math.inf, 0)
_STRIDES = (1, 2, 3, 4)
_WORTH_A_STRIDE = 0.9  # Fewer cuts must lower the estimate to this share.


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
        needed, ops = set(gradient.results), []
        for op in reversed(program.ops):
            is_needed = op.has_effects or is_stack(op) or not needed.isdisjoint(op.outputs)
            if is_needed and op not in self.backward:
                needed.update(op.inputs)
                if not (op.outputs and op.outputs[0] in self.views):
                    ops.append(op)
        final = program.makers[gradient.results[0]]
        self.ops = [*self._ordered([op for op in reversed(ops) if op is not final]), final]

    def weights_in(self, op: Op) -> list[Var]:
        return list(dict.fromkeys(self.weight_of[x] for x in op.inputs if x in self.weight_of))

    def _makes_views(self, op: Op) -> bool:
        rule, weights = rule_of(op), self.weights_in(op)
        if op.has_effects or op.name == "result" or rule.flops(op) or len(weights) > 1:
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
        # What needs no weight waits until it is used, and so do scalars, which are cheap to keep.
        used_at: dict[Var, Place] = {}
        for op in reversed(ops):
            can_wait = places[op][0] < 0 or (_are_scalars(op.inputs) and not self.weights_in(op))
            if can_wait and not op.has_effects and op.name != "result":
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


def _are_scalars(variables: Iterable[Var]) -> bool:
    return all(var.size == 1 for var in variables)


def gradient_bytes(weight: Var) -> int:
    return weight.size * widened(weight.dtype).itemsize


def leanest_cuts(forward: Forward, count: int, tile: int) -> Cuts:
    """For checkpoints that are kept for `count` micro-batches, and tiles of so many elements.

    Between two products or uses of weights, the candidate is the place that the fewest bytes cross.
    All candidates up to some size become cuts, or else every second, third or fourth of those.
    """
    estimate = _Estimate(forward, count, tile)
    ops, crossing = forward.ops, estimate.crossing()
    fixed = {
        0,
        len(ops),
        *(i + side for i, op in enumerate(ops) if is_stack(op) for side in (0, 1)),
    }
    uses = [i for i, op in enumerate(ops) if forward.weights_in(op) or rule_of(op).flops(op)]
    candidates = []
    for use, next_use in itertools.pairwise(uses):
        if not (is_stack(ops[use]) or is_stack(ops[next_use])):
            candidates.append(min(range(use + 1, next_use + 1), key=crossing.__getitem__))

    best = tuple(sorted(fixed))
    lowest = estimate.peak(best)
    for stride in _STRIDES:
        goal = lowest if stride == 1 else _WORTH_A_STRIDE * lowest
        for limit in sorted({crossing[i] for i in candidates}):
            chosen = [i for i in candidates if crossing[i] <= limit][::stride]
            cuts = tuple(sorted(fixed.union(chosen)))
            if (peak := estimate.peak(cuts)) < min(goal, lowest):
                best, lowest = cuts, peak
    return best


class _Estimate:
    """A rough count of bytes. It is quick enough to compare all cuts, which `cost` is not."""

    def __init__(self, forward: Forward, count: int, tile: int) -> None:
        self._ops = ops = forward.ops
        made = {var for op in ops for var in op.outputs}
        trained = forward.gradient.terms
        # Scalars are left out, so that like layers have like candidates.
        activations = _spans([x for x in (*op.inputs, *op.outputs) if x in made] for op in ops)
        self._kept = [(count * x.nbytes, *span) for x, span in activations.items() if x.size > 1]
        gradients = _spans([x for x in forward.weights_in(op) if x in trained] for op in ops)
        self._sums = [(gradient_bytes(weight), *span) for weight, span in gradients.items()]

        # About half of the values in a piece are residuals.
        sizes = (sum(min(x.nbytes, 4 * tile) for x in op.outputs) // 2 for op in ops)
        self._residuals_before = [0, *itertools.accumulate(sizes)]

    def crossing(self) -> list[int]:
        """For each position, the bytes that a cut just before it would cross."""
        changes = [0] * (len(self._ops) + 1)
        for size, first, last in (*self._kept, *self._sums):
            changes[first + 1] += size
            changes[last + 1] -= size
        return list(itertools.accumulate(changes))

    def peak(self, cuts: Cuts) -> int:
        pieces = list(itertools.pairwise(cuts))
        piece_at = [bisect.bisect(cuts, i) - 1 for i in range(len(self._ops))]
        kept = sum(size for size, first, last in self._kept if piece_at[first] != piece_at[last])
        working = [self._residuals_before[end] - self._residuals_before[i] for i, end in pieces]
        for size, first, last in self._sums:
            # Its sum is open in all pieces between, and has a term beside it at both ends.
            ends = {piece_at[first], piece_at[last]}
            for piece in (*range(piece_at[first], piece_at[last] + 1), *ends):
                working[piece] += size
        blocks = zip(pieces, working, strict=True)
        return kept + max(size for (start, _), size in blocks if not is_stack(self._ops[start]))


def _spans(uses: Iterable[Iterable[Var]]) -> Spans:
    found: Spans = {}
    for i, variables in enumerate(uses):
        for var in variables:
            found[var] = found.get(var, (i, i))[0], i
    return found
