"""The released states. This is the checkpoint format.

Saved states must open in every later release: do not rename, add, reorder or nest a field,
and do not move these classes, whose import path pickle stores. `dtypes` is the record of the
parameters' dtypes from `to_record`. A per-parameter tree holds `None` for frozen leaves.
"""

from typing import NamedTuple

import jax

from optx_safe._base.by_value import public_path
from optx_safe._base.dtypes import Record
from optx_safe._base.trees import Tree
from optx_safe._stages.stage import (
    ROUNDING_INSIDE,
    SKIP_OUTSIDE,
    WINDOW_INSIDE,
    Rounding,
    Skipping,
    Stage,
    Window,
)


class ScaleByAdadeltaState(NamedTuple):
    """The state of `scale_by_adadelta`."""

    e_g: Tree
    """The moving average of squared gradients."""
    e_x: Tree
    """The moving average of squared steps."""
    dtypes: Record

    def stage(self) -> Stage:
        return Stage("scale_by_adadelta", per_param=("e_g", "e_x"), dtypes=self.dtypes)


class AdadeltaState(NamedTuple):
    """The state of `adadelta`: that of `scale_by_adadelta`, and the number of steps."""

    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]
    e_g: Tree
    e_x: Tree
    dtypes: Record

    def stage(self) -> Stage:
        return Stage(
            "adadelta",
            per_param=("e_g", "e_x"),
            dtypes=self.dtypes,
            metrics=lambda: {"steps": self.count},
        )


class SgdState(NamedTuple):
    """The state of `sgd`."""

    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]
    trace: Tree
    """The velocity; `None` without momentum."""
    dtypes: Record

    def stage(self) -> Stage:
        return Stage(
            "sgd", per_param=("trace",), dtypes=self.dtypes, metrics=lambda: {"steps": self.count}
        )


class AccumulateState(NamedTuple):
    """The state of `accumulate`."""

    mini_step: jax.Array
    """The micro-batches in the open window."""
    gradient_step: jax.Array
    """The times that the inner transformation has run."""
    dropped: jax.Array
    """The stale gradients."""
    total_weight: jax.Array
    """The weight of the open window."""
    inner_ran: jax.Array
    acc_grads: Tree
    """The weighted sum; scratch space while `mini_step` is 0."""
    inner_opt_state: Tree
    dtypes: Record

    def stage(self) -> Stage:
        return Stage(
            "accumulate",
            inner="inner_opt_state",
            per_param=("acc_grads",),
            dtypes=self.dtypes,
            ran=lambda: self.inner_ran,
            window=Window(
                "acc_grads", self.mini_step, obeys_keywords=True, weight=self.total_weight
            ),
            conflicts=(ROUNDING_INSIDE,),
            metrics=lambda: {
                "steps": self.gradient_step,
                "window_fill": self.mini_step,
                # With `axis_name`, these two have an entry for each replica.
                "window_weight": self.total_weight.sum(),
                "dropped": self.dropped.sum(),
            },
        )


class AccumulatorState(NamedTuple):
    """The state of `accumulator`."""

    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]
    global_step: jax.Array
    dropped: jax.Array
    total_weight: jax.Array
    acc_grads: Tree
    dtypes: Record

    def stage(self) -> Stage:
        return Stage("accumulator", per_param=("acc_grads",), dtypes=self.dtypes)


class MixedPrecisionState(NamedTuple):
    """The state of `mixed_precision`."""

    residual: Tree
    """What rounding has left over. `None` for wide leaves, and unless it is compensated."""
    rounding_key: Tree
    """Raw key data, if rounding draws random numbers. With an integer residual it is in a dict,
    whose key, such as `"int8_residual"`, puts that setting into the structure."""
    inner_state: Tree
    dtypes: Record
    grad_dtypes: Record

    def stage(self) -> Stage:
        keeps_small_updates = self.residual is not None or self.rounding_key is not None
        return Stage(
            "mixed_precision",
            inner="inner_state",
            per_param=("residual",),
            dtypes=self.dtypes,
            noise="rounding_key",
            rounding=Rounding(self.grad_dtypes, keeps_small_updates, residuals="residual"),
        )


class SkipNonfiniteState(NamedTuple):
    """The state of `skip_nonfinite`."""

    notfinite_count: jax.Array
    """The steps skipped in a row."""
    total_notfinite: jax.Array
    inner_ran: jax.Array
    inner_state: Tree
    dtypes: Record

    def stage(self) -> Stage:
        return Stage(
            "skip_nonfinite",
            inner="inner_state",
            dtypes=self.dtypes,
            ran=lambda: self.inner_ran,
            skipping=Skipping(),
            metrics=lambda: {"skipped": self.total_notfinite},
        )


class LossScalingState(NamedTuple):
    """The state of `loss_scaling`: that of `skip_nonfinite`, and the scale."""

    scale: jax.Array
    quiet_steps: jax.Array
    """The finite steps since the scale last changed. Below 0, the back-offs that may be undone."""
    notfinite_count: jax.Array
    total_notfinite: jax.Array
    inner_ran: jax.Array
    inner_state: Tree
    dtypes: Record

    def stage(self) -> Stage:
        return Stage(
            "loss_scaling",
            inner="inner_state",
            dtypes=self.dtypes,
            ran=lambda: self.inner_ran,
            skipping=Skipping(loss_scale="scale"),
            conflicts=(ROUNDING_INSIDE, SKIP_OUTSIDE),
            metrics=lambda: {"loss_scale": self.scale, "skipped": self.total_notfinite},
        )


class GuardState(NamedTuple):
    """The state of `guard`."""

    inner_state: Tree
    dtypes: Record

    def stage(self) -> Stage:
        return Stage("guard", inner="inner_state", dtypes=self.dtypes)


@public_path
class QuantizedState(NamedTuple):
    """The state of `quantize_state`."""

    dither_seed: jax.Array
    dither_step: jax.Array
    inner_state: Tree
    """The inner state, with `Codes` in place of the arrays that are narrowed."""
    dtypes: Record

    def stage(self) -> Stage:
        return Stage(
            "quantize_state",
            inner="inner_state",
            dtypes=self.dtypes,
            noise="dither_seed",
            view="decoded",
        )


@public_path
class SkipSpikesState(NamedTuple):
    """The state of `skip_spikes`."""

    norms: jax.Array
    """The last finite norms above 0, newest first; -1 where there is none yet."""
    spiked: jax.Array
    """Which of them were skipped."""
    total_spikes: jax.Array
    inner_ran: jax.Array
    inner_state: Tree
    dtypes: Record

    def stage(self) -> Stage:
        return Stage(
            "skip_spikes",
            inner="inner_state",
            dtypes=self.dtypes,
            ran=lambda: self.inner_ran,
            skipping=Skipping(),
            metrics=lambda: {"skipped": self.total_spikes},
        )


@public_path
class RowSparseState(NamedTuple):
    """The state of `row_sparse`."""

    inner_state: Tree
    """The inner state, for whole tables."""
    dtypes: Record

    def stage(self) -> Stage:
        return Stage(
            "row_sparse",
            inner="inner_state",
            dtypes=self.dtypes,
            view="rows",
            conflicts=(WINDOW_INSIDE,),
        )
