"""Compiles each step for an H100, which need not be present, and reads the code. Nothing runs.

It fails if a step misses what the manual promises.
"""

import argparse
import functools
import math
import os
import re
import time
from typing import Any, NamedTuple

os.environ["JAX_PLATFORMS"] = "cpu"  # Before JAX loads.

import jax
import numpy as np
import optax
from jax.experimental.topologies import get_topology_desc

import optx_safe
from benchmarks import any_model, pages, real_batches, whole_step
from benchmarks.timing import ADAMW, PAIRS, STEPS, Shapes, compiled_step, eight_bits, weights

# For each width, that of the keys and of the MLP: SmolLM2-135M, Qwen2-0.5B and Qwen2-7B.
_LAYERS = {576: (192, 1536), 896: (128, 4864), 3584: (512, 18_944)}
_FREE = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast")
_OPTIONS: dict[str, Any] = {"xla_gpu_autotune_level": 0}
# The H100 SXM's published figures, as a GpuTargetConfigProto.
_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 12 }
runtime_version { major: 13 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  device_memory_size: 85000000000  memory_bandwidth: 3352320000000
}
"""
_ADADELTA, _THEIRS = PAIRS["Adadelta"]
_CLIPPED = optax.chain(optax.clip_by_global_norm(1.0), ADAMW)
_with_int8_residual = functools.partial(optx_safe.mixed_precision, residual_dtype="int8")
_STEPS = STEPS | {
    "Skipping Adadelta": (
        optx_safe.skip_nonfinite(_ADADELTA),
        optax.apply_if_finite(_THEIRS, 5),
        "float32",
    ),
    "Accumulated Adadelta, loss scaling, float16": (
        optx_safe.mixed_precision(optx_safe.loss_scaling(PAIRS["Accumulated Adadelta"][0])),
        optax.apply_if_finite(optax.MultiSteps(_THEIRS, 8).gradient_transformation(), 5),
        "float16",
    ),
    "Compensated Adadelta, float16": (optx_safe.mixed_precision(_ADADELTA), _THEIRS, "float16"),
    "Stochastic Adadelta, bfloat16": (
        optx_safe.mixed_precision(_ADADELTA, rounding="stochastic"),
        _THEIRS,
        "bfloat16",
    ),
    "8-bit AdamW, stochastic": (eight_bits(ADAMW, rounding="stochastic"), ADAMW, "bfloat16"),
    "8-bit AdamW, int8 residual, clipping, `skip_spikes`": (
        _with_int8_residual(optx_safe.skip_spikes(optx_safe.quantize_state(_CLIPPED))),
        _CLIPPED,
        "bfloat16",
    ),
    "Accumulated 8-bit AdamW, int8 residual": (
        _with_int8_residual(optx_safe.accumulate(optx_safe.quantize_state(ADAMW), 8)),
        optax.MultiSteps(ADAMW, 8),
        "bfloat16",
    ),
}


class Cost(NamedTuple):
    temporaries: float
    traffic: float  # Of a step that takes the cheapest branch of each conditional.
    seconds: float
    roundings: int


def _layer(width: int) -> Shapes:
    keys, hidden = _LAYERS[width]
    attention = [(width, width), (width, keys), (width, keys), (width, width)]
    return [(width,), *attention, (width,), (width, hidden), (width, hidden), (hidden, width)]


def _cost(tx: Any, shapes: Shapes, dtype: str, sharding: Any) -> Cost:
    start = time.perf_counter()
    compiled = compiled_step(tx, shapes, dtype, sharding, **_OPTIONS)
    seconds, text, blocks = time.perf_counter() - start, compiled.as_text(), {}
    for block in text.split("\n\n"):
        if match := re.match(r"\s*(ENTRY )?(%\S+) \(", block):
            blocks["ENTRY" if match[1] else match[2]] = block
    temporaries = compiled.memory_analysis().temp_size_in_bytes / weights(shapes)
    traffic = _traffic("ENTRY", blocks) / weights(shapes)
    return Cost(temporaries, traffic, seconds, text.count(" reduce-precision("))


def _traffic(name: str, blocks: dict[str, str]) -> int:
    """The bytes of every kernel's operands and results."""
    instruction = r"(?m)^\s+(?:ROOT )?(%\S+) = (.*?) ([a-z-]+)\((.*?)\)(.*)$"
    size, traffic = {}, 0
    for result, kind, operation, operands, rest in re.findall(instruction, blocks[name]):
        size[result] = 0
        for bits, shape in re.findall(r"\b(?:[a-z]+(\d+)|pred)\[([\d,]*)\]", kind):
            size[result] += int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape)))
        if operation == "conditional":
            branches = re.findall(r"%[\w.-]+", rest.partition("metadata=")[0])
            traffic += min(_traffic(branch, blocks) for branch in branches)
        elif operation not in _FREE:
            traffic += size[result] + sum(size[x] for x in re.findall(r"%[\w.-]+", operands))
    return traffic


def _cells(ours: Cost, theirs: Cost) -> list[str]:
    return [f"{a:.1f} ({b:.1f})" for a, b in zip(ours[:3], theirs[:3], strict=True)]


def _widths(sharding: Any, misses: list[str]) -> str:
    rows, tx = [], eight_bits(ADAMW, residual_dtype="int8")
    for width in _LAYERS:
        ours = _cost(tx, _layer(width) * 4, "bfloat16", sharding)
        rows.append([width, *_cells(ours, _cost(ADAMW, _layer(width) * 4, "float32", sharding))])
        if ours.traffic > 18 or ours.temporaries > 0.3:
            misses.append(f"Width {width}: at most 18 B/weight of traffic, and 0.3 of temporaries")
    return pages.table(["Width", "Temporaries", "Traffic", "Compiling, s"], rows)


def _steps(sharding: Any, misses: list[str]) -> str:
    rows = []
    for name, (tx, peer, dtype) in _STEPS.items():
        ours = _cost(tx, _layer(896), dtype, sharding)
        theirs = _cost(peer, _layer(896), "float32", sharding)
        rows.append([name, *_cells(ours, theirs)[:2]])
        promises = {
            # A window around 8-bit state needs some, and the manual's table shows it.
            "hardly more temporaries than Optax": name.startswith("Accumulated 8-bit")
            or ours.temporaries <= theirs.temporaries + 0.5,
            "less traffic than Optax": not name.startswith(("8-bit", "Accumulated"))
            or ours.traffic < theirs.traffic,
            # The target, the update and where it lands.
            "explicit roundings survive": "Compensated" not in name or ours.roundings >= 3,
        }
        misses += [f"{name}: {promise}" for promise, kept in promises.items() if not kept]
    return pages.table(["Step", "Temporaries", "Traffic"], rows)


def _budgets(sharding: Any, write: bool) -> str:
    table, curves = real_batches.budgets(sharding, **_OPTIONS)
    if write:
        from benchmarks import plot  # Only this needs matplotlib.

        plot.peak_against_work(curves, pages.DOCS / "budgets.png")
    return table


def main() -> None:
    device = get_topology_desc("h100", "cuda", target_config=_H100, topology="1x1x1").devices[0]
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array([device]), "x"), jax.P())
    misses: list[str] = []
    seven_billion = whole_step.LLAMA_2_7B
    tables = {
        "h100-widths": lambda: _widths(sharding, misses),
        "h100": lambda: _steps(sharding, misses),
        "h100-peaks": lambda: whole_step.peak_table(seven_billion, 1024, sharding, **_OPTIONS),
        "h100-any-model": lambda: any_model.peak_table(
            [next(iter(any_model.CASES))], sharding, **_OPTIONS
        ),
        "h100-direct": lambda: any_model.direct_peak(seven_billion, 1024, sharding, **_OPTIONS),
        "h100-batches": lambda: real_batches.peak_table(sharding, **_OPTIONS),
        "h100-budgets": lambda: _budgets(sharding, arguments.write),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=tables, help="all by default")
    parser.add_argument("--write", action="store_true", help="update the pages under docs/")
    arguments = parser.parse_args()
    for name in arguments.names or tables:
        text = f"{tables[name]()}\n\n*Compiled with {pages.versions()}.*"
        print(f"## {name}\n\n{text}\n", flush=True)
        if arguments.write:
            pages.publish(name, text)
    if misses:
        raise SystemExit("\n".join(["Missed:", *misses]))


if __name__ == "__main__":
    main()
