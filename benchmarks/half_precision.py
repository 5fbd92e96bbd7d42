"""The accuracy of each way to train in half precision."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optx_safe
from benchmarks import pages
from benchmarks.timing import advance, eight_bits
from examples import mlp, mnist_files

_OPTIMIZERS = {
    "`sgd(1e-3, 0.9)`": optx_safe.sgd(1e-3, 0.9),
    "`adadelta(0.01)`": optx_safe.adadelta(0.01),
    "`optax.adam(1e-3)`": optax.adam(1e-3),
    "`optax.lion(1e-4)`": optax.lion(1e-4),
}
_MODES: dict[str, Callable[[Any], Any]] = {
    "No wrapper": lambda tx: tx,
    "Float32 residual": optx_safe.mixed_precision,
    "Stochastic": functools.partial(optx_safe.mixed_precision, rounding="stochastic"),
    "8-bit state, int8 residual": functools.partial(eight_bits, residual_dtype=jnp.int8),
    "8-bit state, stochastic": functools.partial(eight_bits, rounding="stochastic"),
}
_RUNS = [
    ("float32", "No wrapper"),
    *(("bfloat16", mode) for mode in _MODES),
    ("float16", "Float32 residual"),
]


def accuracy(folder: Path) -> str:
    (images, labels), test = mnist_files.load(folder)
    data = jnp.asarray(images[:10_000]), jnp.asarray(labels[:10_000])

    @functools.partial(jax.jit, static_argnums=0)
    def train(tx: Any, params: Any, batches: Any, data: Any) -> Any:
        def step(carry: tuple[Any, Any], batch: Any) -> tuple[Any, None]:
            return advance(
                tx, *carry, jax.grad(mlp.loss)(carry[0], data[0][batch], data[1][batch])
            ), None

        return jax.lax.scan(step, (params, tx.init(params)), batches)[0][0]

    def percent(tx: Any, dtype: str, seed: int) -> float:
        batches = np.random.default_rng(seed).integers(0, len(data[1]), (3000, 32))
        params = train(tx, mlp.init((784, 64, 10), seed, dtype), batches, data)
        return 100 * float(np.mean(mlp.predict(params, test[0]).argmax(1) == test[1]))

    def cell(tx: Any, dtype: str) -> str:
        return f"{np.mean([percent(tx, dtype, seed) for seed in range(3)]):.2f}"

    rows = [
        [dtype, mode, *(cell(_MODES[mode](tx), dtype) for tx in _OPTIMIZERS.values())]
        for dtype, mode in _RUNS
    ]
    return f"{pages.table(['Weights', 'Recipe', *_OPTIMIZERS], rows, 2)}\n\n{pages.machine()}"
