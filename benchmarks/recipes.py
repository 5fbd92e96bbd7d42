"""The ways to train with AdamW, by bytes, speed and accuracy."""

import functools
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.contrib

import optx_safe
from benchmarks import flash_peer, pages, streams
from benchmarks.timing import (
    Shapes,
    advance,
    compiled_step,
    eight_bits,
    interleaved,
    peak_bytes,
    step_runner,
    weights,
)
from examples import gpt2

_SHAPES: Shapes = [(1024, 1024)] * 20
_MODEL = gpt2.Config(vocab_size=128, n_positions=64, n_embd=64, n_layer=2, n_head=4)


class Recipe(NamedTuple):
    dtype: str
    build: Callable[[Any], Any]  # From a learning rate.
    compute: str | None = None  # The dtype to which the loss casts the weights.


def _mixed(**settings: Any) -> Recipe:
    return Recipe("bfloat16", lambda rate: optx_safe.mixed_precision(optax.adamw(rate), **settings))


def _small(**settings: Any) -> Recipe:
    return Recipe("bfloat16", lambda rate: eight_bits(optax.adamw(rate), **settings))


RECIPES = {
    "Optax, float32": Recipe("float32", optax.adamw),
    "Optax, float32 weights, bfloat16 compute": Recipe("float32", optax.adamw, "bfloat16"),
    "Optax, bfloat16": Recipe("bfloat16", optax.adamw),
    "Float32 state, float32 residual": _mixed(),
    "Float32 state, stochastic": _mixed(rounding="stochastic"),
    "8-bit state, int8 residual": _small(residual_dtype=jnp.int8),
    "8-bit state, stochastic": _small(rounding="stochastic"),
}
if flash_peer.INSTALLED:
    RECIPES[flash_peer.NAME] = Recipe("bfloat16", flash_peer.adamw)


def held_bytes(recipe: Recipe) -> float:
    """Parameters plus state, for each weight."""
    params = [jax.ShapeDtypeStruct(shape, recipe.dtype) for shape in _SHAPES]
    leaves = jax.tree.leaves((params, jax.eval_shape(recipe.build(1e-3).init, params)))
    return sum(leaf.size * leaf.dtype.itemsize for leaf in leaves) / weights(_SHAPES)


def _peak_bytes(recipe: Recipe) -> float:
    memory = compiled_step(recipe.build(1e-3), _SHAPES, recipe.dtype).memory_analysis()
    return peak_bytes(memory) / weights(_SHAPES)


def train(
    recipe: Recipe, steps: int = 1500, batch: int = 8, seed: int = 0
) -> tuple[jax.Array, float]:
    """A small transformer on Python's reference, by character: each loss, and the held-out one."""
    text = np.frombuffer(
        "".join(dict.fromkeys(topics.values())).encode("ascii", "replace"), np.uint8
    )
    rng, length = np.random.default_rng(seed), _MODEL.n_positions + 1
    rows = rng.permutation(
        text[: len(text) // length * length].reshape(-1, length).astype(np.int32)
    )
    held_out, batches = rows[:512], rng.choice(rows[512:], (steps, batch))
    schedule = optax.cosine_decay_schedule(2e-3, steps, alpha=0.02)
    tx = recipe.build(schedule)
    loss: Any = functools.partial(gpt2.loss, config=_MODEL)

    def step(carry: tuple[Any, Any], batch: Any) -> tuple[Any, jax.Array]:
        value, grads = jax.value_and_grad(
            lambda p: loss(optax.tree.cast(p, recipe.compute), batch)
        )(carry[0])
        return advance(tx, *carry, grads), value

    # Every recipe starts from the same weights, which bfloat16 holds exactly.
    start = optax.tree.cast(gpt2.random_params(_MODEL, seed), "bfloat16")
    params = optax.tree.cast(start, recipe.dtype)
    (params, state), losses = jax.lax.scan(step, (params, tx.init(params)), batches)
    return losses, float(jax.jit(loss)(optx_safe.full_precision(params, state), held_out))


def _held_out(recipe: Recipe) -> list[str]:
    """The mean loss over the seeds, and the range of its gap to float32's on the same seed."""
    losses = _seed_losses(recipe)
    gaps = losses - _seed_losses(RECIPES["Optax, float32"])
    return [
        f"{losses.mean():.3f}",
        f"{gaps.min():+.3f} to {gaps.max():+.3f}" if gaps.any() else "-",
    ]


@functools.cache
def _seed_losses(recipe: Recipe) -> np.ndarray:
    return np.array([train(recipe, seed=seed)[1] for seed in range(5)])


def run() -> str:
    runners = {name: step_runner(r.build(1e-3), _SHAPES, r.dtype) for name, r in RECIPES.items()}
    ms = interleaved(runners, rounds=7)
    del runners
    rows = [
        [
            name,
            f"{held_bytes(r):.1f}",
            f"{_peak_bytes(r):.1f}",
            f"{ms[name] / ms['Optax, float32']:.2f}",
            *_held_out(r),
        ]
        for name, r in RECIPES.items()
    ]
    header = [
        "Recipe",
        "Held, B/weight",
        "Peak, B/weight",
        "Time over float32's",
        "Held-out loss",
        "Each seed's gap to float32",
    ]
    return (
        f"{pages.table(header, rows)}\n\n{pages.machine(*[flash_peer.NAME] * flash_peer.INSTALLED)}"
    )


def hard_gradients() -> str:
    adam, adadelta = optax.adam(1e-3), optx_safe.adadelta()
    columns: dict[str, tuple[Any, Any]] = {
        "Adam": (optx_safe.quantize_state(adam), adam),
        "Adadelta": (optx_safe.quantize_state(adadelta), adadelta),
    }
    if flash_peer.INSTALLED:
        columns[f"Adam in {flash_peer.NAME}"] = flash_peer.adam_updates(1e-3), adam

    def worst(pair: tuple[Any, Any], stream: str) -> list[float]:
        errors, norms = zip(
            *(streams.compare(*pair, stream, scale) for scale in (1, 1e-3)), strict=True
        )
        medians = [streams.median_error(*pair, stream, scale) for scale in (1, 1e-3)]
        return [max(errors), max(medians), max(norms, key=lambda norm: abs(norm - 1))]

    def shown(value: float) -> str:
        return f"{value:.2f}" if value < 100 else f"{value:,.0f}"

    rows = [
        [name, stream, *map(shown, worst(pair, stream))]
        for name, pair in columns.items()
        for stream in streams.STREAMS
    ]
    header = ["Optimizer", "Gradients", "Error", "Median weight's", "Norm"]
    return f"{pages.table(header, rows, 2)}\n\n{pages.machine()}"


def held_by_optimizer() -> str:
    optimizers = {
        "AdamW": optax.adamw(1e-3),
        "Lion": optax.lion(1e-4),
        "Muon": optax.contrib.muon(1e-3),
        "Schedule-free AdamW": optax.contrib.schedule_free_adamw(1e-3),
        "Adafactor": optax.adafactor(1e-3),
    }
    rows = []
    for name, tx in optimizers.items():
        plain = held_bytes(Recipe("float32", lambda _, tx=tx: tx))
        ours = held_bytes(
            Recipe("bfloat16", lambda _, tx=tx: eight_bits(tx, residual_dtype="int8"))
        )
        rows.append([name, f"{ours:.1f}", f"{plain:.1f}", f"{ours / plain:.2f}"])
    return pages.table(["Held, B/weight", "Ours", "Float32", "Ratio"], rows)
