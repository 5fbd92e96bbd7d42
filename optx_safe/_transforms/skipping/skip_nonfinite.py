"""Skipping steps whose gradients are not finite. `loss_scaling` builds on it."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optx_safe._base.by_value import Transformation, by_value
from optx_safe._base.dtypes import BOOL, INT32, widened
from optx_safe._base.trees import Leaves, Tree, by_path, key_paths, record_of
from optx_safe._contract.step import LeafStep, Step
from optx_safe._inner.inner import Inner
from optx_safe._inner.wrapper import wrapper
from optx_safe._numerics import devices
from optx_safe._numerics.kernels import count_if
from optx_safe._states import SkipNonfiniteState
from optx_safe._transforms.skipping.gate import Gate, Outcome

_WHO = "skip_nonfinite"
SCALARS = {"notfinite_count": INT32, "total_notfinite": INT32, "inner_ran": BOOL}


@by_value
def skip_nonfinite(
    inner: optax.GradientTransformation, *, axis_name: Hashable | None = None
) -> Transformation:
    """Skips each step whose gradients hold an inf or a NaN, however many come in a row.

    A skipped step returns zero updates and leaves the state of `inner` as it was.
    `state.notfinite_count` counts skips in a row, and `state.total_notfinite` all of them.

    Outside `accumulate` it drops one micro-batch; if that call has `flush=True`, the window still
    closes on what it holds. A micro-batch that would overflow the window's sum is dropped too,
    and padding (`weight=0`) is never a skip. Inside `accumulate` it drops the whole window.

    Args:
        inner: Any Optax transformation.
        axis_name: The `vmap` axis, or a tuple of them, of replicas that must skip together. The
            axes of `shard_map`, of `pmap` and of a window inside are found without it.

    Examples:
        >>> tx = optx_safe.skip_nonfinite(optx_safe.adadelta())
        >>> updates, state = tx.update(jnp.array([1.0, jnp.nan]), tx.init(jnp.zeros(2)))
        >>> print(abs(updates), state.total_notfinite)
        [0. 0.] 1
    """
    wrapped = Inner(_WHO, inner)

    def init(params: Tree) -> SkipNonfiniteState:
        return SkipNonfiniteState(**initial_fields(wrapped, params))

    def advance(step: Step, state: SkipNonfiniteState) -> tuple[Leaves, SkipNonfiniteState]:
        gate = Gate(wrapped, step, state.inner_state, axis_name)
        outcome, state = step_if_finite(gate, step, state)
        return outcome.updates, state

    return wrapper(_WHO, SkipNonfiniteState, init, advance, **SCALARS)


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
