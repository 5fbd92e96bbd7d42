"""Writing the tasks of a whole step, as some `Decisions` say. Nothing is decided here.

The forward tasks leave the checkpoints. Each pass then runs the backward tasks, and gives a leaf
its job as soon as its gradient is complete. The schedule is a program like any other: plain data,
which the cost model counts, `evaluation` runs and the report shows.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from optx_safe._engine import passes
from optx_safe._engine.decisions import Decisions
from optx_safe._engine.layers import HeldLayers, LayerLoop
from optx_safe._engine.micro_batches import Batching, Scope
from optx_safe._engine.pieces import Pieces, Stage
from optx_safe._engine.sums import over_devices
from optx_safe._engine.update import Job, Jobs
from optx_safe._ir.building import Builder, task_op
from optx_safe._ir.fingerprint import Fingerprints
from optx_safe._ir.program import SMALL, Program, Task, Var, closed, once_for_each_program
from optx_safe._numerics.devices import Axes

Unit = Sequence[Stage]  # The stages of one task.
_NOT_BY_ROWS = "it is stepped whole, since the optimizer does not treat each layer alone"
_NO_ROWS = "all layers of the stack share it"


class Step(NamedTuple):
    """What all schedules of one step have in common."""

    update: Callable[[bool], Jobs]  # For a schedule that holds all gradients, or for another.
    losses: Var  # The input of the update that stands for the loss of each micro-batch.
    batching: Batching
    batched: Mapping[Var, Var]  # From a micro-batch's own scalars to the inputs with those of all.
    donated: frozenset[Var]  # The weights and the state.
    fingerprints: Fingerprints
    # For some weights, the mapped axes along which each device has its own sum of the terms.
    copies: Mapping[Var, Axes]


class Schedule(NamedTuple):
    """The outputs of the program are those of the update, and then the leaves of `aux`."""

    program: Program
    decisions: Decisions
    pieces: Pieces
    groups: Sequence[range]
    # The weights that get a term from a stack, each with the reason if its whole gradient is held.
    in_stacks: Mapping[Var, str | None]
    gradients: Collection[Var]  # Those that jobs read whole.
    has_one_backward_pass: bool


def schedule_of(step: Step, decisions: Decisions, pieces: Pieces) -> Schedule:
    writer = _Writer(step, decisions, pieces)
    program = passes.pruned(writer.program())
    program = closed(program.ops, program.outputs)
    found = writer.groups, writer.in_stacks, writer.gradients, writer.has_one_backward_pass
    return Schedule(program, decisions, pieces, *found)


class _Writer:
    def __init__(self, step: Step, decisions: Decisions, pieces: Pieces) -> None:
        self._step, self._kept = step, decisions.kept
        self._pieces, self._gradient = pieces, pieces.gradient
        self.groups = pieces.in_groups(decisions.groups)
        self._first_held = len(pieces.ops) if decisions.first_held is None else decisions.first_held
        if len(self.groups) == 1:
            self._first_held = 0
        self._held_layers = decisions.held_layers
        self._held_in: dict[frozenset[Var], HeldLayers] = {}  # By the terms of a stack.
        self._update = step.update(self._first_held == 0)
        self.has_one_backward_pass = self._first_held == 0 or self._update.passes == 1
        self._scope = Scope(step.batching, step.fingerprints)
        for var, for_all in step.batched.items():
            self._scope.bind(var, for_all, is_batched=True)
        self._shared_passes = 0  # For how many the shared values have been computed.
        self.in_stacks: dict[Var, str | None] = {}
        self.gradients: set[Var] = set()

    def program(self) -> Program:
        scope, pieces, update = self._scope, self._pieces, self._update
        for stage in pieces.key_stages():
            self._run([stage], ())
        for group in self.groups[:-1]:
            stages = [x for piece in group for x in pieces.forward_stages(piece, True, self._kept)]
            for unit in _units(stages, group):
                self._run(unit, ())

        units = self._backward_units(is_first_run=True)
        self._pass(0, units, self._gradient.terms)
        held = {weight for weight in self._gradient.terms if weight.size <= SMALL}
        for unit in units:
            held.update(_weights_with_terms([x for x in unit if self._is_held(x)]))
        # The gradients that the first pass finished last are still there.
        last = next((unit for unit in reversed(units) if _weights_with_terms(unit)), ())
        if last and not last[0].stack:
            held.update(_weights_with_terms(last))
        for number in range(1, update.passes):
            self._later_pass(number, held)

        self._share(update.last_shared_pass)
        outputs = scope.read([*update.outputs, *self._gradient.results[1:]])
        return closed(scope.ops, outputs)

    def _backward_units(self, is_first_run: bool) -> list[Unit]:
        pieces, kept, units = self._pieces, self._kept, []
        for group in reversed(self.groups):
            if not is_first_run and group[0] >= self._first_held:
                continue
            is_new = is_first_run and pieces.last in group
            stages = [x for piece in group[:-1] for x in pieces.forward_stages(piece, is_new, kept)]
            for piece in reversed(group):
                stages += pieces.backward_stages(piece, is_first_run, kept)
            units += _units(stages, group)
        return units

    def _later_pass(self, number: int, held: Collection[Var]) -> None:
        summed = set()
        for weight in self._gradient.terms:
            if weight not in held:
                self._scope.sums.pop(weight, None)
                job = self._update.job(weight, number)
                if job and self._update.sums[weight] in job.reads:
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
        if len(unit) == 1 and unit[0].stack:
            loop = LayerLoop(scope, unit[0], summed, self._held_layers_of(unit[0]))
            if not self._is_held(unit[0]):
                due = self._finish_by_layer(loop, number, due)
            loop.close()
            for weight in filter(summed.__contains__, _weights_with_terms(unit)):
                reason = _NOT_BY_ROWS if weight in due and not self._is_held(unit[0]) else None
                reason = reason if loop.has_rows_of(weight) else _NO_ROWS
                self.in_stacks[weight] = self.in_stacks.get(weight) or reason
        else:
            scope.run(unit, summed)
        scope.make_a_task(start, Task(unit[-1].piece, is_group=len(unit) > 1))
        return list(due)

    def _is_held(self, stage: Stage) -> bool:
        return stage.piece >= self._first_held

    def _held_layers_of(self, stage: Stage) -> HeldLayers | None:
        loop = stage.stack and stage.stack.loop
        if not (loop and stage.terms and stage.piece == self._first_held - 1):
            return None
        if loop.split is not None or not 0 < self._held_layers < loop.turns:
            return None
        terms = frozenset(term for _, term in stage.terms)
        return self._held_in.setdefault(terms, HeldLayers(self._held_layers))

    def _finish_by_layer(self, loop: LayerLoop, number: int, due: Sequence[Var]) -> list[Var]:
        """Returns the weights whose jobs cannot run inside the loop."""
        left = []
        for weight in due:
            job, gradient = self._update.job(weight, number), self._update.sums.get(weight)
            if not (
                job and gradient and gradient in job.reads and self._shared_passes > number
            ) or not loop.finish(weight, job, gradient, self._step.copies.get(weight, ())):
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
            reads[position] = self._whole_sum(weight)
            program = _taking(program, position, reads[position].aval)
            self.gradients.add(reads[position])
        self._run_a_job(job, program, reads)

    def _whole_sum(self, weight: Var) -> Var:
        """The devices add theirs up once, however many passes read the result."""
        scope, axes = self._scope, self._step.copies.get(weight)
        if axes and scope.sums[weight] not in self.gradients:
            own = scope.sums[weight]
            program = self._step.fingerprints.shared(over_devices(own.aval, axes))
            total = scope.sums[weight] = program.outputs[0].fresh()
            in_place = {0: 0} if total.aval == own.aval else {}
            scope.add(task_op(Task(is_update=True), program, [own], [total], in_place))
        return scope.sums[weight]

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
