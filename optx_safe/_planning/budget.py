"""What `memory` means on this device."""

import math
from typing import Literal

import jax

from optx_safe._planning.drafts import Costed
from optx_safe._planning.search import Planner

Memory = int | Literal["least"] | None
# The fewest bytes can cost much time. "least" allows some more for larger tiles,
_FOR_TILES = 1.01
# and some more for an order of work that takes at most this share of the leanest one's time.
_FOR_ANOTHER_ORDER, _MUCH_FASTER = 1.05, 0.75


def chosen(planner: Planner, memory: Memory, platform: str, copies: int) -> Costed | None:
    """`None` if no plan fits. By default it leaves room for `copies`, which no plan counts."""
    if memory is not None and memory != "least":
        return planner.fastest(memory) or _least_within(planner, memory)
    size = _size_of_a_device(platform) if memory is None else None
    least = _least(planner)
    free = 0 if size is None else size - least
    return planner.fastest(least + max(min(free // 2, free - copies), 0))


def _least(planner: Planner) -> int:
    leanest = planner.leanest
    sizes = [
        draft.fewest_bytes
        for draft in planner.starts_within(_FOR_ANOTHER_ORDER * leanest.fewest_bytes)
        if draft.fewest_seconds <= _MUCH_FASTER * leanest.fewest_seconds
    ]
    return max(math.ceil(_FOR_TILES * leanest.fewest_bytes), min(sizes, default=0))


def _least_within(planner: Planner, memory: int) -> Costed | None:
    """A higher rung can be leaner than its start, and the peak of any plan is a fair budget."""
    least = planner.fastest(_least(planner))
    return least if least and least.peak <= memory else None


def _size_of_a_device(platform: str) -> int | None:
    """Its limit, and not what is free now, so that all hosts agree."""
    try:
        devices = jax.local_devices(backend="gpu" if platform == "cuda" else platform)
        reports = [device.memory_stats() or {} for device in devices]
    except RuntimeError:  # The step is only being compiled for that platform.
        return None
    return min(report.get("bytes_limit", 0) for report in reports) or None
