"""Choosing a schedule, by what the cost model says of each. No choice changes a result.

The lean choices come first: piece by piece, then in groups of layers, then with tables in blocks.
The fast ones start from the leanest of those. A choice that cannot fit is not written out.
"""

import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from optx_safe._engine import cutting, passes, rows
from optx_safe._engine.cutting import Cuts, gradient_bytes
from optx_safe._engine.forward import Forward
from optx_safe._engine.gradient import Gradient
from optx_safe._engine.pieces import Pieces
from optx_safe._engine.schedule import Choice, Schedule, Step, held_weights, schedule_of
from optx_safe._ir import cost
from optx_safe._ir.platforms import platform_of
from optx_safe._ir.pruning import can_run_again
from optx_safe._ir.tiling import Sizes

_SLACK = 1.05  # With no budget, a faster schedule may need this much of the leanest one's memory.
_SMALLEST_TILE = 2**23  # Elements. A smaller value is faster whole, and costs little.
_TILES_IN_THE_ARGUMENTS = 256  # A larger model has room for larger tiles, which are faster.
_TABLE_SHARE = 1 / 20  # Of all weights. A smaller leaf's gradient does not set the peak.
_RESERVE = 0.01  # Of the arguments, for an accelerator's libraries and the gaps in its heap.
_ACTIVATIONS_DOMINATE = 3  # The peak, over the arguments.
_GROUPS = (1, 2, 4, 8, 16)
_VALUES_FOR_EACH_RESIDUAL = 8  # At most, by size.
_HELD_SHARES = (0.25, 0.5, 0.75)


class Costed(NamedTuple):
    schedule: Schedule
    peak: int  # In bytes, with the arguments.
    work: cost.Work


class Planner:
    """`arguments` is the bytes of all that the step is given, and count towards its `memory`."""

    def __init__(self, gradient: Gradient, step: Step, arguments: int, memory: int | None) -> None:
        self._memory = memory
        self._step, self._arguments, self._count = step, arguments, step.batching.count
        self._update = step.update(False)
        self._plain, self._stacked = gradient, passes.in_stacks(gradient)
        self._gradient_bytes = sum(map(gradient_bytes, gradient.terms))
        self._tile = max(_SMALLEST_TILE, arguments // (4 * _TILES_IN_THE_ARGUMENTS))
        # One micro-batch must see what an earlier one did to a `Ref`, and so wait for all of it.
        ops = gradient.program.ops
        self._takes_turns = self._count > 1 and not all(
            can_run_again(op) and not op.touches_a_ref for op in ops
        )
        self._found: list[Costed] = []

    def fastest(self) -> Costed:
        """Of those that fit. If none does, the leanest."""
        for choice in itertools.chain(self._lean_choices(), self._fast_choices()):
            self._found.append(self._costed(choice))
        fitting = [one for one in self._found if one.peak <= self._limit()]
        if self._memory is None:  # It must save a larger share of the work than it adds of memory.
            return min(fitting, key=lambda one: [amount * one.peak for amount in one.work])
        if not fitting:
            return self._leanest()
        best = min(fitting, key=lambda one: (one.work, one.peak))
        # Blocks cost copies, which the work does not count.
        whole = self._costed(best.schedule.choice._replace(steps_in_blocks=False))
        return whole if whole.peak <= self._memory else best

    def _leanest(self) -> Costed:
        return min(self._found, key=lambda one: one.peak)

    def _limit(self) -> float:
        return _SLACK * self._leanest().peak if self._memory is None else self._memory

    def _has_room_for(self, size: float) -> bool:
        """Whether a choice that holds so many bytes at once is worth writing out."""
        return self._arguments + size <= max(self._limit(), self._leanest().peak)

    def _costed(self, choice: Choice) -> Costed:
        schedule = schedule_of(self._step, choice)
        moments = cost.timeline(schedule.program, self._step.donated)
        peak = max((held + needs for _, held, needs in moments), default=0)
        if platform_of(schedule.program.inputs) != "cpu":
            peak += int(_RESERVE * self._arguments)
        return Costed(schedule, self._arguments + peak, cost.work(schedule.program))

    def _lean_choices(self) -> Iterator[Choice]:
        """From every checkpoint for every micro-batch, to one micro-batch at a time."""
        if self._takes_turns:
            yield self._in_groups(1)
            return
        cuts, *others = cutting.lean_cuttings(self._forward, self._count, self._tile)
        first = self._choice(self._forward, cuts, None)
        yield first
        if self._found[0].peak > _ACTIVATIONS_DOMINATE * self._arguments:
            yield from self._choices_for_large_activations(first, others)
        for groups in _GROUPS if self._count > 1 else ():
            is_worth_it = self._kept_bytes > self._gradient_bytes / groups / 2
            if is_worth_it and self._has_room_for(self._gradient_bytes / groups):
                yield self._in_groups(groups)
        leanest = self._leanest().schedule.choice
        if len(leanest.groups) == len(leanest.pieces.ops):
            gradient = self._with_tables_in_blocks(leanest.pieces.gradient)
            if gradient is not leanest.pieces.gradient:
                yield self._piece_by_piece(gradient)

    def _choices_for_large_activations(
        self, first: Choice, others: Sequence[Cuts]
    ) -> Iterator[Choice]:
        """Here the cutter's estimate is too rough, and gradients cost less than a second pass."""
        choices = [self._choice(self._forward, cuts, None) for cuts in others]
        if self._update.passes > 1:
            choices = [choice._replace(first_held=0) for choice in (first, *choices)]
        yield from choices
        yield self._leanest().schedule.choice._replace(tiles=None)  # A loop may spare nothing.

    def _with_tables_in_blocks(self, gradient: Gradient) -> Gradient:
        update, makers = self._update, gradient.program.makers
        large = max(self._tile, _TABLE_SHARE * sum(weight.size for weight in gradient.weights))
        for table, terms in gradient.terms.items():
            job = update.job(table, update.passes - 1)
            if job is None or update.sums[table] not in job.reads:
                continue
            # On a mesh, a block of rows could be on other devices.
            is_worth_it = table.size >= large and table.aval.sharding.mesh.size <= 1
            if is_worth_it and not any(makers[term].loop for term in terms):
                axis = table.shape.index(max(table.shape))
                if rows.by_rows(job.program, rows.Access.of(job, update.sums[table]), axis):
                    gradient = passes.in_blocks(gradient, table, axis, self._count, self._tile)
        return gradient

    def _fast_choices(self) -> Iterator[Choice]:
        """First they hold gradients, which spares passes. Then they keep residuals too."""
        leanest = self._leanest().schedule.choice
        if self._update.passes > 1 and len(leanest.groups) > 1:
            for first_held in self._places_to_hold_from(leanest):
                choice = leanest._replace(first_held=first_held)
                if self._has_room_for(sum(map(gradient_bytes, held_weights(choice)))):
                    yield choice

        # A gradient of one term is held in the dtype of its weight.
        if not self._has_room_for(sum(weight.nbytes for weight in self._plain.terms)):
            return
        if self._count > 1 and self._has_room_for(self._gradient_bytes):
            yield self._in_groups(1)
        forward = Forward(self._plain)
        cuts = cutting.leanest_cuts(forward, 1, self._tile)
        residuals = sum(var.nbytes for op in forward.ops for var in op.outputs)
        for kept in (0.5, 1) if len(cuts) > 3 else (1,):
            if self._has_room_for(kept * residuals / _VALUES_FOR_EACH_RESIDUAL):
                own = (*cuts[: max(1, round((1 - kept) * (len(cuts) - 1)))], cuts[-1])
                choice = self._choice(forward, own, groups=1)
                yield choice._replace(first_held=0, tiles=None)

    def _places_to_hold_from(self, choice: Choice) -> list[int]:
        starts = [group[0] for group in choice.groups]
        shares = [starts[int(share * len(starts))] for share in _HELD_SHARES]
        return sorted({starts[-1], *shares, 0}, reverse=True)

    def _piece_by_piece(self, gradient: Gradient) -> Choice:
        forward = self._forward if gradient is self._stacked else Forward(gradient)
        return self._choice(forward, cutting.leanest_cuts(forward, self._count, self._tile), None)

    @functools.cached_property
    def _forward(self) -> Forward:
        return Forward(self._stacked)

    @functools.cached_property
    def _pieces_of_one_micro_batch(self) -> Pieces:
        cuts = cutting.leanest_cuts(self._forward, 1, self._tile)
        return Pieces(self._forward, cuts, self._step.fingerprints)

    @functools.cached_property
    def _kept_bytes(self) -> int:
        """By the first choice, which keeps every checkpoint for every micro-batch."""
        checkpoints = self._found[0].schedule.choice.pieces.checkpoints
        return self._count * sum(var.nbytes for var in checkpoints)

    def _in_groups(self, groups: int) -> Choice:
        if groups == 1 or not any(op.is_stack for op in self._stacked.program.ops):
            return self._grouped(self._pieces_of_one_micro_batch, groups)
        return self._piece_by_piece(passes.in_groups(self._stacked, groups))

    def _choice(self, forward: Forward, cuts: Cuts, groups: int | None) -> Choice:
        return self._grouped(Pieces(forward, cuts, self._step.fingerprints), groups)

    def _grouped(self, pieces: Pieces, groups: int | None) -> Choice:
        """With no number of `groups`, each piece is one."""
        count = len(pieces.ops)
        starts = range(count)
        if groups is not None and self._count > 1:
            starts = _even_starts(pieces, groups)
        ranges = [*itertools.starmap(range, itertools.pairwise([*starts, count]))]
        return Choice(pieces, ranges, count if len(ranges) > 1 else 0, self._tile_sizes(pieces))

    def _tile_sizes(self, pieces: Pieces) -> Sizes:
        """A value is large if it is well above both the smallest tile and every checkpoint."""
        makers = pieces.gradient.program.makers
        sizes = [0]
        for var in pieces.checkpoints:
            loop = makers[var].loop
            if not (loop and loop.writes[makers[var].outputs.index(var)]):
                sizes.append(var.size)
        large = max(self._tile, 2 * max(sizes))
        return Sizes(large, max(self._tile, large // 4))


def _even_starts(pieces: Pieces, groups: int) -> Sequence[int]:
    """Of runs of pieces with about equal gradients."""
    sizes = [0] * len(pieces.ops)
    for weight in pieces.gradient.terms:
        sizes[min(pieces.users(weight), default=0)] += gradient_bytes(weight)
    before = [0, *itertools.accumulate(sizes)]
    starts = {bisect.bisect_left(before, before[-1] * i / groups) for i in range(groups)}
    return sorted(start for start in starts if start < len(sizes))
