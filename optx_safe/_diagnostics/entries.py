"""The entries of a report, as plain data."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One parameter. The three shares run from 0 to 1, and are `None` unless measured.

    Attributes:
        path: Its place in the tree.
        size: The number of weights.
        dtype: The parameter's dtype.
        grad_dtype: The gradient's dtype; `None` if it is frozen.
        update_dtype: The update's dtype; `None` if there is none.
        state_dtypes: The dtype of each state leaf that belongs to it.
        state_bytes: The size of those leaves.
        lost_updates: The share of non-zero updates that rounding drops for good.
        nonfinite_grads: The share of gradients that are inf or NaN.
        underflowed_grads: The share of gradients below the normal range of their dtype.
    """

    path: str
    size: int
    dtype: str
    grad_dtype: str | None
    update_dtype: str | None
    state_dtypes: tuple[str, ...]
    state_bytes: int
    lost_updates: float | None = None
    nonfinite_grads: float | None = None
    underflowed_grads: float | None = None


@dataclasses.dataclass(frozen=True)
class Finding:
    """One problem.

    Attributes:
        kind: A stable name, such as `"state-drift"`.
        summary: What is wrong.
        leaves: A `(path, detail)` pair for each leaf concerned.
        remedy: What to do about it.
    """

    kind: str
    summary: str
    leaves: tuple[tuple[str, str], ...]
    remedy: str
