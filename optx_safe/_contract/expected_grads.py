"""What gradients someone else's state expects, where they are not just like the parameters."""

from typing import Any

import jax
import optax
import optax.contrib

from optx_safe._base.dtypes import Record, dtype_of, from_record, is_trainable, shape_of, to_record
from optx_safe._base.trees import Tree, find, flatten
from optx_safe._contract.step import Step, check_step
from optx_safe._states import MixedPrecisionState


def grad_record(state: Tree, record: Record) -> Record:
    """The gradient dtypes that a `mixed_precision` in `state` declares, or else `record`."""
    for found in find(state, MixedPrecisionState):
        if from_record(found.dtypes) == from_record(record):
            return found.grad_dtypes
    return record


def check_wrapped_step(who: str, grads: Tree, params: Tree | None, state: Any) -> Step:
    """`check_step` for a wrapper that hands gradients on as they are."""
    declared = grad_record(state.inner_state, state.dtypes)
    return check_step(who, grads, params, state.dtypes, grad_record=declared)


def differentiated(params: Tree) -> Tree:
    """What the gradients belong to: `optax.lookahead` takes those of its fast weights."""
    return params.fast if isinstance(params, optax.LookaheadParams) else params


def is_per_example(state: Tree) -> bool:
    """Whether gradients have a leading batch axis, as `optax.contrib.dpsgd` wants."""
    return bool(find(state, optax.contrib.DifferentiallyPrivateAggregateState))


def abstract_grads(state: Tree, params: Tree) -> Tree:
    """The dtypes and shapes of well-formed gradients, with `None` for frozen leaves."""
    leaves, treedef = flatten(differentiated(params))
    dtypes = from_record(grad_record(state, to_record([*map(dtype_of, leaves)])))
    batch = (2,) if is_per_example(state) else ()
    return treedef.unflatten(
        jax.ShapeDtypeStruct(batch + shape_of(leaf), dtype) if is_trainable(dtype) else None
        for leaf, dtype in zip(leaves, dtypes, strict=True)
    )
