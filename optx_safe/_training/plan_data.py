"""A plan, as plain data."""

import dataclasses

from optx_safe._attention.ways import Summary


@dataclasses.dataclass(frozen=True)
class PieceSummary:
    weights: tuple[str, ...]  # The paths of those that get a gradient from it.
    layers: int | None  # Of a stack.
    gradient_bytes: int  # Of those weights, in at least float32.
    # At the piece's own peak: the checkpoints and gradients that wait, and what it needs itself.
    kept_bytes: int
    working_bytes: int


@dataclasses.dataclass(frozen=True)
class PlanData:
    pieces: tuple[PieceSummary, ...]
    late: tuple[tuple[str, str], ...]
    whole: tuple[tuple[str, str], ...]
    frozen: tuple[str, ...]
    weights: int
    held_bytes: int  # Of all arguments.
    peak_bytes: int
    work: float
    attention: tuple[Summary, ...] = ()
    seconds: float = 0.0
    left_to_xla: str | None = None
