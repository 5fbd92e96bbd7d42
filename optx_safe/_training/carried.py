"""A model's own state, as if each micro-batch had started from what the one before left.

The engine runs the micro-batches side by side. So what does not depend on the batch, as the count
of a random stream, is worked out ahead for all of them. What the loss does not read, as a running
mean, is brought up to date afterwards.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax

from optx_safe._base.errors import message
from optx_safe._engine.gradient import Gradient
from optx_safe._ir.building import Builder, with_inputs_renamed
from optx_safe._ir.deferring import deferred
from optx_safe._ir.evaluation import evaluate, read
from optx_safe._ir.program import Op, Program, Var, free_variables
from optx_safe._ir.pruning import part, without_dead_code
from optx_safe._ir.rewriting import flattened
from optx_safe._ir.rules import first_operand, result_bodies, rule_of

_COPIES = "copy", "sharding_constraint", "reshard", "mesh_cast", "pvary"
Changes = Mapping[Var, Var]  # From each old array of the state to the new one.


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
        self._names = {var: name for name, var in sorted(carrying.old.items())}
        program, end = flattened(gradient.program), len(gradient.results)
        start = end - len(carrying.new)
        results, terms = program.outputs[:start], program.outputs[end:]
        pairs = zip(self._names, program.outputs[start:end], strict=True)
        changes = {old: new for old, new in pairs if _source(new, program) is not old}
        self._refuse(
            set(changes).intersection(gradient.weights),
            "the loss changes weights that are trained",
            "Compute the changed weights as a value of their own, and leave the variables alone.",
        )

        ahead = _without_the_batch(changes, gradient, program) if count > 1 else {}
        self._behind = {old: new for old, new in changes.items() if old not in ahead}
        self._last: dict[Var, Any] = {}
        wanted = Program(program.inputs, program.ops, [*results, *terms, *self._behind.values()])
        wanted = without_dead_code(wanted)
        if ahead:
            wanted = self._with_its_own_rows(wanted, ahead, program, gradient.number)
        ops, self._replay = self._without_the_replay(wanted, [*results, *terms])
        needed = [var for var in self._replay.inputs if count == 1 or var not in self._behind]
        self.gradient = gradient.with_program(
            Program(wanted.inputs, ops, [*results, *needed, *terms])
        )

    def new(self, results: Sequence[Any]) -> dict[str, Any]:
        """From the last results of the step. With one micro-batch they have no axis for those."""
        if self._count == 1 or not self._behind:
            found = evaluate(self._replay, *results)
        else:
            found, _ = _in_turn(self._replay, read(self._behind, self.values), results, self._count)
        new = self._last | dict(zip(self._behind, found, strict=True))
        return {self._names[var]: array for var, array in new.items()}

    def _with_its_own_rows(
        self, wanted: Program, ahead: Changes, whole: Program, number: Var
    ) -> Program:
        """Each micro-batch reads its row of what has been worked out `ahead`."""
        own = part(whole, [*ahead.values()])
        fixed = [var for var in own.inputs if var not in ahead]
        start, others = read(ahead, self.values), read(fixed, self.values)
        step = Program([*ahead, *fixed], own.ops, own.outputs)
        last, each = _in_turn(step, start, [], self._count, others)
        self._last = dict(zip(ahead, last, strict=True))

        stacks, builder = [Var(jax.typeof(array)) for array in each], Builder()
        self.values |= dict(zip(stacks, each, strict=True))
        rows = dict(zip(ahead, builder.apply(_rows, stacks, number), strict=True))
        ops = [*builder.ops, *with_inputs_renamed(wanted.ops, rows)]
        return Program([*wanted.inputs, *stacks], ops, wanted.outputs)

    def _without_the_replay(
        self, program: Program, kept: Sequence[Var]
    ) -> tuple[list[Op], Program]:
        """The operations that stay, and what makes the new state of the old and their values."""
        late = list(self._behind) if self._count > 1 else []
        now, later, late_values = deferred(program.ops, late)
        if not late_values.isdisjoint(kept) or any(op.has_effects for op in later):
            self._refuse(
                set(late).intersection(part(program, kept).inputs) or late,
                "each micro-batch would have to wait for the one before to change these",
                "Pass count=1, or keep the loss from reading them.",
            )
        new = list(self._behind.values())
        needed = [var for var in free_variables(later, new) if var not in late]
        return now, Program([*late, *needed], later, new)

    def _refuse(self, variables: Iterable[Var], problem: str, remedy: str) -> None:
        if rows := sorted((self._names[var], "is changed by the loss") for var in variables):
            raise ValueError(message(f"{self._who}: {problem}", rows, remedy))


def _source(var: Var, program: Program) -> Var:
    """Flax hands every array through each transformation, whether or not it changes."""
    while op := program.makers.get(var):
        if rule_of(op).is_layout or op.name in _COPIES:
            var = op.inputs[0]
            continue
        position, found = op.outputs.index(var), set()
        for body in map(flattened, result_bodies(op)):
            operands = dict(zip(body.inputs, op.inputs[first_operand(op) :], strict=True))
            found.add(operands.get(_source(body.outputs[position], body)))
        if len(found) != 1 or None in found:
            break
        (var,) = found
    return var


def _without_the_batch(changes: Changes, gradient: Gradient, program: Program) -> Changes:
    """Those that depend neither on the batch, nor on any state that does."""
    sources = {old: set(part(program, [new]).inputs) for old, new in changes.items()}
    varying = {*gradient.batch, gradient.number, gradient.seed}
    while more := {old for old in changes if sources[old] & varying} - varying:
        varying |= more
    return {old: new for old, new in changes.items() if old not in varying}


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
