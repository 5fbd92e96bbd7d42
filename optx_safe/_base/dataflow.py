"""What a function computes from what, read from its jaxpr. Nothing is run."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Literal

from optx_safe._base.trees import Tree

_UNSEEN = "optx_safe_unseen"
_LOOPS = ("scan", "while")


@dataclasses.dataclass(eq=False)
class Value:
    size: Any
    literal: Any = None


class Op(NamedTuple):
    name: str
    inputs: Sequence[Value]
    outputs: Sequence[Value]


class Graph(NamedTuple):
    ops: Sequence[Op]
    arguments: Tree  # The function's own, with a `Value` for each leaf.
    result: Tree

    def reached(self, sources: Tree, through: Callable[[Op], bool] = lambda _: True) -> set[Value]:
        """The leaves of `sources`, and all that is computed from them `through` such operations."""
        reached = set(jax.tree.leaves(sources))
        for op in self.ops:
            if not reached.isdisjoint(op.inputs) and through(op):
                reached.update(op.outputs)
        return reached

    def sources(self, results: Tree) -> set[Value]:
        """The leaves of `results`, and all that they are computed from."""
        needed = set(jax.tree.leaves(results))
        for op in reversed(self.ops):
            if not needed.isdisjoint(op.outputs):
                needed.update(op.inputs)
        return needed

    def labels(
        self, sources: Iterable[tuple[Value, Any]], through: Callable[[Op], bool] = lambda _: True
    ) -> dict[Value, frozenset[Any]]:
        """For each value, the labels of the sources that it is computed from."""
        found = {value: frozenset([label]) for value, label in sources}
        for op in self.ops:
            if (sets := [found[value] for value in op.inputs if value in found]) and through(op):
                found.update(dict.fromkeys(op.outputs, sets[0].union(*sets[1:])))
        return found


def unseen(function: Callable[..., Any]) -> Callable[..., Any]:
    """Leaves `function` out of every graph. It is for our own bookkeeping across leaves."""
    return jax.named_scope(_UNSEEN)(function)


class Trace:
    def __init__(self, function: Callable[..., Tree], *arguments: Tree) -> None:
        closed, result = jax.make_jaxpr(function, return_shape=True)(*arguments)
        self._jaxpr = closed.jaxpr
        self._treedefs = jax.tree.structure(arguments), jax.tree.structure(result)

    def graph(self, inline: bool = True) -> Graph:
        """A loop is one operation. Unless `inline`, so is each inner `jit` and conditional."""
        ops: list[Op] = []
        inputs = [*map(_new_value, self._jaxpr.invars)]
        outputs = _add_ops(ops, self._jaxpr, inputs, inline)
        return Graph(ops, self._treedefs[0].unflatten(inputs), self._treedefs[1].unflatten(outputs))


def _new_value(variable: Any) -> Value:
    size = math.prod(getattr(variable.aval, "shape", ()))
    return Value(size, variable.val if isinstance(variable, Literal) else None)


def _add_ops(ops: list[Op], jaxpr: Any, arguments: Sequence[Value], inline: bool) -> list[Value]:
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    known = dict(zip(map(id, jaxpr.invars), arguments, strict=True))

    def value(variable: Any) -> Value:
        if id(variable) not in known:
            known[id(variable)] = _new_value(variable)
        return known[id(variable)]

    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        inputs, outputs = [*map(value, equation.invars)], [*map(_new_value, equation.outvars)]
        body = params.get("jaxpr", params.get("call_jaxpr"))
        if params.get("name") == "sharded_like":  # It takes only a layout from the weight.
            ops.append(Op(name, inputs[:1], outputs))
        elif not inline:
            ops.append(Op(name, inputs, outputs))
        elif _UNSEEN in str(equation.source_info.name_stack):
            pass
        elif name == "optimization_barrier" or (name == "integer_pow" and params["y"] == 1):
            outputs = inputs
        elif name == "cond":
            results = [_add_ops(ops, branch, inputs[1:], inline) for branch in params["branches"]]
            for output, *options in zip(outputs, *results, strict=True):
                ops.append(Op("select_n", [inputs[0], *options], [output]))
        elif body is not None and name not in (*_LOOPS, "reduce", "pallas_call"):
            outputs = _add_ops(ops, body, inputs, inline)
        else:
            ops.append(Op(name, inputs, outputs))
        known.update(zip(map(id, equation.outvars), outputs, strict=True))
    return [*map(value, jaxpr.outvars)]
