"""Accuracy and memory of each way to train in half precision."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optx_safe
from benchmarks import mlp, pages
from examples import mnist_files

_OPTIMIZERS = {
    "`sgd(1e-3)`": optx_safe.sgd(1e-3),
    "`adadelta(0.01)`": optx_safe.adadelta(0.01),
    "`optax.adam(1e-3)`": optax.adam(1e-3),
}
_MODES: dict[str, Callable[[Any], Any]] = {
    "no wrapper": lambda tx: tx,
    "nearest": functools.partial(optx_safe.mixed_precision, rounding="nearest"),
    "stochastic": functools.partial(optx_safe.mixed_precision, rounding="stochastic"),
    "compensated": optx_safe.mixed_precision,
    "compensated, bfloat16 residual": functools.partial(
        optx_safe.mixed_precision, residual_dtype=jnp.bfloat16
    ),
}
_RUNS = [("float32", "no wrapper"), *((d, m) for d in ("bfloat16", "float16") for m in _MODES)]


def accuracy(folder: Path) -> str:
    (images, labels), test = mnist_files.load(folder)
    data = jnp.asarray(images[:10_000]), jnp.asarray(labels[:10_000])

    @jax.jit(static_argnums=0)
    def train(tx: Any, params: Any, batches: Any, data: Any) -> Any:
        def step(carry: Any, batch: Any) -> tuple[Any, None]:
            grads = jax.grad(mlp.loss)(carry[0], data[0][batch], data[1][batch])
            updates, state = tx.update(grads, carry[1], carry[0])
            return (optx_safe.apply_updates(carry[0], updates), state), None

        return jax.lax.scan(step, (params, tx.init(params)), batches)[0][0]

    def percent(tx: Any, dtype: str, seed: int) -> float:
        batches = np.random.default_rng(seed).integers(0, len(data[1]), (3000, 32))
        params = train(tx, mlp.init((784, 64, 10), seed, dtype), batches, data)
        return 100 * float(np.mean(mlp.predict(params, test[0][:2000]).argmax(1) == test[1][:2000]))

    def cell(tx: Any, dtype: str) -> str:
        try:
            return f"{np.mean([percent(tx, dtype, seed) for seed in range(3)]):.2f}"
        except ValueError:  # Optax refuses an `eps` that float16 cannot hold.
            return "refused"

    rows = [
        [dtype, mode, *(cell(_MODES[mode](tx), dtype) for tx in _OPTIMIZERS.values())]
        for dtype, mode in _RUNS
    ]
    return f"{pages.table(['Weights', 'Rounding', *_OPTIMIZERS], rows, 2)}\n\n{pages.machine()}"


def bytes_per_weight() -> str:
    def cell(tx: Any, dtype: str) -> str:
        params = jnp.zeros(1_000_000, dtype)
        held = sum(leaf.nbytes for leaf in jax.tree.leaves((params, tx.init(params))))
        return f"{held / params.size:.0f}"

    rows = [
        [dtype, mode, *(cell(_MODES[mode](tx), dtype) for tx in _OPTIMIZERS.values())]
        for dtype, mode in _RUNS
        if dtype != "float16"
    ]
    return pages.table(["Weights", "Rounding", *_OPTIMIZERS], rows, 2)
