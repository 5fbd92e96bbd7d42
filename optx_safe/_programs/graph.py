"""What a function computes from what, as one flat list of operations. Nothing is run."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax

from optx_safe._base.trees import Tree
from optx_safe._programs.program import Op, Program, Var, trace

LOOPS = ("scan", "while")
_UNSEEN = "optx_safe_unseen"


class Node(NamedTuple):
    name: str
    inputs: Sequence[Var]
    outputs: Sequence[Var]


class Graph(NamedTuple):
    ops: Sequence[Node]
    arguments: Tree  # The function's own, with a `Var` for each leaf.
    result: Tree

    def reached(self, sources: Tree, through: Callable[[Node], bool] = lambda _: True) -> set[Var]:
        """The leaves of `sources`, and all that is computed from them `through` such operations."""
        reached = set(jax.tree.leaves(sources))
        for op in self.ops:
            if not reached.isdisjoint(op.inputs) and through(op):
                reached.update(op.outputs)
        return reached

    def sources(self, results: Tree) -> set[Var]:
        """The leaves of `results`, and all that they are computed from."""
        needed = set(jax.tree.leaves(results))
        for op in reversed(self.ops):
            if not needed.isdisjoint(op.outputs):
                needed.update(op.inputs)
        return needed

    def labels(
        self, sources: Iterable[tuple[Var, Any]], through: Callable[[Node], bool] = lambda _: True
    ) -> dict[Var, frozenset[Any]]:
        """For each variable, the labels of the sources that it is computed from."""
        found = {var: frozenset([label]) for var, label in sources}
        for op in self.ops:
            reaching = [found[var] for var in op.inputs if var in found]
            if reaching and through(op):
                found.update(dict.fromkeys(op.outputs, reaching[0].union(*reaching[1:])))
        return found


def unseen(function: Callable[..., Any]) -> Callable[..., Any]:
    """Jits `function`, and leaves it out of every graph. It is for our own norms over a tree."""
    function.__name__ = _UNSEEN
    return jax.jit(function)


@dataclasses.dataclass(eq=False)
class Trace:
    """A program, with its arguments and its result as trees of variables."""

    program: Program
    arguments: Tree
    result: Tree

    @classmethod
    def of(cls, function: Callable[..., Tree], *arguments: Tree) -> "Trace":
        program, result = trace(function, *arguments)
        return cls(program, jax.tree.structure(arguments).unflatten(program.inputs), result)

    @functools.cached_property
    def graph(self) -> Graph:
        """Calls and conditionals are opened. A loop stays one operation."""
        ops: list[Node] = []
        outputs = _add_opened(ops, self.program, self.program.inputs)
        return Graph(ops, self.arguments, jax.tree.structure(self.result).unflatten(outputs))

    @property
    def shallow_graph(self) -> Graph:
        """Each call and conditional stays one operation."""
        ops = [Node(op.name, _read_by(op), op.outputs) for op in self.program.ops]
        return Graph(ops, self.arguments, self.result)


def _read_by(op: Op) -> Sequence[Var]:
    takes_only_a_layout = op.params.get("name") == "sharded_like"
    return op.inputs[:1] if takes_only_a_layout else op.inputs


def _add_opened(ops: list[Node], program: Program, arguments: Sequence[Var]) -> list[Var]:
    renamed = dict(zip(program.inputs, arguments, strict=True))
    for op in program.ops:
        inputs = [renamed.get(var, var) for var in _read_by(op)]
        # One body may be called many times, so each call gets variables of its own.
        outputs = [Var(var.aval) for var in op.outputs]
        if op.params.get("name") == _UNSEEN:
            pass
        elif op.name == "optimization_barrier" or (op.name, op.params.get("y")) == (
            "integer_pow",
            1,
        ):
            outputs = inputs
        elif op.name == "cond":
            results = [_add_opened(ops, branch, inputs[1:]) for branch in op.bodies]
            for output, *options in zip(outputs, *results, strict=True):
                ops.append(Node("select_n", [inputs[0], *options], [output]))
        elif op.bodies and op.name not in LOOPS and len(inputs) == len(op.inputs):
            outputs = _add_opened(ops, op.bodies[0], inputs)
        else:
            ops.append(Node(op.name, inputs, outputs))
        renamed.update(zip(op.outputs, outputs, strict=True))
    return [renamed.get(var, var) for var in program.outputs]
