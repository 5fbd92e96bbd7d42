"""Coupled weight decay, as Adadelta and SGD share it."""

from typing import Any

import jax
import jax.numpy as jnp

from optx_safe._base.dtypes import shape_of
from optx_safe._base.errors import StructureError
from optx_safe._base.hyperparams import Scalar, is_traced, known_value
from optx_safe._base.trees import Tree, flatten, is_none
from optx_safe._contract.step import Leaves, Step


def may_decay(weight_decay: Any) -> bool:
    return callable(weight_decay) or is_traced(weight_decay) or known_value(weight_decay) != 0


def decayed_weights(step: Step, weight_decay: Any, mask: Tree) -> Leaves:
    """The parameter of each leaf that decays, and `None` for the others."""
    if step.params is None and may_decay(weight_decay) and not is_traced(weight_decay):
        raise ValueError(
            f"{step.who}: `weight_decay` needs the parameters. Call update(grads, state, params)."
        )
    if step.params is None or not may_decay(weight_decay):
        return [None] * len(step.grads)
    if mask is None:
        return step.params
    pairs = zip(step.params, _mask_leaves(step, step.params, mask), strict=True)
    return [weight if decays else None for weight, decays in pairs]


def rate_unless_undecayed(step: Step, rate: Scalar, weight_decay: Any) -> Scalar:
    """Makes the step NaN if a traced decay is not zero and there are no parameters to decay.

    `inject_hyperparams` traces even the default of 0, so this cannot be refused while tracing.
    """
    if step.params is None and is_traced(weight_decay):
        return jnp.where(weight_decay == 0, rate, jnp.nan)
    return rate


def _mask_leaves(step: Step, params: Leaves, mask: Tree) -> list[bool]:
    tree = step.tree(params)
    # An Equinox module of booleans is callable too, but its leaves are not.
    if callable(mask) and all(map(callable, jax.tree.leaves(mask))):
        mask = mask(tree)
    flags, treedef = jax.tree.flatten(mask, is_leaf=is_none)
    try:
        subtrees = treedef.flatten_up_to(tree)
    except ValueError as error:
        raise StructureError(
            f"{step.who}: `weight_decay_mask` is not a prefix of the parameters: {error!s:.200}\n"
            "Pass a tree of booleans shaped like `params`, or a function that returns one."
        ) from None
    if any(is_traced(flag) or shape_of(flag) for flag in flags):
        raise ValueError(
            f"{step.who}: `weight_decay_mask` must hold one constant True or False for each leaf, "
            "not arrays or traced values."
        )
    return [
        bool(flag) for flag, part in zip(flags, subtrees, strict=True) for _ in flatten(part)[0]
    ]
