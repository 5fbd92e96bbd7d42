"""Whole training steps, gradients included."""

from typing import Any

import jax
import optax

import optx_safe
from benchmarks import pages
from benchmarks.timing import PAIRS, WINDOW, Runner, advance, interleaved, repeat
from examples import mlp

_MODELS = [(784, 512, 256, 10), (784, 2048, 2048, 2048, 10)]
_BATCH = 32
_SCANNED = 2 * WINDOW


def _runner(tx: Any, sizes: tuple[int, ...], scanned: bool) -> Runner:
    def step(params: Any, state: Any, batch: Any) -> tuple[Any, Any]:
        return advance(tx, params, state, jax.grad(mlp.loss)(params, *batch))

    def many(params: Any, state: Any, batches: Any) -> tuple[Any, Any]:
        return jax.lax.scan(lambda c, batch: (step(*c, batch), None), (params, state), batches)[0]

    leading = (_SCANNED, _BATCH) if scanned else (_BATCH,)
    images = jax.random.normal(jax.random.key(0), (*leading, sizes[0]))
    labels = jax.random.randint(jax.random.key(1), leading, 0, sizes[-1])
    params = mlp.init(sizes)
    jitted = jax.jit(many if scanned else step, donate_argnums=(0, 1))
    calls, steps = (1, _SCANNED) if scanned else (_SCANNED, 1)
    return repeat(jitted, (params, tx.init(params)), (images, labels), calls, steps)


def run() -> str:
    rows = []
    for sizes in _MODELS:
        weights = sum(leaf.size for leaf in jax.tree.leaves(mlp.init(sizes)))
        for loop, scanned in (("One call a step", False), ("In `scan`", True)):
            rows.append([f"{weights / 1e6:.1f}M", loop])
            for pair in PAIRS.values():
                runners = {str(i): _runner(tx, sizes, scanned) for i, tx in enumerate(pair)}
                ours, theirs = interleaved(runners, rounds=5).values()
                rows[-1].append(f"{theirs / ours:.2f}x")
    return f"{pages.table(['Weights', 'Loop', *PAIRS], rows, 2)}\n\n{pages.machine()}"


def micro_batches() -> str:
    count, size, rows = 8, 32, []
    batch = (
        jax.random.normal(jax.random.key(0), (count * size, 784)),
        jax.numpy.arange(count * size) % 10,
    )

    def loss(params: Any, batch: Any) -> jax.Array:
        return mlp.loss(params, *batch)

    def runner(function: Any, params: Any) -> Runner:
        jitted = jax.jit(function)
        return repeat(lambda _, batch: (jitted(params, batch),), (None,), batch, 2)

    mean: Any = optax.microbatching.AccumulationType.MEAN
    contestants = (
        optx_safe.microbatched_grad(loss, count),
        optx_safe.microbatched_grad(loss, count, weight=lambda part: part[1].sum()),
        optax.microbatch(jax.value_and_grad(loss), 1, size, mean),
    )
    for dtype in ("float32", "bfloat16"):
        params = mlp.init(_MODELS[1], dtype=dtype)
        ours, weighted, theirs = interleaved(
            {str(i): runner(f, params) for i, f in enumerate(contestants)}, 5
        ).values()
        rows.append(
            [dtype, *(f"{ms:.0f}" for ms in (ours, weighted, theirs)), f"{theirs / ours:.2f}x"]
        )
    header = ["Weights", "Ours, ms", "With `weight`, ms", "Optax, ms", "Speed-up"]
    return f"{pages.table(header, rows)}\n\n{pages.machine()}"
