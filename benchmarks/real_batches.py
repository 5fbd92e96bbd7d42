"""`train_step` on long rows and many micro-batches, for an unchanged Llama in plain JAX."""

import collections
import json
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import jax

from benchmarks import pages
from benchmarks.h100 import Figures, H100Compiler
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
_H100_LIMIT = 63_750_000_000  # JAX takes three quarters of a card by default.
_BUDGETS: list[tuple[Case, Sequence[Any]]] = [
    (Case(LLAMA_3B, 2, 4096), ["least", 19.5e9, 22e9, 26e9, 40e9]),
    (Case(LLAMA_3B, 1, 16_384), [28e9]),
]
_LLAMA_10M = Config(16_000, 256, 768, 4, 4, tie_word_embeddings=True)


def peak_table(compiler: H100Compiler) -> str:
    """A compiler has no device to ask, so the default's budget is worked out here."""
    rows = []
    for name, case in CASES.items():
        step, shapes = case.ours(memory="least")
        planned, least = (
            step.plan(*compiler.placed(shapes)).peak_bytes,
            compiler.figures(step, shapes),
        )
        default, free = least, _H100_LIMIT - planned
        if free > 0:
            default = compiler.figures(*case.ours(memory=planned + free // 2))
        figures = default, least, compiler.figures(*case.hand_tuned())
        rows.append([name, *map(str, figures), f"{planned / 1e9:.1f} GB"])
        print(rows[-1], file=sys.stderr, flush=True)
    columns = "By default", '`memory="least"`', "Hand-tuned Optax", 'The `plan` of `"least"`'
    return pages.table(["Model, rows x tokens", *columns], rows)


def budgets(compiler: H100Compiler) -> tuple[str, dict[str, list[Figures]]]:
    """A table, and for a plot the figures of each contestant on the first batch."""
    rows, points = [], collections.defaultdict(list)
    for case, sizes in _BUDGETS:
        baseline = compiler.figures(*case.hand_tuned())
        for memory in sizes:
            step, shapes = case.ours(memory=memory)
            plan = step.plan(*compiler.placed(shapes))
            stack = compiler.figures(step, shapes)
            listed, _ = compiler.direct_figures(*case.ours(is_stacked=False, memory=memory))
            budget = '`"least"`' if memory == "least" else f"{memory / 1e9:g} GB"
            figures = Figures(plan.peak_bytes, plan.seconds), stack
            ratios = (f"{one.seconds / baseline.seconds:.2f}" for one in (stack, listed))
            row = [f"{case.rows} x {case.tokens:,}", budget, *map(str, figures), *ratios]
            rows.append([*row, f"{listed.peak / 1e9:.1f} GB"])
            print(rows[-1], file=sys.stderr, flush=True)
            if case is _BUDGETS[0][0]:
                points["A stack"].append(stack)
                points["A list, called directly"].append(listed)
        points.setdefault("Hand-tuned Optax", [baseline])
    points["Hand-tuned, with 8-bit state"] = [
        compiler.figures(*_BUDGETS[0][0].hand_tuned_in_8_bits())
    ]
    columns = "`plan`", "A stack, compiled", "Its time over Optax's", "A list's", "The list's peak"
    return pages.table(["Rows x tokens", "`memory`", *columns], rows, 2), points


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
