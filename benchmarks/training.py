"""Whole training steps, gradients included."""

from typing import Any

import jax

from benchmarks import mlp, pages
from benchmarks.timing import PAIRS, WINDOW, Runner, apply_for, interleaved, repeat

_MODELS = [(784, 512, 256, 10), (784, 2048, 2048, 2048, 10)]
_BATCH = 32
_SCANNED = 2 * WINDOW


def _runner(tx: Any, sizes: tuple[int, ...], scanned: bool) -> Runner:
    def step(params: Any, state: Any, batch: Any) -> tuple[Any, Any]:
        updates, state = tx.update(jax.grad(mlp.loss)(params, *batch), state, params)
        return apply_for(tx)(params, updates), state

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
        for name, pair in PAIRS.items():
            row = [f"{weights / 1e6:.1f}M", name]
            for scanned in (False, True):
                runners = {str(i): _runner(tx, sizes, scanned) for i, tx in enumerate(pair)}
                ours, theirs = interleaved(runners, rounds=9).values()
                row += [f"{ours:.3g} against {theirs:.3g}", f"{theirs / ours:.2f}x"]
            rows.append(row)
    header = [
        "Weights",
        "Optimizer",
        "One call a step, ms",
        "Speed-up",
        "In `scan`, ms",
        "Speed-up",
    ]
    return f"{pages.table(header, rows, 2)}\n\n{pages.machine()}"
