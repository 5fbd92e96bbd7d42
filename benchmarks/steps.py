"""Update plus apply, beside Optax, PyTorch and the speed of memory."""

import math
from unittest import mock

import jax.numpy as jnp
import optax

from benchmarks import pages, plot, torch_peers
from benchmarks.timing import (
    PAIRS,
    STEPS,
    TREES,
    Shapes,
    compiled_step,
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
        rows += [[tree, f"{weights(shapes) / 1e6:.3g}M", *_row(name, ms, shapes)] for name in STEPS]
        if with_peers:
            others = _others(ms)
            if write:
                plot.step_times(list(STEPS), ms, weights(shapes), pages.DOCS / "step-times.png")
    header = [
        "Tree",
        "Weights",
        "Step",
        "Ours, ms",
        "Optax, ms",
        "Speed-up",
        "Temporaries, B/weight",
        "Optax",
    ]
    footer = pages.machine(*["torch"] * torch_peers.INSTALLED)
    return f"{pages.table(header, rows, 3)}\n\nOn the four large leaves:\n\n{others}\n\n{footer}"


def adadelta() -> str:
    """Its speed-up depends on the tree and on the compiler, and so does that of taking turns."""
    (tx, peer), rows = PAIRS["Adadelta"], []
    trees: dict[str, Shapes] = {
        "3 leaves of 4M": [(2000, 2000)] * 3,
        "Transformer": TREES["Transformer"],
    }
    for tree, shapes in trees.items():
        runners = {
            name: step_runner(one, shapes) for name, one in zip("abc", (tx, tx, peer), strict=True)
        }
        with mock.patch("optx_safe._numerics.leaf_order._WORTH_WAITING", math.inf):
            runners["b"]()  # The first call traces it.
        ours, at_once, theirs = interleaved(runners).values()
        rows.append([tree, f"{ours:.3g}", f"{theirs / ours:.2f}x", f"{theirs / at_once:.2f}x"])
    header = ["Tree", "Ours, ms", "Speed-up", "Speed-up without turns"]
    return f"{pages.table(header, rows)}\n\n{pages.machine()}"


def _row(name: str, ms: dict[str, float], shapes: Shapes) -> list[str]:
    ours, theirs, dtype = STEPS[name]
    temporaries = [
        compiled_step(tx, shapes, its_dtype).memory_analysis().temp_size_in_bytes / weights(shapes)
        for tx, its_dtype in ((ours, dtype), (theirs, jnp.float32))
    ]
    mine, peer = ms[name], ms[f"Optax {name}"]
    return [
        name,
        *(f"{time:.3g}" if time < 999 else f"{time:.0f}" for time in (mine, peer)),
        f"{peer / mine:.2f}x",
        *(f"{x:.1f}" for x in temporaries),
    ]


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
