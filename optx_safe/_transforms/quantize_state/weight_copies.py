"""Which parts of a state hold weights, by what they are computed from."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import Jaxpr, JaxprEqn

from optx_safe._base.trees import Tree

_KEEP_THE_SCALE = ("add", "sub", "convert_element_type")


def holding_weights(
    tx: optax.GradientTransformationExtraArgs, params: Tree, state: Tree
) -> set[int]:
    """The indices of those leaves of `state` that `init` or `update` fills from the weights."""
    return _filled_by_init(tx, params) | _filled_by_update(tx, params, state)


def _filled_by_init(tx: optax.GradientTransformation, params: Tree) -> set[int]:
    jaxpr = jax.make_jaxpr(tx.init)(params).jaxpr
    return _outputs(jaxpr, _reached(jaxpr, jaxpr.invars))


def _filled_by_update(
    tx: optax.GradientTransformationExtraArgs, params: Tree, state: Tree
) -> set[int]:
    """A copy or an average of the weights sees a gradient only as a step that is added to them.

    A moment may see the weights too, as under coupled decay, but it also sees the gradient itself.
    """

    def loss(tree: Tree) -> jax.Array:
        return sum((jnp.abs(leaf).sum() for leaf in jax.tree.leaves(tree)), jnp.float32(0))

    def new_state(params: Tree, grads: Tree, state: Tree) -> Tree:
        # These are Optax's keywords for line searches and adaptive step sizes.
        return tx.update(grads, state, params, value=loss(grads), grad=grads, value_fn=loss)[1]

    try:
        jaxpr = jax.make_jaxpr(new_state)(params, params, state).jaxpr
    except Exception:  # It needs something that only the real call has, such as another keyword.
        return set()
    count = len(jax.tree.leaves(params))
    weights, grads = jaxpr.invars[:count], jaxpr.invars[count : 2 * count]
    stepped = _reached(jaxpr, weights, lambda eqn: eqn.primitive.name in _KEEP_THE_SCALE)
    from_grads = _reached(jaxpr, grads, lambda eqn: stepped.isdisjoint(map(id, eqn.outvars)))
    return _outputs(jaxpr, _reached(jaxpr, weights) - from_grads)


def _reached(
    jaxpr: Jaxpr, sources: Sequence[Any], through: Callable[[JaxprEqn], bool] = lambda _: True
) -> set[int]:
    """The ids of `sources`, and of the variables that their values go into."""
    reached = set(map(id, sources))
    for equation in filter(through, jaxpr.eqns):
        inputs = equation.invars
        if equation.params.get("name") == "sharded_like":
            inputs = inputs[:1]  # This function of ours takes only a layout from the weight.
        if not reached.isdisjoint(map(id, inputs)):
            reached.update(map(id, equation.outvars))
    return reached


def _outputs(jaxpr: Jaxpr, variables: set[int]) -> set[int]:
    return {i for i, variable in enumerate(jaxpr.outvars) if id(variable) in variables}
