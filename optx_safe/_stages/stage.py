"""What a state says about itself. States pass up through `optax.chain`; transformations do not."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from optx_safe._base.dtypes import Record, from_record, is_half


class Window(NamedTuple):
    """Of a stage that gathers gradients over several calls."""

    sums: str
    filled: Any  # While it is 0, the sums are scratch space.
    obeys_keywords: bool  # `weight`, `flush` and `discard`.
    weight: Any = None  # Of the open window. It may have an entry for each replica.


class Rounding(NamedTuple):
    """Of a stage that widens the gradients, and rounds the updates."""

    grad_dtypes: Record
    keeps_small_updates: bool
    residuals: str  # What must be added to the parameters to get the true weights.


class Skipping(NamedTuple):
    """Of a stage that drops the step for every leaf if one gradient is bad."""

    loss_scale: str | None = None


class Conflict(NamedTuple):
    """Stages that may not be on one side of the stage that declares this."""

    side: Literal["inside", "outside"]
    matches: Callable[["Stage"], Any]
    problem: str
    remedy: str  # It may name the `{outer}` and the `{inner}` stage.
    # Otherwise only `update` refuses it: a saved state with this order needs `init` to open.
    refused_by_init: bool


@dataclasses.dataclass(frozen=True)
class Stage:
    """The result of a state's `stage` method. Strings are the names of that state's fields."""

    name: str
    inner: str | None = None
    per_param: tuple[str, ...] = ()  # Trees that mirror the parameters.
    dtypes: Record | None = None  # Of the parameters. Only our own stages record them.
    noise: str | None = None  # The seed of its rounding.
    # Whether the last call reached `inner`; `None` if every call does. It is a function because
    # an abstract state has a description too, but no values.
    ran: Callable[[], Any] | None = None
    # What `inner` works on: the state as it is, some of its rows, or its codes made wide.
    view: Literal["whole", "rows", "decoded"] = "whole"
    window: Window | None = None
    rounding: Rounding | None = None
    skipping: Skipping | None = None
    conflicts: tuple[Conflict, ...] = ()
    # For `metrics`: scalars under our names, and trees under the user's.
    metrics: Callable[[], Mapping[str, Any]] = dict
    measurements: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def is_our_wrapper(self) -> bool:
        return self.inner is not None and self.dtypes is not None

    @property
    def grad_dtypes(self) -> Record | None:
        return self.rounding.grad_dtypes if self.rounding else None

    @property
    def keeps_small_updates(self) -> bool:
        return self.rounding is not None and self.rounding.keeps_small_updates

    @property
    def loss_scale(self) -> str | None:
        return self.skipping.loss_scale if self.skipping else None


def _widens_half_precision(stage: Stage) -> bool:
    dtypes = from_record(stage.dtypes) + from_record(stage.grad_dtypes)
    return stage.rounding is not None and any(map(is_half, dtypes))


# The wrong orders that a stage may declare. `order.py` checks them.
_SWAP = "Swap the two: {inner}({outer}(tx, ...))."
ROUNDING_INSIDE = Conflict(
    "inside",
    _widens_half_precision,
    "gradients would be rounded to half precision on the way there",
    _SWAP,
    refused_by_init=True,
)
WINDOW_INSIDE = Conflict(
    "inside",
    lambda stage: stage.window,
    "rows would be mixed up, since each micro-batch touches other rows",
    "Concatenate the Rows of a window into one step, or add them to an accumulator().",
    refused_by_init=True,
)
SKIP_OUTSIDE = Conflict(
    "outside",
    lambda stage: stage.skipping and not stage.loss_scale,  # `scale_loss` refuses two scales.
    "the outer one judges gradients that are still scaled, and meets every overflow first",
    _SWAP,
    refused_by_init=False,
)
