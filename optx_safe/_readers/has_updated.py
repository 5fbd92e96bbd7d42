"""Reading from a state whether its last step was a real one."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optx_safe._base.trees import Tree
from optx_safe._states import AccumulateState, LossScalingState, SkipNonfiniteState

_OUR_GATES = (AccumulateState, SkipNonfiniteState, LossScalingState)
_NODES = (*_OUR_GATES, optax.MultiStepsState, optax.ApplyIfFiniteState, optax.MaskedState)


def has_updated(state: optax.OptState) -> jax.Array:
    """Whether the call that returned `state` moved the weights.

    It is false after an idle micro-step or a skipped step, at any depth of chains and wrappers,
    `optax.MultiSteps` and `optax.apply_if_finite` included. In `optax.partition`, one group that
    stepped is enough; groups with no state, such as `optax.set_to_zero()`, do not count. An
    optimizer that never skips has always updated.

    Returns:
        A boolean array of shape `()`.

    Examples:
        >>> tx = optax.chain(optax.clip(1.0), optx_safe.accumulate(optx_safe.sgd(0.1), 2))
        >>> state = tx.init(jnp.zeros(1))
        >>> for _ in range(2):
        ...     _, state = tx.update(jnp.ones(1), state)
        ...     print(optx_safe.has_updated(state))
        False
        True
    """
    return jnp.asarray(_stepped(state))


def _stepped(state: Tree) -> Any:
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, _NODES))
    in_series, side_by_side = [], []
    for node in nodes:
        if isinstance(node, optax.MaskedState):
            if not isinstance(node.inner_state, optax.EmptyState):
                side_by_side.append(_stepped(node.inner_state))
        elif isinstance(node, _NODES):
            in_series += [_is_open(node), _stepped(tuple(node))]
    if side_by_side:
        in_series.append(functools.reduce(operator.or_, side_by_side))
    return functools.reduce(operator.and_, in_series, True)


def _is_open(gate: Any) -> Any:
    if isinstance(gate, optax.MultiStepsState):
        return (gate.mini_step == 0) & (gate.gradient_step != 0)
    return gate.last_finite if isinstance(gate, optax.ApplyIfFiniteState) else gate.inner_ran
