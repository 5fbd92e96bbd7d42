"""Finding where to cut the forward operations, by trying cuts on the cost model.

Between two products or uses of weights, the one candidate is the place that the fewest bytes cross.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from optx_safe._engine.decisions import Cuts
from optx_safe._engine.forward import Forward
from optx_safe._engine.gradient import gradient_bytes
from optx_safe._ir.program import Var
from optx_safe._ir.rules import rule_of
from optx_safe._planning.drafts import Draft

_WORTH_A_CHANGE = 0.97  # Of the peak, less the arguments.
_LARGE_CHECKPOINT = 0.05  # Likewise. A cut for a smaller one is not changed by itself.
# Each trial takes time for each forward operation.
_EFFORT, _FEWEST_TRIALS = 4000, 3
Places = tuple[int, ...]  # The positions at which pieces start, in order.
Span = tuple[int, int, int]  # Some bytes, and the positions of their first and their last use.


class Cutter:
    def __init__(self, forward: Forward) -> None:
        self._ops = ops = forward.ops
        made = {var for op in ops for var in op.outputs}
        # Scalars are left out, so that like layers have like candidates.
        uses = ([x for x in (*op.inputs, *op.outputs) if x in made and x.size > 1] for op in ops)
        self._activations = _spans(uses, lambda var: var.nbytes)
        uses = ([x for x in forward.weights_in(op) if x in forward.gradient.terms] for op in ops)
        self._widths = _widths([*self._activations, *_spans(uses, gradient_bytes)], len(ops))

        marks = [i for i, op in enumerate(ops) if forward.weights_in(op) or rule_of(op).flops(op)]
        candidates = []
        for mark, next_mark in itertools.pairwise(marks):
            between = [i + 1 for i in range(mark, next_mark) if ops[i].outputs]
            if between and not (ops[mark].is_stack or ops[next_mark].is_stack):
                candidates.append(min(between, key=self._widths.__getitem__))
        self._candidates = tuple(candidates)

    @property
    def all_cuts(self) -> Cuts:
        return self._cuts(self._candidates)

    @property
    def narrow_cuts(self) -> Cuts:
        return self._cuts(self._narrow())

    def leanest(self, draft: Callable[[Cuts], Draft], count: int, arguments: int) -> Cuts:
        """It starts with the narrow places, and makes each change that lowers the peak.

        Each checkpoint is kept `count` times.
        """
        best = self._narrow()
        tried, trials = {best}, max(_FEWEST_TRIALS, _EFFORT // len(self._ops))
        while True:
            current = draft(self._cuts(best))
            least = current.likely_bytes - arguments
            for change in self._changes(best, current, least / count):
                places = tuple(sorted(set(change)))
                if len(tried) > trials:
                    return self._cuts(best)
                if places in tried or count * self._checkpoint_bytes(places) >= least:
                    continue
                tried.add(places)
                if draft(self._cuts(places)).likely_bytes - arguments < _WORTH_A_CHANGE * least:
                    best = places
                    break
            else:
                return self._cuts(best)

    def _changes(self, places: Places, draft: Draft, peak: float) -> Iterator[Iterable[int]]:
        """First those that change like layers alike."""
        yield self._thinned(places)
        yield self._thinned(self._candidates)
        yield self._candidates
        yield *places, *self._narrowest(set(self._candidates).difference(places))
        widest = max(map(self._widths.__getitem__, places), default=0)
        yield [place for place in places if self._widths[place] < widest] or places

        def matters(place: int) -> bool:
            return self._checkpoint_bytes((place,)) > _LARGE_CHECKPOINT * peak

        piece = self._largest_piece(draft)
        inside = self._narrowest(place for place in self._candidates if place in piece[1:])
        yield *places, *filter(matters, inside)
        for place in filter(matters, places):
            others, i = set(places) - {place}, self._candidates.index(place)
            yield others
            if place in (piece.start, piece.stop):
                yield from ({*others, near} for near in self._candidates[max(i - 1, 0) : i + 2])

    def _narrowest(self, places: Iterable[int]) -> list[int]:
        widths = {place: self._widths[place] for place in places}
        least = min(widths.values(), default=0)
        return [place for place, width in widths.items() if width == least]

    def _narrow(self) -> Places:
        """Those that are narrower than the next different ones on both sides."""
        runs = [
            (x, [*own]) for x, own in itertools.groupby(self._candidates, self._widths.__getitem__)
        ]
        widths = [math.inf, *(width for width, _ in runs), math.inf]
        narrow = [own for i, (x, own) in enumerate(runs) if x < min(widths[i], widths[i + 2])]
        return tuple(itertools.chain(*narrow))

    def _thinned(self, places: Places) -> Places:
        """Without every second one. The widest go first."""
        dropped: set[int] = set()
        for i in sorted(range(len(places)), key=lambda i: -self._widths[places[i]]):
            if dropped.isdisjoint((i - 1, i + 1)):
                dropped.add(i)
        return tuple(place for i, place in enumerate(places) if i not in dropped)

    def _largest_piece(self, draft: Draft) -> range:
        task = draft.largest_task and draft.largest_task.task
        if task is None or task.piece is None:
            return range(0)
        starts = draft.schedule.pieces.forward.positions(draft.schedule.decisions.cuts)
        return range(starts[task.piece], starts[task.piece + 1])

    def _checkpoint_bytes(self, places: Places) -> int:
        pieces = (
            (size, *(bisect.bisect(places, i) for i in ends)) for size, *ends in self._activations
        )
        return sum(size for size, first, last in pieces if first != last)

    def _cuts(self, places: Places) -> Cuts:
        return frozenset(var for place in places for var in self._ops[place - 1].outputs)


def _spans(uses: Iterable[Iterable[Var]], size: Callable[[Var], int]) -> list[Span]:
    found: dict[Var, tuple[int, int]] = {}
    for i, variables in enumerate(uses):
        for var in variables:
            found[var] = found.get(var, (i, i))[0], i
    return [(size(var), first, last) for var, (first, last) in found.items()]


def _widths(spans: Sequence[Span], length: int) -> list[int]:
    """For each position, the bytes that a cut before it would cross."""
    changes = [0] * (length + 1)
    for size, first, last in spans:
        changes[first + 1] += size
        changes[last + 1] -= size
    return list(itertools.accumulate(changes))
