"""The manual's plots."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.h100 import Figures

_TORCH = {"Adadelta": "PyTorch Adadelta, compiled", "Momentum SGD": "PyTorch momentum SGD, fused"}
_BAR = 0.27
_STYLES: list[dict[str, Any]] = [
    {"color": "#0072b2", "marker": "o"},
    {"color": "#e69f00", "marker": "o"},
    {"color": "#555555", "marker": "s", "linestyle": ""},
    {"color": "#555555", "marker": "x", "linestyle": "", "markersize": 9},
]


def step_times(steps: Sequence[str], ms: Mapping[str, float], weights: int, path: Path) -> None:
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes = figure.subplots()
    series = {
        "Optax, float32": ("#999999", [f"Optax {step}" for step in steps]),
        "optx_safe": ("#0072b2", steps),
        "PyTorch, compiled or fused": ("#e69f00", [_TORCH.get(step, "") for step in steps]),
    }
    for offset, (label, (color, names)) in enumerate(series.items(), -1):
        bars = {row + offset * _BAR: ms[name] for row, name in enumerate(names) if name in ms}
        if bars:
            drawn = axes.barh(list(bars), list(bars.values()), _BAR, color=color, label=label)
            axes.bar_label(drawn, fmt="%.0f", padding=3)
    axes.set_yticks(range(len(steps)), [step.replace(", ", ",\n") for step in steps])
    axes.invert_yaxis()
    axes.set_xlabel(
        f"Milliseconds for update plus apply, {weights / 1e6:.1f}M weights (less is better)"
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=120)


def loss_curves(curves: Mapping[str, Sequence[float]], path: Path) -> None:
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes = figure.subplots()
    for (label, losses), color, width, order in zip(
        curves.items(), ("#0072b2", "#bbbbbb"), (1.5, 5), (2, 1), strict=True
    ):
        axes.plot(
            range(1, len(losses) + 1), losses, color=color, lw=width, zorder=order, label=label
        )
    axes.set(xlabel="Step", ylabel="Training loss")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=120)


def time_against_memory(points: Mapping[str, Sequence[Figures]], path: Path) -> None:
    """A contestant with one point gets a mark."""
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    for (label, own), style in zip(points.items(), _STYLES, strict=True):
        peaks, seconds, _ = zip(*sorted(own), strict=True)
        axes.plot([peak / 1e9 for peak in peaks], seconds, label=label, **style)
    axes.set(xlabel="Compiled peak, GB", ylabel="A step by the clock, s", ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=120)
