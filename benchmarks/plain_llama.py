"""A Llama in plain JAX, with no checkpoints or chunks of its own unless it is asked for them."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from examples.llama import Config

Tree = Any
LLAMA_3B = Config(128_256, 3072, 8192, 28, 24, 8, tie_word_embeddings=True)
LLAMA_8B = Config(128_256, 4096, 14_336, 32, 32, 8)


class Llama(NamedTuple):
    config: Config
    dtype: str = "bfloat16"
    is_stacked: bool = True
    is_checkpointed: bool = False  # With `jax.checkpoint` round each layer.

    def shapes(self) -> Tree:
        config, width = self.config, self.config.hidden_size
        layer = self._matrices() | {"attention_norm": (width,), "mlp_norm": (width,)}
        found = {"table": (config.vocab_size, width), "norm": (width,)}
        if not config.tie_word_embeddings:
            found["head"] = width, config.vocab_size
        own = {name: jax.ShapeDtypeStruct(shape, self.dtype) for name, shape in found.items()}
        return own | {"layers": self._layers(layer)}

    def adapter_shapes(self, rank: int) -> Tree:
        """LoRA on every matrix of every layer."""
        layer = {}
        for name, (inputs, outputs) in self._matrices().items():
            layer |= {f"{name}_a": (inputs, rank), f"{name}_b": (rank, outputs)}
        return self._layers(layer)

    def loss(self, params: Tree, rows: jax.Array) -> jax.Array:
        layer = jax.checkpoint(self._layer) if self.is_checkpointed else self._layer
        x = params["table"][rows[:, :-1]]
        if self.is_stacked:
            x, _ = jax.lax.scan(lambda x, w: (layer(x, w), None), x, params["layers"])
        else:
            x = functools.reduce(layer, params["layers"], x)
        head = params["head"] if "head" in params else params["table"].T
        logits = (_norm(x, params["norm"]) @ head).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean()

    def adapted_loss(self, adapters: Tree, rows: jax.Array, base: Tree) -> jax.Array:
        if self.is_stacked:
            layers = base["layers"] | adapters
        else:
            layers = [own | more for own, more in zip(base["layers"], adapters, strict=True)]
        return self.loss(base | {"layers": layers}, rows)

    def _matrices(self) -> dict[str, tuple[int, int]]:
        config = self.config
        width, hidden = config.hidden_size, config.intermediate_size
        keys = (config.num_key_value_heads or config.num_attention_heads) * config.head_size
        attention = {
            "q": (width, width),
            "k": (width, keys),
            "v": (width, keys),
            "o": (width, width),
        }
        return attention | {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}

    def _layers(self, layer: dict[str, Any]) -> Tree:
        def arrays(*leading: int) -> Tree:
            return {
                x: jax.ShapeDtypeStruct((*leading, *own), self.dtype) for x, own in layer.items()
            }

        depth = self.config.num_hidden_layers
        return arrays(depth) if self.is_stacked else [arrays() for _ in range(depth)]

    def _layer(self, x: jax.Array, w: Tree) -> jax.Array:
        def linear(h: jax.Array, name: str) -> jax.Array:
            y = h @ w[name]
            return y + h @ w[f"{name}_a"] @ w[f"{name}_b"] if f"{name}_a" in w else y

        h = _norm(x, w["attention_norm"])
        heads = *x.shape[:2], -1, self.config.head_size
        q, k, v = (linear(h, name).reshape(heads) for name in "qkv")
        h = jax.nn.dot_product_attention(_rotated(q), _rotated(k), v, is_causal=True)
        x += linear(h.reshape(x.shape), "o")
        h = _norm(x, w["mlp_norm"])
        return x + linear(jax.nn.silu(linear(h, "gate")) * linear(h, "up"), "down")


def _norm(x: jax.Array, gain: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-5)).astype(
        x.dtype
    ) * gain


def _rotated(x: jax.Array) -> jax.Array:
    size = x.shape[-1]
    angles = jnp.arange(x.shape[1])[:, None, None] * 5e5 ** -(jnp.arange(0, size, 2) / size)
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)
