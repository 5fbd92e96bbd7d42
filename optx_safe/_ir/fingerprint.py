"""Telling when two operations or programs are the same, so that they are compiled once."""

import weakref
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr

from optx_safe._base.dtypes import is_traced
from optx_safe._ir.program import Op, Program, Var
from optx_safe._ir.rules import body_params, rule_of
from optx_safe._ir.tracing import shallow_program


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
        """Of what it does to inputs of its types, whichever they are."""
        types = tuple(var.aval for var in (*op.inputs, *op.outputs))
        scope = op.scope if self._tells_scopes_apart else None
        common = op.name, self._of_params(op), types, scope, op.context
        if op.equation is not None:  # Its parameters have its bodies.
            return op.equation.primitive, *common
        bodies = tuple(map(self._of_program, op.bodies))
        return op.function, *common, bodies, op.loop, op.task, *op.overwrites.items()

    def of_operand(self, var: Var) -> Hashable:
        return var if var.value is None else (var.aval, self._of_constant(var.value))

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

    def _of_params(self, op: Op) -> int | None:
        if not op.params:
            return None
        if id(op.params) not in self._params:
            # The other parameters of a custom rule are for its derivative.
            names = body_params(op) if rule_of(op).control == "custom" else sorted(op.params)
            found = tuple((name, self._of_param(op.params[name])) for name in names)
            self._params[id(op.params)] = op.params, self._number(found)
        return self._params[id(op.params)][1]

    def _of_param(self, value: Any) -> Hashable:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            if value not in self._seen:
                self._seen[value] = self._of_program(shallow_program(value))
            return Jaxpr, self._seen[value]
        if isinstance(value, tuple | list):
            return tuple(map(self._of_param, value))
        if isinstance(value, float | np.floating):  # NaN differs from itself, and -0 equals 0.
            return type(value), repr(value)
        return type(value), value

    def _of_constant(self, value: Any) -> Hashable:
        if isinstance(value, jax.Array | jax.Ref) or is_traced(value):
            return id(self._arrays.setdefault(id(value), value))
        return np.asarray(value).tobytes()
