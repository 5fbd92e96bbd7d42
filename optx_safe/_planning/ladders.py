"""From lean decisions to ever faster ones. Bytes go first where each saves the most seconds.

A move keeps more residuals in one piece or layer, or holds its gradient so that later passes skip
it. What a move saves only gives it its place: the search counts each rung that it uses in full.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from optx_safe._engine.decisions import Decisions
from optx_safe._engine.gradient import gradient_bytes
from optx_safe._engine.lowering import Lowering
from optx_safe._engine.pieces import Stage
from optx_safe._engine.stacks.pairs import Keeping
from optx_safe._ir import cost
from optx_safe._ir.loops import body_of
from optx_safe._ir.program import Var
from optx_safe._planning import residuals
from optx_safe._planning.drafts import Draft

_RUNG = 0.01  # Each rung saves at least this share of the time, so that there are few to search.


class Rung(NamedTuple):
    decisions: Decisions
    size: float  # The bytes of all moves so far. Not all of them need be held at once.
    seconds: float


class _Move(NamedTuple):
    size: float
    seconds: float  # That it saves.
    make: Callable[[Decisions], Decisions]

    @property
    def worth(self) -> float:
        return self.seconds / max(self.size, 1)


def ladder(lowering: Lowering, start: Draft) -> list[Rung]:
    """If the `start` has a later pass, its ladder ends before all gradients are held.

    Another start holds them all. But where devices add up their sums, each pass would do that.
    """
    moves = _Moves(lowering, start)
    holds = [*moves.holds()]
    keeps = sorted([*moves.in_pieces(), *moves.in_loops()], key=lambda move: -move.worth)
    if holds:  # They go in their own order.
        worth = sum(move.seconds for move in holds) / max(sum(move.size for move in holds), 1)
        keeps = [move for move in keeps if move.worth > worth]

    rungs = [Rung(start.schedule.decisions, 0, start.fewest_seconds)]
    now, all_moves = rungs[0], [*keeps, *(holds if lowering.step.copies else holds[:-1])]
    for move in all_moves:
        now = Rung(move.make(now.decisions), now.size + move.size, now.seconds - move.seconds)
        if now.seconds < (1 - _RUNG) * rungs[-1].seconds or move is all_moves[-1]:
            rungs.append(now)
    return rungs


class _Moves:
    def __init__(self, lowering: Lowering, start: Draft) -> None:
        schedule, step = start.schedule, lowering.step
        self._pairs = lowering.pairing.pairs
        self._pieces, self._groups = schedule.pieces, schedule.groups
        self._decisions, count = schedule.decisions, step.batching.count
        passes = 1 if schedule.has_one_backward_pass else step.update(False).passes
        self._later_runs = count * (passes - 1)
        self._count, self._runs = count, count + self._later_runs
        # In a group, a residual is kept only for one micro-batch, and only while that group runs.
        groups = self._decisions.groups or self._decisions.form.layer_groups
        self._copies = 1 / groups if groups else count

    def holds(self) -> Iterator[_Move]:
        """From the last group to the first, and layer by layer in a stack."""
        held: set[Var] = set()
        for group in reversed(self._groups if self._later_runs else ()):
            stages = [x for piece in group for x in self._backward(piece)]
            weights = {weight for stage in stages for weight, _ in stage.terms} - held
            held |= weights
            size = sum(self._held_bytes(weight) for weight in weights)
            seconds = self._later_runs * sum(map(_seconds, stages))
            turns, stacking = self._in_a_stack(stages) if len(group) == 1 else (1, 0)
            # Where it costs more to hold a layer's gradient than to compute it, all go at once.
            shares = range(1, turns + 1) if stacking < seconds / turns else [turns]
            for layers in shares:
                own = (group[0], 0) if layers == turns else (group[0] + 1, layers)
                saved = seconds / len(shares) - (stacking if len(shares) > 1 else 0)
                yield _Move(size / len(shares), saved, functools.partial(_holding, *own))

    def in_pieces(self) -> Iterator[_Move]:
        """Later pieces come first, since their residuals are freed first."""
        pieces = self._pieces
        # The last piece of a group is computed only by its backward stages.
        ends = {group[-1] for group in self._groups} if self._decisions.groups else {pieces.last}
        for piece in sorted(set(range(len(pieces.ops))) - ends, reverse=True):
            for stage in self._backward(piece):
                if not stage.stack:
                    yield from self._in_a_stage(stage)

    def in_loops(self) -> Iterator[_Move]:
        for number, pair in enumerate(self._pairs):
            is_by_layer = pair.forward.is_stack and not self._decisions.form.layer_groups
            shares = range(1, pair.turns + 1) if is_by_layer else [pair.turns]
            levels = residuals.levels(pair.turn, tuple(pair.residuals), True)
            for old, new in itertools.pairwise(levels):
                for turns in shares:
                    own = (
                        Keeping(old.kept, turns, new.kept)
                        if turns < pair.turns
                        else Keeping(new.kept)
                    )
                    make = functools.partial(_keeping, len(self._pairs), number, own)
                    yield self._between(old, new, make, pair.turns / len(shares))

    def _in_a_stack(self, stages: Sequence[Stage]) -> tuple[int, float]:
        """Its turns, and the seconds that it takes to hold the gradients of one."""
        for stage in stages:
            if (stack := stage.stack) and stack.loop and stack.loop.split is None:
                rows = [out.inner for out in body_of(stack).outs if out.how]
                return max(stack.loop.turns, 1), sum(map(cost.seconds_to_stack, rows))
        return 1, 0

    def _in_a_stage(self, stage: Stage) -> Iterator[_Move]:
        """Like pieces share one program, whose levels are found once."""
        own = [var for op in stage.ops for var in op.outputs]
        shared = dict(
            zip(own, (var for op in stage.program.ops for var in op.outputs), strict=True)
        )
        names = {shared[var]: var for var in self._pieces.residuals(stage)}
        for old, new in itertools.pairwise(residuals.levels(stage.program, tuple(names), False)):
            kept = ({names[var] for var in level.kept} for level in (old, new))
            yield self._between(old, new, functools.partial(_swapping, *kept))

    def _between(
        self,
        old: residuals.Level,
        new: residuals.Level,
        make: Callable[[Decisions], Decisions],
        turns: float = 1,
    ) -> _Move:
        size, seconds = new.size - old.size, old.seconds - new.seconds
        return _Move(turns * self._copies * size, turns * self._runs * seconds, make)

    def _backward(self, piece: int) -> Sequence[Stage]:
        return self._pieces.backward_stages(piece, True, frozenset())

    def _held_bytes(self, weight: Var) -> int:
        terms = self._pieces.gradient.terms[weight]
        is_a_sum = len(terms) > 1 or self._count > 1
        return gradient_bytes(weight) if is_a_sum else terms[0].nbytes


def _seconds(stage: Stage) -> float:
    return sum(cost.seconds_by_op(stage.program).values())


def _holding(first_held: int, layers: int, decisions: Decisions) -> Decisions:
    return decisions._replace(first_held=first_held, held_layers=layers)


def _swapping(old: set[Var], new: set[Var], decisions: Decisions) -> Decisions:
    return decisions._replace(kept=decisions.kept.difference(old).union(new))


def _keeping(pairs: int, number: int, keeping: Keeping, decisions: Decisions) -> Decisions:
    keepings = list(decisions.form.keepings or [Keeping()] * pairs)
    keepings[number] = keeping
    return decisions._replace(form=decisions.form._replace(keepings=tuple(keepings)))
