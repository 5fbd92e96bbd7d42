"""From a Python function to a program."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from optx_safe._base.trees import Tree
from optx_safe._ir.program import SCANNED, Loop, Op, Program, Var
from optx_safe._ir.rules import body_params, rule_of

_ALWAYS_FALSE = "optx_safe_always_false"


def trace(
    function: Callable[..., Tree], *arguments: Tree, is_shallow: bool = False
) -> tuple[Program, Tree]:
    """The program, and the result with a `Var` for each leaf. A shallow one has no `bodies`.

    An argument may be a `Var`, which stands for its type.
    """
    types = jax.tree.map(lambda leaf: leaf.aval if isinstance(leaf, Var) else leaf, arguments)
    jaxpr, result = jax.make_jaxpr(function, return_shape=True)(*types)
    program = _from_jaxpr(jaxpr, {}, is_shallow)
    return program, jax.tree.structure(result).unflatten(program.outputs)


def shallow_program(jaxpr: Any) -> Program:
    return _from_jaxpr(jaxpr, {}, is_shallow=True)


def with_its_bodies(op: Op) -> Op:
    """For an operation of a shallow program."""
    op = op.replace()
    _add_bodies(op, {})
    return op


def always_false(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Jits a flag that only makes the compiler wait. A program reads it as the constant it is."""
    function.__name__ = _ALWAYS_FALSE
    return jax.jit(function)


def _false(_: Op) -> list[np.bool_]:
    return [np.False_]


def _from_jaxpr(closed: Any, converted: dict[int, Program], is_shallow: bool = False) -> Program:
    if id(closed) in converted:
        return converted[id(closed)]
    jaxpr, known = getattr(closed, "jaxpr", closed), {}
    for variable, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
        known[variable] = Var(variable.aval, value)

    def var(atom: Any) -> Var:
        if isinstance(atom, Literal):
            return Var(atom.aval, atom.val, is_literal=True)
        if atom not in known:
            known[atom] = Var(atom.aval)
        return known[atom]

    ops = []
    for equation in jaxpr.eqns:
        inputs, outputs = [*map(var, equation.invars)], [*map(var, equation.outvars)]
        if equation.params.get("name") == _ALWAYS_FALSE:
            ops.append(Op("false", [], outputs, function=_false))
            continue
        op = Op(equation.primitive.name, inputs, outputs, equation.params, equation=equation)
        op.scope, op.context = equation.source_info.name_stack, equation.ctx
        if not is_shallow:
            _add_bodies(op, converted)
        ops.append(op)
    program = Program([*map(var, jaxpr.invars)], ops, [*map(var, jaxpr.outvars)])
    converted[id(closed)] = program
    return program


def _add_bodies(op: Op, converted: dict[int, Program]) -> None:
    jaxprs = jax.tree.leaves([op.params[name] for name in body_params(op)])
    op.bodies = [_from_jaxpr(jaxpr, converted) for jaxpr in jaxprs]
    if rule_of(op).control == "loop":
        _describe_scan(op)
    elif rule_of(op).control == "while":
        _describe_while(op)


def _describe_scan(op: Op) -> None:
    """Ranks tell what is scanned over. The parameters that say so differ between releases."""
    (body,) = op.bodies

    def rows(outside: Sequence[Var], inside: Sequence[Var]) -> tuple[Any, ...]:
        pairs = zip(outside, inside, strict=True)
        return tuple(SCANNED if len(a.shape) > len(b.shape) else None for a, b in pairs)

    reads, writes = rows(op.inputs, body.inputs), rows(op.outputs, body.outputs)
    carries = writes.count(None)
    constants = reads.count(None) - carries
    op.loop = Loop(op.params["length"], reads, writes, op.params["reverse"], op.params["unroll"])
    op.overwrites = {i: constants + i for i in range(carries)}


def _describe_while(op: Op) -> None:
    """Gives the test and the body all the inputs, as the branches of a conditional have them."""
    test, body = op.bodies
    of_the_test, constants = op.params["cond_nconsts"], len(op.inputs) - len(op.outputs)
    unread = [var.fresh() for var in op.inputs[:constants]]
    inputs = [*test.inputs[:of_the_test], *unread[of_the_test:], *test.inputs[of_the_test:]]
    op.bodies = [
        Program(inputs, test.ops, test.outputs),
        Program([*unread[:of_the_test], *body.inputs], body.ops, body.outputs),
    ]
    op.overwrites = {i: constants + i for i in range(len(op.outputs))}
