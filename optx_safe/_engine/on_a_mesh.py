"""The gradient and the update as each device of a mesh runs them. The planner sees only those."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import jax

from optx_safe._engine.gradient import Gradient
from optx_safe._engine.micro_batches import Batching
from optx_safe._engine.schedule import Step
from optx_safe._engine.update import Job, Jobs
from optx_safe._ir.building import Builder
from optx_safe._ir.program import Program, Var, once_for_each_program
from optx_safe._spmd.choosing import Operand
from optx_safe._spmd.partition import partitioned
from optx_safe._spmd.splits import (
    MeshAxes,
    Split,
    declared,
    in_mesh_order,
    require_plain_arrays,
    shard_of,
    whole_constant,
)


class Shards:
    """`specs` are those of the arrays that the step is given. Any other value is small, and whole.

    Attributes:
        gradient: That of one device.
        step: Likewise.
        originals: For each shard, the variable of the whole.
    """

    def __init__(self, gradient: Gradient, step: Step, specs: Mapping[Var, jax.P]) -> None:
        require_plain_arrays(specs)
        self._specs = dict(specs)
        self._shard_specs: dict[Var, jax.P] = {}
        self.originals: dict[Var, Var] = {}
        self.of = functools.cache(self._new_shard)
        data_axes = in_mesh_order(x for var in gradient.batch for x in self.split(var).used)
        # The devices' terms wait to be added up until there are no more to come.
        copies = {
            weight: self.split(weight).unreduced_over(data_axes).unreduced
            for weight, terms in gradient.terms.items()
            if step.batching.count * len(terms) > 1
        }
        self.gradient = self._gradient(gradient, copies, data_axes)
        jobs = functools.cache(self._jobs)
        self.step = Step(
            lambda holds_gradients: jobs(step.update(holds_gradients)),
            self.of(step.losses),
            Batching(step.batching.count, [*map(self.of, step.batching.weighing)]),
            {self.of(own): self.of(whole) for own, whole in step.batched.items()},
            frozenset(map(self.of, step.donated)),
            step.fingerprints,
            {self.of(weight): axes for weight, axes in copies.items()},
        )

    def split(self, var: Var) -> Split:
        return Split.of(self._specs.get(var, jax.P()), var.shape)

    def specs_of(self, schedule: Program) -> dict[Var, jax.P]:
        """For its inputs and its outputs."""
        is_stacked = self.step.batching.count > 1
        outputs = [self._shard_specs[var] for var in self.step.update(False).outputs]
        outputs += [(own.stacked() if is_stacked else own).spec for own in self._aux_splits]
        inputs = {var: self._shard_specs.get(var, jax.P()) for var in schedule.inputs}
        return dict(zip(schedule.outputs, outputs, strict=True)) | inputs

    def _new_shard(self, var: Var) -> Var:
        is_whole = var.is_literal or (var.value is not None and var not in self._specs)
        shard = whole_constant(var) if is_whole else shard_of(var, self.split(var))
        self._shard_specs[shard], self.originals[shard] = self._specs.get(var, jax.P()), var
        return shard

    def _gradient(
        self, whole: Gradient, copies: Mapping[Var, MeshAxes], data_axes: MeshAxes
    ) -> Gradient:
        old = whole.program
        inputs = [*old.inputs, *(var for var in old.constants if var in self._specs)]
        operands = [Operand(self.split(var), var in whole.batch) for var in inputs]
        terms = [self.split(x).unreduced_over(copies.get(x, ())) for x in whole.owners]
        outputs = [Split(()), *map(declared, whole.results[1:]), *terms]
        new, splits = partitioned(
            Program(inputs, old.ops, old.outputs), operands, outputs, data_axes
        )
        self._aux_splits = splits[1 : len(whole.results)]
        return dataclasses.replace(
            whole,
            program=_with_inputs(new, [*map(self.of, inputs)]),
            weights=[*map(self.of, whole.weights)],
            batch=[*map(self.of, whole.batch)],
            number=self.of(whole.number),
            seed=self.of(whole.seed),
            owners=[*map(self.of, whole.owners)],
        )

    def _jobs(self, whole: Jobs) -> Jobs:
        """A gradient is split as its weight is, and a new array as the old one."""
        like = {total: weight for weight, total in whole.sums.items()} | dict(whole.overwrites)
        self._specs |= {new: self._specs[old] for new, old in like.items() if old in self._specs}
        return _JobsOnShards(whole, self)


class _JobsOnShards(Jobs):
    def __init__(self, whole: Jobs, shards: Shards) -> None:
        self._whole, self._shards = whole, shards
        self.outputs = [*map(shards.of, whole.outputs)]
        self.sums = {shards.of(weight): shards.of(total) for weight, total in whole.sums.items()}
        self.overwrites = {shards.of(new): shards.of(old) for new, old in whole.overwrites.items()}
        self.leaves = [*map(shards.of, whole.leaves)]
        self.passes, self.last_shared_pass = whole.passes, whole.last_shared_pass
        self.job = functools.cache(self._job)

    def _job(self, owner: Var | None, number: int) -> Job | None:
        shards = self._shards
        job = self._whole.job(owner and shards.originals[owner], number)
        if job is None:
            return None
        inputs, outputs = (tuple(map(shards.split, own)) for own in (job.reads, job.writes))
        reads, writes = ([*map(shards.of, own)] for own in (job.reads, job.writes))
        return Job(_job_on_shards(job.program, inputs, outputs), reads, writes, job.overwrites)


@once_for_each_program
def _job_on_shards(job: Program, inputs: Sequence[Split], outputs: Sequence[Split]) -> Program:
    return partitioned(job, [Operand(split, False) for split in inputs], outputs, ()).program


def _with_inputs(program: Program, inputs: Sequence[Var]) -> Program:
    builder = Builder()
    outputs = builder.inline(program, inputs)
    return Program(inputs, builder.ops, outputs)
