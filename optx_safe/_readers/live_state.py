"""Refusing a state that has lost its classes, in which no reader would find anything."""

from collections.abc import Mapping
from typing import Any

import jax
import optax

import optx_safe._states as _states
from optx_safe._base.errors import StructureError
from optx_safe._base.trees import Tree

# Each wrapper's state, and the fields of which at least one is left when empty ones are dropped.
_TELLING_FIELDS: dict[Any, set[str]] = {
    _states.MixedPrecisionState: {"residual", "rounding_key", "grad_dtypes"},
    _states.AccumulateState: {"acc_grads"},
    _states.LossScalingState: {"quiet_steps"},
    _states.SkipNonfiniteState: {"notfinite_count"},
    _states.SkipSpikesState: {"spiked"},
    _states.QuantizedState: {"dither_seed"},
    _states.GuardState: {"dtypes"},
    _states.AdadeltaState: {"e_g", "dtypes"},
    _states.SgdState: {"dtypes"},
    optax.MultiStepsState: {"acc_grads"},
    optax.ApplyIfFiniteState: {"last_finite"},
    optax.InjectStatefulHyperparamsState: {"hyperparams"},
}


def require_live(who: str, state: Tree) -> None:
    """Below a named tuple the classes are intact, and a dict there may hold any parameter names."""

    def ends_the_search(part: Any) -> bool:
        return hasattr(part, "_fields") or _lost_class(part) is not None

    for part in jax.tree.leaves(state, is_leaf=ends_the_search):
        if kind := _lost_class(part):
            raise StructureError(
                f"{who}: this state has a {type(part).__name__} in place of a {kind.__name__}, "
                "as after restoring with no target, or in nnx.state(optimizer).\n"
                "Restore into tx.init(params). With NNX, pass optimizer.opt_state."
            )


def _lost_class(part: Any) -> type | None:
    if not isinstance(part, Mapping):
        return None
    for kind, telling in _TELLING_FIELDS.items():
        if set(part) <= set(kind._fields) and not telling.isdisjoint(part):
            return kind
    return None
