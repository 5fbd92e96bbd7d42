"""What a state says about itself. States pass up through `optax.chain`; transformations do not."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import optax

from optx_safe._base.dtypes import Record


@dataclasses.dataclass(frozen=True)
class Stage:
    """The result of a state's `stage` method. Strings are the names of that state's fields."""

    name: str
    inner: str | None = None
    # Trees that mirror the parameters. No wrapper may narrow the `exact` ones.
    per_param: tuple[str, ...] = ()
    exact: bool = False
    # The dtypes of the parameters and, if the stage widens them itself, of the gradients.
    dtypes: Record | None = None
    grad_dtypes: Record | None = None
    # Whether the last call reached `inner`; `None` if every call does. It is a function because
    # an abstract state has a description too, but no values.
    ran: Callable[[], Any] | None = None
    # The gradients gathered so far. They are scratch space while `filled` is 0.
    sums: str | None = None
    filled: Any = None
    # Whether it obeys the keywords `weight`, `flush` and `discard`.
    window: bool = False
    # Whether one bad gradient makes it drop the step for every leaf.
    skips: bool = False
    # Whether it rounds updates so that half-precision weights keep the small ones.
    keeps_small_updates: bool = False
    residuals: str | None = None  # What must be added to the parameters to get the true weights.
    loss_scale: str | None = None
    takes_rows: bool = False
    # Whether it works in float32 on narrow state. That needs no buffer only outside a conditional.
    widens_state: bool = False
    # For `metrics`: scalars under our names, and trees under the user's.
    metrics: Callable[[], Mapping[str, Any]] = dict
    measurements: Mapping[str, Any] = dataclasses.field(default_factory=dict)


def stage_of(state: Any) -> Stage | None:
    """The description of one of our states, or of one of Optax's wrappers."""
    if isinstance(state, tuple) and callable(getattr(type(state), "stage", None)):
        described = state.stage()  # pyright: ignore[reportAttributeAccessIssue]
        return described if isinstance(described, Stage) else None
    if isinstance(state, optax.MultiStepsState):
        return Stage(
            "MultiSteps",
            inner="inner_opt_state",
            per_param=("acc_grads",),
            exact=True,
            ran=lambda: (state.mini_step == 0) & (state.gradient_step != 0),
            sums="acc_grads",
            filled=state.mini_step,
            metrics=lambda: {"steps": state.gradient_step, "window_fill": state.mini_step},
        )
    if isinstance(state, optax.ApplyIfFiniteState):
        return Stage(
            "apply_if_finite",
            inner="inner_state",
            ran=lambda: state.last_finite,
            skips=True,
            metrics=lambda: {"skipped": state.total_notfinite},
        )
    if isinstance(state, optax.InjectStatefulHyperparamsState):
        return Stage("inject_hyperparams", inner="inner_state", measurements=state.hyperparams)
    if isinstance(state, optax.SnapshotState):
        return Stage("snapshot", measurements=state.measurement)
    if isinstance(state, optax.MonitorState):
        return Stage("monitor", measurements=state.measurements)
    return None
