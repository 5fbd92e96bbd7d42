"""The gradient of one micro-batch, as the program that JAX has made of it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Literal

from optx_safe._base.dtypes import is_trainable, widened
from optx_safe._ir.building import Builder, copy, is_zeros
from optx_safe._ir.program import Op, Program, Var
from optx_safe._ir.pruning import without_dead_code


@dataclasses.dataclass(frozen=True, eq=False)
class Gradient:
    """The outputs of the program are the `results`, and then the terms."""

    program: Program
    weights: Sequence[Var]  # Frozen ones too.
    batch: Sequence[Var]  # Of all micro-batches.
    number: Var  # Of this micro-batch.
    seed: Var  # The cotangent of the loss.
    owners: Sequence[Var]  # For each term, the weight to whose gradient it adds.
    kept: frozenset[Var] = frozenset()  # What a loop makes only so that it need not run again.

    @property
    def results(self) -> Sequence[Var]:
        """The loss, and the leaves of `aux`."""
        return self.program.outputs[: len(self.program.outputs) - len(self.owners)]

    @functools.cached_property
    def terms(self) -> dict[Var, list[Var]]:
        found: dict[Var, list[Var]] = {}
        terms = self.program.outputs[len(self.results) :]
        for weight, term in zip(self.owners, terms, strict=True):
            found.setdefault(weight, []).append(term)
        return found

    @functools.cached_property
    def cotangents(self) -> set[Var]:
        """All that depends on the seed."""
        return self.program.reached(self.seed)

    def with_program(self, program: Program) -> "Gradient":
        return dataclasses.replace(self, program=program)

    def with_ops(self, ops: Sequence[Op]) -> "Gradient":
        return self.with_program(Program(self.program.inputs, ops, self.program.outputs))

    def stacks(self, backward: bool) -> list[Op]:
        stacks = [op for op in self.program.ops if op.is_stack]
        return [op for op in stacks if self.cotangents.isdisjoint(op.inputs) != backward]

    def with_terms(self, ops: Sequence[Op], terms: dict[Var, list[Var]]) -> "Gradient":
        owners = [weight for weight, own in terms.items() for _ in own]
        outputs = [*self.results, *(term for own in terms.values() for term in own)]
        program = without_dead_code(Program(self.program.inputs, ops, outputs))
        return dataclasses.replace(self, program=program, owners=owners)

    def with_marked_ends(self) -> "Gradient":
        """Gives each result, and each term that no cotangent leads to, an operation of its own.

        Each of them is then computed by some piece, even if it is a constant or an input.
        """
        builder, outputs = Builder(), []
        for i, var in enumerate(self.program.outputs):
            name = "result" if i < len(self.results) else "term"
            if name == "result" or var not in self.cotangents or var is self.seed:
                (var,) = builder.add(marker(name, var))
            outputs.append(var)
        ops = [*self.program.ops, *builder.ops]
        return self.with_program(Program(self.program.inputs, ops, outputs))

    def in_terms(self, keeps_rounding: bool) -> "Gradient":
        """Takes apart the sum in which each gradient ends, so that each term can be added alone.

        With `keeps_rounding`, a gradient of one term stays in the dtype of its weight.
        """
        program, terms = without_dead_code(self.program), {}
        for weight, own in self.terms.items():
            found = [term for var in own for term in _terms(var, program)]
            if len(found) == 1 and keeps_rounding and found[0].nbytes > weight.nbytes:
                found = own
            if found:
                terms[weight] = found
        return self.with_terms(program.ops, terms)


def gradient_bytes(weight: Var) -> int:
    """Of the sum of its terms."""
    return weight.size * widened(weight.dtype).itemsize


def marker(name: Literal["result", "term", "kept"], var: Var) -> Op:
    """An operation that changes nothing. A "term" or a "kept" belongs to the backward half."""
    return copy(var, var.fresh()).replace(name=name)


def _terms(gradient: Var, program: Program) -> list[Var]:
    found, waiting = [], [gradient]
    while waiting:
        var = waiting.pop()
        op = program.makers.get(var)
        if is_zeros(var, program):
            continue
        # A sum that something else reads is a cotangent, and has to be computed anyway.
        is_private = len(program.readers.get(var, ())) <= (var is not gradient)
        if op and is_private and (op.name == "add_any" or _only_rounds(op)):
            waiting += reversed(op.inputs)
        else:
            found.append(var)
    return found


def _only_rounds(op: Op) -> bool:
    if op.name != "convert_element_type":
        return False
    (source,), (result,) = op.inputs, op.outputs
    is_complex = [var.dtype.kind == "c" for var in (source, result)]
    same_layout = source.aval.sharding == result.aval.sharding
    return is_trainable(source.dtype) and is_complex[0] == is_complex[1] and same_layout
