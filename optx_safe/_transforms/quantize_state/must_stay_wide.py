"""Which parts of a state cannot do with fewer bits, by what they are computed from and for."""

import logging
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optx_safe._base.dataflow import Graph, Op, Trace, Value
from optx_safe._base.trees import Tree
from optx_safe._inner import joins

_KEEP_THE_SCALE = ("add", "sub", "convert_element_type")
_NEVER_DECAY = (*_KEEP_THE_SCALE, "max")
_POWERS = ("square", "integer_pow", "pow", "sqrt", "rsqrt", "abs")
_LOG = logging.getLogger("optx_safe")


def indices(
    tx: optax.GradientTransformationExtraArgs,
    params: Tree,
    state: Tree,
    among: set[int],
    as_format_2: bool,
) -> set[int]:
    """Those of the leaves of `state` numbered `among` that must stay wide.

    The first two rules are the whole of format 2, so they must not change.
    """
    made = Trace(tx.init, params).graph(inline=False)
    wide = _positions(made.result, made.reached(made.arguments))
    if (trace := _traced_update(tx, params, state, as_format_2)) is None:
        return wide
    wide |= _weight_copies(trace.graph(inline=False))
    if not as_format_2:
        graph = trace.graph()
        old = jax.tree.leaves(graph.arguments[2])
        wide |= _weight_copies(graph)
        wide |= _sums_that_rebuild_weights(graph, among - wide, copies=wide)
        wide |= _positions(old, joins.gathered_over_steps(graph, old))
        wide |= _cancelling(graph, among - wide)
    return wide


def _traced_update(tx: Any, params: Tree, state: Tree, as_format_2: bool) -> Trace | None:
    def loss(tree: Tree) -> jax.Array:
        return sum((jnp.abs(leaf).sum() for leaf in jax.tree.leaves(tree)), jnp.float32(0))

    value_fn = loss if as_format_2 else jax.tree_util.Partial(loss)  # This one can enter a `jit`.

    def update(params: Tree, grads: Tree, state: Tree) -> Tree:
        # These are Optax's keywords for line searches and adaptive step sizes.
        return tx.update(grads, state, params, value=loss(grads), grad=grads, value_fn=value_fn)

    try:
        return Trace(update, params, params, state)
    except Exception as error:  # It needs something that only the real call has.
        _LOG.warning(
            "quantize_state could not trace the inner `update` (%s: %.120s), so it narrows all "
            "state that `init` does not copy from the weights. Use keep= for any that must not be.",
            type(error).__name__,
            error,
        )
        return None


def _weight_copies(graph: Graph) -> set[int]:
    """An error in a copy of the weights is an error in the weights, however small their steps.

    A copy or an average sees a gradient only as a step that is added to the weights. A moment may
    see the weights too, as under coupled decay, but it also sees the gradient itself.
    """
    weights, grads, _ = graph.arguments
    stepped = graph.reached(weights, lambda op: op.name in _KEEP_THE_SCALE)
    from_grads = graph.reached(grads, lambda op: stepped.isdisjoint(op.outputs))
    return _positions(graph.result[1], graph.reached(weights) - from_grads)


def _sums_that_rebuild_weights(graph: Graph, among: set[int], copies: set[int]) -> set[int]:
    """State that never decays, in an optimizer that steps from a copy of the weights.

    MADGRAD and COCOB set each weight to its start plus a function of such sums.
    """
    old, new = jax.tree.leaves(graph.arguments[2]), jax.tree.leaves(graph.result[1])
    by_weight = graph.reached([old[i] for i in copies], _by_weight)
    if by_weight.isdisjoint(jax.tree.leaves(graph.result[0])) or len(old) != len(new):
        return set()
    kept = graph.labels(((old[i], i) for i in among), lambda op: op.name in _NEVER_DECAY)
    return {i for i in among if i in kept.get(new[i], ())}


def _cancelling(graph: Graph, among: set[int]) -> set[int]:
    """State whose difference from the gradient or other state is squared, or put under a root.

    That is a centred variance. Its two sides may be nearly equal, and then rounding errors are all
    that is left of it.
    """
    old, new = jax.tree.leaves(graph.arguments[2]), jax.tree.leaves(graph.result[1])
    arrays = graph.labels((old[i], i) for i in among)
    estimates = graph.reached(graph.arguments[1]) | set(arrays)
    sides: dict[Value, frozenset[int]] = {}
    for op in graph.ops:
        if op.name == "sub" and op.outputs[0].size != 1 and estimates.issuperset(op.inputs):
            left, right = (arrays.get(value, frozenset()) for value in op.inputs)
            if left != right and len(left) <= 1 and len(right) <= 1:
                sides[op.outputs[0]] = left | right
    if not sides or len(old) != len(new):
        return set()

    sources = [(value, value) for value in sides]
    alone = graph.labels(sources, lambda op: len({x for x in op.inputs if x in estimates}) == 1)
    reaching, wide = graph.labels(sources), set()
    for op in filter(_is_power, graph.ops):
        if graph.reached(op.outputs, _by_weight).isdisjoint(jax.tree.leaves(graph.result)):
            continue
        for difference in alone.get(op.outputs[0], ()):
            # One that moves its own side, as in `m += rate * (g - m)`, corrects its own errors.
            if not any(difference in reaching.get(new[i], ()) for i in sides[difference]):
                wide |= sides[difference]
    return wide


def _is_power(op: Op) -> bool:
    return op.name in _POWERS or (op.name == "mul" and op.inputs[0] is op.inputs[1])


def _by_weight(op: Op) -> bool:
    return any(value.size != 1 for value in op.outputs)


def _positions(tree: Tree, values: set[Value]) -> set[int]:
    return {i for i, value in enumerate(jax.tree.leaves(tree)) if value in values}
