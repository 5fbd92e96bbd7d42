"""Coupled weight decay, as Adadelta and SGD share it."""

from typing import Any

import jax

from optx_safe._base.dtypes import is_traced, shape_of
from optx_safe._base.errors import StructureError
from optx_safe._base.hyperparams import Scalar, known_value
from optx_safe._base.trees import Leaves, Tree, spread_prefix
from optx_safe._contract.refuse_if import refuse_if
from optx_safe._contract.step import Step


def may_decay(weight_decay: Any) -> bool:
    return callable(weight_decay) or is_traced(weight_decay) or known_value(weight_decay) != 0


def decayed_weights(step: Step, weight_decay: Any, mask: Tree) -> Leaves:
    """The parameter of each leaf that decays, and `None` for the others."""
    if not step.has_params or not may_decay(weight_decay):
        return [None] * len(step.grads)
    flags = _mask_leaves(step, True if mask is None else mask)
    return step.map(lambda leaf, decays: leaf.param if decays else None, flags)


def rate_unless_undecayed(step: Step, rate: Scalar, weight_decay: Any) -> Scalar:
    """`rate`, or a refusal if there is decay and there are no parameters to decay."""
    if step.has_params or not may_decay(weight_decay):
        return rate
    # `inject_hyperparams` traces even the default of 0, which needs no parameters.
    decays = callable(weight_decay) or weight_decay != 0
    text = (
        f"{step.who}: `weight_decay` needs the parameters, and `params` is missing. "
        "Call update(grads, state, params)."
    )
    return refuse_if(decays, text, rate)


def _mask_leaves(step: Step, mask: Tree) -> list[bool]:
    # An Equinox module of booleans is callable too, but its leaves are not.
    if callable(mask) and all(map(callable, jax.tree.leaves(mask))):
        mask = mask(step.params)
    try:
        flags = spread_prefix(mask, step.params)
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
    return [*map(bool, flags)]
