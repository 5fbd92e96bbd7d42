"""What a function computes from what, as one flat list of operations. Nothing is run."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, ParamSpec, TypeVar

import jax

from optx_safe._base.trees import Tree
from optx_safe._ir.program import Op, Program, Var

P = ParamSpec("P")
R = TypeVar("R")
# How far calls and conditionals are opened. A loop always stays one operation.
Depth = Literal["closed", "outline", "open"]
LOOPS = ("scan", "while")
_UNSEEN, _KERNEL = "optx_safe_unseen", "optx_safe_kernel_"
_LAYOUT = "sharded_like"  # It takes only a layout from its second argument.


class Node(NamedTuple):
    name: str
    inputs: Sequence[Var]
    outputs: Sequence[Var]


class Graph(NamedTuple):
    ops: Sequence[Node]
    outputs: Sequence[Var]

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


def kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Marks a function of one leaf's arrays, which an outline need not open. Jit the result."""
    function.__name__ = _KERNEL + function.__name__
    return function


def flattened(program: Program, depth: Depth) -> Graph:
    """An outline leaves our own kernels closed, which makes it far smaller."""
    if depth == "closed":
        return Graph(
            [Node(op.name, _read_by(op), op.outputs) for op in program.ops], program.outputs
        )
    ops: list[Node] = []

    def add(program: Program, arguments: Sequence[Var]) -> list[Var]:
        renamed = dict(zip(program.inputs, arguments, strict=True))
        for op in program.ops:
            inputs = [renamed.get(var, var) for var in _read_by(op)]
            renamed.update(zip(op.outputs, add_one(op, inputs), strict=True))
        return [renamed.get(var, var) for var in program.outputs]

    def add_one(op: Op, inputs: list[Var]) -> list[Var]:
        if op.name == "optimization_barrier" or (op.name == "integer_pow" and op.params["y"] == 1):
            return inputs
        label = str(op.params.get("name"))
        is_closed = label in (_UNSEEN, _LAYOUT) or (
            depth == "outline" and label.startswith(_KERNEL)
        )
        if op.bodies and op.name not in (*LOOPS, "cond") and not is_closed:
            return add(op.bodies[0], inputs)
        # One body may be called many times, so each call gets variables of its own.
        outputs = [Var(var.aval) for var in op.outputs]
        if op.name == "cond":
            results = [add(branch, inputs[1:]) for branch in op.bodies]
            for output, *options in zip(outputs, *results, strict=True):
                ops.append(Node("select_n", [inputs[0], *options], [output]))
        elif label != _UNSEEN:
            ops.append(Node(op.name, inputs, outputs))
        return outputs

    return Graph(ops, add(program, program.inputs))


def _read_by(op: Op) -> Sequence[Var]:
    return op.inputs[:1] if op.params.get("name") == _LAYOUT else op.inputs
