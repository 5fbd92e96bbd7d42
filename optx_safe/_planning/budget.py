"""What `memory` means on this device."""

import math
from typing import Literal

import jax

from optx_safe._planning.drafts import Costed
from optx_safe._planning.search import Planner

Memory = int | Literal["least"] | None
_SLACK = 1.01  # The last percent of the bytes can cost much time, in small tiles.


def chosen(planner: Planner, memory: Memory, platform: str, copies: int) -> Costed | None:
    """`None` if no plan fits. By default it leaves room for `copies`, which no plan counts."""
    if memory is not None and memory != "least":
        return planner.fastest(memory)
    least = planner.leanest.fewest_bytes
    size = _size_of_a_device(platform) if memory is None else None
    free = 0 if size is None else size - least
    return planner.fastest(max(math.ceil(_SLACK * least), least + min(free // 2, free - copies)))


def _size_of_a_device(platform: str) -> int | None:
    """Its limit, and not what is free now, so that all hosts agree."""
    try:
        reports = [device.memory_stats() or {} for device in jax.local_devices(backend=platform)]
    except RuntimeError:  # The step is only being compiled for that platform.
        return None
    return min(report.get("bytes_limit", 0) for report in reports) or None
