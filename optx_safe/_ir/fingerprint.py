"""Telling when two operations or programs are the same, so that they are compiled once."""

import weakref
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from optx_safe._base.dtypes import is_traced
from optx_safe._ir.program import Op, Program, Var


class Fingerprints:
    """Equal fingerprints mean equal values. They say nothing of derivatives.

    With `tells_scopes_apart`, they also mean equal names in a profile.
    """

    def __init__(self, tells_scopes_apart: bool = False) -> None:
        self._tells_scopes_apart = tells_scopes_apart
        self._numbers: dict[Hashable, int] = {}
        self._seen: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._programs: dict[int, Program] = {}
        # What is known by its `id` is kept alive, so that nothing else can get the same one.
        self._arrays: dict[int, Any] = {}
        self._params: dict[int, tuple[Mapping[str, Any], int]] = {}

    @property
    def arrays(self) -> Collection[Any]:
        """The JAX arrays that it has met as constants."""
        return self._arrays.values()

    def shared(self, program: Program) -> Program:
        """The first program that it was shown which equals this one."""
        return self._programs.setdefault(self._of_program(program), program)

    def of_op(self, op: Op) -> Hashable:
        """Of what it does to its inputs, whichever they are."""
        if op.params and id(op.params) not in self._params:
            self._params[id(op.params)] = op.params, self._number(self._of_params(op.params))
        params = self._params[id(op.params)][1] if op.params else None
        types = tuple(var.aval for var in op.outputs)
        scope = op.scope if self._tells_scopes_apart else None
        if op.equation is not None:
            return op.equation.primitive, params, types, scope, op.equation.ctx
        bodies = tuple(map(self._of_program, op.bodies))
        return op.name, params, types, scope, op.function, bodies, op.loop, *op.overwrites.items()

    def of_operand(self, var: Var) -> Hashable:
        return var if var.value is None else (var.aval, self._of_constant(var.value))

    def of_call(self, equation: JaxprEqn) -> Hashable:
        """Of an equation, for which even a literal is an argument."""
        types = tuple(atom.aval for atom in equation.invars)
        return equation.primitive, self._of_params(equation.params), types, equation.ctx

    def _of_program(self, program: Program) -> int:
        if program not in self._seen:
            names: dict[Var, Hashable] = {var: i for i, var in enumerate(program.inputs)}
            parts: list[Hashable] = [tuple(var.aval for var in program.inputs)]
            for position, op in enumerate(program.ops):
                operands = [names[x] if x in names else self.of_operand(x) for x in op.inputs]
                parts.append((self.of_op(op), *operands))
                for i, var in enumerate(op.outputs):
                    names[var] = position, i
            parts += [names[x] if x in names else self.of_operand(x) for x in program.outputs]
            self._seen[program] = self._number(tuple(parts))
        return self._seen[program]

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _of_params(self, params: Mapping[str, Any]) -> Hashable:
        if "call_jaxpr" in params:  # The other parameters of a custom rule are for its derivative.
            return self._of_param(params["call_jaxpr"])
        return tuple((name, self._of_param(value)) for name, value in sorted(params.items()))

    def _of_param(self, value: Any) -> Hashable:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            if value not in self._seen:
                self._seen[value] = self._number(self._of_jaxpr(value))
            return Jaxpr, self._seen[value]
        if isinstance(value, tuple | list):
            return tuple(map(self._of_param, value))
        is_nan = isinstance(value, float) and np.isnan(value)  # As a `gather` fills with.
        return type(value), "nan" if is_nan else value

    def _of_jaxpr(self, closed: Any) -> Hashable:
        jaxpr, names = getattr(closed, "jaxpr", closed), {}

        def atoms(*atoms: Any) -> Hashable:
            return tuple(self._of_atom(atom, names) for atom in atoms)

        parts = [*map(self._of_constant, getattr(closed, "consts", ()))]
        parts.append(atoms(*jaxpr.constvars, *jaxpr.invars))
        for equation in jaxpr.eqns:
            parts.append((equation.primitive, self._of_params(equation.params), equation.ctx))
            parts.append(atoms(*equation.invars, *equation.outvars))
        return *parts, atoms(*jaxpr.outvars)

    def _of_atom(self, atom: Any, names: dict[Any, int]) -> Hashable:
        if isinstance(atom, Literal):
            return atom.aval, self._of_constant(atom.val)
        return atom.aval, names.setdefault(atom, len(names))

    def _of_constant(self, value: Any) -> Hashable:
        if isinstance(value, jax.Array | jax.Ref) or is_traced(value):
            return id(self._arrays.setdefault(id(value), value))
        return np.asarray(value).tobytes()
