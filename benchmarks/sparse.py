"""A step on some rows of an embedding table, beside the dense step and PyTorch's."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

import optx_safe
from benchmarks import pages, torch_peers
from benchmarks.timing import Runner, interleaved, jitted_step, repeat

_ROWS, _WIDTH, _TOUCHED = 1_000_000, 64, 256
_OPTIMIZERS = {"Adadelta": optx_safe.adadelta(), "Adam": optax.adam(1e-3)}


def _gradient(rows: int) -> optx_safe.Rows:
    rng = np.random.default_rng(0)
    return optx_safe.Rows(
        rng.integers(0, rows, _TOUCHED), rng.standard_normal((_TOUCHED, _WIDTH), np.float32)
    )


def _runner(tx: Any, rows: int, dense: bool = False) -> Runner:
    table, grad = jnp.ones((rows, _WIDTH)), optx_safe.Rows(*map(jnp.asarray, _gradient(rows)))
    if dense:
        return repeat(
            jitted_step(tx),
            (table, tx.init(table)),
            jnp.zeros_like(table).at[grad.indices].add(grad.values),
            2,
        )
    tx = optx_safe.row_sparse(tx)
    return repeat(jitted_step(tx), (table, tx.init(table)), grad, 200)


def run() -> str:
    rows = []
    for name, tx in _OPTIMIZERS.items():
        runners = {
            "sparse": _runner(tx, _ROWS),
            "dense": _runner(tx, _ROWS, True),
            "large": _runner(tx, 10 * _ROWS),
        }
        if name == "Adam" and torch_peers.INSTALLED:
            runners["torch"] = torch_peers.sparse_adam((_ROWS, _WIDTH), *_gradient(_ROWS))
        ms = interleaved(runners, rounds=9)
        del runners
        peer = f"{ms['torch']:.2f}" if "torch" in ms else "-"
        rows.append(
            [
                name,
                f"{ms['sparse']:.2f}",
                f"{ms['dense']:.0f}",
                f"{ms['dense'] / ms['sparse']:.0f}x",
                f"{ms['large']:.2f}",
                peer,
            ]
        )
    header = [
        "Optimizer",
        "Row-sparse, ms",
        "Dense, ms",
        "Speed-up",
        "With 10M rows, ms",
        "PyTorch `SparseAdam`, ms",
    ]
    return f"{pages.table(header, rows)}\n\n{pages.machine(*['torch'] * torch_peers.INSTALLED)}"
