"""Jitted optimizer steps, the trees they run on, and interleaved timing."""

import functools
import math
import random
import resource
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optx_safe

Shapes = list[tuple[int, ...]]
# Takes some steps, waits for them, and returns how many it took.
Runner = Callable[[], int]
WINDOW = 8

_BLOCK: Shapes = [
    (384, 1152),
    (1152,),
    (384, 384),
    (384, 1536),
    (1536,),
    (1536, 384),
    *[(384,)] * 6,
]
TREES: dict[str, Shapes] = {
    "200 tiny leaves": [(16, 16)] * 200,
    "4 small leaves": [(250, 1000)] * 4,
    "Transformer": [(8192, 384), *_BLOCK * 4],
    "4 large leaves": [(2048, 2048)] * 4,
    "4 huge leaves": [(25_000, 1000)] * 4,
}


def eight_bits(tx: Any, **rounding: Any) -> Any:
    return optx_safe.mixed_precision(optx_safe.quantize_state(tx), **rounding)


# Ours, and its counterpart in Optax.
PAIRS: dict[str, tuple[Any, Any]] = {
    "Adadelta": (optx_safe.adadelta(), optax.adadelta(1.0)),
    "Accumulated Adadelta": (
        optx_safe.accumulate(optx_safe.adadelta(), WINDOW),
        optax.MultiSteps(optax.adadelta(1.0), WINDOW),
    ),
    "Momentum SGD": (optx_safe.sgd(0.1, 0.9), optax.sgd(0.1, 0.9)),
}
ADAMW = optax.adamw(1e-3)
# The same, with the dtype of our weights. Optax's are float32.
STEPS: dict[str, tuple[Any, Any, str]] = {
    name: (*pair, "float32") for name, pair in PAIRS.items()
} | {
    "Compensated Adadelta, bfloat16": (
        optx_safe.mixed_precision(optx_safe.adadelta()),
        optax.adadelta(1.0),
        "bfloat16",
    )
}


def weights(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))


def random_tree(shapes: Shapes, dtype: Any, scale: float, seed: int = 0) -> list[jax.Array]:
    rng = np.random.default_rng(seed)
    return [jnp.asarray(scale * rng.standard_normal(shape, np.float32), dtype) for shape in shapes]


def advance(tx: Any, params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
    """One step, in each library's own way."""
    if not hasattr(tx, "update"):
        return tx.step(params, state, grads)
    updates, state = tx.update(grads, state, params)
    ours = type(tx).__module__.startswith("optx_safe")
    return (optx_safe if ours else optax).apply_updates(params, updates), state


def jitted_step(tx: Any) -> Any:
    return jax.jit(functools.partial(advance, tx), donate_argnums=(0, 1))


def compiled_step(tx: Any, shapes: Shapes, dtype: Any, sharding: Any = None, **options: Any) -> Any:
    params = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    arguments = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
        (params, jax.eval_shape(tx.init, params), params),
    )
    return jitted_step(tx).lower(*arguments).compile(options or None)


def peak_bytes(memory: Any) -> int:
    """From a compiled step's `memory_analysis()`."""
    fresh_outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + fresh_outputs + memory.temp_size_in_bytes


def process_peak() -> int:
    """In bytes, which macOS counts. Linux counts kilobytes."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def repeat(step: Any, carry: Any, data: Any, calls: int, steps_per_call: int = 1) -> Runner:
    def run() -> int:
        nonlocal carry
        for _ in range(calls):
            carry = step(*carry, data)
        jax.block_until_ready(carry)
        return calls * steps_per_call

    return run


def step_runner(tx: Any, shapes: Shapes, dtype: Any = jnp.float32) -> Runner:
    params, grads = random_tree(shapes, dtype, 1.0), random_tree(shapes, dtype, 0.01, seed=1)
    windows = 1 if weights(shapes) > 2_000_000 else 10
    return repeat(jitted_step(tx), (params, tx.init(params)), grads, windows * WINDOW)


def interleaved(runners: Mapping[str, Runner], rounds: int = 15) -> dict[str, float]:
    """Median milliseconds a step. Runners take turns, so that noise meets them all alike."""
    samples: dict[str, list[float]] = {name: [] for name in runners}
    # A runner that always followed the same neighbour would inherit its caches.
    shuffler = random.Random(0)
    for _ in range(rounds + 1):
        for name, run in shuffler.sample(list(runners.items()), len(runners)):
            start = time.perf_counter()
            steps = run()
            samples[name].append((time.perf_counter() - start) * 1e3 / steps)
    # The first round compiles.
    return {name: statistics.median(times[1:]) for name, times in samples.items()}
