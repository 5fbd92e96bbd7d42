"""`train_step` on long rows and many micro-batches, for an unchanged Llama in plain JAX."""

import functools
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

import jax

import optx_safe
from benchmarks import any_model, clock, pages
from benchmarks.h100 import H100Compiler
from benchmarks.plain_llama import LLAMA_3B
from benchmarks.real_cases import CASES, CLIPPED, INT8, Case, started
from benchmarks.timing import (
    interleaved,
    process_peak,
    repeat,
)
from examples.llama import Config
from optx_safe._ir import tiling

_LLAMA_40M = Config(32_000, 512, 1536, 8, 8, tie_word_embeddings=True)
_H200_BUDGET = 142 * 10**9  # 95% of the card.
_LLAMA_10M = Config(16_000, 256, 768, 4, 4, tie_word_embeddings=True)


def peak_table(compiler: H100Compiler) -> str:
    rows = []
    for name, case in CASES.items():
        step, shapes = case.ours()
        ours, theirs = compiler.figures(step, shapes), compiler.figures(*case.hand_tuned())
        direct, _ = any_model.direct_bytes(*case.ours(is_stacked=False), compiler)
        peaks = ours.peak, step.plan(*compiler.placed(shapes)).peak_bytes, direct, theirs.peak
        times = [f"{one.seconds:.2f}" for one in (ours, theirs)]
        rows.append([name, *(f"{peak / 1e9:,.1f}" for peak in peaks), *times])
        print(rows[-1], file=sys.stderr, flush=True)
    columns = "`train_step`, GB", "Its `plan`", "A list, called directly", "Hand-tuned Optax, GB"
    return pages.table(["Model, rows x tokens", *columns, "`train_step`, s", "Optax, s"], rows)


def clock_errors(compiler: H100Compiler) -> str:
    """The steps that were really run on an H200, all with XLA's attention."""
    case, rows = Case(LLAMA_3B, 2, 4096), []
    steps = [case.ours(attention=False, memory=memory) for memory in (None, _H200_BUDGET)]
    for run, step in zip(pages.read("h200-runs"), [*steps, case.float32()], strict=True):
        real, seconds = float(run["A step, s"]), compiler.figures(*step, clock.H200).seconds
        rows.append([run["Step"], f"{real:.2f}", f"{seconds:.2f}", f"{seconds / real - 1:+.0%}"])
    return pages.table(["Step", "Really, s", "By the clock", "Error"], rows)


def budgets(compiler: H100Compiler) -> tuple[str, dict[str, list[tuple[float, float]]]]:
    """A table for the stack, and the planned peaks and works of the stack and the list."""
    case, rows, curves = Case(LLAMA_3B, 1, 2048), [], {}
    for label, is_stacked in (("A stack of layers", True), ("A list of layers", False)):
        _, shapes = case.ours(is_stacked)
        plan_within = functools.partial(_plan, case, is_stacked, compiler.placed(shapes))
        leanest = plan_within(None)
        curves[label] = [(leanest.peak_bytes / 1e9, leanest.work)]
        for more in (0, 4.5, 100) if is_stacked else (1.2, 2.4, 3.4, 4.5, 8, 100):
            memory = int(leanest.peak_bytes + more * leanest.weights)
            plan = plan_within(memory)
            curves[label].append((plan.peak_bytes / 1e9, plan.work))
            if is_stacked:
                peak, seconds = compiler.figures(*case.ours(memory=memory))
                sizes = [f"{size / 1e9:.1f}" for size in (memory, plan.peak_bytes, peak)]
                rows.append([*sizes, f"{plan.work:.2f}", f"{seconds:.2f}"])
    peak, seconds = compiler.figures(*case.hand_tuned())
    rows.append(["Hand-tuned Optax", "-", f"{peak / 1e9:.1f}", "-", f"{seconds:.2f}"])
    return pages.table(["`memory`, GB", "Its `plan`", "Compiled", "Work", "s"], rows, 0), curves


def _plan(case: Case, is_stacked: bool, shapes: Any, memory: int | None) -> optx_safe.Plan:
    return case.ours(is_stacked, memory=memory)[0].plan(*shapes)


def tiles() -> str:
    case, runners = Case(_LLAMA_10M, 1, 2048), {}
    for name, smallest in (("Whole", 2**40), ("In tiles", tiling.SMALLEST)):
        with mock.patch.object(tiling, "SMALLEST", smallest):
            runners[name] = repeat(*started(*case.ours(attention=False), INT8), calls=1)
            runners[name]()  # It is traced here.
    ms = interleaved(runners, rounds=5)
    rows = [[name, f"{t / 1e3:.2f}", f"{t / ms['Whole']:.2f}"] for name, t in ms.items()]
    return f"{pages.table(['Large values', 'A step, s', 'Ratio'], rows)}\n\n{pages.machine()}"


def _real_run(is_ours: bool) -> dict[str, float]:
    case = Case(_LLAMA_40M, 1, 4096)
    step, carry, rows = (
        started(*case.ours(), INT8) if is_ours else started(*case.float32(), CLIPPED)
    )
    step = step.lower(*carry, rows).compile()
    start = time.perf_counter()
    jax.block_until_ready(step(*carry, rows))
    return {"step": time.perf_counter() - start, "peak": process_peak() / 1e9}


def long_rows() -> str:
    """Each contestant has its own process, since the peak of one cannot be reset."""
    found = []
    for name in ("ours", "optax"):
        command = [sys.executable, "-m", "benchmarks.real_batches", name]
        found.append(json.loads(subprocess.check_output(command, cwd=Path(__file__).parent.parent)))
    rows = []
    for key, label in {"peak": "The process's peak, GB", "step": "A step, s"}.items():
        ours, theirs = (one[key] for one in found)
        rows.append([label, f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}"])
    table = pages.table(["Measure", "`train_step`", "Float32 Optax", "Ratio"], rows)
    return f"{table}\n\n{pages.machine()}"


if __name__ == "__main__":
    print(json.dumps(_real_run(sys.argv[1] == "ours")))
