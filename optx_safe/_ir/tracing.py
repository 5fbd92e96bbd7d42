"""From a Python function to a program."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from optx_safe._base.trees import Tree
from optx_safe._ir.program import SCANNED, Loop, Op, Program, Var
from optx_safe._ir.rules import rule_of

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


def with_its_bodies(op: Op) -> Op:
    """For an operation of a shallow program."""
    return op.replace(bodies=[_from_jaxpr(body, {}) for body in _bodies(op)])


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
        op.scope = equation.source_info.name_stack
        if not is_shallow:
            op.bodies = [_from_jaxpr(body, converted) for body in _bodies(op)]
            if rule_of(op).control == "loop":
                _describe_scan(op)
        ops.append(op)
    program = Program([*map(var, jaxpr.invars)], ops, [*map(var, jaxpr.outvars)])
    converted[id(closed)] = program
    return program


def _bodies(op: Op) -> Sequence[Any]:
    bodies = op.params.get(rule_of(op).bodies or "", ())
    return bodies if isinstance(bodies, tuple) else [bodies]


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
