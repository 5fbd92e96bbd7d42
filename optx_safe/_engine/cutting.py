"""Cutting the forward operations of a loss into pieces. No choice here changes a result."""

import bisect
import itertools
from collections.abc import Iterable, Sequence

from optx_safe._base.dtypes import widened
from optx_safe._engine.forward import Forward
from optx_safe._engine.stacks.marks import is_stack
from optx_safe._ir.program import Var
from optx_safe._ir.rules import rule_of

Cuts = Sequence[int]  # The position at which each piece starts, and then the end of the last.
Spans = dict[Var, tuple[int, int]]  # The positions of the first and the last use.
_STRIDES = (1, 2, 3, 4)
_WORTH_A_STRIDE = 0.9  # Fewer cuts must lower the estimate to this share.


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
