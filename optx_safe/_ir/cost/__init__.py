"""The one account of what a program costs, from its types alone. `targets` has its figures.

```text
fusion    which values XLA is expected to write to memory
memory    the bytes that are held at each operation
products  the flops of matrix products and of kernels
timing    the seconds of each operation
```
"""

from optx_safe._ir.cost.fusion import device_bytes, stored
from optx_safe._ir.cost.memory import Moment, margin_of, temporaries, timeline
from optx_safe._ir.cost.products import flops, flops_without_replays
from optx_safe._ir.cost.timing import seconds_by_op, seconds_of, seconds_to_keep, seconds_to_stack

__all__ = [
    "Moment",
    "device_bytes",
    "flops",
    "flops_without_replays",
    "margin_of",
    "seconds_by_op",
    "seconds_of",
    "seconds_to_keep",
    "seconds_to_stack",
    "stored",
    "temporaries",
    "timeline",
]
