"""Checked, fast Optax transformations that train well in half precision."""

from optx_safe import _moved
from optx_safe._base.by_value import Transformation
from optx_safe._base.coded import Codes
from optx_safe._base.errors import (
    DtypeError,
    MismatchError,
    ShapeError,
    StructureError,
    WideStateWarning,
)
from optx_safe._base.rows import Rows
from optx_safe._contract.apply_updates import apply_updates
from optx_safe._contract.check_state import check_state
from optx_safe._contract.same_dtype import assert_same_float_dtype
from optx_safe._diagnostics.audit import audit
from optx_safe._diagnostics.entries import Finding, Leaf
from optx_safe._diagnostics.report import Report
from optx_safe._readers.full_precision import from_full_precision, full_precision
from optx_safe._readers.has_updated import has_updated
from optx_safe._readers.metrics import metrics
from optx_safe._readers.plain_state import from_plain_state, plain_state
from optx_safe._readers.scale_loss import scale_loss
from optx_safe._states import (
    AccumulateState,
    AccumulatorState,
    AdadeltaState,
    GuardState,
    LossScalingState,
    MixedPrecisionState,
    QuantizedState,
    RowSparseState,
    ScaleByAdadeltaState,
    SgdState,
    SkipNonfiniteState,
    SkipSpikesState,
)
from optx_safe._training.layerwise_step import layerwise_step
from optx_safe._training.microbatched_grad import microbatched_grad
from optx_safe._training.nnx_step import NnxStep, nnx_step
from optx_safe._training.plan import Plan
from optx_safe._training.train_step import TrainStep, train_step
from optx_safe._transforms.accumulation.accumulate import accumulate
from optx_safe._transforms.accumulation.accumulator import Accumulator, accumulator
from optx_safe._transforms.guard import guard
from optx_safe._transforms.mixed_precision import mixed_precision
from optx_safe._transforms.optimizers.adadelta import adadelta, scale_by_adadelta
from optx_safe._transforms.optimizers.sgd import sgd
from optx_safe._transforms.quantize_state.quantize_state import quantize_state
from optx_safe._transforms.row_sparse import row_sparse
from optx_safe._transforms.skipping.loss_scaling import loss_scaling
from optx_safe._transforms.skipping.skip_nonfinite import skip_nonfinite
from optx_safe._transforms.skipping.skip_spikes import skip_spikes

__version__ = "0.4.0"
__all__ = [
    "AccumulateState",
    "Accumulator",
    "AccumulatorState",
    "AdadeltaState",
    "Codes",
    "DtypeError",
    "Finding",
    "GuardState",
    "Leaf",
    "LossScalingState",
    "MismatchError",
    "MixedPrecisionState",
    "NnxStep",
    "Plan",
    "QuantizedState",
    "Report",
    "RowSparseState",
    "Rows",
    "ScaleByAdadeltaState",
    "SgdState",
    "ShapeError",
    "SkipNonfiniteState",
    "SkipSpikesState",
    "StructureError",
    "TrainStep",
    "Transformation",
    "WideStateWarning",
    "accumulate",
    "accumulator",
    "adadelta",
    "apply_updates",
    "assert_same_float_dtype",
    "audit",
    "check_state",
    "from_full_precision",
    "from_plain_state",
    "full_precision",
    "guard",
    "has_updated",
    "layerwise_step",
    "loss_scaling",
    "metrics",
    "microbatched_grad",
    "mixed_precision",
    "nnx_step",
    "plain_state",
    "quantize_state",
    "row_sparse",
    "scale_by_adadelta",
    "scale_loss",
    "sgd",
    "skip_nonfinite",
    "skip_spikes",
    "train_step",
]

_moved.keep_old_paths()
