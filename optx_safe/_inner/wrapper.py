"""The `init` and `update` of a wrapper, with the checks that all of them share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optx_safe._base.by_value import Transformation
from optx_safe._base.coded import is_codes
from optx_safe._base.dtypes import Dtype, is_traced
from optx_safe._base.trees import Leaves, Tree, split_arrays
from optx_safe._contract.step import Step, check_wrapped_step, checked_state
from optx_safe._ir.evaluation import evaluate, read
from optx_safe._ir.pruning import part
from optx_safe._ir.tracing import trace
from optx_safe._numerics import devices
from optx_safe._stages.order import check_new_order

_LARGE = 2**24  # Weights in a model.


def checked_init(build: Callable[[Tree], Any]) -> optax.TransformInitFn:
    """Checks the order of the stages in a new state, and puts it beside the parameters."""

    def init(params: Tree) -> Any:
        state = _leaf_by_leaf(build, params) if _is_large_and_eager(params) else build(params)
        check_new_order(state)
        return devices.place(state, params)

    return init


def _is_large_and_eager(params: Tree) -> bool:
    arrays = [leaf for leaf in jax.tree.leaves(params) if isinstance(leaf, jax.Array)]
    if any(map(is_traced, arrays)) or sum(array.size for array in arrays) < _LARGE:
        return False
    return devices.mesh_of(arrays).empty and not any(array.committed for array in arrays)


def _leaf_by_leaf(build: Callable[[Tree], Any], params: Tree) -> Any:
    """Run as it is written, `build` would hold float32 weights and state for the whole model."""
    arrays, rebuild = split_arrays(params)
    program, state = trace(lambda arrays: build(rebuild(arrays)), arrays)
    given = dict(zip(program.inputs, arrays, strict=True))

    def computed(node: Any) -> Any:
        variables, treedef = jax.tree.flatten(node)
        own = part(program, variables)
        values = evaluate(own, *read(own.inputs, given))
        return treedef.unflatten(jax.block_until_ready([*map(jnp.asarray, values)]))

    return jax.tree.map(computed, state, is_leaf=is_codes)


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
