"""Checking that a program is well formed. Nothing is compiled or run.

It checks that each value is made once and before it is read, that each operation gives the types
that it claims, and that a loop's turns cover its arrays exactly.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from optx_safe._base.dtypes import widened
from optx_safe._ir import contexts
from optx_safe._ir.evaluation import run
from optx_safe._ir.printing import line_of
from optx_safe._ir.program import Loop, Op, Program, Rows, Var, once_for_each_program, takes_part
from optx_safe._ir.rules import first_operand, result_bodies, rule_of


class InvalidProgramError(AssertionError):
    """A fault of ours, and not of the user's."""


@once_for_each_program
def verify(program: Program) -> None:
    known = set(program.inputs)
    _require(len(known) == len(program.inputs), "an input is listed twice")
    for op in program.ops:
        try:
            _require_known(op.inputs, known)
            for var in op.outputs:
                _require(var not in known and var.value is None, "a value is made twice")
                known.add(var)
            _verify_op(op)
        except InvalidProgramError as error:
            error.add_note(f"in {line_of(op)}")
            raise
    _require_known(program.outputs, known)


def _verify_op(op: Op) -> None:
    _require((op.task is not None) == (rule_of(op).control == "task"), "only a task has a `task`")
    _require((op.loop is not None) == (rule_of(op).control == "loop"), "only a loop has a `loop`")
    _require(len(set(op.overwrites.values())) == len(op.overwrites), "a buffer is taken twice")
    for output, position in op.overwrites.items():
        _require_alike([op.outputs[output]], [op.inputs[position]], "what it overwrites")
    for body in op.bodies:
        verify(body)
    if op.loop:
        _verify_loop(op, op.loop)
    elif op.bodies:
        _verify_bodies(op)
    elif not _is_as_traced(op):
        _require_alike(op.outputs, [*map(Var, _result_types(op))], "what it computes")


def _verify_bodies(op: Op) -> None:
    control = rule_of(op).control
    _require(first_operand(op) == (control == "cond"), "its bodies take other operands")
    for body in result_bodies(op):
        _require(len(body.outputs) == len(op.outputs), "a body has other results")
        if control not in ("shard_map", "annotated"):  # Those change types on the way.
            _require_alike(op.inputs[first_operand(op) :], body.inputs, "its body's inputs")
            _require_alike(op.outputs, body.outputs, "its body's results")


def _verify_loop(op: Op, loop: Loop) -> None:
    _require(len(op.bodies) == len(loop.parts), "a loop has one body for each part")
    for outer, hows, inner in (
        (op.inputs, loop.reads, [body.inputs for body in op.bodies]),
        (op.outputs, loop.writes, [body.outputs for body in op.bodies]),
    ):
        _require({*map(len, (outer, hows, *inner))} == {len(outer)}, "its ports differ in number")
        for var, how, *in_turns in zip(outer, hows, *inner, strict=True):
            if isinstance(how, Rows):
                _verify_rows(var, how, loop, in_turns)
                continue
            for own in in_turns:
                is_wider = how == "sum" and var.dtype == widened(own.dtype)
                _require_alike([var], [own.with_dtype(var.dtype) if is_wider else own], "a turn's")
    for output, how in enumerate(loop.writes):
        if output in op.overwrites:
            _require(how == loop.reads[op.overwrites[output]], "it writes other rows than it reads")
        else:
            _require(how is not None, "a carry starts from nothing")


def _verify_rows(whole: Var, rows: Rows, loop: Loop, in_turns: Sequence[Var]) -> None:
    """`in_turns` has the rows of a turn of each part. Only the very last turn may have fewer."""
    before, (length, *after) = whole.shape[: rows.axis], whole.shape[rows.axis :]
    _require(whole.is_ref or not whole.is_sharded(rows.axis), "it takes rows of a sharded axis")
    parts = [part for part in range(len(loop.parts)) if takes_part(rows, part)]
    turns, each = sum(len(loop.parts[part]) for part in parts), rows.outer * rows.step
    last = length - (turns - 1) * each
    may_be_short = len(parts) > 1 and len(loop.parts[-1]) == 1
    is_covered = last == each or (may_be_short and 0 < last < each)
    _require(is_covered, f"{turns} turns of {each} rows do not cover {length}")
    for part in parts:
        own, size = in_turns[part], last if part else each
        shape = (*before, *after) if rows.drops_axis else (*before, size, *after)
        _require((own.shape, own.dtype) == (shape, whole.dtype), f"a turn has {own.aval} of it")


def _is_as_traced(op: Op) -> bool:
    if op.equation is None or op.params is not op.equation.params:
        return False
    atoms = *op.equation.invars, *op.equation.outvars
    return [var.aval for var in (*op.inputs, *op.outputs)] == [atom.aval for atom in atoms]


def _result_types(op: Op) -> Sequence[Any]:
    inputs = tuple(var.aval for var in op.inputs)
    try:
        with contexts.entered(op.context, op.outputs):
            if op.equation is not None:
                types, _ = op.equation.primitive.abstract_eval(*inputs, **op.params)
                return types if op.equation.primitive.multiple_results else [types]
            outputs = tuple(var.aval for var in op.outputs)
            return _traced_types(op.function, inputs, outputs, jax.sharding.get_abstract_mesh())
    except NameError:  # A collective's axis is bound only while its `shard_map` is traced.
        return [var.aval for var in op.outputs]
    except (TypeError, ValueError) as error:
        raise InvalidProgramError(f"JAX refuses it: {error}") from error


@functools.lru_cache(maxsize=4096)
def _traced_types(function: Any, inputs: Sequence[Any], outputs: Sequence[Any], _: Any) -> Any:
    op = Op("own", [*map(Var, inputs)], [*map(Var, outputs)], function=function)
    return jax.make_jaxpr(functools.partial(run, op))(*inputs).out_avals


def _type_of(var: Var) -> tuple[Any, ...]:
    """Less whether it is weak."""
    is_array = hasattr(var.aval, "sharding") and not var.is_ref
    sharded = [axis for axis in range(len(var.shape)) if is_array and var.is_sharded(axis)]
    return var.shape, var.dtype, var.memory_space, sharded


def _require_alike(found: Sequence[Var], expected: Sequence[Var], what: str) -> None:
    _require(len(found) == len(expected), f"it has {len(found)} values for {what}")
    for own, other in zip(found, expected, strict=True):
        if own.aval is not other.aval and _type_of(own) != _type_of(other):
            raise InvalidProgramError(f"{own.aval} differs from {what}, {other.aval}")


def _require_known(variables: Sequence[Var], known: set[Var]) -> None:
    is_known = all(var in known or var.value is not None for var in variables)
    _require(is_known, "a value is read before it is made")


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise InvalidProgramError(problem)
