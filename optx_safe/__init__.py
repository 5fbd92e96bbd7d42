"""Checked, fast Optax transformations that train well in half precision."""

from optx_safe._accumulate import accumulate
from optx_safe._accumulator import accumulator
from optx_safe._adadelta import adadelta, scale_by_adadelta
from optx_safe._apply_updates import apply_updates
from optx_safe._audit import audit
from optx_safe._check_state import check_state
from optx_safe._errors import DtypeError, MismatchError, ShapeError, StructureError
from optx_safe._guard import guard
from optx_safe._has_updated import has_updated
from optx_safe._loss_scaling import loss_scaling, scale_loss
from optx_safe._mixed_precision import mixed_precision
from optx_safe._report import Report
from optx_safe._same_dtype import assert_same_float_dtype
from optx_safe._sgd import sgd
from optx_safe._skip_nonfinite import skip_nonfinite

__all__ = [
    "DtypeError",
    "MismatchError",
    "Report",
    "ShapeError",
    "StructureError",
    "accumulate",
    "accumulator",
    "adadelta",
    "apply_updates",
    "assert_same_float_dtype",
    "audit",
    "check_state",
    "guard",
    "has_updated",
    "loss_scaling",
    "mixed_precision",
    "scale_by_adadelta",
    "scale_loss",
    "sgd",
    "skip_nonfinite",
]
