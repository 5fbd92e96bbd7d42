"""An NNX model and the further arguments of its loss, as plain trees. Only this imports Flax."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from optx_safe._base.errors import message
from optx_safe._base.trees import Tree, TreeDef, path_name
from optx_safe._training.carried import Carrying
from optx_safe._training.micro_batches import checked_loss

_OUTPUTS = nnx.Intermediate, nnx.Perturbation


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Node:
    """In the place of a module among the arguments."""

    number: int


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Graph:
    definition: Any
    rest: TreeDef


class SplitModel:
    """Any module or stream among the further arguments goes with the model.

    Attributes:
        params: The state that the optimizer's `wrt` selects.
        inputs: All else that `loss` needs after the batch.
    """

    def __init__(
        self, who: str, model: Any, optimizer: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        if not (isinstance(model, nnx.Module) and isinstance(optimizer, nnx.Optimizer)):
            raise TypeError(
                f"{who}: the step takes an nnx.Module and an nnx.Optimizer, and got "
                f"{type(model).__name__} and {type(optimizer).__name__}.\n"
                "For parameters and an Optax state, use train_step."
            )
        self._nodes: list[Any] = [model]
        self._optimizer, is_trained = optimizer, nnx.filterlib.to_predicate(optimizer.wrt)

        def taken_out(leaf: Any) -> Any:
            if not _is_a_node(leaf):
                return leaf
            self._nodes.append(leaf)
            return _Node(len(self._nodes) - 1)

        further = jax.tree.map(taken_out, (args, kwargs), is_leaf=_is_a_node)
        definition, trained, self._rest = nnx.split(
            self._nodes, lambda path, x: path[0] == 0 and is_trained(path[1:], x), ...
        )
        self.params = trained.get(0, nnx.State({}))
        leaves, treedef = jax.tree.flatten(self._rest)
        self.inputs = leaves, Graph(definition, treedef), further

    @property
    def states(self) -> tuple[Tree, Tree]:
        """Of the model and of the optimizer, as `in_shardings` describes them."""
        return nnx.state(self._nodes[0]), nnx.state(self._optimizer)

    def annotations(self) -> dict[int, jax.P]:
        """By the `id` of each array whose variable says how it is sharded."""
        found, trees = {}, (self.params, self._rest, self._optimizer.opt_state)
        for variable in jax.tree.leaves(trees, is_leaf=_is_a_node):
            if isinstance(variable, nnx.Variable) and len(arrays := jax.tree.leaves(variable)) == 1:
                specs = jax.tree.leaves(nnx.get_partition_spec(variable))
                found |= {id(arrays[0]): spec for spec in specs if len(spec)}
        return found

    def update(self, params: Tree, state: Tree) -> None:
        nnx.update(self._nodes[0], params)
        nnx.update(self._optimizer.opt_state, nnx.state(state))

    def move_on(self, changed: Mapping[str, Any], skipped: jax.Array) -> None:
        """Counts the step. Of what the loss has `changed`, a skipped one keeps only the streams."""
        old, streams = _by_name(self._rest), _by_name(self._rest.filter(nnx.RngState))
        statistics = {name: (old[name], changed[name]) for name in changed if name not in streams}
        step = self._optimizer.step
        step[...], statistics = _counted(step[...], statistics, skipped)
        if changed:
            leaves = {**old, **changed, **statistics}.values()
            nnx.update(self._nodes, jax.tree.structure(self._rest).unflatten(leaves))


def loss(
    who: str, loss_fn: Callable[..., Any], has_aux: bool, params: Tree, batch: Tree, *inputs: Any
) -> tuple[jax.Array, Carrying]:
    leaves, graph, further = inputs
    state = nnx.merge_state(nnx.State({0: params}), graph.rest.unflatten(leaves))
    nodes = nnx.merge(graph.definition, state, copy=True)
    args, kwargs = jax.tree.map(
        lambda x: nodes[x.number] if isinstance(x, _Node) else x,
        further,
        is_leaf=lambda x: isinstance(x, _Node),
    )
    value, aux = checked_loss(who, loss_fn(nodes[0], batch, *args, **kwargs), has_aux)
    old, new = (_by_name(own.filter(nnx.Not(_OUTPUTS))) for own in (state, nnx.state(nodes)))
    if rows := [(name, "is added or removed") for name in sorted(old.keys() ^ new.keys())]:
        remedy = "Create each variable with the model, or return the value in `aux`."
        raise ValueError(message(f"{who}: the loss changes the model's structure", rows, remedy))
    return value, Carrying(aux, old, new)


@jax.jit
def _counted(
    steps: jax.Array, statistics: Mapping[str, tuple[jax.Array, jax.Array]], skipped: jax.Array
) -> tuple[jax.Array, dict[str, jax.Array]]:
    return steps + 1, {name: jnp.where(skipped, *both) for name, both in statistics.items()}


def _is_a_node(leaf: Any) -> bool:
    return isinstance(leaf, nnx.Pytree | nnx.Variable)


def _by_name(state: Tree) -> dict[str, Any]:
    """The first key is 0 for the model, and counts on for each module among the arguments."""
    names = ((path_name(path), leaf) for path, leaf in jax.tree.leaves_with_path(state))
    return {f"model{name[1:]}" if name.startswith("0/") else name: leaf for name, leaf in names}
