"""Telling when two operations can share one compiled program."""

import weakref
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from optx_safe._base.dtypes import is_traced
from optx_safe._ir.program import CUSTOM_RULES


class Fingerprints:
    """Equal fingerprints mean equal values. They say nothing of derivatives."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._seen: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._arrays: dict[int, Any] = {}  # Kept alive, so that no other can get the same `id`.

    def of(self, equation: JaxprEqn, names: dict[Any, int] | None = None) -> Hashable:
        """`names` numbers the variables of the jaxpr around it, and gets those of its outputs."""
        names = {} if names is None else names
        params = equation.params
        if equation.primitive.name in CUSTOM_RULES:
            params = {"call_jaxpr": params["call_jaxpr"]}
        settings = tuple((name, self._of_param(value)) for name, value in sorted(params.items()))
        atoms = tuple(self._of_atom(atom, names) for atom in (*equation.invars, *equation.outvars))
        return equation.primitive, settings, atoms, equation.ctx

    def _of_param(self, value: Any) -> Hashable:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            if value not in self._seen:
                number = self._numbers.setdefault(self._of_jaxpr(value), len(self._numbers))
                self._seen[value] = number
            return Jaxpr, self._seen[value]
        if isinstance(value, tuple | list):
            return tuple(map(self._of_param, value))
        return type(value), value

    def _of_jaxpr(self, closed: Any) -> Hashable:
        jaxpr, names = getattr(closed, "jaxpr", closed), {}
        constants = tuple(map(self.of_constant, getattr(closed, "consts", ())))
        inputs = tuple(self._of_atom(var, names) for var in (*jaxpr.constvars, *jaxpr.invars))
        equations = tuple(self.of(equation, names) for equation in jaxpr.eqns)
        return (
            constants,
            inputs,
            equations,
            tuple(self._of_atom(atom, names) for atom in jaxpr.outvars),
        )

    def _of_atom(self, atom: Any, names: dict[Any, int]) -> Hashable:
        if isinstance(atom, Literal):
            return atom.aval, self.of_constant(atom.val)
        return atom.aval, names.setdefault(atom, len(names))

    def of_constant(self, value: Any) -> Hashable:
        if isinstance(value, jax.Array | jax.Ref) or is_traced(value):
            return id(self._arrays.setdefault(id(value), value))
        return np.asarray(value).tobytes()
