"""Compiles each step for an H100 and a TPU v5e, which need not be present, and reads the code.

It uses whichever of the two compilers is installed. It fails if a step misses what the manual
promises. Nothing runs on either device.
"""

import argparse
import functools
import importlib.metadata
import os
import re
from typing import Any, NamedTuple

# Before JAX loads. Without the third, libtpu would ask a cloud metadata server where it is.
os.environ.update(
    JAX_PLATFORMS="cpu",
    TPU_ACCELERATOR_TYPE="v5litepod-4",
    TPU_SKIP_MDS_QUERY="1",
    TPU_WORKER_HOSTNAMES="localhost",
)

import jax
import numpy as np
import optax
from jax.experimental.topologies import get_topology_desc

import optx_safe
from benchmarks import pages, scaling, whole_step
from benchmarks.timing import ADAMW, PAIRS, STEPS, compiled_step, eight_bits

_SIDE = 8192
# The bits, the rows and the layout of the leaf, or of a slice of it. S(1) is the TPU's own memory.
_ARRAY = rf"\b[a-z]+(\d+)\[(\d{{4}}),{_SIDE}\](\S*)"
_FREE = ("parameter", "tuple", "get-tuple-element", "bitcast", "copy-done", "slice-done")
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
    "8-bit AdamW, int8 residual": (eight_bits(ADAMW, residual_dtype="int8"), ADAMW, "bfloat16"),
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
# These need temporaries that Optax does not, and the manual says so.
_EXCEPTED = ("TPU v5e, 8-bit AdamW, int8", "H100, Accumulated 8-bit", "TPU v5e, Accumulated 8-bit")


class Cost(NamedTuple):
    kernels: int
    temporaries: float
    traffic: float  # Of a step that takes the cheapest branch of each conditional.
    roundings: int


def _on(device: Any) -> tuple[Any, dict[str, Any]]:
    """A sharding, and the compiler's options."""
    sharding = jax.sharding.NamedSharding(jax.sharding.Mesh(np.array([device]), "x"), jax.P())
    return sharding, {"xla_gpu_autotune_level": 0} if device.platform == "gpu" else {}


def _cost(tx: Any, dtype: str, device: Any) -> Cost:
    sharding, options = _on(device)
    compiled = compiled_step(tx, [(_SIDE, _SIDE)], dtype, sharding, **options)
    text = compiled.as_text()
    blocks = {
        match[2]: (match[1], block)
        for block in text.split("\n\n")
        if (match := re.match(r"\s*(ENTRY )?(%\S+) \(", block))
    }
    entry = next(name for name, (is_entry, _) in blocks.items() if is_entry)
    kernels, traffic = _walk(entry, {name: block for name, (_, block) in blocks.items()})
    temporaries = compiled.memory_analysis().temp_size_in_bytes / _SIDE**2
    return Cost(kernels, round(temporaries, 1), traffic, text.count(" reduce-precision("))


def _walk(name: str, blocks: dict[str, str]) -> tuple[int, float]:
    """Counts full-size kernels in all branches, and bytes a weight in the cheapest."""
    instruction = r"(?m)^\s+(?:ROOT )?(%\S+) = (.*?) ([a-z-]+)\((.*?)\)(.*)$"
    size: dict[str, float] = {}
    kernels, traffic = 0, 0.0
    for result, kind, operation, operands, rest in re.findall(instruction, blocks[name]):
        arrays = [(int(b) * int(rows) / _SIDE / 8, at) for b, rows, at in re.findall(_ARRAY, kind)]
        size[result] = sum(bytes_ for bytes_, layout in arrays if "S(1)" not in layout)
        moved = size[result] + sum(size.get(x, 0) for x in re.findall(r"%[\w.-]+", operands))
        if operation == "conditional":
            called = re.findall(r"%[\w.-]+", rest.partition("metadata=")[0])
            branches = [_walk(branch, blocks) for branch in called]
            kernels += sum(count for count, _ in branches)
            traffic += min(cost for _, cost in branches)
        elif arrays and operation in ("copy-start", "slice-start"):  # To or from the chip.
            traffic += min(bytes_ for bytes_, _ in arrays)
        elif moved and operation not in _FREE:
            kernels, traffic = kernels + 1, traffic + moved
    return kernels, traffic


def _misses(name: str, ours: Cost, theirs: Cost) -> list[str]:
    single = name.startswith(("Adadelta", "Momentum", "Compensated", "Stochastic"))
    promises = {
        "no more temporaries than Optax": ours.temporaries <= theirs.temporaries,
        "one kernel with no temporaries": not single or ours[:2] == (1, 0),
        "less idle traffic than Optax": name != "Accumulated Adadelta"
        or ours.traffic < theirs.traffic,
        "no temporaries, and less traffic than float32": not name.startswith("8-bit")
        or (ours.temporaries == 0 and ours.traffic < theirs.traffic),
        # The target, the update and where it lands.
        "explicit roundings survive": "Compensated" not in name or ours.roundings >= 3,
    }
    return [promise for promise, kept in promises.items() if not kept]


def _kernels(target: str, device: Any, misses: list[str]) -> str:
    rows = []
    for name, (tx, peer, dtype) in _STEPS.items():
        ours, theirs = _cost(tx, dtype, device), _cost(peer, "float32", device)
        rows.append([name, *(f"{a:g} ({b:g})" for a, b in zip(ours[:3], theirs[:3], strict=True))])
        if not f"{target}, {name}".startswith(_EXCEPTED):
            misses += [f"{target}, {name}: {miss}" for miss in _misses(name, ours, theirs)]
    return pages.table([target, "Kernels", "Temporaries", "Traffic"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="update the pages under docs/")
    write, misses = parser.parse_args().write, []
    installed = {package.name.replace("_", "-") for package in importlib.metadata.distributions()}
    if not installed & {"jax-cuda13-plugin", "libtpu"}:
        raise SystemExit("Neither compiler is installed.")

    def report(name: str, table: str, *packages: str) -> None:
        text = f"{table}\n\n*Compiled with {pages.versions(*packages)}.*"
        print(text, flush=True)
        if write:
            pages.publish(name, text)

    if "jax-cuda13-plugin" in installed:
        device = get_topology_desc("h100", "cuda", target_config=_H100, topology="1x1x1").devices[0]
        sharding, options = _on(device)
        report("h100", _kernels("H100", device, misses))
        report(
            "h100-peaks", whole_step.peak_table(whole_step.LLAMA_2_7B, 1024, sharding, **options)
        )
        report(
            "h100-compilation",
            pages.table(scaling.COMPILE_HEADER, [scaling.unstacked_llama(sharding, **options)]),
        )
    if "libtpu" in installed:
        device = get_topology_desc("v5e:2x2", "tpu").devices[0]
        report("tpu", _kernels("TPU v5e", device, misses), "libtpu")
    if misses:
        raise SystemExit("\n".join(["Missed:", *misses]))


if __name__ == "__main__":
    main()
