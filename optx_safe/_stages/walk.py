"""The one walker. Whatever reads a state is a fold over the nodes that it finds."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import optax

from optx_safe._base.boxes import unboxed
from optx_safe._base.trees import Tree
from optx_safe._stages import optax_stages
from optx_safe._stages.stage import Stage

_GROUP = Stage("masked", inner="inner_state")
_GROUPS = jax.tree_util.GetAttrKey("inner_states")


class Node(NamedTuple):
    state: Any
    stage: Stage

    @property
    def is_group(self) -> bool:
        """Whether this is one group of a partition, which runs beside the others."""
        return self.stage is _GROUP

    @property
    def sums(self) -> Tree:
        return getattr(self.state, self.stage.window.sums) if self.stage.window else ()

    @property
    def residuals(self) -> Tree:
        return getattr(self.state, self.stage.rounding.residuals) if self.stage.rounding else ()

    @property
    def inner(self) -> Tree:
        return getattr(self.state, self.stage.inner) if self.stage.inner else ()


def node_of(state: Any) -> Node | None:
    """One of our states, or that of one of Optax's wrappers, with its description."""
    if not isinstance(state, tuple):
        return None
    if isinstance(state, optax.MaskedState):
        return Node(state, _GROUP)
    describe = getattr(type(state), "stage", None)
    stage = describe(state) if callable(describe) else optax_stages.describe(state)
    return Node(state, stage) if isinstance(stage, Stage) else None


def is_node(state: Any) -> bool:
    return node_of(state) is not None


def outermost(state: Tree) -> list[Node]:
    """The nodes that no other node encloses, in the order in which they run."""
    return [node for part in jax.tree.leaves(state, is_leaf=is_node) if (node := node_of(part))]


def labels(state: Tree) -> list[Any]:
    """For each outermost node, its label if it is a group of a partition, and otherwise `None`."""
    parts = jax.tree.leaves_with_path(state, is_leaf=is_node)
    return [
        path[-1].key if path[-2:-1] == (_GROUPS,) else None for path, part in parts if is_node(part)
    ]


def nodes(state: Tree, until: Callable[[Stage], Any] | None = None) -> Iterator[Node]:
    """Every node, outer before inner. It does not enter a stage that satisfies `until`."""
    for node in outermost(state):
        yield node
        if not (until and until(node.stage)):
            yield from nodes(node.inner, until)


def first(state: Tree, wanted: Callable[[Stage], Any]) -> list[Node]:
    """The `wanted` nodes that no other wanted one encloses."""
    return [node for node in nodes(state, wanted) if wanted(node.stage)]


def windows(state: Tree) -> list[Node]:
    """The outermost windows that obey `weight`, `flush` and `discard`."""
    return first(state, lambda stage: stage.window and stage.window.obeys_keywords)


def rounding_stages(state: Tree) -> list[Node]:
    """The stages that take gradients in dtypes of their choice, and widen them themselves."""
    return first(state, lambda stage: stage.rounding)


def loss_scales(state: Tree) -> list[Any]:
    return [getattr(own, stage.loss_scale) for own, stage in nodes(state) if stage.loss_scale]


def takes_rows(state: Tree) -> bool:
    return any(stage.view == "rows" for _, stage in nodes(state))


def map_outermost(
    on_node: Callable[..., Any], on_leaf: Callable[..., Any], state: Tree, *rest: Tree
) -> Tree:
    """Rebuilds `state` from `on_node(node, *rest)` and, outside all nodes, `on_leaf`."""

    def visit(part: Any, *others: Any) -> Any:
        node = node_of(part)
        return on_node(node, *others) if node else on_leaf(part, *others)

    return jax.tree.map(visit, state, *rest, is_leaf=is_node)


def map_nodes(function: Callable[[Node], Any], state: Tree) -> Tree:
    """Replaces the state of every node, inner before outer."""

    def visit(node: Node) -> Any:
        if field := node.stage.inner:
            node = node._replace(
                state=node.state._replace(**{field: map_nodes(function, node.inner)})
            )
        return function(node)

    return map_outermost(visit, lambda leaf: leaf, state)


def is_frozen_group(node: Node) -> bool:
    """Whether `node` has the state of a group under `optax.set_to_zero()`."""
    return node.is_group and isinstance(node.inner, optax.EmptyState)


def stepped(state: Tree) -> Any:
    """Whether the last call got through all stages in series, and through any one group."""
    in_series, groups = [], []
    for node in outermost(state):
        if node.stage.ran:
            in_series.append(unboxed(node.stage.ran()))
        if not is_frozen_group(node):
            (groups if node.is_group else in_series).append(stepped(node.inner))
    if groups:
        in_series.append(functools.reduce(operator.or_, groups))
    return functools.reduce(operator.and_, in_series, True)
