"""`train_step` on long rows and many micro-batches, for an unchanged Llama in plain JAX."""

import collections
import json
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from benchmarks import pages
from benchmarks.h100 import Figures, H100Compiler, default_budget
from benchmarks.plain_llama import LLAMA_3B
from benchmarks.real_cases import CASES, CONTESTANTS, HAND_TUNED, Case, started
from benchmarks.timing import (
    process_peak,
)
from examples.llama import Config

_LLAMA_40M = Config(32_000, 512, 1536, 8, 8, tie_word_embeddings=True)
_BUDGETS: list[tuple[Case, Sequence[Any]]] = [
    (Case(LLAMA_3B, 2, 4096), ["least", 19.5e9, 22e9, 26e9, 40e9]),
    (Case(LLAMA_3B, 1, 16_384), [28e9]),
]


def peak_table(compiler: H100Compiler) -> str:
    rows = []
    for name, case in CASES.items():
        step, shapes = case.ours(memory="least")
        planned, least = (
            step.plan(*compiler.placed(shapes)).peak_bytes,
            compiler.figures(step, shapes),
        )
        default, memory = least, default_budget(planned)
        if memory > planned:
            default = compiler.figures(*case.ours(memory=memory))
        figures = default, least, compiler.figures(*case.hand_tuned())
        rows.append([name, *map(str, figures), f"{planned / 1e9:.1f} GB"])
        print(rows[-1], file=sys.stderr, flush=True)
    columns = *CONTESTANTS, 'The `plan` of `"least"`'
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
        points.setdefault(HAND_TUNED, [baseline])
    points["Hand-tuned, with 8-bit state"] = [
        compiler.figures(*_BUDGETS[0][0].hand_tuned_in_8_bits())
    ]
    columns = "`plan`", "A stack, compiled", "Its time over Optax's", "A list's", "The list's peak"
    return pages.table(["Rows x tokens", "`memory`", *columns], rows, 2), points


def _real_run(name: str) -> dict[str, float]:
    step, carry, rows = started(*Case(_LLAMA_40M, 1, 4096).contestant(name, "cpu"))
    step = step.lower(*carry, rows).compile()
    start = time.perf_counter()
    jax.block_until_ready(step(*carry, rows))
    return {"step": time.perf_counter() - start, "peak": process_peak() / 1e9}


def long_rows() -> str:
    """Each contestant has its own process, since the peak of one cannot be reset."""
    rows = []
    for name in (CONTESTANTS[0], HAND_TUNED):
        command = [sys.executable, "-m", "benchmarks.real_batches", name]
        found = json.loads(subprocess.check_output(command, cwd=Path(__file__).parent.parent))
        rows.append(f"{found['step']:.1f} s, {found['peak']:.1f} GB")
    header = "Model, rows x tokens", CONTESTANTS[0], HAND_TUNED
    return f"{pages.table(header, [['A Llama of 44M, 1 x 4,096', *rows]])}\n\n{pages.machine()}"


if __name__ == "__main__":
    print(json.dumps(_real_run(sys.argv[1])))
