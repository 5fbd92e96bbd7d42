"""The split of each value of a program, from those of its inputs and the user's constraints."""

from collections.abc import Mapping, Sequence

import jax

from optx_safe._ir import axes
from optx_safe._ir.program import Op, Program, Var, once_for_each_program
from optx_safe._ir.rewriting import flattened
from optx_safe._ir.rules import first_operand, result_bodies, rule_of
from optx_safe._spmd.choosing import Chooser, Operand, constraint_of
from optx_safe._spmd.splits import (
    MeshAxes,
    NotPartitionedError,
    Split,
    declared,
    require_plain_arrays,
)

_TRIES = 3  # For a loop's carries to settle. After that, each turn moves them back.


class Propagation:
    """For a program whose calls are opened.

    Attributes:
        operands: How each value is split, if no reader asks for anything else.
        choosers: For each operation without bodies.
        inside: For each other one, the propagation through each of its bodies.
    """

    def __init__(self, program: Program, inputs: Sequence[Operand], data_axes: MeshAxes) -> None:
        self.program, self.data_axes = program, data_axes
        self.operands: dict[Var, Operand] = dict(zip(program.inputs, inputs, strict=True))
        self.choosers: dict[Op, Chooser] = {}
        self.inside: dict[Op, Sequence[Propagation]] = {}
        self._hints = _hints(program)
        for op in program.ops:
            _refuse_what_is_not_pure(op)
            given = [*map(self.operand, op.inputs)]
            splits = self._through_bodies(op, given) if op.bodies else self._chosen(op, given)
            is_from_the_batch = any(operand.is_from_the_batch for operand in given)
            for var, split in zip(op.outputs, splits, strict=True):
                self.operands[var] = Operand(split, is_from_the_batch)

    @property
    def outputs(self) -> list[Operand]:
        return [*map(self.operand, self.program.outputs)]

    def operand(self, var: Var) -> Operand:
        return self.operands.get(var) or Operand(Split.whole(var), False)

    def _chosen(self, op: Op, given: Sequence[Operand]) -> Sequence[Split]:
        self.choosers[op] = Chooser(op, self.program, given, self.data_axes)
        return self.choosers[op].results([declared(x) or self._hints.get(x) for x in op.outputs])

    def _through_bodies(self, op: Op, given: Sequence[Operand]) -> Sequence[Split]:
        control = rule_of(op).control
        if control == "shard_map":
            return self._through_a_shard_map(op)
        if control == "cond":
            self._enter(op, given[first_operand(op) :])
            each = zip(*(own.outputs for own in self.inside[op]), strict=True)
            return [max((x.split for x in own), key=lambda x: len(x.used)) for own in each]
        if control == "loop" or (control == "while" and not op.bodies[0].outputs[0].shape):
            return self._through_a_loop(op, given)
        raise NotPartitionedError(f"its `{op.name}` has no rule for a mesh")

    def _enter(self, op: Op, inputs: Sequence[Operand]) -> None:
        bodies = map(flattened, op.bodies)
        self.inside[op] = [propagation(body, tuple(inputs), self.data_axes) for body in bodies]

    def _through_a_loop(self, op: Op, given: Sequence[Operand]) -> Sequence[Split]:
        """A carry is split as a turn leaves it, since it often starts as zeros."""
        inputs = list(given)
        for i, rows in enumerate(op.loop.reads if op.loop else ()):
            if rows:
                inputs[i] = given[i]._replace(split=given[i].split.of_a_row(op.inputs[i].shape))
        for tries_left in reversed(range(_TRIES)):
            self._enter(op, inputs)
            results = self.inside[op][-len(result_bodies(op))].outputs
            carries = {position: results[i] for i, position in op.overwrites.items()}
            if not tries_left or all(inputs[i] == own for i, own in carries.items()):
                break
            inputs = [carries.get(i, own) for i, own in enumerate(inputs)]

        splits = []
        for i, result in enumerate(self.inside[op][-1].outputs):
            split = inputs[op.overwrites[i]].split if i in op.overwrites else result.split
            splits.append(split.stacked() if is_stacked(op, i) else split)
        return splits

    def _through_a_shard_map(self, op: Op) -> Sequence[Split]:
        """Its body is on shards already."""
        own, mesh = op.params["mesh"], jax.sharding.get_abstract_mesh()
        manual = op.params.get("newly_manual_axes") or op.params["manual_axes"]
        if own.shape != mesh.shape or any(own.shape[x] > 1 for x in own.shape if x not in manual):
            raise NotPartitionedError("it has a `shard_map` over only a part of its mesh")
        specs = *op.params["in_specs"], *op.params["out_specs"]
        if any(spec.reduced or spec.unreduced for spec in specs):
            raise NotPartitionedError("it has a `shard_map` with unreduced values")
        self._enter(op, [Operand(Split.whole(var), False) for var in op.bodies[0].inputs])
        return splits_at(op.params["out_specs"], op.outputs)


@once_for_each_program
def propagation(program: Program, inputs: tuple[Operand, ...], data_axes: MeshAxes) -> Propagation:
    return Propagation(program, inputs, data_axes)


def is_stacked(loop: Op, output: int) -> bool:
    return len(loop.outputs[output].shape) > len(loop.bodies[-1].outputs[output].shape)


def splits_at(specs: Sequence[jax.P], variables: Sequence[Var]) -> list[Split]:
    return [Split.of(spec, var.shape) for spec, var in zip(specs, variables, strict=True)]


def _hints(program: Program) -> Mapping[Var, Split]:
    """A constraint also says how to make what leads to it through elementwise operations."""
    found: dict[Var, Split] = {}
    for op in reversed(program.ops):
        is_elementwise = len(op.outputs) == 1 and rule_of(op).signature is axes.elementwise
        if is_elementwise and (hint := constraint_of(op, None) or found.get(op.outputs[0])):
            found.update((var, hint) for var in op.inputs if var.shape == op.outputs[0].shape)
    return found


def _refuse_what_is_not_pure(op: Op) -> None:
    """Each device would do it, where the user expects it once."""
    if op.runs_once:
        raise NotPartitionedError("it has a print, a callback or another effect")
    require_plain_arrays((*op.inputs, *op.outputs))
    if "reduced" in op.name:
        raise NotPartitionedError(f"its `{op.name}` has no rule for a mesh")
