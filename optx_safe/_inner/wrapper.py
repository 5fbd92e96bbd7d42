"""The `init` and `update` of a wrapper, with the checks that all of them share."""

from collections.abc import Callable
from typing import Any

import optax

from optx_safe._base.by_value import Transformation
from optx_safe._base.dtypes import Dtype
from optx_safe._base.trees import Leaves, Tree
from optx_safe._contract.expected_grads import check_wrapped_step
from optx_safe._contract.step import Step, checked_state
from optx_safe._numerics import devices
from optx_safe._stages.order import check_new_order


def checked_init(build: Callable[[Tree], Any]) -> optax.TransformInitFn:
    """Checks the order of the stages in a new state, and puts it beside the parameters."""

    def init(params: Tree) -> Any:
        state = build(params)
        check_new_order(state)
        return devices.place(state, params)

    return init


def wrapper(
    who: str,
    kind: type[Any],
    build: Callable[[Tree], Any],
    advance: Callable[[Step, Any], tuple[Leaves, Any]],
    **scalars: Dtype,
) -> Transformation:
    """For a state of class `kind` with these `scalars`. `advance` gets only checked arguments."""

    def update(
        updates: Tree, state: Any, params: Tree | None = None, **extra_args: Any
    ) -> tuple[Tree, Any]:
        state = checked_state(who, state, kind, **scalars)
        step = check_wrapped_step(who, updates, state, params, extra_args)
        values, state = advance(step, state)
        return step.updates(values), state

    return Transformation(checked_init(build), update)
