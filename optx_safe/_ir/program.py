"""A jaxpr in a form that is easy to rearrange, and the same on every supported JAX."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal
from jax.ref import AbstractRef

from optx_safe._base.trees import Shape, Tree

# Operations that run their one body once, on their own inputs.
CALLS = ("jit", "closed_call", "remat2")
CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")
_ALWAYS_FALSE = "optx_safe_always_false"


@dataclasses.dataclass(eq=False)
class Var:
    aval: Any  # JAX's type for it.
    value: Any = None  # Of a literal, or of an array that the function closed over.
    is_literal: bool = False
    _serial: int = dataclasses.field(default_factory=itertools.count().__next__, init=False)

    def __lt__(self, other: "Var") -> bool:
        """JAX sorts the keys of a dict."""
        return self._serial < other._serial

    @property
    def literal(self) -> Any:
        return self.value if self.is_literal else None

    @property
    def shape(self) -> Shape:
        return getattr(self.aval, "shape", ())

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> Any:
        return getattr(self.aval, "dtype", None)

    @property
    def nbytes(self) -> int:
        return self.size * getattr(self.dtype, "itemsize", 0)

    @property
    def is_ref(self) -> bool:
        return isinstance(self.aval, AbstractRef)


@dataclasses.dataclass(eq=False)
class Op:
    name: str
    inputs: Sequence[Var]
    outputs: Sequence[Var]
    run: Callable[..., Sequence[Any]]
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    bodies: Sequence["Program"] = ()  # Of a call, a loop or a conditional.
    equation: JaxprEqn | None = None
    # A cache for `flow.dependencies`.
    dependencies: dict[bool, Any] = dataclasses.field(default_factory=dict, init=False)

    @property
    def touches_a_ref(self) -> bool:
        return any(var.is_ref for var in (*self.inputs, *self.outputs))

    @property
    def has_effects(self) -> bool:
        """Whether it does more than compute its outputs, as a print does."""
        only_acts = not self.outputs and bool(self.equation and self.equation.effects)
        own = only_acts or self.touches_a_ref or self.name == "io_callback"
        return own or any(body.has_effects for body in self.bodies)

    @property
    def first_operand(self) -> int:
        """The position of the first input that the bodies get."""
        return {"cond": 1, "while": self.params.get("cond_nconsts", 0)}.get(self.name, 0)


@dataclasses.dataclass(eq=False)
class Program:
    inputs: Sequence[Var]
    ops: Sequence[Op]
    outputs: Sequence[Var]
    # What analyses have found. One body often serves hundreds of calls.
    findings: dict[Any, Any] = dataclasses.field(default_factory=dict)

    def __call__(self, *arguments: Any) -> list[Any]:
        values = dict(zip(self.inputs, arguments, strict=True))
        run(self.ops, values)
        return read(self.outputs, values)

    @functools.cached_property
    def has_effects(self) -> bool:
        return any(op.has_effects for op in self.ops)

    @functools.cached_property
    def makers(self) -> dict[Var, int]:
        """For each variable that is computed, the position of its operation."""
        return {var: i for i, op in enumerate(self.ops) for var in op.outputs}

    @functools.cached_property
    def positions(self) -> dict[Var, int]:
        """Of the inputs."""
        return {var: i for i, var in enumerate(self.inputs)}

    @functools.cached_property
    def constants(self) -> list[Var]:
        """The arrays that it closed over."""
        read = (*free_variables(self.ops), *self.outputs)
        return [var for var in dict.fromkeys(read) if var.value is not None and not var.is_literal]


def read(variables: Iterable[Var], values: Mapping[Var, Any]) -> list[Any]:
    return [values.get(var, var.value) for var in variables]


def run(ops: Iterable[Op], values: dict[Var, Any]) -> None:
    """Adds the results of `ops` to `values`."""
    for op in ops:
        values.update(zip(op.outputs, op.run(*read(op.inputs, values)), strict=True))


def free_variables(ops: Sequence[Op]) -> list[Var]:
    """What `ops` read and do not compute, in the order of first use. Literals are left out."""
    made = {var for op in ops for var in op.outputs}
    used = dict.fromkeys(var for op in ops for var in op.inputs)
    return [var for var in used if var not in made and not var.is_literal]


def always_false(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Jits a flag that only makes the compiler wait. A program reads it as the constant it is."""
    function.__name__ = _ALWAYS_FALSE
    return jax.jit(function)


def trace(
    function: Callable[..., Tree], *arguments: Tree, is_shallow: bool = False
) -> tuple[Program, Tree]:
    """The program, and the result with a `Var` for each leaf. A shallow one has no `bodies`."""
    jaxpr, result = jax.make_jaxpr(function, return_shape=True)(*arguments)
    program = _from_jaxpr(jaxpr, {}, is_shallow)
    return program, jax.tree.structure(result).unflatten(program.outputs)


def bind(equation: JaxprEqn, *arguments: Any, **changed_params: Any) -> Sequence[Any]:
    """Applies the primitive of `equation` as `jax.core.eval_jaxpr` would."""
    primitive, source = equation.primitive, equation.source_info
    params: Any = primitive.get_bind_params(equation.params | changed_params)
    bodies, params = params if isinstance(params, tuple) else ((), params)  # A pair in JAX 0.7.
    names = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=names), equation.ctx.manager:
        result = primitive.bind(*bodies, *arguments, **params)
    return result if primitive.multiple_results else [result]


def scan_counts(scan: Op) -> tuple[int, int]:
    """The numbers of constants and of carries. All other inputs and outputs have one axis more."""
    (body,) = scan.bodies

    def unstacked(outside: Sequence[Var], inside: Sequence[Var]) -> int:
        return sum(len(a.shape) == len(b.shape) for a, b in zip(outside, inside, strict=True))

    carries = unstacked(scan.outputs, body.outputs)
    return unstacked(scan.inputs, body.inputs) - carries, carries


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
        bodies = [] if is_shallow else [_from_jaxpr(body, converted) for body in _bodies(equation)]
        inputs, outputs = [*map(var, equation.invars)], [*map(var, equation.outvars)]
        apply = functools.partial(bind, equation)
        name = equation.primitive.name
        if equation.params.get("name") == _ALWAYS_FALSE:
            ops.append(Op("false", [], outputs, lambda: [np.False_]))
        else:
            ops.append(Op(name, inputs, outputs, apply, equation.params, bodies, equation))
    program = Program([*map(var, jaxpr.invars)], ops, [*map(var, jaxpr.outvars)])
    converted[id(closed)] = program
    return program


def _bodies(equation: JaxprEqn) -> Sequence[Any]:
    name, params = equation.primitive.name, equation.params
    if name == "cond":
        return params["branches"]
    if name == "while":
        return [params["body_jaxpr"]]
    if name in (*CALLS, *CUSTOM_RULES, "scan", "shard_map"):
        return [params["jaxpr"] if "jaxpr" in params else params["call_jaxpr"]]
    return []
