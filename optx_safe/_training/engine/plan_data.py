"""A plan, as plain data."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class PieceSummary:
    weights: tuple[str, ...]  # The paths of those that get a gradient from it.
    layers: int | None  # Of a stack.
    gradient_bytes: int  # In at least float32. Of one layer, in a stack.
    kept_bytes: int  # Of the activations that it leaves for the backward pass.
    working_bytes: int  # An estimate for its backward pass, with all gradients that wait.


@dataclasses.dataclass(frozen=True)
class PlanData:
    pieces: tuple[PieceSummary, ...]
    late: tuple[tuple[str, str], ...]  # The path of each gradient that is held for longer, and why.
    frozen: tuple[str, ...]
    weights: int
    held_bytes: int  # Of the parameters and the state.

    @property
    def kept_bytes(self) -> int:
        return sum(piece.kept_bytes for piece in self.pieces)

    @property
    def working_bytes(self) -> int:
        return max(piece.working_bytes for piece in self.pieces)

    @property
    def peak_bytes(self) -> int:
        """An estimate, for a step whose parameters and state are donated."""
        return self.held_bytes + self.kept_bytes + self.working_bytes
