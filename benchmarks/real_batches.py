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
import jax.numpy as jnp
import numpy as np

import optx_safe
from benchmarks import any_model, pages
from benchmarks.plain_llama import LLAMA_3B
from benchmarks.real_cases import CASES, CLIPPED, INT8, Case
from benchmarks.timing import (
    interleaved,
    peak_bytes,
    process_peak,
    repeat,
)
from examples.llama import Config
from optx_safe._engine import planner

_LLAMA_40M = Config(32_000, 512, 1536, 8, 8, tie_word_embeddings=True)
_LLAMA_10M = Config(16_000, 256, 768, 4, 4, tie_word_embeddings=True)


def _placed(shapes: Any, sharding: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), shapes)


def _compiled(step: Any, shapes: Any, sharding: Any, options: dict[str, Any]) -> int:
    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(*_placed(shapes, sharding))
    return peak_bytes(lowered.compile(options).memory_analysis())


def peak_table(sharding: Any, **options: Any) -> str:
    rows = []
    for name, case in CASES.items():
        step, shapes = case.ours()
        plan = step.plan(*_placed(shapes, sharding))
        listed, list_shapes = case.ours(is_stacked=False)
        peaks = (
            _compiled(step, shapes, sharding, options),
            plan.peak_bytes,
            any_model.direct_bytes(listed, _placed(list_shapes, sharding), sharding, **options)[0],
            _compiled(*case.optax(), sharding, options),
        )
        rows.append([name, *(f"{peak / 1e9:,.1f}" for peak in peaks), f"{plan.work:.2f}"])
        print(rows[-1], file=sys.stderr, flush=True)
    columns = "`train_step`", "Its `plan`", "A list, called directly", "Float32 Optax", "Our work"
    return pages.table(["Model, rows x tokens", *columns], rows)


def budgets(sharding: Any, **options: Any) -> tuple[str, dict[str, list[tuple[float, float]]]]:
    """A table for the stack, and the planned peaks and works of the stack and the list."""
    case, rows, curves = Case(LLAMA_3B, 1, 2048), [], {}
    for label, is_stacked in (("A stack of layers", True), ("A list of layers", False)):
        _, shapes = case.ours(is_stacked)
        plan_within = functools.partial(_plan, case, is_stacked, _placed(shapes, sharding))
        leanest = plan_within(None)
        curves[label] = [(leanest.peak_bytes / 1e9, leanest.work)]
        for more in (0, 4.5, 100) if is_stacked else (1.2, 2.4, 3.4, 4.5, 8, 100):
            memory = int(leanest.peak_bytes + more * leanest.weights)
            plan = plan_within(memory)
            curves[label].append((plan.peak_bytes / 1e9, plan.work))
            if is_stacked:
                peak = _compiled(*case.ours(memory=memory), sharding, options)
                sizes = [f"{size / 1e9:.1f}" for size in (memory, plan.peak_bytes, peak)]
                rows.append([*sizes, f"{plan.work:.2f}"])
    return pages.table(["`memory`, GB", "Its `plan`", "Compiled", "Work"], rows, 0), curves


def _plan(case: Case, is_stacked: bool, shapes: Any, memory: int | None) -> optx_safe.Plan:
    return case.ours(is_stacked, memory=memory)[0].plan(*shapes)


def _started(step: Any, shapes: Any, tx: Any) -> tuple[Any, tuple[Any, Any], Any]:
    rng = np.random.default_rng(0)

    def random(like: Any) -> jax.Array:
        values = 0.02 * rng.standard_normal(like.shape, np.float32)
        return jnp.asarray(values.astype(like.dtype))

    params = jax.tree.map(random, shapes[0])
    jitted = jax.jit(lambda *arguments: step(*arguments)[:2], donate_argnums=(0, 1))
    return jitted, (params, tx.init(params)), jnp.asarray(rng.integers(0, 1000, shapes[2].shape))


def tiles() -> str:
    case, runners = Case(_LLAMA_10M, 1, 2048), {}
    for name, smallest in (("Whole", 2**40), ("In tiles", planner._SMALLEST_TILE)):
        with mock.patch.object(planner, "_SMALLEST_TILE", smallest):
            runners[name] = repeat(*_started(*case.ours(), INT8), calls=1)
            runners[name]()  # It is traced here.
    ms = interleaved(runners, rounds=5)
    rows = [[name, f"{t / 1e3:.2f}", f"{t / ms['Whole']:.2f}"] for name, t in ms.items()]
    return f"{pages.table(['Large values', 'A step, s', 'Ratio'], rows)}\n\n{pages.machine()}"


def _real_run(is_ours: bool) -> dict[str, float]:
    case = Case(_LLAMA_40M, 1, 4096)
    step, carry, rows = (
        _started(*case.ours(), INT8) if is_ours else _started(*case.optax(), CLIPPED)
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
