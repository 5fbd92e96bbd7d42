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
_RUNS = {"bfloat16, int8 residual, 8-bit AdamW": [], "Optax, float32": ["--plain"]}
# A child's peak starts at its parent's, so a small process stands between.
_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def run(write: bool) -> str:
    rows, curves = [], {}
    for name, options in _RUNS.items():
        with tempfile.TemporaryDirectory() as out:
            began, command = time.perf_counter(), [sys.executable, _SCRIPT, "--out", out, *options]
            printed = subprocess.check_output([sys.executable, "-c", _PEAK, *command], text=True)
            peak = int(printed.split()[-1]) * 1024  # Linux counts kilobytes.
            minutes = (time.perf_counter() - began) / 60
            log = [*map(json.loads, Path(out, "log.jsonl").read_text().splitlines())]
        size, before, after = re.findall(r"([\d.]+) (?:bytes per weight|before|after)", printed)
        seconds = statistics.median(entry["seconds"] for entry in log)
        rows.append(
            [name, size, before, after, f"{seconds:.2f}", f"{minutes:.1f}", f"{peak / 1e9:.2f}"]
        )
        curves[name] = [entry["loss"] for entry in log]
    if write:
        plot.loss_curves(curves, pages.DOCS / "finetune.png")
    header = [
        "Recipe",
        "Held, B/weight",
        "Loss before",
        "Loss after",
        "Step, s",
        "Whole run, min",
        "Process peak, GB",
    ]
    return f"{pages.table(header, rows)}\n\n{pages.machine()}"
