"""Update plus apply, beside Optax, PyTorch and the speed of memory."""

import math
from unittest import mock

import jax.numpy as jnp
import optax

import optx_safe
from benchmarks import pages, plot, torch_peers
from benchmarks.timing import PAIRS, TREES, Shapes, compiled_step, interleaved, step_runner, weights

_HALF = "Compensated Adadelta, bfloat16"
_STEPS = {name: (*pair, jnp.float32) for name, pair in PAIRS.items()} | {
    _HALF: (optx_safe.mixed_precision(optx_safe.adadelta()), optax.adadelta(1.0), jnp.bfloat16)
}
_ADD = "`p += g`"
# Bytes for each weight that a single pass must read and write.
_TRAFFIC = {_ADD: 12, "Adadelta": 28, "momentum SGD": 20}


def run(write: bool) -> str:
    rows, others = [], ""
    for tree, shapes in TREES.items():
        runners = {}
        for name, (ours, theirs, dtype) in _STEPS.items():
            runners[name] = step_runner(ours, shapes, dtype)
            runners[f"Optax {name}"] = step_runner(theirs, shapes)
        with_peers = not rows
        if with_peers:
            runners |= {_ADD: step_runner(optax.identity(), shapes)} | torch_peers.runners(shapes)
        ms = interleaved(runners)
        label = f"{tree}, {weights(shapes) / 1e6:.3g}M"
        rows += [[label, *_row(name, ms, shapes)] for name in _STEPS]
        if with_peers:
            others = _others(ms)
            if write:
                plot.step_times(list(_STEPS), ms, weights(shapes), pages.DOCS / "step-times.png")
    header = ["Tree, weights", "Step", "Ours, ms", "Optax, ms", "Speed-up", "Temporaries, B/weight"]
    footer = pages.machine(*["torch"] * torch_peers.INSTALLED)
    return f"{pages.table(header, rows, 2)}\n\nOn the four large leaves:\n\n{others}\n\n{footer}"


def turns() -> str:
    rows = []
    for tree, shapes in list(TREES.items())[:2]:
        runners = {name: step_runner(optx_safe.adadelta(), shapes) for name in ("with", "without")}
        with mock.patch("optx_safe._numerics.turns._WORTH_WAITING", math.inf):
            runners["without"]()  # The first call traces it.
        on, off = interleaved(runners, rounds=31).values()
        rows.append([tree, f"{on:.3g}", f"{off:.3g}", f"{off / on:.2f}x"])
    header = ["Tree", "In turn, ms", "All at once, ms", "Speed-up"]
    return f"{pages.table(header, rows)}\n\n{pages.machine()}"


def _row(name: str, ms: dict[str, float], shapes: Shapes) -> list[str]:
    ours, theirs, dtype = _STEPS[name]
    temporaries = [
        compiled_step(tx, shapes, its_dtype).memory_analysis().temp_size_in_bytes / weights(shapes)
        for tx, its_dtype in ((ours, dtype), (theirs, jnp.float32))
    ]
    mine, peer = ms[name], ms[f"Optax {name}"]
    memory = f"{temporaries[0]:.1f} against {temporaries[1]:.1f}"
    return [name, f"{mine:.3g}", f"{peer:.3g}", f"{peer / mine:.2f}x", memory]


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
