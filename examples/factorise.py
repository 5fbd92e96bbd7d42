"""Factorises a matrix of ratings with dense gradients, and with row-sparse ones."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optx_safe

Tables = dict[str, jax.Array]
SIZES, RANK, BATCH, STEPS = {"users": 200_000, "items": 20_000}, 16, 512, 300


def error(rows: Tables, ratings: jax.Array) -> jax.Array:
    return jnp.mean((jnp.sum(rows["users"] * rows["items"], -1) - ratings) ** 2)


def looked_up(tables: Any, ids: Any) -> Tables:
    return {name: tables[name][ids[name]] for name in tables}


def dense_grads(tables: Tables, ids: Tables, ratings: jax.Array) -> Tables:
    return jax.grad(lambda tables: error(looked_up(tables, ids), ratings))(tables)


def sparse_grads(tables: Tables, ids: Tables, ratings: jax.Array) -> dict[str, optx_safe.Rows]:
    """Differentiating with respect to the looked-up rows builds nothing as large as a table."""
    values = jax.grad(error)(looked_up(tables, ids), ratings)
    return {name: optx_safe.Rows(ids[name], values[name]) for name in tables}


def train(label: str, tx: Any, grads_of: Callable[..., Any]) -> None:
    rng = np.random.default_rng(0)
    truth = {name: rng.normal(0.25, 0.25, (size, RANK)) for name, size in SIZES.items()}
    tables = {
        name: jnp.asarray(rng.normal(0, 0.1, (n, RANK)), "float32") for name, n in SIZES.items()
    }

    def batch() -> tuple[Any, Any]:
        ids = {name: (rng.zipf(1.3, BATCH) - 1) % size for name, size in SIZES.items()}
        rows = looked_up(truth, ids)
        return ids, np.sum(rows["users"] * rows["items"], -1)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(tables: Tables, state: Any, batch: Any) -> tuple[Tables, Any]:
        updates, state = tx.update(grads_of(tables, *batch), state, tables)
        return optx_safe.apply_updates(tables, updates), state

    (ids, ratings), first, *batches = (batch() for _ in range(STEPS + 2))
    before = error(looked_up(tables, ids), ratings)
    tables, state = jax.block_until_ready(step(tables, tx.init(tables), first))  # This compiles.
    began = time.perf_counter()
    for one in batches:
        tables, state = step(tables, state, one)
    after = float(error(looked_up(jax.block_until_ready(tables), ids), ratings))
    milliseconds = (time.perf_counter() - began) * 1e3 / STEPS
    print(f"{label}: held-out loss {before:.4f} to {after:.4f}, {milliseconds:.2f} ms a step")


def main() -> None:
    # Adagrad leaves a row with a zero gradient alone, so both runs take the same steps.
    train("Dense", optax.adagrad(1.0), dense_grads)
    train("Row-sparse", optx_safe.row_sparse(optax.adagrad(1.0)), sparse_grads)


if __name__ == "__main__":
    main()
