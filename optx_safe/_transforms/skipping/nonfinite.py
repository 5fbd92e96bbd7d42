"""Skipping and counting steps that are not finite, as two wrappers share it."""

from typing import Any

import jax
import jax.numpy as jnp

from optx_safe._base.dtypes import BOOL, INT32, widened
from optx_safe._base.trees import Tree, by_path, key_paths, record_of
from optx_safe._contract.step import LeafStep, Step
from optx_safe._inner.inner import Inner
from optx_safe._numerics import devices
from optx_safe._numerics.kernels import count_if
from optx_safe._transforms.skipping.gate import Gate, Outcome

SCALARS = {"notfinite_count": INT32, "total_notfinite": INT32, "inner_ran": BOOL}


def initial_fields(inner: Inner, params: Tree) -> dict[str, Any]:
    """The part of a new state that `step_if_finite` looks after."""
    return {
        "notfinite_count": jnp.zeros((), INT32),
        "total_notfinite": jnp.zeros((), INT32),
        "inner_ran": jnp.zeros((), BOOL),
        "inner_state": inner.init(params),
        "dtypes": record_of(params),
    }


def step_if_finite(gate: Gate, step: Step, state: Any) -> tuple[Outcome, Any]:
    """Runs the inner stage unless some replica's gradients, or their sums, are not finite."""
    sums = {}
    for node in gate.windows:
        for path, total in by_path(node.sums).items():
            sums[path] = total, node.stage.window and node.stage.window.filled, gate.weight

    def is_finite(leaf: LeafStep, path: Any) -> jax.Array:
        return _fits_sum(leaf.grad, *sums[path]) if path in sums else _all_finite(leaf.grad)

    finite = jnp.isfinite(gate.weight)
    for flag in step.map(is_finite, key_paths(step.tree(step.grads))):
        finite = finite if flag is None else finite & flag
    outcome = gate.run(~finite, state.notfinite_count)
    return outcome, state._replace(
        notfinite_count=jnp.where(
            outcome.passed, 0, count_if(outcome.skipped, state.notfinite_count)
        ),
        total_notfinite=count_if(outcome.skipped, state.total_notfinite),
        inner_ran=outcome.ran,
        inner_state=outcome.inner_state,
    )


@jax.jit
def reaches(grad: jax.Array, size: jax.Array) -> jax.Array:
    return (jnp.abs(_terms(grad)) >= size).any()


def _terms(grad: jax.Array) -> jax.Array:
    axes = devices.unreduced_axes(grad)
    return devices.partial_sums(grad, axes) if axes else grad


@jax.jit
def _all_finite(grad: jax.Array) -> jax.Array:
    return jnp.isfinite(_terms(grad)).all()


@jax.jit
def _fits_sum(grad: jax.Array, total: jax.Array, filled: jax.Array, weight: jax.Array) -> jax.Array:
    """Whether `total + weight * grad` is in range, which it is not if `grad` is inf or NaN."""
    grad, wide = _terms(jnp.asarray(grad)), widened(total.dtype)
    if wide.itemsize < widened(grad.dtype).itemsize:
        wide = grad.dtype
    # A sum that is lost already must not hold its window open for ever.
    kept = jnp.where((filled != 0) & jnp.isfinite(total), total, 0).astype(wide)
    with jax.numpy_rank_promotion("allow"):  # Either may have a leading axis of replicas.
        new = kept + weight.astype(wide) * grad.astype(wide)
    limit = float(jnp.finfo(total.dtype).max)
    parts = (new.real, new.imag) if wide.kind == "c" else (new,)
    return jnp.stack([(jnp.abs(part) <= limit).all() for part in parts]).all()
