"""Optax's wrappers, described in the terms of ours."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optx_safe._base.boxes import unboxed
from optx_safe._base.dtypes import dtype_of, is_traced, is_trainable
from optx_safe._stages.stage import ROUNDING_INSIDE, Skipping, Stage, Window

_MONITOR_STATE: Any = getattr(optax, "MonitorState", ())  # Optax 0.2.6 has none.


def describe(state: Any) -> Stage | None:
    if isinstance(state, optax.MultiStepsState):
        return Stage(
            "MultiSteps",
            inner="inner_opt_state",
            per_param=("acc_grads",),
            ran=lambda: (unboxed(state.mini_step) == 0) & (unboxed(state.gradient_step) != 0),
            window=Window("acc_grads", state.mini_step, obeys_keywords=False),
            conflicts=(ROUNDING_INSIDE._replace(refused_by_init=False),),
            metrics=lambda: {"steps": state.gradient_step, "window_fill": state.mini_step},
        )
    if isinstance(state, optax.ApplyIfFiniteState):
        return Stage(
            "apply_if_finite",
            inner="inner_state",
            ran=lambda: _applied(unboxed(state)),
            skipping=Skipping(),
            metrics=lambda: {"skipped": state.total_notfinite},
        )
    if isinstance(state, optax.InjectStatefulHyperparamsState):
        return Stage("inject_hyperparams", inner="inner_state", measurements=state.hyperparams)
    if isinstance(state, optax.SnapshotState):
        return Stage("snapshot", measurements=state.measurement)
    if isinstance(state, _MONITOR_STATE):
        return Stage("monitor", measurements=state.measurements)
    return None


def _applied(state: optax.ApplyIfFiniteState) -> Any:
    """Its limit is not in its state. If it gave up, the bad gradient shows in the state inside."""

    def spoiled() -> jax.Array:
        found = jnp.asarray(False)
        for leaf in jax.tree.leaves(state.inner_state):
            if is_trainable(dtype_of(leaf)):
                # An infinite scalar may be a marker, such as the best loss so far.
                found |= ~jnp.isfinite(leaf).all() if jnp.ndim(leaf) else jnp.isnan(leaf)
        return found

    if is_traced(state.last_finite):
        return jax.lax.cond(state.last_finite, lambda: jnp.asarray(True), spoiled)
    return state.last_finite if jnp.all(state.last_finite) else state.last_finite | spoiled()
