"""How to split one operation, given how its operands are split.

An axis of the mesh that splits the batch goes on splitting it, so weights give way. Any other goes
where the fewest bytes have to move.
"""

import math
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax

from optx_safe._base.dtypes import is_trainable
from optx_safe._ir import axes
from optx_safe._ir.axes import Labels
from optx_safe._ir.program import SMALL, Op, Program, Var
from optx_safe._spmd import moves
from optx_safe._spmd.signatures import Indexed, joining_of, signature_of
from optx_safe._spmd.splits import (
    MeshAxes,
    NotPartitionedError,
    Split,
    declared,
    devices_along,
    in_mesh_order,
    starts_with,
)

CONSTRAINTS = "sharding_constraint", "reshard", "mesh_cast", "device_put"
# Each is linear in all its operands together, and so can pass on a sum that is still to be taken.
_LINEAR = (
    *CONSTRAINTS,
    *("add", "add_any", "sub", "neg", "reduce_sum", "convert_element_type", "copy"),
    *("transpose", "reshape", "squeeze", "broadcast_in_dim"),
    *("slice", "split", "pad", "concatenate", "stack"),
)
Assignment = dict[Hashable, MeshAxes]  # What splits the axes of each label.
Claims = list[tuple[Hashable, MeshAxes]]


class Operand(NamedTuple):
    split: Split
    is_from_the_batch: bool


class Choice(NamedTuple):
    inputs: Sequence[Split]
    outputs: Sequence[Split]
    reduces_again: MeshAxes = ()  # Over the results of the devices along these.


class Chooser:
    """`data_axes` are those that split the batch."""

    def __init__(
        self, op: Op, program: Program, operands: Sequence[Operand], data_axes: MeshAxes
    ) -> None:
        self._op, self._operands, self._data_axes = op, operands, data_axes
        self._joining = joining_of(op, program)
        signature = signature_of(op)
        if signature is None and any(map(_is_large_and_split, op.inputs, operands)):
            raise NotPartitionedError(f"its `{op.name}` has no rule for a mesh")
        self._inputs, self._outputs = signature or axes.unknown(op)

        # For each label that may be split, the most parts into which it can be.
        self._parts: dict[Hashable, int] = {}
        arrays = zip((*op.inputs, *op.outputs), (*self._inputs, *self._outputs), strict=True)
        for var, labels in arrays:
            for size, label in zip(var.shape, labels, strict=True):
                if label is not None and size and (self._joining or self._is_kept(label)):
                    self._parts[label] = math.gcd(self._parts.get(label, 0), size)
        self._by_size = sorted(range(len(operands)), key=lambda i: -op.inputs[i].size)

    def best(self, wanted: Sequence[Split | None]) -> Choice:
        """`wanted` is how each result is going to be read, where that is known."""
        if asked := constraint_of(self._op, self._operands[0].split if self._operands else None):
            is_finer = wanted[0] is not None and wanted[0].refines(asked)
            return self._choice(
                self._assigned(self._of_results(wanted if is_finer else [asked])), wanted
            )
        sources = [*map(self._of_operand, self._by_size), self._of_results(wanted)]
        sources = [claims for claims in sources if claims]
        every = [claim for claims in sources for claim in claims]
        starts = [self._of_the_batch() + claims for claims in sources] or [[]]
        if self._op.name in ("gather", "scatter-add"):  # A table may be larger than all its rows.
            starts += sources
        found = []
        for start in starts:
            if (own := self._relocated(self._assigned(start + every))) not in found:
                found.append(own)
        choices = [self._choice(own, wanted) for own in found]
        if len(choices) == 1:
            return choices[0]
        goals = [x or own.reduced for x, own in zip(wanted, choices[0].outputs, strict=True)]
        return min(choices, key=lambda choice: self._bytes_sent(choice, goals))

    def results(self, hints: Sequence[Split | None]) -> list[Split]:
        """As its readers are to find them. The rows that a lookup gives stay with the batch."""
        if self._op.name == "gather":
            claims = [claim for i in self._by_size[::-1] for claim in self._of_operand(i)]
            assignment = self._assigned(self._of_the_batch() + claims)
            return [hints[0] or self._split(assignment, self._outputs[0])]
        return [split.reduced for split in self.best(hints).outputs]

    def _is_kept(self, label: Hashable) -> bool:
        return all(label in labels for labels in self._outputs)

    def _of_operand(self, position: int) -> Claims:
        return _claims(self._inputs[position], self._operands[position].split)

    def _of_results(self, splits: Sequence[Split | None]) -> Claims:
        pairs = zip(self._outputs, splits, strict=True)
        return [claim for labels, split in pairs if split for claim in _claims(labels, split)]

    def _of_the_batch(self) -> Claims:
        positions = [i for i in self._by_size if self._operands[i].is_from_the_batch]
        claims = [claim for i in positions for claim in self._of_operand(i)]
        return [claim for claim in claims if not set(claim[1]).isdisjoint(self._data_axes)]

    def _assigned(self, claims: Claims) -> Assignment:
        """Earlier claims come first."""
        found: Assignment = {}
        for label, wanted in claims:
            own = found.get(label, ())
            for axis in wanted[len(own) :] if starts_with(wanted, own) else ():
                if not self._can_take(found, label, axis):
                    break
                found[label] = (*found.get(label, ()), axis)
        return found

    def _can_take(self, assignment: Assignment, label: Hashable, axis: Hashable) -> bool:
        if label not in self._parts or any(axis in own for own in assignment.values()):
            return False
        if isinstance(label, Indexed) and any(
            isinstance(x, Indexed) and x != label for x in assignment
        ):
            return False
        return self._parts[label] % devices_along([*assignment.get(label, ()), axis]) == 0

    def _relocated(self, assignment: Assignment) -> Assignment:
        """Rather than be gathered, a large operand is split along another of its axes."""
        for i in self._by_size:
            if _is_large_and_split(self._op.inputs[i], self._operands[i]):
                for axis in self._operands[i].split.used:
                    for label in filter(self._is_kept, self._inputs[i]):
                        if self._can_take(assignment, label, axis):
                            assignment[label] = (*assignment.get(label, ()), axis)
        return assignment

    def _choice(self, assignment: Assignment, wanted: Sequence[Split | None]) -> Choice:
        inputs = [self._split(assignment, labels) for labels in self._inputs]
        outputs = [self._split(assignment, labels) for labels in self._outputs]
        used = in_mesh_order(axis for own in assignment.values() for axis in own)
        if self._joining == "again":
            return Choice(inputs, outputs, tuple(x for x in used if x not in outputs[0].used))
        passed = [x for x in _unreduced_in_all(wanted) if x not in used]
        linear = self._linear_operands() if passed else ()
        for i in linear:
            inputs[i] = inputs[i].unreduced_over(passed)
        pending = [*used, *(passed if linear else ())]
        return Choice(inputs, [split.unreduced_over(pending) for split in outputs])

    def _linear_operands(self) -> Collection[int]:
        op = self._op
        if not all(is_trainable(var.dtype) for var in (*op.inputs, *op.outputs)):
            return ()
        varying = [i for i, operand in enumerate(self._operands) if operand.is_from_the_batch]
        if op.name == "mul" and len(varying) == 1:
            return varying
        return range(len(op.inputs)) if op.name in _LINEAR and varying else ()

    def _split(self, assignment: Assignment, labels: Labels) -> Split:
        return Split(tuple(assignment.get(label, ()) for label in labels))

    def _bytes_sent(self, choice: Choice, goals: Sequence[Split]) -> int:
        given = (operand.split for operand in self._operands)
        before = map(moves.bytes_sent, self._op.inputs, given, choice.inputs)
        return sum(before) + sum(map(moves.bytes_sent, self._op.outputs, choice.outputs, goals))


def constraint_of(op: Op, given: Split | None) -> Split | None:
    """What the user has asked for. An axis that is left open stays as it is `given`."""
    if op.name not in CONSTRAINTS or len(op.outputs) > 1:
        return None
    (result,), sharding = op.outputs, op.params.get("sharding") or _device_of(op)
    if sharding is None or declared(result):
        return declared(result)
    mesh = jax.sharding.get_abstract_mesh()
    if not (isinstance(sharding, jax.NamedSharding) and sharding.mesh.shape == mesh.shape):
        raise NotPartitionedError("it puts a value on other devices than those of its mesh")
    asked = Split.of(sharding.spec, result.shape)
    for i in op.params.get("unconstrained_dims", ()) if given else ():
        if given and set(given.axes[i]).isdisjoint(asked.used):
            asked = asked.with_axis(i, given.axes[i])
    return asked


def _device_of(op: Op) -> object:
    (device,) = op.params.get("devices", [None])
    return None if isinstance(device, jax.memory.Space) else device


def _claims(labels: Labels, split: Split) -> Claims:
    return [(label, own) for label, own in zip(labels, split.axes, strict=True) if own]


def _is_large_and_split(var: Var, operand: Operand) -> bool:
    return var.size > SMALL and bool(operand.split.used)


def _unreduced_in_all(splits: Iterable[Split | None]) -> Iterator[Hashable]:
    first, *others = [split.unreduced if split else () for split in splits] or [()]
    return (axis for axis in first if all(axis in own for own in others))
