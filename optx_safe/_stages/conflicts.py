"""The wrong orders that a stage may declare. `order.py` checks them."""

from optx_safe._base.dtypes import from_record, is_half
from optx_safe._stages.stage import Conflict, Stage

_SWAP = "Swap the two: {inner}({outer}(tx, ...))."


def _widens_half_precision(stage: Stage) -> bool:
    dtypes = from_record(stage.dtypes) + from_record(stage.grad_dtypes)
    return stage.rounding is not None and any(map(is_half, dtypes))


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
