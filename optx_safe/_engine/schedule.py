"""Writing the tasks of a whole step, for one choice of how to run it.

The forward tasks leave the checkpoints. Each pass then runs the backward tasks, and gives a leaf
its job as soon as its gradient is complete. The schedule is a program like any other: plain data,
which the cost model counts, `evaluation` runs and the report shows.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from optx_safe._engine import passes, rows
from optx_safe._engine.layers import LayerLoop
from optx_safe._engine.micro_batches import Batching, Scope
from optx_safe._engine.pieces import Pieces, Stage
from optx_safe._engine.update import Job, Update
from optx_safe._ir import tiling
from optx_safe._ir.building import Builder, task_op
from optx_safe._ir.fingerprint import Fingerprints
from optx_safe._ir.program import SMALL, Program, Task, Var, closed, once_for_each_program

Unit = Sequence[Stage]  # The stages of one task.
# A leaf is stepped in blocks if it has at least so many weights, and this share of them all.
_LARGE, _LARGE_SHARE = 2**20, 1 / 64
_NOT_BY_ROWS = "it is stepped whole, since the optimizer does not treat each layer alone"
_NO_ROWS = "all layers of the stack share it"


class Step(NamedTuple):
    """What all schedules of one step have in common."""

    update: Callable[[bool], Update]  # For a schedule that holds all gradients, or for another.
    losses: Var  # The input of the update that stands for the loss of each micro-batch.
    batching: Batching
    batched: Mapping[Var, Var]  # From a micro-batch's own scalars to the inputs with those of all.
    donated: frozenset[Var]  # The weights and the state.
    fingerprints: Fingerprints


class Choice(NamedTuple):
    pieces: Pieces
    # Runs of pieces. Each takes one micro-batch at a time, and keeps only what enters it for all.
    groups: Sequence[range]
    # The gradients of this piece and of all later ones are held, so that later passes skip them.
    first_held: int
    tiles: tiling.Sizes | None
    steps_in_blocks: bool = True  # A large leaf's step then needs less memory, and more time.


class Schedule(NamedTuple):
    """The outputs of the program are those of the update, and then the leaves of `aux`."""

    program: Program
    choice: Choice
    # The weights that get a term from a stack, each with the reason if its whole gradient is held.
    in_stacks: Mapping[Var, str | None]
    whole: Sequence[tiling.Whole]


def schedule_of(step: Step, choice: Choice) -> Schedule:
    writer = _Writer(step, choice)
    program, whole = passes.finished(writer.program(), choice.tiles)
    return Schedule(closed(program.ops, program.outputs), choice, writer.in_stacks, whole)


def held_weights(choice: Choice) -> set[Var]:
    """Those of the pieces that later passes skip."""
    pieces = choice.pieces
    held = range(choice.first_held, pieces.last + 1)
    stages = [stage for piece in held for stage in pieces.backward_stages(piece, True)]
    return set(_weights_with_terms(stages))


class _Writer:
    def __init__(self, step: Step, choice: Choice) -> None:
        self._step, self._choice = step, choice
        self._update = step.update(choice.first_held == 0)
        self._pieces, self._gradient = choice.pieces, choice.pieces.gradient
        self._scope = Scope(step.batching, step.fingerprints)
        for var, for_all in step.batched.items():
            self._scope.bind(var, for_all, is_batched=True)
        self._all_weights = sum(var.size for var in self._gradient.weights)
        self._shared_passes = 0  # For how many the shared values have been computed.
        self.in_stacks: dict[Var, str | None] = {}

    def program(self) -> Program:
        scope, pieces, update = self._scope, self._pieces, self._update
        for stage in pieces.key_stages():
            self._run([stage], ())
        for group in self._choice.groups[:-1]:
            stages = [stage for piece in group for stage in pieces.forward_stages(piece, True)]
            for unit in _units(stages, group):
                self._run(unit, ())

        units = self._backward_units(is_first_run=True)
        self._pass(0, units, self._gradient.terms)
        held = held_weights(self._choice)
        held.update(weight for weight in self._gradient.terms if weight.size <= SMALL)
        # The gradients that the first pass finished last are still there.
        last = next((unit for unit in reversed(units) if _weights_with_terms(unit)), ())
        if last and not last[0].stack:
            held.update(_weights_with_terms(last))
        for number in range(1, update.passes):
            self._later_pass(number, held)

        self._share(update.last_shared_pass)
        outputs = scope.read([*update.program.outputs, *self._gradient.results[1:]])
        return closed(scope.ops, outputs)

    def _backward_units(self, is_first_run: bool) -> list[Unit]:
        pieces, units = self._pieces, []
        for group in reversed(self._choice.groups):
            if not is_first_run and group[0] >= self._choice.first_held:
                continue
            has_run = not (is_first_run and pieces.last in group)
            stages = [x for piece in group[:-1] for x in pieces.forward_stages(piece, not has_run)]
            for piece in reversed(group):
                stages += pieces.backward_stages(piece, is_first_run)
            units += _units(stages, group)
        return units

    def _later_pass(self, number: int, held: Collection[Var]) -> None:
        summed = set()
        for weight in self._gradient.terms:
            if weight not in held:
                self._scope.sums.pop(weight, None)
                if self._update.needs_gradient(weight, number):
                    summed.add(weight)
        units = self._backward_units(is_first_run=False) if summed else []
        while units and summed.isdisjoint(_weights_with_terms(units[-1])):
            units.pop()
        self._pass(number, units, summed)

    def _pass(self, number: int, units: Sequence[Unit], summed: Collection[Var]) -> None:
        """A job waits for its weight's last term, and if it writes, for the last reader too."""
        waits_for = dict.fromkeys(self._update.leaves, 0 if number == 0 else -1)
        for i, unit in enumerate(units):
            weights = [weight for weight in _weights_with_terms(unit) if weight in summed]
            if number == self._update.passes - 1:
                weights += [var for stage in unit for var in stage.reads if var in waits_for]
            waits_for.update(dict.fromkeys(weights, i))
        due: dict[int, list[Var]] = {}
        for weight, i in waits_for.items():
            if self._update.job(weight, number):
                due.setdefault(i, []).append(weight)

        waiting = due.get(-1, [])
        for i, unit in enumerate([*units, ()]):
            # The shared values include the loss, which the first backward task computes.
            if self._gradient.results[0] in self._scope.values:
                self._share(number)
                for weight in waiting:
                    self._run_a_leaf(weight, number)
                waiting = []
            if unit:
                waiting += self._run(unit, summed, number, due.get(i, ()))

    def _run(
        self, unit: Unit, summed: Collection[Var], number: int = 0, due: Sequence[Var] = ()
    ) -> list[Var]:
        """Returns those of the `due` weights whose jobs are still to be run."""
        scope, start = self._scope, len(self._scope.ops)
        if len(unit) == 1 and (stack := unit[0].stack):
            last_turn = None
            if len(stack.bodies) > 1:
                other = LayerLoop(scope.copy(), unit[0], summed, body_number=1)
                self._finish_by_layer(other, number, due)
                last_turn = other.close(None)
            loop = LayerLoop(scope, unit[0], summed, body_number=0)
            due = self._finish_by_layer(loop, number, due)
            loop.close(last_turn)
            for weight in filter(summed.__contains__, _weights_with_terms(unit)):
                reason = _NOT_BY_ROWS if weight in due else None
                reason = reason if loop.has_rows_of(weight) else _NO_ROWS
                self.in_stacks[weight] = self.in_stacks.get(weight) or reason
        else:
            scope.run(unit, summed)
        scope.make_a_task(start, Task(unit[-1].piece, is_group=len(unit) > 1))
        return list(due)

    def _finish_by_layer(self, loop: LayerLoop, number: int, due: Sequence[Var]) -> list[Var]:
        """Returns the weights whose jobs cannot run inside the loop."""
        left = []
        for weight in due:
            job, gradient = self._update.job(weight, number), self._update.sums.get(weight)
            if not (
                job and gradient and gradient in job.reads and self._shared_passes > number
            ) or not loop.finish(weight, job, gradient):
                left.append(weight)
        return left

    def _share(self, number: int) -> None:
        """Computes the shared values that are known before pass `number`."""
        scope = self._scope
        (scope.values[self._step.losses],) = scope.read(self._gradient.results[:1])
        while self._shared_passes <= number:
            if job := self._update.job(None, self._shared_passes):
                self._run_a_job(job, job.program, scope.read(job.reads))
            self._shared_passes += 1

    def _run_a_leaf(self, weight: Var, number: int) -> None:
        job, gradient = self._update.job(weight, number), self._update.sums.get(weight)
        assert job is not None
        program, reads = job.program, self._scope.read(job.reads)
        if gradient and gradient in job.reads:
            position = job.reads.index(gradient)
            reads[position] = self._scope.sums[weight]
            program = _taking(program, position, reads[position].aval)
            is_large = weight.size >= max(_LARGE, _LARGE_SHARE * self._all_weights)
            # On a mesh, a block of rows could be on other devices.
            if self._choice.steps_in_blocks and is_large and weight.aval.sharding.mesh.size <= 1:
                program = rows.in_blocks(program, rows.Access.of(job, gradient))
        self._run_a_job(job, program, reads)

    def _run_a_job(self, job: Job, program: Program, reads: Sequence[Var]) -> None:
        writes = [var.fresh() for var in job.writes]
        self._scope.add(task_op(Task(is_update=True), program, reads, writes, job.overwrites))
        self._scope.values.update(zip(job.writes, writes, strict=True))


def _units(stages: Sequence[Stage], group: range) -> list[Unit]:
    return [stages] if len(group) > 1 else [[stage] for stage in stages]


def _weights_with_terms(stages: Sequence[Stage]) -> list[Var]:
    return [weight for stage in stages for weight, _ in stage.terms]


@once_for_each_program
def _taking(program: Program, position: int, aval: object) -> Program:
    """With an input of another dtype. A gradient of one term is not widened before it is read."""
    inputs, builder = list(program.inputs), Builder()
    inputs[position] = Var(aval)
    arguments = list(inputs)
    arguments[position] = builder.cast(inputs[position], program.inputs[position].dtype)
    outputs = builder.inline(program, arguments)
    return Program(inputs, builder.ops, outputs)
