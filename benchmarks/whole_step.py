"""Whole training steps of a Llama: the compiler's peak, and the time beside float32 Optax's."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optx_safe
from benchmarks import pages
from benchmarks.h100 import H100Compiler
from benchmarks.real_cases import Case
from benchmarks.timing import ADAMW, Runner, advance, eight_bits, interleaved, peak_bytes, repeat
from examples import llama

LLAMA_2_7B = llama.Config(32_000, 4096, 11_008, 32, 32)
LLAMA_1B = llama.Config(32_000, 2048, 5632, 22, 16)
LLAMA_60M = llama.Config(8192, 512, 1536, 15, 8)


class Recipe(NamedTuple):
    rounding: dict[str, Any] | None  # `None` is float32 Optax.
    step: str  # "ordinary" or "train_step".
    parts: int  # Micro-batches.
    clips: bool
    skip_nonfinite: bool = True
    memory: int | None = None

    @property
    def dtype(self) -> str:
        return "float32" if self.rounding is None else "bfloat16"


_INT8, _STOCHASTIC = {"residual_dtype": "int8"}, {"rounding": "stochastic"}
RECIPES = {
    "Float32 Optax": Recipe(None, "ordinary", 4, True),
    "Int8 residual, ordinary step": Recipe(_INT8, "ordinary", 4, True),
    "Int8 residual, `train_step`": Recipe(_INT8, "train_step", 4, True),
    "Float32 Optax, one batch, no clipping": Recipe(None, "ordinary", 1, False),
    "Int8 residual, `train_step`, one batch, no clipping": Recipe(_INT8, "train_step", 1, False),
    "Stochastic, `train_step`, one batch, no clipping": Recipe(_STOCHASTIC, "train_step", 1, False),
}
OURS = {name: recipe for name, recipe in RECIPES.items() if recipe.rounding is not None}
HAND_TUNED = "Hand-tuned Optax"
_HEADER = "Step", "Peak, B/weight", "GB"


def build(recipe: Recipe, config: llama.Config) -> tuple[Any, Any]:
    """The optimizer, and the jitted step, which returns the parameters and the state."""
    clips_inside = recipe.clips and recipe.step == "ordinary"
    tx = optax.chain(optax.clip_by_global_norm(1.0), ADAMW) if clips_inside else ADAMW
    if recipe.rounding is not None:
        summed = {"grad_dtype": "float32"} if recipe.parts > 1 else {}
        tx = eight_bits(tx, **recipe.rounding, **summed)
    loss = functools.partial(llama.loss, config=config)

    def step(params: Any, state: Any, rows: jax.Array) -> tuple[Any, Any]:
        if recipe.step == "train_step":
            ours = optx_safe.train_step(
                tx,
                loss,
                count=recipe.parts,
                max_norm=1.0 if recipe.clips else None,
                memory=recipe.memory,
                skip_nonfinite=recipe.skip_nonfinite,
            )
            return ours(params, state, rows)[:2]
        if recipe.parts > 1:
            return advance(
                tx, params, state, optx_safe.microbatched_grad(loss, recipe.parts)(params, rows)[1]
            )
        return advance(tx, params, state, jax.grad(loss)(params, rows))

    return tx, jax.jit(step, donate_argnums=(0, 1))


def abstract_params(config: llama.Config, dtype: str) -> Any:
    shapes = llama.shapes(config)
    return jax.tree.map(
        lambda s: jax.ShapeDtypeStruct(s, dtype), shapes, is_leaf=lambda s: isinstance(s, tuple)
    )


def weights(config: llama.Config) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(abstract_params(config, "int8")))


def memory(
    recipe: Recipe, config: llama.Config, tokens: int, sharding: Any = None, **options: Any
) -> Any:
    """The compiler's account of the donated step, with one row of `tokens` in each micro-batch."""
    (tx, step), params = build(recipe, config), abstract_params(config, recipe.dtype)
    arguments = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
        (params, jax.eval_shape(tx.init, params), np.zeros((recipe.parts, tokens + 1), np.int32)),
    )
    return step.lower(*arguments).compile(options or None).memory_analysis()


def _row(name: str, peak: int, config: llama.Config) -> list[str]:
    return [name, f"{peak / weights(config):.2f}", f"{peak / 1e9:.1f}"]


def peaks() -> str:
    rows = [_row(x, peak_bytes(memory(own, LLAMA_1B, 128)), LLAMA_1B) for x, own in RECIPES.items()]
    return f"{pages.table(_HEADER, rows)}\n\n*Compiled with {pages.versions()}.*"


def hand_tuned(config: llama.Config, tokens: int, has_cudnn: bool = True) -> tuple[Any, Any]:
    """The baseline on an accelerator: the plain Llama of these shapes, in four micro-batches."""
    return Case(config, 4, tokens, parts=4).hand_tuned(has_cudnn)


def peaks_on_an_h100(compiler: H100Compiler) -> str:
    config, tokens = LLAMA_2_7B, 1024
    baseline = compiler.figures(*hand_tuned(config, tokens))
    rows = [_row(HAND_TUNED, baseline.peak, config)]
    for name, recipe in OURS.items():
        found = memory(recipe, config, tokens, compiler.sharding, **compiler.options)
        rows.append(_row(name, peak_bytes(found), config))
    return pages.table(_HEADER, rows)


def start(recipe: Recipe, config: llama.Config, tokens: int) -> tuple[Any, tuple[Any, Any], Any]:
    """The step, its parameters and state, and a batch of four rows."""
    rng, (tx, step) = np.random.default_rng(0), build(recipe, config)

    def random(path: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
        mean = "norm" in path[-1].key
        values = (mean + 0.02 * rng.standard_normal(like.shape, np.float32)).astype(jnp.bfloat16)
        return jnp.asarray(values, like.dtype)

    params = jax.tree.map_with_path(random, abstract_params(config, recipe.dtype))
    rows = jnp.asarray(rng.integers(0, config.vocab_size, (4, tokens + 1)))
    return step, (params, jax.jit(tx.init)(params)), rows


def runner(recipe: Recipe) -> Runner:
    return repeat(*start(recipe, LLAMA_60M, 128), calls=1)


def times() -> str:
    recipes = {
        "Float32 Optax": Recipe(None, "ordinary", 1, False),
        "Int8 residual, ordinary step": Recipe(_INT8, "ordinary", 1, False),
        "Int8 residual, `train_step`": Recipe(_INT8, "train_step", 1, False),
        "With `skip_nonfinite=False`": Recipe(_INT8, "train_step", 1, False, skip_nonfinite=False),
        "With `max_norm`": Recipe(_INT8, "train_step", 1, True),
        "With `max_norm` and ample `memory`": Recipe(_INT8, "train_step", 1, True, memory=10**12),
    }
    ms = interleaved({name: runner(recipe) for name, recipe in recipes.items()}, rounds=5)
    rows = [[name, f"{t / 1e3:.2f}", f"{t / ms['Float32 Optax']:.2f}"] for name, t in ms.items()]
    return f"{pages.table(['Step', 's', 'Over float32'], rows)}\n\n{pages.machine()}"
