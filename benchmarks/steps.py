"""Update plus apply, beside Optax, PyTorch and the speed of memory."""

import optax

from benchmarks import pages, plot, torch_peers
from benchmarks.timing import (
    STEPS,
    TREES,
    interleaved,
    step_runner,
    weights,
)

_ADD = "`p += g`"
# Bytes for each weight that a single pass must read and write.
_TRAFFIC = {_ADD: 12, "Adadelta": 28, "momentum SGD": 20}


def run(write: bool) -> str:
    rows, others = [], ""
    for tree, shapes in TREES.items():
        runners = {}
        for name, (ours, theirs, dtype) in STEPS.items():
            runners[name] = step_runner(ours, shapes, dtype)
            runners[f"Optax {name}"] = step_runner(theirs, shapes)
        with_peers = tree == "4 large leaves"
        if with_peers:
            runners |= {_ADD: step_runner(optax.identity(), shapes)} | torch_peers.runners(shapes)
        ms = interleaved(runners, rounds=3 if tree == "4 huge leaves" else 15)
        speed_ups = (f"{ms[f'Optax {name}'] / ms[name]:.2f}x" for name in STEPS)
        rows.append([tree, f"{weights(shapes) / 1e6:.3g}M", *speed_ups])
        if with_peers:
            others = _others(ms)
            if write:
                plot.step_times(list(STEPS), ms, weights(shapes), pages.DOCS / "step-times.png")
    footer = pages.machine(*["torch"] * torch_peers.INSTALLED)
    table = pages.table(["Tree", "Weights", *STEPS], rows)
    return f"{table}\n\nOn the four large leaves:\n\n{others}\n\n{footer}"


def _others(ms: dict[str, float]) -> str:
    times = {
        f"Memory limit for {name}, {size} B/weight": ms[_ADD] * size / _TRAFFIC[_ADD]
        for name, size in _TRAFFIC.items()
    } | {name: time for name, time in ms.items() if name.startswith("PyTorch")}

    def ratio(name: str, time: float) -> str:
        ours = ms["Adadelta" if "Adadelta" in name else "Momentum SGD"]
        return "" if _ADD in name else f"{ours / time:.2f}"

    rows = [[name, f"{time:.3g}", ratio(name, time)] for name, time in times.items()]
    return pages.table(["Reference", "ms", "Our time over this"], rows)
