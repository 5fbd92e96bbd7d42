"""Writing new programs."""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx_safe._base.dtypes import Dtype, widened
from optx_safe._base.trees import Tree, TreeDef
from optx_safe._ir import contexts
from optx_safe._ir.program import Op, Program, Task, Var
from optx_safe._ir.tracing import trace
from optx_safe._ir.zeros import zeros_of


class Builder:
    """A list of operations that grows."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self._context: Any = None
        self._traces: dict[Hashable, tuple[Program, TreeDef]] = {}

    def add(self, op: Op) -> Sequence[Var]:
        if op.context is None and self._context is not None:
            op = op.replace(context=self._context)
        self.ops.append(op)
        return op.outputs

    @contextlib.contextmanager
    def in_place_of(self, op: Op) -> Iterator[None]:
        """What is added meanwhile gets the context of `op`."""
        before, self._context = self._context, op.context
        try:
            yield
        finally:
            self._context = before

    def apply(self, function: Callable[..., Tree], *arguments: Tree) -> Tree:
        """Adds the operations of a JAX function, for trees of variables."""
        variables, tree = jax.tree.flatten(arguments)
        key = function, tree, self._context, *(var.aval for var in variables)
        if key not in self._traces:  # Like leaves are traced once.
            with contexts.entered(self._context, variables):
                program, result = trace(function, *arguments)
            self._traces[key] = program, jax.tree.structure(result)
        program, results = self._traces[key]
        return results.unflatten(self.inline(program, variables))

    def inline(self, program: Program, arguments: Sequence[Var]) -> list[Var]:
        """Adds a copy of `program`, with variables of its own."""
        names = dict(zip(program.inputs, arguments, strict=True))
        for op in program.ops:
            outputs = [var.fresh() for var in op.outputs]
            self.add(op.replace(inputs=renamed(op.inputs, names), outputs=outputs))
            names.update(zip(op.outputs, outputs, strict=True))
        return renamed(program.outputs, names)

    def call(self, program: Program, arguments: Sequence[Var]) -> Sequence[Var]:
        outputs = [var.fresh() for var in program.outputs]
        return self.add(Op("call", arguments, outputs, bodies=[program]))

    def zeros(self, like: Var) -> Var:
        return self.add(Op("zeros", [], [like.fresh()], function=_zeros))[0]

    def cast(self, var: Var, dtype: Dtype) -> Var:
        return var if var.dtype == dtype else self.add(conversion(var, var.with_dtype(dtype)))[0]

    def wide_sum(self, left: Var, right: Var) -> Var:
        """In at least float32."""
        dtype = jnp.promote_types(widened(left.dtype), widened(right.dtype))
        left, right = self.cast(left, dtype), self.cast(right, dtype)
        return self.add(Op("add_any", [left, right], [left.fresh()], function=_added))[0]


def task_op(
    task: Task,
    body: Program,
    inputs: Sequence[Var],
    outputs: Sequence[Var],
    overwrites: Mapping[int, int] | None = None,
) -> Op:
    return Op("task", inputs, outputs, bodies=[body], task=task, overwrites=overwrites or {})


def copy(source: Var, result: Var) -> Op:
    return Op("copy", [source], [result], function=_copied)


def conversion(source: Var, result: Var) -> Op:
    return Op("convert_element_type", [source], [result], function=_converted)


def reshaping(source: Var, result: Var) -> Op:
    return Op("reshape", [source], [result], function=_reshaped)


def constant(value: np.ndarray) -> Var:
    return Var(jax.typeof(value), value)


def literal(value: np.ndarray) -> Var:
    return Var(jax.typeof(value), value, is_literal=True)


def renamed(variables: Iterable[Var], names: Mapping[Var, Var]) -> list[Var]:
    return [names.get(var, var) for var in variables]


def with_inputs_renamed(ops: Iterable[Op], names: Mapping[Var, Var]) -> list[Op]:
    return [op.replace(inputs=renamed(op.inputs, names)) for op in ops]


def is_zeros(var: Var, program: Program) -> bool:
    """Whether it is a zero that is only broadcast, cast and chosen."""
    maker = program.makers.get(var)
    if maker is None:
        return var.is_literal and not np.any(var.value)
    if maker.name in ("broadcast_in_dim", "convert_element_type", "pvary"):
        return is_zeros(maker.inputs[0], program)
    if maker.name == "select_n":
        return all(is_zeros(option, program) for option in maker.inputs[1:])
    if maker.name == "cond":
        position = maker.outputs.index(var)
        return all(is_zeros(body.outputs[position], body) for body in maker.bodies)
    return maker.name == "zeros"


def _zeros(op: Op) -> list[jax.Array]:
    return [zeros_of(op.outputs[0].aval)]


def _copied(_: Op, array: Any) -> list[jax.Array]:
    return [jnp.asarray(array)]


def _converted(op: Op, array: Any) -> list[jax.Array]:
    return [lax.convert_element_type(array, op.outputs[0].dtype)]


def _reshaped(op: Op, array: Any) -> list[jax.Array]:
    return [jnp.reshape(array, op.outputs[0].shape)]


def _added(_: Op, left: Any, right: Any) -> list[jax.Array]:
    return [lax.add(left, right)]
