"""Writing the program that each device runs.

It first works back from the results, and settles each operation once it knows how that is read.
So a mask is made in shards, and a sum over devices goes straight to the shards that need it.

```text
y[rows/d, f] = x[rows/d, e] @ w[e/d, f]      ->   y = x @ all_gather(w)
g[e/d, f] = x[rows/d, e].T @ dy[rows/d, f]   ->   g = reduce_scatter(x.T @ dy)
```
"""

import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from optx_safe._ir.building import Builder
from optx_safe._ir.program import Op, Program, Var, closed
from optx_safe._ir.pruning import without_dead_code
from optx_safe._ir.rewriting import flattened, with_bodies
from optx_safe._ir.rules import first_operand, rule_of
from optx_safe._spmd import moves, shards
from optx_safe._spmd.choosing import Choice, Operand
from optx_safe._spmd.propagation import Propagation, is_stacked, propagation, splits_at
from optx_safe._spmd.splits import (
    MeshAxes,
    NotPartitionedError,
    Split,
    shard_of,
    whole_constant,
)


class Partitioned(NamedTuple):
    program: Program
    outputs: Sequence[Split]


def partitioned(
    program: Program,
    inputs: Sequence[Operand],
    outputs: Sequence[Split | None],
    data_axes: MeshAxes,
) -> Partitioned:
    """An output that has no split is left with the one that it gets."""
    found = propagation(without_dead_code(flattened(program)), tuple(inputs), data_axes)
    splits = [own or given.split for own, given in zip(outputs, found.outputs, strict=True)]
    written = _Settled(found, splits).written([own.split for own in inputs])
    return Partitioned(flattened(written), splits)


class _Settled:
    """The choice for each operation, given how the program's `outputs` are to be split."""

    def __init__(self, found: Propagation, outputs: Sequence[Split]) -> None:
        self._found, self._outputs, program = found, outputs, found.program
        self._choices: dict[Op, Choice] = {}
        self._inside: dict[Op, Sequence[_Settled]] = {}
        self._reads: dict[Var, set[Split]] = collections.defaultdict(set)
        self._note(program.outputs, outputs)
        for op in reversed(program.ops):
            goals = [*map(self.goal, op.outputs)]
            if op.bodies:
                choice = self._with_bodies(op, goals)
            elif op.name == "transpose":
                choice = self._for_a_transpose(op, *goals)
            else:
                choice = found.choosers[op].best(goals)
            self._choices[op] = choice
            self._note(op.inputs, choice.inputs)

    def goal(self, var: Var) -> Split:
        """How it is read, if all its readers agree."""
        reads = self._reads[var]
        return next(iter(reads)) if len(reads) == 1 else self._found.operand(var).split

    def written(self, inputs: Sequence[Split]) -> Program:
        program = self._found.program
        writer = _Writer(program.inputs, inputs)
        for op in program.ops:
            choice = self._choices[op]
            own = op.replace(context=shards.in_this_mesh(op.context))
            with writer.in_place_of(own):
                operands = [*map(writer.shard, op.inputs, choice.inputs)]
                start = len(writer.ops)
                if op.bodies:
                    results = self._written_with_bodies(writer, op, own, operands)
                else:
                    results = shards.on_shards(writer, own, choice, operands)
                writer.take_the_place_of(op, start)
                for var, result, split in zip(op.outputs, results, choice.outputs, strict=True):
                    writer.bind(var, result, split, self.goal(var))
        outputs = [*map(writer.shard, program.outputs, self._outputs)]
        outputs = writer.with_plain_layouts(outputs)
        return Program(writer.inputs, writer.ops, outputs)

    def _note(self, variables: Sequence[Var], splits: Sequence[Split]) -> None:
        for var, split in zip(variables, splits, strict=True):
            self._reads[var].add(split)

    def _for_a_transpose(self, op: Op, goal: Split) -> Choice:
        """It costs a product nothing. So a gather comes before it, and a scatter after it."""
        program, choosers, (source,) = self._found.program, self._found.choosers, op.inputs
        product, given = program.makers.get(source), self._found.operand(source).split
        if product and product.name == "dot_general" and program.only_reader(source):
            pending = choosers[product].best([None]).outputs[0].unreduced
            kept = (itertools.takewhile(lambda x: x not in pending, own) for own in goal.axes)
            goal = Split(tuple(map(tuple, kept)), goal.unreduced).unreduced_over(pending)
        before = Split(tuple(goal.axes[i] for i in np.argsort(op.params["permutation"])))
        if before.axes[0] != given.axes[0] and given.refines(before) and not goal.unreduced:
            return Choice([before], [goal])
        return choosers[op].best([goal])

    def _with_bodies(self, op: Op, goals: Sequence[Split]) -> Choice:
        bodies, control = self._found.inside[op], rule_of(op).control
        if control == "shard_map":
            self._inside[op] = [_Settled(bodies[0], [own.split for own in bodies[0].outputs])]
            inputs = splits_at(op.params["in_specs"], op.inputs)
            return Choice(inputs, splits_at(op.params["out_specs"], op.outputs))

        outputs = [self._handed_out(op, i, goal) for i, goal in enumerate(goals)]
        inner = [
            x.of_a_row(var.shape) if is_stacked(op, i) else x
            for i, (var, x) in enumerate(zip(op.outputs, outputs, strict=True))
        ]
        self._inside[op] = [_Settled(body, inner) for body in bodies[control == "while" :]]
        if control == "while":
            self._inside[op] = [_Settled(bodies[0], [Split(())]), *self._inside[op]]
        return Choice([self._handed_in(op, i) for i in range(len(op.inputs))], outputs)

    def _handed_out(self, op: Op, position: int, goal: Split) -> Split:
        """What each turn adds up is summed over the devices once, after the loop."""
        var = op.outputs[position]
        given, is_from_the_batch = self._found.operand(var)
        if position in op.overwrites:
            return given
        if op.loop and op.loop.writes[position] == "sum":
            return given.unreduced_over(
                [*goal.unreduced, *self._found.data_axes] if is_from_the_batch else ()
            )
        goal = goal.of_a_row(var.shape).stacked() if is_stacked(op, position) else goal
        return goal if goal.refines(given) else given

    def _handed_in(self, op: Op, position: int) -> Split:
        """What all turns read alike is moved once, before the loop."""
        if position < first_operand(op):
            return Split(())
        body = self._inside[op][-1]
        var = body._found.program.inputs[position - first_operand(op)]
        given = body._found.operand(var).split
        if op.loop and op.loop.reads[position]:
            return given.stacked()
        is_constant = op.loop is not None and position not in op.overwrites.values()
        return body.goal(var) if is_constant else given

    def _written_with_bodies(
        self, builder: Builder, op: Op, new: Op, operands: Sequence[Var]
    ) -> Sequence[Var]:
        choice, bodies = self._choices[op], self._inside[op]
        if rule_of(op).control == "shard_map":
            return builder.inline(bodies[0].written([*map(Split.whole, operands)]), operands)
        splits = list(choice.inputs[first_operand(op) :])
        for i, rows in enumerate(op.loop.reads if op.loop else ()):
            splits[i] = splits[i].of_a_row(op.inputs[i].shape) if rows else splits[i]
        new = with_bodies(new, [body.written(splits) for body in bodies])
        outputs = [*map(shard_of, op.outputs, choice.outputs)]
        return builder.add(new.replace(inputs=operands, outputs=outputs))


class _Writer(Builder):
    """It moves each value to each split at most once."""

    def __init__(self, inputs: Sequence[Var], splits: Sequence[Split]) -> None:
        super().__init__()
        self.inputs = [*map(shard_of, inputs, splits)]
        self._shards = {
            x: {split: own} for x, split, own in zip(inputs, splits, self.inputs, strict=True)
        }

    def bind(self, var: Var, shard: Var, split: Split, goal: Split) -> None:
        """A pending sum is taken at once, since it may shrink the shard."""
        if split.unreduced:
            shard, split = moves.moved(self, shard, split, goal), goal
        self._shards[var] = {split: shard}

    def shard(self, var: Var, split: Split) -> Var:
        if var not in self._shards:
            if isinstance(var.value, jax.Array) and var.aval.sharding.mesh.size > 1:
                raise NotPartitionedError("a loop in it closes over an array on the mesh")
            self._shards[var] = {Split.whole(var): whole_constant(var)}
        known = self._shards[var]
        if split not in known:
            nearest = min(known, key=lambda own: moves.bytes_sent(var, own, split))
            known[split] = moves.moved(self, known[nearest], nearest, split)
        return known[split]

    def with_plain_layouts(self, results: Sequence[Var]) -> list[Var]:
        """A gradient in another layout than its weight's would have the optimizer store copies."""
        odd = [op.outputs for op in self.ops if op.name in ("reduce_scatter", "all_to_all")]
        odd = closed(self.ops, ()).reached(odd, through=lambda op: rule_of(op).is_layout)
        return [moves.in_its_plain_layout(self, var) if var in odd else var for var in results]

    def take_the_place_of(self, op: Op, start: int) -> None:
        """For those from position `start` on, which profiles and replays are to know as `op`."""
        for own in self.ops[start:]:
            own.is_replay |= op.is_replay
            own.scope = own.scope or op.scope
