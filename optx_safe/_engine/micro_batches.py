"""Writing the operations that run some stages on every micro-batch, and add up their terms."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence

import jax

from optx_safe._base.dtypes import widened
from optx_safe._engine.pieces import Stage
from optx_safe._engine.sums import accumulation
from optx_safe._ir.building import Builder, task_op
from optx_safe._ir.fingerprint import Fingerprints
from optx_safe._ir.loops import Body, In, Out, loop_op
from optx_safe._ir.program import SCANNED, Op, Task, Var, closed
from optx_safe._numerics import devices


@dataclasses.dataclass(frozen=True)
class Batching:
    count: int
    # What a weighted term is multiplied by: the share of its micro-batch, and the seed.
    # The seed is 0 for padding. There are none if all micro-batches weigh the same.
    weighing: Sequence[Var]


def _sharded_like(_: Op, zeros: jax.Array, weight: jax.Array) -> list[jax.Array]:
    return [devices.sharded_like(zeros, weight)]


class Scope(Builder):
    """Operations, and the variables among them that stand for those of the gradient.

    Attributes:
        values: From a variable of the gradient to its stand-in, unless it stands for itself.
        batched: Those whose stand-ins have a leading axis of micro-batches.
        sums: The sum of each weight's terms so far.
    """

    def __init__(self, batching: Batching, fingerprints: Fingerprints) -> None:
        super().__init__()
        self.batching, self.fingerprints = batching, fingerprints
        self.values: dict[Var, Var] = {}
        self.batched: set[Var] = set()
        self.sums: dict[Var, Var] = {}

    def read(self, variables: Iterable[Var]) -> list[Var]:
        return [self.values.get(var, var) for var in variables]

    def bind(self, var: Var, value: Var, is_batched: bool) -> None:
        self.values[var] = value
        (self.batched.add if is_batched and self.batching.count > 1 else self.batched.discard)(var)

    def make_a_task(self, start: int, task: Task) -> None:
        """Of the operations from position `start` on. What no one reads is pruned later."""
        ops, self.ops = self.ops[start:], self.ops[:start]
        if not ops:
            return
        program = closed(ops, [var for op in ops for var in op.outputs])
        inputs = {var: i for i, var in enumerate(program.inputs)}
        buffers = dict(inputs)
        for op in ops:
            for output, position in op.overwrites.items():
                if op.inputs[position] in buffers:
                    buffers[op.outputs[output]] = buffers.pop(op.inputs[position])
        overwrites = {i: buffers[var] for i, var in enumerate(program.outputs) if var in buffers}
        body = self.fingerprints.shared(program)
        self.add(task_op(task, body, program.inputs, program.outputs, overwrites))

    def run(
        self,
        stages: Sequence[Stage],
        summed: Collection[Var],
        carries: Mapping[Var, Var] | None = None,
    ) -> None:
        """Only the terms of the weights that are `summed` are added up.

        `carries` leads from a value that is written to one that is read, whose place it takes.
        """
        if self.batching.count == 1 or all(stage.is_constant for stage in stages):
            self._run_once(stages, summed)
            return
        inner = Scope(Batching(1, self.batching.weighing), self.fingerprints)
        ins, totals = {}, {}
        for stage in stages:
            for var in (*stage.reads, *self.batching.weighing):
                if var in self.batched and var not in inner.values:
                    inner.values[var] = var.fresh()
                    ins[var] = In(self.values[var], inner.values[var], SCANNED)
                elif var in self.values:
                    inner.values.setdefault(var, self.values[var])
            for weight, term in stage.terms:
                if weight in summed and weight not in totals:
                    total = self.sums.get(weight) or self.new_sum(weight, term)
                    totals[weight] = In(total, total.fresh())
                    inner.sums[weight] = totals[weight].inner
        inner._run_once(stages, summed)

        outs = []
        for var in dict.fromkeys(var for stage in stages for var in stage.writes):
            self.bind(var, inner.values[var].stacked(self.batching.count), is_batched=True)
            old = ins[carries[var]] if carries and var in carries else None
            outs.append(Out(self.values[var], inner.values[var], SCANNED, old))
        for weight, total in totals.items():
            self.sums[weight] = total.outer.fresh()
            outs.append(Out(self.sums[weight], inner.sums[weight], None, total))
        self.add(
            loop_op(self.batching.count, Body([*ins.values(), *totals.values()], inner.ops, outs))
        )

    def _run_once(self, stages: Sequence[Stage], summed: Collection[Var]) -> None:
        for stage in stages:
            start = len(self.ops)
            results = self.call(stage.program, self.read(stage.reads))
            for var, result in zip(stage.writes, results, strict=True):
                self.bind(var, result, is_batched=False)
            for weight, term in stage.terms:
                if weight in summed:
                    self.add_term(weight, self.values[term], self.read(self.batching.weighing))
            if len(stages) > 1:
                self.make_a_task(start, Task())

    def add_term(self, weight: Var, term: Var, weighing: Sequence[Var]) -> None:
        total = self.sums.get(weight)
        if total is None and not weighing:
            self.sums[weight] = term  # One term alone need not be widened.
            return
        total = self.cast(total or self.new_sum(weight, term), widened(weight.dtype))
        (self.sums[weight],) = self.add(accumulation(total, term, weighing, total.fresh()))

    def new_sum(self, weight: Var, term: Var) -> Var:
        zeros = self.zeros(term.with_dtype(widened(weight.dtype)))
        mesh = weight.aval.sharding.mesh
        if mesh.auto_axes and mesh.size > 1 and weight.shape == term.shape:
            inputs = [zeros, *self.read([weight])]
            return self.add(Op("sharded_like", inputs, [zeros.fresh()], function=_sharded_like))[0]
        return zeros
