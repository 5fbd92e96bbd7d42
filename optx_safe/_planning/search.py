"""Finding the fastest plan within a budget."""

import functools
import math
from collections.abc import Iterator, Sequence

from optx_safe._engine.decisions import Decisions
from optx_safe._engine.gradient import Gradient
from optx_safe._engine.lowering import Lowering
from optx_safe._engine.schedule import Step
from optx_safe._ir.targets import target_of
from optx_safe._planning.drafts import Costed, Draft
from optx_safe._planning.ladders import Rung, ladder
from optx_safe._planning.starts import ORDINARY, Starts


class Planner:
    """`arguments` is the bytes of all that the step is given, and counts towards its memory."""

    def __init__(self, gradient: Gradient, step: Step, arguments: int) -> None:
        self.lowering, self._arguments = Lowering(gradient, step), arguments
        self.draft = functools.cache(self._draft)
        self.starts = Starts(self.lowering, self.draft, arguments)

    @functools.cached_property
    def leanest(self) -> Draft:
        best = None
        for start in self.starts:
            if best is None or self._arguments + start.floor < best.fewest_bytes:
                draft = self.starts.draft(start)
                best = draft if best is None or draft.fewest_bytes < best.fewest_bytes else best
        assert best is not None
        return best

    def starts_within(self, memory: float) -> Iterator[Draft]:
        """The fastest come first."""
        for start in reversed([*self.starts]):
            if self._arguments + start.floor <= memory:
                draft = self.starts.draft(start)
                if draft.fewest_bytes <= memory:
                    yield draft

    def fastest(self, memory: float) -> Costed | None:
        """`None` if no plan fits."""
        best = None
        for draft in self.starts_within(memory):
            rungs = ladder(self.lowering, draft)
            if best and rungs[-1].seconds >= best.seconds:
                continue
            fitting = rungs[: self._last_that_fits(rungs, memory) + 1]
            best = self._fastest_of([rungs[0].decisions], memory, best)
            best = self._fastest_of([rung.decisions for rung in reversed(fitting)], memory, best)
            if len(fitting) == len(rungs) and draft.schedule.has_one_backward_pass:
                best = self._fastest_of([ORDINARY], self._without_cuts(memory), best)
        # A start's floor may be too high, as where gradients are constants.
        return best or self._fastest_of([self.leanest.schedule.decisions], memory, None)

    def _draft(self, decisions: Decisions) -> Draft:
        return Draft(self.lowering.schedule(decisions), self.lowering.step.donated, self._arguments)

    def _without_cuts(self, memory: float) -> float:
        """What may be planned for one task that has the whole model."""
        margin = target_of(self.lowering.gradient.program.inputs).margin_without_cuts
        return self._arguments + (memory - self._arguments) / margin

    def _last_that_fits(self, rungs: Sequence[Rung], memory: float) -> int:
        """By bisection, which first looks where the sum of the moves' bytes says."""
        room = memory - self.draft(rungs[0].decisions).fewest_bytes
        guess = sum(rung.size <= room for rung in rungs)
        low, high, probes = 0, len(rungs), [guess - 1, guess]
        while high - low > 1:
            middle = probes.pop() if probes else (low + high) // 2
            if low < middle < high:
                fits = self.draft(rungs[middle].decisions).fewest_bytes <= memory
                low, high = (middle, high) if fits else (low, middle)
        return low

    def _fastest_of(
        self, candidates: Sequence[Decisions], memory: float, best: Costed | None
    ) -> Costed | None:
        """Each is slower than the one before, but may leave room for larger tiles."""
        for draft in map(self.draft, candidates):
            if draft.fewest_seconds >= (best.seconds if best else math.inf):
                break
            if draft.fewest_bytes <= memory:
                own = draft.within(memory)
                best = own if best is None or own.seconds < best.seconds else best
        return best
