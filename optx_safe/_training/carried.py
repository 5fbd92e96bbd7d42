"""A model's own state, as if each micro-batch had started from what the one before left.

The engine runs the micro-batches side by side. So what does not depend on the batch, as the count
of a random stream, is worked out ahead for all of them. What the loss does not read, as a running
mean, is brought up to date afterwards.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax

from optx_safe._base.errors import message
from optx_safe._engine.gradient import Gradient
from optx_safe._ir.building import Builder, with_inputs_renamed
from optx_safe._ir.deferring import deferred
from optx_safe._ir.evaluation import evaluate, read
from optx_safe._ir.program import Program, Var, all_ops, free_variables
from optx_safe._ir.pruning import part, without_dead_code
from optx_safe._ir.rewriting import flattened
from optx_safe._ir.rules import rule_of

# With those that only move its elements, they pass an array through a transformation of Flax's.
_PASSING_ON = "scan", "copy", "sharding_constraint", "reshard", "mesh_cast"


class Carrying(NamedTuple):
    """In the place of `aux`. A step returns it with only the `new` arrays that differ."""

    aux: Any
    old: Mapping[str, Any]  # By their paths.
    new: Mapping[str, Any]


class Carried:
    """`carrying` has the variables of the `gradient`, whose last results are its `new` ones.

    Attributes:
        gradient: It has what the state needs of each micro-batch as its last results instead.
        values: Those of its inputs.
    """

    def __init__(
        self,
        who: str,
        gradient: Gradient,
        values: Mapping[Var, Any],
        carrying: Carrying,
        count: int,
    ) -> None:
        self._who, self._count, self.values = who, count, dict(values)
        program = flattened(gradient.program)
        end = len(gradient.results)
        start = end - len(carrying.new)
        self._old = dict(sorted(carrying.old.items()))
        new = dict(zip(self._old, program.outputs[start:end], strict=True))
        new = {name: var for name, var in new.items() if _differs(var, self._old[name], program)}
        self._refuse(
            [name for name in new if self._old[name] in gradient.weights],
            "the loss changes weights that are trained",
            "Compute the changed weights as a value of their own, and leave the variables alone.",
        )
        self._ahead = _without_the_batch(new, self._old, gradient, program) if count > 1 else {}
        self._behind = [name for name in new if name not in self._ahead]
        others = [*program.outputs[:start], *program.outputs[end:]]
        wanted = [*others, *(new[name] for name in self._behind)]
        inputs, ops = self._with_rows_ahead(
            program, [new[x] for x in self._ahead], wanted, gradient.number
        )

        late = [self._old[name] for name in self._behind] if count > 1 else []
        now, later, late_values = deferred(ops, late)
        if not late_values.isdisjoint(others) or any(op.has_effects for op in later):
            sources = part(program, others, effects=program.effects).inputs
            self._refuse(
                [name for name in self._behind if self._old[name] in sources] or self._behind,
                "each micro-batch would have to wait for the one before to change these",
                "Pass count=1, or keep the loss from reading them.",
            )
        needed = [x for x in free_variables(later, wanted[len(others) :]) if x not in late]
        self._replay = Program([*late, *needed], later, wanted[len(others) :])
        outputs = [*others[:start], *needed, *others[start:]]
        self.gradient = dataclasses.replace(gradient, program=Program(inputs, now, outputs))

    def new(self, results: Sequence[Any]) -> dict[str, Any]:
        """From the last results of the step. With one micro-batch they have no axis for those."""
        if self._count == 1:
            found = evaluate(self._replay, *results)
        else:
            start = read([self._old[name] for name in self._behind], self.values)
            found = _in_turn(self._replay, start, results, self._count)[0] if start else []
        return self._ahead | dict(zip(self._behind, found, strict=True))

    def _with_rows_ahead(
        self, program: Program, new: Sequence[Var], wanted: Sequence[Var], number: Var
    ) -> tuple[list[Var], list[Any]]:
        """The inputs and the operations for what is `wanted`. It sets the last values ahead."""
        ops = without_dead_code(Program(program.inputs, program.ops, wanted)).ops
        if not new:
            return list(program.inputs), list(ops)
        old, own = [self._old[name] for name in self._ahead], part(program, new)
        fixed = [var for var in own.inputs if var not in old]
        ahead = Program([*old, *fixed], own.ops, new)
        last, each = _in_turn(
            ahead, read(old, self.values), [], self._count, read(fixed, self.values)
        )
        self._ahead = dict(zip(self._ahead, last, strict=True))
        stacks = [Var(jax.typeof(array)) for array in each]
        self.values |= dict(zip(stacks, each, strict=True))
        builder = Builder()
        rows = dict(zip(old, builder.apply(_rows, stacks, number), strict=True))
        return [*program.inputs, *stacks], [*builder.ops, *with_inputs_renamed(ops, rows)]

    def _refuse(self, names: Sequence[str], problem: str, remedy: str) -> None:
        if rows := [(name, "is changed by the loss") for name in names]:
            raise ValueError(message(f"{self._who}: {problem}", rows, remedy))


def _differs(new: Var, old: Var, program: Program) -> bool:
    own = part(program, [new])
    moves_only = all(rule_of(op).is_layout or op.name in _PASSING_ON for op in all_ops(own))
    return not (moves_only and list(own.inputs) == [old])


def _without_the_batch(
    new: Mapping[str, Var], old: Mapping[str, Var], gradient: Gradient, program: Program
) -> dict[str, Any]:
    """Those that depend neither on the batch, nor on any state that does."""
    sources = {name: set(part(program, [var]).inputs) for name, var in new.items()}
    varying = {*gradient.batch, gradient.number, gradient.seed}
    while more := {old[name] for name in new if sources[name] & varying} - varying:
        varying |= more
    return {name: None for name in new if old[name] not in varying}


def _in_turn(
    program: Program,
    start: Sequence[Any],
    rows: Sequence[Any],
    count: int,
    fixed: Sequence[Any] = (),
) -> tuple[list[Any], list[Any]]:
    """The state after all turns, and the stack of those before each."""

    def turn(state: list[Any], own: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        return evaluate(program, *state, *own, *fixed), state

    return jax.jit(lambda start, rows: lax.scan(turn, start, rows, count))(list(start), rows)


def _rows(stacks: Sequence[jax.Array], number: jax.Array) -> list[jax.Array]:
    return [lax.dynamic_index_in_dim(stack, number, keepdims=False) for stack in stacks]
