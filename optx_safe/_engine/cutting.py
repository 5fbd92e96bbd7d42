"""Cutting the forward operations of a loss into pieces. No choice here changes a result."""

import bisect
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence, Set

from optx_safe._base.dtypes import widened
from optx_safe._engine.forward import Forward
from optx_safe._ir import axes
from optx_safe._ir.program import Op, Var
from optx_safe._ir.rules import rule_of

Cuts = Sequence[int]  # The position at which each piece starts, and then the end of the last.
Spans = dict[Var, tuple[int, int]]  # The positions of the first and the last use.
_STRIDES = (1, 2, 3, 4)
_WORTH_A_STRIDE = 0.9  # Fewer cuts must lower the estimate to this share.
_WORTH_A_MOVE = 0.05  # Of the estimate. For less, like layers should keep their like cuts.
_TILES_IN_A_CHECKPOINT = 4  # With fewer, long rows get cuts that only add checkpoints.


def gradient_bytes(weight: Var) -> int:
    return weight.size * widened(weight.dtype).itemsize


class _Estimate:
    """A rough count of bytes. It is quick enough to compare all cuts, which `cost` is not.

    Attributes:
        activations_across: For each position, the bytes of those that a cut before it would cross.
        all_across: The same, with the sums of gradients.
    """

    def __init__(self, forward: Forward, count: int, tile: int) -> None:
        self._ops = ops = forward.ops
        made = {var for op in ops for var in op.outputs}
        trained = forward.gradient.terms
        # Scalars are left out, so that like layers have like candidates.
        activations = _spans([x for x in (*op.inputs, *op.outputs) if x in made] for op in ops)
        self._kept = {x: (count * x.nbytes, *span) for x, span in activations.items() if x.size > 1}
        gradients = _spans([x for x in forward.weights_in(op) if x in trained] for op in ops)
        self._sums = [(gradient_bytes(weight), *span) for weight, span in gradients.items()]
        self.activations_across = self._across(self._kept.values())
        self.all_across = self._across([*self._kept.values(), *self._sums])

        self._stacked = {var for op in ops if op.is_stack for var in op.outputs}
        others = set(forward.gradient.program.ops).difference(ops)
        self._read_backward = {var for op in others for var in op.inputs}
        self._tile_bytes = 4 * tile
        self._residuals_before = functools.cache(functools.partial(_residuals_before, ops))

    def _across(self, spans: Iterable[tuple[int, int, int]]) -> list[int]:
        changes = [0] * (len(self._ops) + 1)
        for size, first, last in spans:
            changes[first + 1] += size
            changes[last + 1] -= size
        return list(itertools.accumulate(changes))

    def peak(self, cuts: Cuts) -> int:
        pieces = list(itertools.pairwise(cuts))
        piece_at = [bisect.bisect(cuts, i) - 1 for i in range(len(self._ops))]
        checkpoints = {
            var: size
            for var, (size, first, last) in self._kept.items()
            if piece_at[first] != piece_at[last]
        }
        # Tiles grow with the largest checkpoint, so a cut through the logits is costly.
        largest = max((var.nbytes for var in checkpoints if var not in self._stacked), default=0)
        before = self._residuals_before(max(self._tile_bytes, largest // _TILES_IN_A_CHECKPOINT))
        working = [before[end] - before[start] for start, end in pieces]
        for size, first, last in self._sums:
            # Its sum is open in all pieces between, and has a term beside it at both ends.
            ends = {piece_at[first], piece_at[last]}
            for piece in (*range(piece_at[first], piece_at[last] + 1), *ends):
                working[piece] += size
        blocks = zip(cuts, self._waiting(checkpoints, piece_at), working, strict=False)
        return max(kept + size for start, kept, size in blocks if not self._ops[start].is_stack)

    def _waiting(self, checkpoints: Mapping[Var, int], piece_at: Sequence[int]) -> Iterable[int]:
        """For each piece, the bytes of the checkpoints that are there during its backward work.

        One goes after the backward work of the first piece that needs it.
        """
        needed_by: dict[Var, int] = {}
        for op, piece in zip(reversed(self._ops), reversed(piece_at), strict=True):
            # A checkpoint is not computed again, so it needs nothing.
            wanted = (var for var in op.outputs if var not in checkpoints)
            if any(var in self._read_backward or var in needed_by for var in wanted):
                needed_by.update(dict.fromkeys(op.inputs, piece))
            needed_by.update(dict.fromkeys(self._read_backward.intersection(op.inputs), piece))
        sizes = [0] * (piece_at[-1] + 1)
        for var in checkpoints.keys() & needed_by:
            sizes[needed_by[var]] += checkpoints[var]
        return itertools.accumulate(sizes)


def _residuals_before(ops: Sequence[Op], tile_bytes: int) -> list[int]:
    """For each position, about half of the bytes that the operations before it make.

    A large value counts as one tile, if it has tiles.
    A convolution has none, so its result counts whole, and so do other values up to that size.
    """
    whole = {op for op in ops if rule_of(op).flops(op) and rule_of(op).signature is axes.unknown}
    most = max([tile_bytes, *(op.outputs[0].nbytes for op in whole)])
    sizes = {op: sum(min(var.nbytes, most) for var in op.outputs) for op in ops}
    residuals = (size if op in whole else size // 2 for op, size in sizes.items())
    return [0, *itertools.accumulate(residuals)]


def _spans(uses: Iterable[Iterable[Var]]) -> Spans:
    found: Spans = {}
    for i, variables in enumerate(uses):
        for var in variables:
            found[var] = found.get(var, (i, i))[0], i
    return found


def leanest_cuts(forward: Forward, count: int, tile: int) -> Cuts:
    return lean_cuttings(forward, count, tile)[0]


def lean_cuttings(forward: Forward, count: int, tile: int) -> list[Cuts]:
    """For checkpoints that are kept for `count` micro-batches, and tiles of so many elements.

    The first is the leanest, by the estimate.

    Between two products or uses of weights, the candidate is the place that the fewest bytes cross.
    All candidates up to some size become cuts, or else every second, third or fourth of those.
    """
    estimate = _Estimate(forward, count, tile)
    ops, crossing = forward.ops, estimate.all_across
    fixed = {
        0,
        len(ops),
        *(i + side for i, op in enumerate(ops) if op.is_stack for side in (0, 1)),
    }
    uses = [i for i, op in enumerate(ops) if forward.weights_in(op) or rule_of(op).flops(op)]
    candidates = []
    for use, next_use in itertools.pairwise(uses):
        if not (ops[use].is_stack or ops[next_use].is_stack):
            candidates.append(min(range(use + 1, next_use + 1), key=crossing.__getitem__))

    best, others = tuple(sorted(fixed)), []
    limits = sorted({crossing[i] for i in candidates})
    for stride in _STRIDES if candidates else ():
        chosen = ([i for i in candidates if crossing[i] <= limit][::stride] for limit in limits)
        cuts = _adjusted(_leanest(map(fixed.union, chosen), estimate), fixed, uses, estimate)
        if estimate.peak(cuts) < (1 if stride == 1 else _WORTH_A_STRIDE) * estimate.peak(best):
            best = cuts
        others.append(cuts)
    return list(dict.fromkeys([best, *others]))


def _leanest(trials: Iterable[Set[int]], estimate: _Estimate) -> Cuts:
    return min((tuple(sorted(trial)) for trial in trials), key=estimate.peak)


def _adjusted(cuts: Cuts, fixed: Set[int], uses: Sequence[int], estimate: _Estimate) -> Cuts:
    """Drops each costly cut, or moves it past at most one use, if that clearly lowers the peak."""
    lowest = estimate.peak(cuts)
    for cut in sorted(set(cuts) - fixed):
        if estimate.activations_across[cut] < _WORTH_A_MOVE * lowest:
            continue
        others, after = set(cuts) - {cut}, bisect.bisect_left(uses, cut)
        nearby = range(uses[max(after - 2, 0)] + 1, uses[min(after + 1, len(uses) - 1)] + 1)
        best = _leanest([others, *(others | {place} for place in nearby)], estimate)
        if (peak := estimate.peak(best)) < (1 - _WORTH_A_MOVE) * lowest:
            cuts, lowest = best, peak
    return cuts
