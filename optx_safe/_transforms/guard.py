"""The contract for anyone's transformation."""

from typing import Any

import jax
import optax

from optx_safe._base.by_value import Transformation, by_value
from optx_safe._base.dtypes import dtype_of
from optx_safe._base.trees import Tree, map_leaves, record_of
from optx_safe._contract import sparse
from optx_safe._contract.step import check_wrapped_step, checked_state, is_absent
from optx_safe._inner.inner import Inner
from optx_safe._inner.wrapper import checked_init
from optx_safe._inspection.expected_grads import differentiated, is_per_example
from optx_safe._stages import walk
from optx_safe._states import GuardState


@by_value
def guard(inner: optax.GradientTransformation, *, name: str | None = None) -> Transformation:
    """Checks what goes into any transformation and what comes out, at no cost in the compiled step.

    On the way in, gradients must match the parameters. On the way out, updates must match them
    too, and the state must keep its structure, dtypes and shapes. Results are those of `inner`,
    bit for bit. Its state is `state.inner_state`.

    Args:
        inner: Any Optax transformation: a whole optimizer, or one stage of a chain.
        name: A name for error messages.

    Examples:
        >>> tx = optx_safe.guard(optax.scale(jnp.float32(-0.1)), name="rate")
        >>> params = {"w": jnp.ones(2, jnp.bfloat16)}
        >>> tx.update(params, tx.init(params))
        Traceback (most recent call last):
        optx_safe.DtypeError: guard 'rate', around scale(...): 1 of 1 updates it returned differs...
          w   float32, parameter is bfloat16
        The inputs were sound; the fault is in this stage. ...
    """
    who = "guard" if name is None else f"guard {name!r}"
    wrapped = Inner(who, inner)

    @checked_init
    def init(params: Tree) -> GuardState:
        return GuardState(wrapped.init(params, uncast=True), record_of(differentiated(params)))

    def update(
        updates: Tree, state: Any, params: Tree | None = None, **extra_args: Any
    ) -> tuple[Tree, GuardState]:
        state = checked_state(who, state, GuardState)
        grads = jax.tree.map(_one_example, updates) if is_per_example(state) else updates
        if params is not None and walk.takes_rows(state):
            grads = sparse.as_dense(who, updates, params)
        step = check_wrapped_step(who, grads, state, differentiated(params), extra_args)
        if grads is not updates or isinstance(params, optax.LookaheadParams):
            updates, new = wrapped.tx.update(updates, state.inner_state, params, **extra_args)
            like = grads if params is None else params
            found = sparse.as_dense(wrapped.label, updates, like)
            found = map_leaves(lambda x, u: x if is_absent(u) else u, like, found)
            wrapped.check_updates(found, like)
            wrapped.check_state(state.inner_state, new)
        else:
            steps, new = wrapped.update(step, state.inner_state, uncast=True)
            updates = step.updates(steps)
        return updates, state._replace(inner_state=new)

    return Transformation(init, update)


def _one_example(grads: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(grads.shape[1:], dtype_of(grads))
