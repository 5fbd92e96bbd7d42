"""Checks each feature on whatever accelerator JAX finds, or else the CPU, and times whole steps.

It downloads nothing, and needs only JAX, Optax and chex: `python -m benchmarks.device`.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import jax
import optax

from benchmarks import pages
from benchmarks.device_checks import CHECKS
from benchmarks.real_cases import CONTESTANTS, Case, started
from benchmarks.timing import interleaved, process_peak, repeat
from examples import llama

_SMALL = llama.Config(8192, 512, 1536, 15, 8)
_LARGE = llama.Config(32_000, 2048, 5632, 8, 16)


def _measure(name: str) -> dict[str, Any]:
    device = jax.devices()[0]
    case = Case(_SMALL, 4, 128, 4) if device.platform == "cpu" else Case(_LARGE, 4, 512, 4)
    step, carry, rows = started(*case.contestant(name, device.platform))
    weights = optax.tree.size(carry[0])
    (ms,) = interleaved({"": repeat(step, carry, rows, calls=1)}, 3).values()
    return {"ms": ms, "peak": peak(device) / weights}


def peak(device: Any) -> int:
    if device.platform == "cpu":
        return process_peak()
    stats = device.memory_stats()
    # A TPU counts a program's temporaries apart from its arrays.
    reserved = stats.get("peak_bytes_reserved", 0) if device.platform == "tpu" else 0
    return stats["peak_bytes_in_use"] + reserved


def in_own_process(*names: str, module: str = "benchmarks.device") -> dict[str, Any]:
    """A device's peak cannot be reset, and one failure must not lose the other results."""
    command = [sys.executable, "-m", module, *names]
    done = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True)
    if done.returncode:
        print(done.stderr, file=sys.stderr)
        out_of_memory = "RESOURCE_EXHAUSTED" in done.stderr
        return {"failure": "out of memory" if out_of_memory else f"exit status {done.returncode}"}
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    """This process leaves the device to its children, and so never touches it itself."""
    rows, wrong = [], []
    for name, check in CHECKS.items():
        found = in_own_process(name)
        is_right = found.get("error", float("nan")) < check.tolerance
        error = found.get("failure") or f"{found['error']:.1e}"
        rows.append([name, error, check.tolerance, "right" if is_right else "WRONG"])
        wrong += [] if is_right else [name]
    print(pages.table(["Check", "Error", "Allowed", "Result"], rows), end="\n\n", flush=True)

    rows = []
    for name in CONTESTANTS:
        found = in_own_process(name)
        if failure := found.get("failure"):
            rows.append([name, failure, "-"])
            wrong += [] if failure == "out of memory" else [name]
        else:
            rows.append([name, f"{found['ms']:.0f}", f"{found['peak']:.1f}"])
    print(pages.table(["Step", "ms", "Real peak, B/weight"], rows))
    print(f"\n{in_own_process('machine').get('name', '')}")
    print("On a CPU, the peak is the whole process's, the compiler included.")
    if wrong:
        raise SystemExit(f"These failed: {'; '.join(wrong)}")


def _one(name: str) -> dict[str, Any]:
    if name in CHECKS:
        return {"error": CHECKS[name].error()}
    return {"name": pages.machine()} if name == "machine" else _measure(name)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(_one(sys.argv[1])))
    else:
        main()
