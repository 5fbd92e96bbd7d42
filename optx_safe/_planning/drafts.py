"""What some decisions cost, with the best way to run each of their tasks.

What waits between two tasks does not depend on the way of either. So each task can take the largest
tiles that fit beside what waits while it runs.
"""

import collections
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from optx_safe._engine import passes, rows
from optx_safe._engine.decisions import Way
from optx_safe._engine.pieces import Pieces
from optx_safe._engine.schedule import Schedule
from optx_safe._ir import cost, tiling
from optx_safe._ir.building import task_op
from optx_safe._ir.program import Op, Program, Task, Var, once_for_each_program
from optx_safe._ir.targets import target_of
from optx_safe._ir.tiling import Sizes, Whole

_SMALLEST_LEAF = 2**20  # That is stepped in blocks.


class _Kind(NamedTuple):
    """Like tasks run in one way, so that they are compiled once."""

    body: Program
    is_update: bool
    overwrites: tuple[tuple[int, int], ...]
    gradient: int | None  # Its position among the inputs of a job.


class Finished(NamedTuple):
    body: Program
    temporaries: int
    seconds: float
    whole: Sequence[Whole]


class Costed(NamedTuple):
    schedule: Schedule  # With each task in its way.
    draft: "Draft"
    peak: int  # In bytes, with the arguments.
    seconds: float


class Draft:
    """A schedule whose tasks have no ways yet. `arguments` is the bytes of all that it is given."""

    def __init__(self, schedule: Schedule, donated: frozenset[Var], arguments: int) -> None:
        self.schedule = schedule
        self._smallest = _smallest_tiles(schedule.pieces)
        self._kinds = {op: _kind_of(op, schedule) for op in schedule.program.ops}
        self._times = collections.Counter(self._kinds.values())
        # For each kind, the most that is held round any of its tasks, and which task that is.
        self._held: dict[_Kind, tuple[int, Op]] = {}
        reserve = 1 + target_of(schedule.program.inputs).reserve
        for op, waiting, results in cost.timeline(schedule.program, donated):
            held, kind = math.ceil(reserve * (arguments + waiting + results)), self._kinds[op]
            if kind not in self._held or held > self._held[kind][0]:
                self._held[kind] = held, op
        self._arguments = arguments

    @functools.cached_property
    def fewest_seconds(self) -> float:
        return sum(times * _finished(*kind, None).seconds for kind, times in self._times.items())

    @property
    def fewest_bytes(self) -> int:
        return self._bottleneck[0]

    @property
    def likely_bytes(self) -> float:
        """As `fewest_bytes`, but without the margin of the task that needs them."""
        if self.largest_task is None:
            return self.fewest_bytes
        held = self._held[self._kinds[self.largest_task]][0]
        return held + (self.fewest_bytes - held) / cost.margin_of(self.largest_task)

    @property
    def largest_task(self) -> Op | None:
        """The one that needs the `fewest_bytes`, even in its leanest way."""
        return self._bottleneck[1]

    def within(self, memory: float) -> Costed:
        """For at least its `fewest_bytes`."""
        ways: dict[_Kind, Way] = {}
        for kind in self._held:
            ways[kind] = next(way for way in self._ways(kind) if self._peak(kind, way) <= memory)
        finished = {kind: _finished(*kind, way) for kind, way in ways.items()}
        old = self.schedule.program
        ops = [op.replace(bodies=[finished[kind].body]) for op, kind in self._kinds.items()]
        return Costed(
            self.schedule._replace(program=Program(old.inputs, ops, old.outputs)),
            draft=self,
            peak=max(map(self._peak, ways, ways.values()), default=self._arguments),
            seconds=sum(times * finished[kind].seconds for kind, times in self._times.items()),
        )

    def in_the_smallest_tiles(self) -> list[Finished]:
        """The tasks of the loss."""
        kinds = (kind for kind in self._held if not kind.is_update)
        return [_finished(*kind, [*self._ways(kind)][-1]) for kind in kinds]

    @functools.cached_property
    def _bottleneck(self) -> tuple[int, Op | None]:
        most, task = self._arguments, None
        for kind in sorted(self._held, key=lambda kind: -self._peak(kind, None)):
            if self._peak(kind, None) <= most:
                break
            *_, leanest = self._ways(kind)
            if (peak := min(self._peak(kind, None), self._peak(kind, leanest))) > most:
                most, task = peak, self._held[kind][1]
        return most, task

    def _peak(self, kind: _Kind, way: Way) -> int:
        return self._held[kind][0] + _finished(*kind, way).temporaries

    def _ways(self, kind: _Kind) -> Iterator[Way]:
        """From the fastest to the leanest."""
        yield None
        if kind.gradient is not None:
            yield "in blocks"
        large, smallest = self._smallest
        if not kind.is_update and (largest := _largest_value(kind.body)) > large:
            for doublings in reversed(range(((largest - 1) // smallest).bit_length())):
                yield Sizes(max(large, smallest << doublings), smallest << doublings)


def _smallest_tiles(pieces: Pieces) -> Sizes:
    """Tiles spare little of a value that is hardly larger than a checkpoint."""
    makers, sizes = pieces.gradient.program.makers, [0]
    for var in pieces.checkpoints:
        loop = makers[var].loop
        if not (loop and loop.writes[makers[var].outputs.index(var)]):
            sizes.append(var.size)
    large = max(tiling.SMALLEST, 2 * max(sizes))
    return Sizes(large, max(tiling.SMALLEST, large // 4))


def _kind_of(op: Op, schedule: Schedule) -> _Kind:
    assert op.task is not None
    gradient = None
    for i, var in enumerate(op.inputs if op.task.is_update else ()):
        # Where XLA splits it, a block of rows could be on other devices.
        is_alone = var in schedule.gradients and var.devices == 1
        gradient = i if is_alone and var.size >= _SMALLEST_LEAF else gradient
    return _Kind(op.bodies[0], op.task.is_update, tuple(op.overwrites.items()), gradient)


@once_for_each_program
def _finished(
    body: Program,
    is_update: bool,
    overwrites: tuple[tuple[int, int], ...],
    gradient: int | None,
    way: Way,
) -> Finished:
    if way == "in blocks":
        assert gradient is not None
        body, way = rows.in_blocks(body, rows.Access(gradient, overwrites)), None
    task = task_op(Task(is_update=is_update), body, body.inputs, body.outputs, dict(overwrites))
    body, whole = passes.finished(task, way)
    task = task.replace(bodies=[body])
    return Finished(body, cost.temporaries(task), cost.seconds_of(task), whole)


@once_for_each_program
def _largest_value(program: Program) -> int:
    """Of those that are made inside it, and may have tiles."""
    own = (var.size for op in program.ops if not op.bodies for var in op.outputs)
    inside = (_largest_value(x) for op in program.ops if not _is_a_job(op) for x in op.bodies)
    return max([0, *own, *inside])


def _is_a_job(op: Op) -> bool:
    return op.task is not None and op.task.is_update
