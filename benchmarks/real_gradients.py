"""The error of 8-bit Adam on a real language model's own gradients."""

import functools
import importlib
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optx_safe
from benchmarks import pages
from examples import gpt2

_STEPS, _ADAM = 100, optax.adam(1e-4)
_TRACKED = {
    "Attention": lambda grads: grads["h.3.attn.c_attn.weight"],
    "MLP": lambda grads: grads["h.3.mlp.c_fc.weight"],
    "Output layer, (width, vocabulary)": lambda grads: grads["wte.weight"].T,
    "Output layer, (vocabulary, width)": lambda grads: grads["wte.weight"],
}


def errors(*optimizers: Any) -> list[dict[str, float]]:
    """Each follows the gradients of a float32 fine-tune of distilgpt2, and is held to its move."""
    sys.path.append(str(Path(gpt2.__file__).parent))
    model = importlib.import_module("model_files").open_model("distilbert/distilgpt2")
    files = importlib.import_module("finetune_files")
    rows, params = files.packed_rows(files.read_text(None), model.tokenizer, 129), model.weights()

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def train(params: Any, state: Any, batch: Any) -> tuple[Any, Any, Any]:
        grads = jax.grad(gpt2.loss)(params, batch, model.config)
        updates, state = _ADAM.update(grads, state)
        return optax.apply_updates(params, updates), state, tracked(grads)

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=(1, 2))
    def follow(tx: Any, moved: Any, state: Any, grads: Any) -> tuple[Any, Any]:
        updates, state = tx.update(grads, state)
        return optax.apply_updates(moved, updates), state

    def tracked(tree: Any) -> dict[str, jax.Array]:
        return {name: jnp.array(pick(tree)) for name, pick in _TRACKED.items()}

    start, state = tracked(params), _ADAM.init(params)
    runs = [(optax.tree.zeros_like(start), tx.init(start)) for tx in optimizers]
    for batch in np.random.default_rng(0).choice(rows, (_STEPS, 2)):
        params, state, grads = train(params, state, batch)
        runs = [follow(tx, *run, grads) for tx, run in zip(optimizers, runs, strict=True)]
    expected: Any = optax.tree.sub(tracked(params), start)

    def error(found: jax.Array, expected: jax.Array) -> float:
        return float(jnp.linalg.norm(found - expected) / jnp.linalg.norm(expected))

    return [jax.tree.map(error, moved, expected) for moved, _ in runs]


def run() -> str:
    (found,) = errors(optx_safe.quantize_state(_ADAM))
    rows = [[name, f"{found[name]:.3f}"] for name in _TRACKED]
    return f"{pages.table(['Matrix of distilgpt2', 'Adam: error'], rows)}\n\n{pages.machine()}"
