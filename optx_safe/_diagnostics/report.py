"""What an audit found, as plain data."""

import dataclasses

from optx_safe._base.sizes import size_text
from optx_safe._diagnostics import display
from optx_safe._diagnostics.entries import Finding, Leaf


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The result of `audit`. It prints as a table, and shows as HTML in Jupyter.

    `dataclasses.asdict` turns it into something that `json.dumps` accepts.

    Attributes:
        optimizer: A description of the transformation.
        weights: The number of trainable weights.
        param_bytes: The size of the parameters.
        state_bytes: The size of the whole state, counters included.
        leaves: One entry for each array in the parameters.
        findings: What is wrong.
        unchecked: What could not be checked, and why.
    """

    optimizer: str
    weights: int
    param_bytes: int
    state_bytes: int
    leaves: tuple[Leaf, ...]
    findings: tuple[Finding, ...]
    unchecked: tuple[str, ...] = ()

    @property
    def state_bytes_per_weight(self) -> float:
        """`state_bytes / weights`, or 0 if there are no weights."""
        return self.state_bytes / self.weights if self.weights else 0.0

    def __repr__(self) -> str:
        return display.as_text(self._page())

    def _repr_html_(self) -> str:
        return display.as_html(self._page())

    def _page(self) -> display.Page:
        totals = (
            f"{self.weights:,} weights in {size_text(self.param_bytes)}; state "
            f"{size_text(self.state_bytes)}, {self.state_bytes_per_weight:.2f} B/weight"
        )
        return display.Page(self.optimizer, totals, self.leaves, self.findings, self.unchecked)
