"""Runs each recipe on whatever accelerator JAX finds, or else the CPU, and checks it on the CPU.

It downloads nothing, and needs only JAX, Optax and chex: `python -m benchmarks.device`.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

import optx_safe
from benchmarks import pages, whole_step
from benchmarks.timing import interleaved, repeat
from examples import llama

_SMALL = llama.Config(512, 128, 384, 4, 4)
_LARGE = llama.Config(32_000, 2048, 5632, 8, 16)
_RECIPES = list(whole_step.RECIPES)
# Rounding differs between devices, and Adam turns a last-place difference into a whole step.
_TOLERANCE = 0.25


def _move(recipe: whole_step.Recipe) -> np.ndarray[Any, Any]:
    """What three steps do to the true weights of a small model."""

    def flat(params: Any, state: Any) -> np.ndarray[Any, Any]:
        weights = jax.tree.leaves(optx_safe.full_precision(params, state))
        return np.concatenate([np.ravel(leaf) for leaf in weights])

    step, carry, rows = whole_step.start(recipe, _SMALL, 32)
    before = flat(*carry)
    for _ in range(3):
        carry = step(*carry, rows)
    return flat(*carry) - before


def _measure(recipe: whole_step.Recipe) -> dict[str, Any]:
    device = jax.devices()[0]
    config, tokens = (whole_step.LLAMA_60M, 128) if device.platform == "cpu" else (_LARGE, 512)
    (ms,) = interleaved(
        {"": repeat(*whole_step.start(recipe, config, tokens), calls=1)}, 3
    ).values()
    if device.platform == "cpu":  # The whole process. macOS counts bytes, and Linux kilobytes.
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
            1 if sys.platform == "darwin" else 1024
        )
    else:
        stats = device.memory_stats()
        # A TPU counts a program's temporaries apart from its arrays.
        reserved = stats.get("peak_bytes_reserved", 0) if device.platform == "tpu" else 0
        peak = stats["peak_bytes_in_use"] + reserved
    return {
        "ms": ms,
        "peak": peak,
        "weights": whole_step.weights(config),
        "on": pages.machine(),
        "platform": device.platform,
    }


def _in_own_process(name: str, file: Path, timed: bool) -> dict[str, Any]:
    """A device's peak cannot be reset. Unless `timed`, it runs on the CPU."""
    command = [sys.executable, "-m", "benchmarks.device", "--recipe", name, "--into", file]
    environment = os.environ | ({} if timed else {"JAX_PLATFORMS": "cpu"})
    subprocess.run(
        command + ["--timed"] * timed, cwd=Path(__file__).parent.parent, env=environment, check=True
    )
    return json.loads(file.read_text()) | {"move": np.load(file.with_suffix(".npy"))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for private in ("--recipe", "--into"):
        parser.add_argument(private, help=argparse.SUPPRESS)
    parser.add_argument("--timed", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.recipe:
        recipe, file = whole_step.RECIPES[arguments.recipe], Path(arguments.into)
        file.write_text(json.dumps(_measure(recipe) if arguments.timed else {}))
        np.save(file.with_suffix(".npy"), _move(recipe))
        return

    results, errors = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        for name in _RECIPES:
            found = results[name] = _in_own_process(name, Path(folder, "result.json"), timed=True)
            if found["platform"] != "cpu":
                expected = _in_own_process(name, Path(folder, "result.json"), timed=False)["move"]
                errors[name] = np.linalg.norm(found["move"] - expected) / np.linalg.norm(expected)
    rows = []
    for name, found in results.items():
        error = f"{errors[name]:.3f}" if name in errors else "-"
        rows.append([name, error, f"{found['ms']:.0f}", f"{found['peak'] / found['weights']:.1f}"])
    print(pages.table(["Step", "Differs from the CPU by", "ms", "Real peak, B/weight"], rows))
    first = results[_RECIPES[0]]
    print(f"\n{first['weights']:,} weights. {first['on']}")
    if first["platform"] == "cpu":
        print("No accelerator was found. The peak is the whole process's, the compiler included.")
    if wrong := [name for name, error in errors.items() if not error < _TOLERANCE]:
        raise SystemExit(f"These differ from the CPU by more than {_TOLERANCE}: {'; '.join(wrong)}")


if __name__ == "__main__":
    main()
