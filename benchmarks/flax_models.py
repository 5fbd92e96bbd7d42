"""Models in Flax's usual style, which know nothing of `train_step`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import nnx

from examples.llama import Config


class Model(NamedTuple):
    init: Callable[[], Any]
    loss: Callable[[Any, jax.Array], jax.Array]


def _cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype("float32"), labels).mean()


def _rotated(x: jax.Array) -> jax.Array:
    size = x.shape[-1]
    angles = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** -(jnp.arange(0, size, 2) / size)
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


class Block(nnx.Module):
    def __init__(self, config: Config, **options: Any) -> None:
        width, hidden = config.hidden_size, config.intermediate_size

        def linear(inputs: int, outputs: int) -> nnx.Linear:
            return nnx.Linear(inputs, outputs, use_bias=False, **options)

        self.heads = config.num_attention_heads
        self.attention_norm, self.mlp_norm = (nnx.RMSNorm(width, **options) for _ in range(2))
        self.q, self.k, self.v, self.o = (linear(width, width) for _ in range(4))
        self.gate, self.up, self.down = (
            linear(width, hidden),
            linear(width, hidden),
            linear(hidden, width),
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        h = self.attention_norm(x)
        q, k, v = (f(h).reshape(*x.shape[:2], self.heads, -1) for f in (self.q, self.k, self.v))
        h = jax.nn.dot_product_attention(_rotated(q), _rotated(k), v, is_causal=True)
        x += self.o(h.reshape(x.shape))
        h = self.mlp_norm(x)
        return x + self.down(nnx.silu(self.gate(h)) * self.up(h))


class Llama(nnx.Module):
    def __init__(self, config: Config, **options: Any) -> None:
        width, words = config.hidden_size, config.vocab_size
        self.table = nnx.Embed(words, width, **options)
        self.blocks = nnx.List(Block(config, **options) for _ in range(config.num_hidden_layers))
        self.norm = nnx.RMSNorm(width, **options)
        tied = config.tie_word_embeddings
        self.head = None if tied else nnx.Linear(width, words, use_bias=False, **options)

    def __call__(self, tokens: jax.Array, remat: bool) -> jax.Array:
        x = self.table(tokens)
        for block in self.blocks:
            x = nnx.remat(Block.__call__)(block, x) if remat else block(x)
        return (self.head or self.table.attend)(self.norm(x))


def llama(config: Config, dtype: str, *, remat: bool = False, calls: int = 1) -> Model:
    """With a list of blocks. Further `calls` see the rows shifted, as a preference loss might."""

    def build() -> Llama:
        return Llama(config, param_dtype=jnp.dtype(dtype), rngs=nnx.Rngs(0))

    graph = nnx.graphdef(nnx.eval_shape(build))

    def loss(params: Any, rows: jax.Array) -> jax.Array:
        model, total = nnx.merge(graph, params), jnp.float32(0)
        for shift in range(calls):
            shifted = jnp.roll(rows, shift, 1)
            total += _cross_entropy(model(shifted[:, :-1], remat), shifted[:, 1:])
        return total

    return Model(lambda: nnx.state(build()), loss)


class _Layer(nn.Module):
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array, memory: jax.Array | None) -> tuple[jax.Array, None]:
        def norm(x: jax.Array) -> jax.Array:
            return nn.LayerNorm(param_dtype=self.dtype)(x)

        x += nn.MultiHeadAttention(16, param_dtype=self.dtype)(norm(x))
        if memory is not None:
            x += nn.MultiHeadAttention(16, param_dtype=self.dtype)(norm(x), memory)
        hidden = nn.gelu(nn.Dense(4 * x.shape[-1], param_dtype=self.dtype)(norm(x)))
        return x + nn.Dense(x.shape[-1], param_dtype=self.dtype)(hidden), None


class _EncoderDecoder(nn.Module):
    axis: int
    dtype: Any

    @nn.compact
    def __call__(self, source: jax.Array, target: jax.Array) -> jax.Array:
        table = nn.Embed(8192, 1024, param_dtype=self.dtype)
        layers = nn.scan(
            _Layer,
            variable_axes={"params": self.axis},
            split_rngs={"params": True},
            in_axes=nn.broadcast,  # pyright: ignore[reportArgumentType]
            length=10,
        )
        memory, _ = layers(self.dtype)(table(source), None)
        return table.attend(layers(self.dtype)(table(target), memory)[0])


def encoder_decoder(axis: int, dtype: str) -> Model:
    """Two stacks of 10 layers of width 1024, along `axis` of each leaf."""
    model, tokens = _EncoderDecoder(axis, jnp.dtype(dtype)), jnp.zeros((1, 1), jnp.int32)

    def loss(params: Any, rows: jax.Array) -> jax.Array:
        logits = jnp.asarray(model.apply(params, rows[:, ::-1], rows[:, :-1]))
        return _cross_entropy(logits, rows[:, 1:])

    return Model(lambda: model.init(jax.random.key(0), tokens, tokens), loss)
