"""`train_step` on unchanged Flax models: the compiler's peaks, and a real run beside Optax."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optx_safe
from benchmarks import flax_models, pages
from benchmarks.flax_models import Model
from benchmarks.h100 import H100Compiler
from benchmarks.timing import ADAMW, advance, eight_bits, peak_bytes, process_peak
from examples.llama import Config

_EIGHT_BLOCKS = Config(8192, 2048, 5632, 8, 16, tie_word_embeddings=True)
_LARGE_TABLE = Config(152_000, 1024, 2816, 12, 16, tie_word_embeddings=True)
_DEEP = Config(8192, 768, 2048, 32, 12, tie_word_embeddings=True)
_INT8 = eight_bits(ADAMW, residual_dtype="int8")
_ADAFACTOR = optx_safe.mixed_precision(optax.adafactor(1e-3), rounding="stochastic")
_SHORT_ROWS = np.zeros((4, 17), np.int32)


class Case(NamedTuple):
    model: Callable[[str], Model]  # Takes the dtype of the weights.
    tx: Any = _INT8
    peer: Any = ADAMW


CASES = {
    "NNX Llama, a list of 8 blocks": Case(lambda dtype: flax_models.llama(_EIGHT_BLOCKS, dtype)),
    "The same with Adafactor and stochastic rounding": Case(
        lambda dtype: flax_models.llama(_EIGHT_BLOCKS, dtype), _ADAFACTOR, optax.adafactor(1e-3)
    ),
    "The same with AdamW, called twice by the loss": Case(
        lambda dtype: flax_models.llama(_EIGHT_BLOCKS, dtype, calls=2)
    ),
    "Linen encoder-decoder, two scans on axis 0": Case(
        lambda dtype: flax_models.encoder_decoder(0, dtype)
    ),
    "The same on axis 1": Case(lambda dtype: flax_models.encoder_decoder(1, dtype)),
    "NNX Llama, half of it a tied table": Case(
        lambda dtype: flax_models.llama(_LARGE_TABLE, dtype)
    ),
}


def shapes(tx: Any, model: Model, rows: Any) -> tuple[Any, ...]:
    params = jax.eval_shape(model.init)
    return params, jax.eval_shape(tx.init, params), rows


def weights(params: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(params))


def ours(tx: Any, model: Model) -> Any:
    return optx_safe.train_step(tx, model.loss, count=4, max_norm=1.0, donate=True)


def compiled_peak(step: Any, arguments: Any) -> float:
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*arguments).compile()
    return peak_bytes(compiled.memory_analysis()) / weights(arguments[0])


def _float32_peak(case: Case) -> float:
    tx, model = optax.chain(optax.clip_by_global_norm(1.0), case.peer), case.model("float32")

    def step(params: Any, state: Any, rows: jax.Array) -> Any:
        return advance(
            tx, params, state, optx_safe.microbatched_grad(model.loss, 4)(params, rows)[1]
        )

    return compiled_peak(step, shapes(tx, model, _SHORT_ROWS))


def _peak_table() -> str:
    rows = []
    for name, case in CASES.items():
        model = case.model("bfloat16")
        step, arguments = ours(case.tx, model), shapes(case.tx, model, _SHORT_ROWS)
        size = weights(arguments[0])
        peaks = (
            compiled_peak(step, arguments),
            step.plan(*arguments).peak_bytes / size,
            _float32_peak(case),
        )
        rows.append([name, f"{size / 1e9:.2f}B", *(f"{peak:.1f}" for peak in peaks)])
    return pages.table(["Model", "Weights", "`train_step`", "Its `plan`", "Float32 Optax"], rows)


def direct_peak(config: Config, tokens: int, compiler: H100Compiler) -> str:
    model = flax_models.llama(config, "bfloat16")
    arguments = shapes(_INT8, model, np.zeros((4, tokens + 1), np.int32))
    start = time.perf_counter()
    (peak, _), programs = compiler.direct_figures(ours(_INT8, model), arguments)
    size = weights(arguments[0])
    row = [
        f"{size / 1e9:.1f}B",
        f"{peak / size:.1f}",
        programs,
        f"{time.perf_counter() - start:.0f}",
    ]
    return pages.table(
        ["Weights", "Peak, B/weight", "Programs", "Tracing and compiling, s"], [row], 0
    )


def peaks() -> str:
    return f"{_peak_table()}\n\n*Compiled with {pages.versions('flax')}.*"


def _real_run(is_ours: bool) -> dict[str, float]:
    model = flax_models.llama(_DEEP, "bfloat16" if is_ours else "float32", remat=not is_ours)
    rng, tx = np.random.default_rng(0), _INT8 if is_ours else ADAMW

    def random(like: Any) -> jax.Array:
        values = (like.ndim == 1) + 0.02 * rng.standard_normal(like.shape, np.float32)
        return jnp.asarray(values.astype(like.dtype))

    def plain(params: Any, state: Any, rows: jax.Array) -> Any:
        return advance(tx, params, state, jax.grad(model.loss)(params, rows))

    params = jax.tree.map(random, jax.eval_shape(model.init))
    state = jax.block_until_ready(tx.init(params))
    rows, seconds = rng.integers(0, _DEEP.vocab_size, (4, 129)), []
    step = (
        optx_safe.train_step(tx, model.loss, donate=True, skip_nonfinite=False)
        if is_ours
        else jax.jit(plain, donate_argnums=(0, 1))
    )
    for _ in range(4):
        start = time.perf_counter()
        params, state = jax.block_until_ready(step(params, state, rows)[:2])
        seconds.append(time.perf_counter() - start)
    later = float(np.median(seconds[1:]))
    return {
        "peak": process_peak() / weights(params),
        "compiling": seconds[0] - later,
        "step": later,
    }


def direct_call() -> str:
    """Each contestant has its own process, since the peak of one cannot be reset."""
    found = []
    for name in ("ours", "optax"):
        command = [sys.executable, "-m", "benchmarks.any_model", name]
        found.append(json.loads(subprocess.check_output(command, cwd=Path(__file__).parent.parent)))
    labels = {
        "peak": "The process's peak, B/weight",
        "compiling": "Tracing and compiling, s",
        "step": "A step, s",
    }
    rows = [
        [label, *(f"{one[key]:.1f}" for one in found), f"{found[0][key] / found[1][key]:.2f}"]
        for key, label in labels.items()
    ]
    table = pages.table(["Measure", "`train_step`", "Float32 Optax", "Ratio"], rows)
    return f"{table}\n\n{pages.machine('flax')}"


if __name__ == "__main__":
    print(json.dumps(_real_run(sys.argv[1] == "ours")))
