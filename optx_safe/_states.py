"""Every state. This is the checkpoint format.

Saved states must open in every later release: do not rename, add, reorder or nest a field,
and do not move these classes, whose import path pickle stores. `dtypes` is the record of the
parameters' dtypes from `_dtypes.to_record`. A per-parameter tree holds `None` for frozen leaves.
"""

from typing import NamedTuple

import jax

from optx_safe._base.dtypes import Record
from optx_safe._base.trees import Tree


class ScaleByAdadeltaState(NamedTuple):
    e_g: Tree  # Moving average of squared gradients.
    e_x: Tree  # Moving average of squared steps.
    dtypes: Record


class AdadeltaState(NamedTuple):
    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]
    e_g: Tree
    e_x: Tree
    dtypes: Record


class SgdState(NamedTuple):
    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]
    trace: Tree  # `None` without momentum.
    dtypes: Record


class AccumulateState(NamedTuple):
    mini_step: jax.Array  # Places filled in the open window.
    gradient_step: jax.Array  # Times the inner transformation has run.
    dropped: jax.Array  # Stale gradients.
    total_weight: jax.Array  # Of the open window.
    inner_ran: jax.Array  # In the last call.
    acc_grads: Tree  # The weighted sum; scratch space while `mini_step` is 0.
    inner_opt_state: Tree
    dtypes: Record


class AccumulatorState(NamedTuple):
    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]
    global_step: jax.Array
    dropped: jax.Array
    total_weight: jax.Array
    acc_grads: Tree
    dtypes: Record


class MixedPrecisionState(NamedTuple):
    residual: Tree  # `None` for wide leaves, and unless rounding is compensated.
    rounding_key: Tree  # Raw key data, if rounding is stochastic.
    inner_state: Tree
    dtypes: Record
    grad_dtypes: Record


class SkipNonfiniteState(NamedTuple):
    notfinite_count: jax.Array  # Skipped in a row.
    total_notfinite: jax.Array
    inner_ran: jax.Array
    inner_state: Tree
    dtypes: Record


class LossScalingState(NamedTuple):
    scale: jax.Array
    quiet_steps: jax.Array  # Finite steps since the scale last changed.
    notfinite_count: jax.Array
    total_notfinite: jax.Array
    inner_ran: jax.Array
    inner_state: Tree
    dtypes: Record


class GuardState(NamedTuple):
    inner_state: Tree
    dtypes: Record


ALL_STATES = (
    ScaleByAdadeltaState,
    AdadeltaState,
    SgdState,
    AccumulateState,
    AccumulatorState,
    MixedPrecisionState,
    SkipNonfiniteState,
    LossScalingState,
    GuardState,
)
