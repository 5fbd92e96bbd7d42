"""One call of an optimizer's `update`, traced so that it can be read. It holds for any gradient."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from optx_safe._base.trees import Tree, flatten, split_arrays
from optx_safe._ir.outline import Depth, outline
from optx_safe._ir.program import Program, Var
from optx_safe._ir.tracing import trace

ByLeaf = dict[int, Var]  # By the index of a leaf of the parameters, where there is one for it.


class Dataflow(NamedTuple):
    graph: Program
    grads: ByLeaf
    weights: ByLeaf
    updates: ByLeaf
    old: list[Var]  # The leaves of the state.
    new: list[Var]


class TracedUpdate:
    """The arrays may be abstract."""

    def __init__(
        self,
        update: Callable[..., tuple[Tree, Tree]],
        grads: Tree,
        state: Tree,
        params: Tree,
        keywords: Mapping[str, Any],
    ) -> None:
        arrays, rebuild = split_arrays(dict(keywords))

        def call(grads: Tree, state: Tree, params: Tree, arrays: list[Any]) -> Tree:
            return update(grads, state, params, **rebuild(arrays))

        arguments = grads, state, params, arrays
        self.program: Program
        self.program, result = trace(call, *arguments)
        self._result_def = jax.tree.structure(result)
        variables = jax.tree.structure(arguments).unflatten(self.program.inputs)
        self.grads, self.state, self.params, _ = variables  # As trees of variables.

    def dataflow(self, depth: Depth) -> Dataflow:
        graph = outline(self.program, depth)
        updates, new = self._result_def.unflatten(graph.outputs)
        return Dataflow(
            graph,
            grads=_by_leaf(self.grads),
            weights=_by_leaf(self.params),
            updates=_by_leaf(updates),
            old=jax.tree.leaves(self.state),
            new=jax.tree.leaves(new),
        )


def _by_leaf(tree: Tree) -> ByLeaf:
    return {i: var for i, var in enumerate(flatten(tree)[0]) if var is not None}
