"""What a program costs."""

from optx_safe._ir.cost.memory import device_bytes, timeline
from optx_safe._ir.cost.products import Work, work

__all__ = ["Work", "device_bytes", "timeline", "work"]
