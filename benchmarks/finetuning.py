"""The fine-tuning example, beside plain float32 Optax on the same data."""

import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import pages, plot

_SCRIPT = Path(__file__).parent.parent / "examples/finetune.py"
_RUNS = {"Ours": [], "Float32 Optax": ["--plain"]}
_HEADER = ["Loss before", "Loss after", "Step, s", "Whole run, min", "Process peak, GB"]
# A child's peak starts at its parent's, so a small process stands between. If the first argument
# is a path, it kills the run once that exists, and starts it again.
_PEAK = """
import os, resource, subprocess, sys, time
stop_at, *command = sys.argv[1:]
if stop_at:
    first = subprocess.Popen(command)
    while first.poll() is None and not os.path.exists(stop_at):
        time.sleep(1)
    first.kill()
    first.wait()
subprocess.run(command, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def _measure(options: list[str], killed_after: int | None = None) -> tuple[list[str], list[float]]:
    """The cells under `_HEADER`, and each step's loss."""
    with tempfile.TemporaryDirectory() as out:
        stop_at = f"{out}/checkpoints/{killed_after}" if killed_after else ""
        began, command = time.perf_counter(), [sys.executable, _SCRIPT, "--out", out, *options]
        printed = subprocess.check_output(
            [sys.executable, "-c", _PEAK, stop_at, *command], text=True
        )
        minutes = (time.perf_counter() - began) / 60
        log = [*map(json.loads, Path(out, "log.jsonl").read_text().splitlines())]
    peak = int(printed.split()[-1]) * 1024  # Linux counts kilobytes.
    before, after = re.findall(r"([\d.]+) (?:before|after)", printed)
    seconds = statistics.median(entry["seconds"] for entry in log)
    cells = [before, after, f"{seconds:.1f}", f"{minutes:.1f}", f"{peak / 1e9:.2f}"]
    return cells, [entry["loss"] for entry in log]


def run(write: bool) -> str:
    results = {name: _measure(options) for name, options in _RUNS.items()}
    if write:
        plot.loss_curves(
            {name: curve for name, (_, curve) in results.items()}, pages.DOCS / "finetune.png"
        )
    rows = [[name, *cells] for name, (cells, _) in results.items()]
    return f"{pages.table(['distilgpt2', *_HEADER], rows)}\n\n{pages.machine()}"


def largest() -> str:
    options = [
        "--model",
        "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        "--steps",
        "3",
        "--save-every",
        "2",
    ]
    cells = _measure(options, killed_after=2)[0]
    return f"{pages.table(['SmolLM2', *_HEADER], [['1.7B, 3 steps', *cells]])}\n\n{pages.machine()}"
