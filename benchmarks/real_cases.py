"""Llamas at real sizes on real batches, each with our step and with its peers'."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optx_safe
from benchmarks.plain_llama import LLAMA_3B, LLAMA_8B, Llama
from benchmarks.timing import (
    ADAMW,
    advance,
    eight_bits,
)
from examples.llama import Config

INT8 = eight_bits(ADAMW, residual_dtype="int8")
CLIPPED = optax.chain(optax.clip_by_global_norm(1.0), ADAMW)
CLIPPED_INT8 = eight_bits(CLIPPED, residual_dtype="int8")
HAND_TUNED = "Hand-tuned Optax"
_MEMORIES = {"By default": None, '`memory="least"`': "least"}
CONTESTANTS = *_MEMORIES, HAND_TUNED


class Case(NamedTuple):
    config: Config
    rows: int
    tokens: int
    parts: int = 1  # Micro-batches.
    rank: int = 0  # Of LoRA, whose base is in bfloat16 for both contestants.
    written: Mapping[str, Any] = {}  # How the model is, as fields of `Llama`.

    def ours(self, is_stacked: bool = True, **settings: Any) -> tuple[Any, Any]:
        """The step, and the shapes of its arguments."""
        loss, shapes = self._problem(self.model._replace(is_stacked=is_stacked), INT8)
        settings |= {"count": self.parts, "max_norm": 1.0, "donate": True}
        return optx_safe.train_step(INT8, loss, **settings), shapes

    def hand_tuned(self, has_cudnn: bool = True) -> tuple[Any, Any]:
        """Optax, with bfloat16 products, cuDNN, a checkpoint on each layer and a loss in chunks."""
        return self._ordinary(self.model.hand_tuned(has_cudnn), CLIPPED)

    def hand_tuned_for_a_cpu(self) -> tuple[Any, Any]:
        """It has no kernel for attention, and multiplies faster in float32."""
        model = self.model.hand_tuned(has_cudnn=False)._replace(compute_dtype=None)
        return self._ordinary(model, CLIPPED)

    def contestant(self, name: str, platform: str) -> tuple[Any, Any, Any]:
        """One of the `CONTESTANTS`: its step, the shapes of its arguments, and its optimizer."""
        if name != HAND_TUNED:
            return *self.ours(memory=_MEMORIES[name]), INT8
        if platform == "cpu":
            return *self.hand_tuned_for_a_cpu(), CLIPPED
        return *self.hand_tuned(has_cudnn=platform == "gpu"), CLIPPED

    def checkpointed(self) -> tuple[Any, Any]:
        """Our optimizer in an ordinary step, with a checkpoint on each layer."""
        return self._ordinary(self.model._replace(is_checkpointed=True), CLIPPED_INT8)

    def hand_tuned_in_8_bits(self) -> tuple[Any, Any]:
        """As `hand_tuned`, with our optimizer on bfloat16 weights."""
        model = self.model.hand_tuned()._replace(dtype="bfloat16", compute_dtype=None)
        return self._ordinary(model, CLIPPED_INT8)

    @property
    def model(self) -> Llama:
        return Llama(self.config, **self.written)

    def loss(self, model: Llama) -> tuple[Any, Any]:
        """With the shapes of its arguments."""
        rows = jax.ShapeDtypeStruct((self.rows, self.tokens + 1), "int32")
        if not self.rank:
            return model.loss, (model.shapes(), rows)
        adapters, base = model.adapter_shapes(self.rank), model._replace(dtype="bfloat16")

        def loss(adapters: Any, rows: jax.Array, weights: Any) -> jax.Array:
            return base.adapted_loss(optax.tree.cast(adapters, jnp.bfloat16), rows, weights)

        return loss, (adapters, rows, base.shapes())

    def _ordinary(self, model: Llama, tx: Any) -> tuple[Any, Any]:
        loss, shapes = self._problem(model, tx)
        return ordinary_step(tx, loss, self.parts), shapes

    def _problem(self, model: Llama, tx: Any) -> tuple[Any, Any]:
        loss, (params, *inputs) = self.loss(model)
        return loss, (params, jax.eval_shape(tx.init, params), *inputs)


def ordinary_step(tx: Any, loss: Any, parts: int) -> Any:
    def step(params: Any, state: Any, *inputs: Any) -> Any:
        if parts == 1:
            value, grads = jax.value_and_grad(loss)(params, *inputs)
        else:
            value, grads = optx_safe.microbatched_grad(loss, parts)(params, *inputs)
        return *advance(tx, params, state, grads), {"loss": value}

    return step


def random_like(shapes: Any) -> Any:
    """Small weights, and tokens or labels below 1,000."""
    rng = np.random.default_rng(0)

    def random(like: Any) -> jax.Array:
        if like.dtype == "int32":
            return jnp.asarray(rng.integers(0, 1000, like.shape))
        return jnp.asarray((0.02 * rng.standard_normal(like.shape, np.float32)).astype(like.dtype))

    return jax.tree.map(random, shapes)


def started(step: Any, shapes: Any, tx: Any) -> tuple[Any, tuple[Any, Any], Any]:
    """The jitted step, random weights with their state, and a batch."""
    params, rows = random_like((shapes[0], shapes[2]))
    jitted = jax.jit(lambda *arguments: step(*arguments)[:2], donate_argnums=(0, 1))
    return jitted, (params, tx.init(params)), rows


CASES = {
    "Llama 3.2 3B, 2 x 4,096": Case(LLAMA_3B, 2, 4096),
    "Llama 3.2 3B, 1 x 16,384": Case(LLAMA_3B, 1, 16_384),
    "Llama 3.1 8B, 1 x 8,192": Case(LLAMA_8B, 1, 8192),
    "Llama 3.1 8B, 1 x 81,920": Case(LLAMA_8B, 1, 81_920),
    "Llama 3.1 8B, 16 x 8,192, `count=16`": Case(LLAMA_8B, 16, 8192, 16),
    "8B with LoRA, 1 x 8,192": Case(LLAMA_8B, 1, 8192, rank=16),
    "8B with LoRA, 16 x 4,096, `count=16`": Case(LLAMA_8B, 16, 4096, 16, rank=16),
}
