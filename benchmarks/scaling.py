"""How compilation and the checks grow with the model."""

import functools
import gc
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

import optx_safe
from benchmarks import pages
from benchmarks.timing import ADAMW, PAIRS, Shapes, compiled_step, eight_bits

_HEADER = ["Step", "Ours, s", "Optax, s", "Ratio"]


def _cold_seconds(jobs: Sequence[Callable[[], object]], rounds: int = 3) -> list[float]:
    """The median for each job. They take turns, and each starts with JAX's caches empty."""

    def once(job: Callable[[], object]) -> float:
        jax.clear_caches()
        gc.collect()
        start = time.perf_counter()
        job()
        return time.perf_counter() - start

    samples = [[once(job) for job in jobs] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def _leaves(count: int) -> Shapes:
    """Ten shapes, repeated as the layers of a model repeat."""
    return [(16, 16 + i % 10) for i in range(count)]


def _unstacked_llama() -> list[str]:
    """A row of the table: the recommended stack on 72 leaves, against float32 AdamW."""
    shapes: Shapes = [*[(256,)] * 2, *[(256, 256)] * 4, (704, 256), (704, 256), (256, 704)] * 8
    pair = (eight_bits(ADAMW, residual_dtype="int8"), "bfloat16"), (ADAMW, "float32")
    jobs = [functools.partial(compiled_step, tx, shapes, d) for tx, d in pair]
    return _row("8-bit AdamW, int8 residual, 72 leaves of a Llama", *_cold_seconds(jobs, rounds=1))


def _row(name: str, ours: float, theirs: float) -> list[str]:
    return [name, f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.1f}"]


def compilation() -> str:
    rows = []
    for name, pair in PAIRS.items():
        jobs = [functools.partial(compiled_step, tx, _leaves(100), "float32") for tx in pair]
        rows.append(_row(f"{name}, 100 small leaves", *_cold_seconds(jobs)))
    return f"{pages.table(_HEADER, [*rows, _unstacked_llama()])}\n\n{pages.machine()}"


def _check_seconds(params: Any, init: Any) -> float:
    """The guard's own work: it wraps a stage that has the state from `init` and does nothing."""
    unchanged: Any = lambda updates, state, params: (updates, state)  # noqa: E731
    tx, seconds = optx_safe.guard(optax.GradientTransformation(init, unchanged)), []

    def while_tracing(params: Any, state: Any) -> None:
        seconds.extend(_cold_seconds([lambda: tx.update(params, state, params)], rounds=5))

    jax.eval_shape(while_tracing, params, jax.eval_shape(tx.init, params))
    return seconds[0]


def checks() -> str:
    rows, adam = [], optax.adam(1e-3)
    for count in (100, 1000, 10_000):
        params = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in _leaves(count)]
        state = jax.eval_shape(adam.init, params)
        (tracing,) = _cold_seconds([functools.partial(jax.eval_shape, adam.update, params, state)])
        checking = _check_seconds(params, adam.init)
        per_leaf, share = checking / count * 1e6, checking / tracing
        rows.append([f"{count:,}", f"{checking * 1e3:.1f}", f"{per_leaf:.0f}", f"{share:.1%}"])
    header = ["Leaves", "Checks, ms", "Per leaf, µs", "Share of tracing Adam's `update`"]
    return f"{pages.table(header, rows)}\n\n{pages.machine()}"
