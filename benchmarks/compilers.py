"""Compiles each step for an H100, which need not be present, and reads the code. Nothing runs.

It fails if a step misses what the manual promises.
"""

import argparse
import functools
import os
import time
from typing import Any, NamedTuple

os.environ["JAX_PLATFORMS"] = "cpu"  # Before JAX loads.

import optax

import optx_safe
from benchmarks import (
    attention,
    clock,
    equal_memory,
    meshes,
    pages,
    real_batches,
)
from benchmarks.h100 import H100Compiler
from benchmarks.timing import ADAMW, PAIRS, STEPS, Shapes, compiled_step, eight_bits, weights

# For each width, that of the keys and of the MLP: SmolLM2-135M, Qwen2-0.5B and Qwen2-7B.
_LAYERS = {576: (192, 1536), 896: (128, 4864), 3584: (512, 18_944)}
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


def _cost(tx: Any, shapes: Shapes, dtype: str, compiler: H100Compiler) -> Cost:
    start = time.perf_counter()
    compiled = compiled_step(tx, shapes, dtype, compiler.sharding, **compiler.options)
    seconds, text = time.perf_counter() - start, compiled.as_text()
    temporaries = compiled.memory_analysis().temp_size_in_bytes / weights(shapes)
    traffic = clock.least_traffic(text) / weights(shapes)
    return Cost(temporaries, traffic, seconds, text.count(" reduce-precision("))


def _cells(ours: Cost, theirs: Cost) -> list[str]:
    return [f"{a:.1f} ({b:.1f})" for a, b in zip(ours[:3], theirs[:3], strict=True)]


def _widths(compiler: H100Compiler, misses: list[str]) -> str:
    rows, tx = [], eight_bits(ADAMW, residual_dtype="int8")
    for width in _LAYERS:
        ours = _cost(tx, _layer(width) * 4, "bfloat16", compiler)
        rows.append([width, *_cells(ours, _cost(ADAMW, _layer(width) * 4, "float32", compiler))])
        if ours.traffic > 18 or ours.temporaries > 0.3:
            misses.append(f"Width {width}: at most 18 B/weight of traffic, and 0.3 of temporaries")
    return pages.table(["Width", "Temporaries", "Traffic", "Compiling, s"], rows)


def _steps(compiler: H100Compiler, misses: list[str]) -> str:
    rows = []
    for name, (tx, peer, dtype) in _STEPS.items():
        ours = _cost(tx, _layer(896), dtype, compiler)
        theirs = _cost(peer, _layer(896), "float32", compiler)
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


def _budgets(compiler: H100Compiler, write: bool) -> str:
    table, points = real_batches.budgets(compiler)
    if write:
        from benchmarks import plot  # Only this needs matplotlib.

        plot.time_against_memory(points, pages.DOCS / "budgets.png")
    return table


def main() -> None:
    compiler = H100Compiler()
    misses: list[str] = []
    tables = {
        "h100-widths": lambda: _widths(compiler, misses),
        "h100": lambda: _steps(compiler, misses),
        "h100-batches": lambda: real_batches.peak_table(compiler),
        "h100-budgets": lambda: _budgets(compiler, arguments.write),
        "h100-attention": lambda: attention.on_an_h100(compiler),
        "h100-equal-memory": lambda: equal_memory.on_an_h100(compiler),
        "h100-meshes": lambda: meshes.on_eight_h100s(compiler),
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
