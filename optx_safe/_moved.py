"""Module paths that released pickles name, and where their contents are now."""

import sys

_PUBLIC = (
    "_accumulate",
    "_accumulator",
    "_adadelta",
    "_apply_updates",
    "_audit",
    "_check_state",
    "_guard",
    "_has_updated",
    "_loss_scaling",
    "_mixed_precision",
    "_report",
    "_same_dtype",
    "_sgd",
    "_skip_nonfinite",
)
_MOVED = dict.fromkeys(_PUBLIC, "optx_safe") | {
    "_transforms.accumulator": "optx_safe",
    "_transforms.gradients.layerwise_step": "optx_safe",
    "_transforms.gradients.microbatched_grad": "optx_safe",
    "_by_value": "optx_safe._base.by_value",
    "_step": "optx_safe._contract.step",
}


def keep_old_paths() -> None:
    for old, new in _MOVED.items():
        sys.modules[f"optx_safe.{old}"] = sys.modules[new]
