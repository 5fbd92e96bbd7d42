"""A Llama in plain JAX. It has no kernel, checkpoint or chunk of its own unless it is asked to."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from examples.llama import Config

Tree = Any
LLAMA_3B = Config(128_256, 3072, 8192, 28, 24, 8, tie_word_embeddings=True)
LLAMA_8B = Config(128_256, 4096, 14_336, 32, 32, 8)
_END_OF_TEXT = 0
_CHUNK = 2048  # Tokens of a row.
_EXPERTS_OF_A_TOKEN = 2


class Sharded(NamedTuple):
    """Which axis of the current mesh splits what. With the defaults there need be no mesh."""

    rows: str | None = None
    weights: str | None = None  # As in FSDP.
    heads: str | None = None  # And the inside of each MLP, and the vocabulary.
    tokens: str | None = None

    def spec_of(self, name: str, rank: int) -> jax.P:
        """For a weight, which may be a stack."""
        if name.endswith("norm"):
            return jax.P()
        both = self.weights, self.heads
        return jax.P(*[None] * (rank - 2), *both[:: -1 if name in ("o", "down", "table") else 1])

    def product(self, x: jax.Array, w: jax.Array, is_wide: bool) -> jax.Array:
        return self._made(functools.partial(jnp.matmul, x, w), self.heads if is_wide else None)

    def rows_of(self, table: jax.Array, tokens: jax.Array) -> jax.Array:
        return self._made(table.at[tokens].get, None)

    def _made(self, make: Callable[..., jax.Array], last: str | None) -> jax.Array:
        spec = jax.P(self.rows, self.tokens, last)
        if not any(self):
            return make()
        if jax.sharding.get_abstract_mesh().explicit_axes:
            return make(out_sharding=spec)
        return jax.lax.with_sharding_constraint(make(), spec)


class Llama(NamedTuple):
    config: Config
    dtype: str = "bfloat16"
    is_stacked: bool = True
    is_checkpointed: bool = False  # With `jax.checkpoint` round each layer.
    attention: Literal["xla", "cudnn", "by hand"] = "xla"
    window: int | None = None
    is_packed: bool = False  # Whether a token sees only its own document.
    is_chunked: bool = False  # Whether the loss takes some tokens at a time.
    compute_dtype: str | None = None  # To which each weight is cast where it is used.
    experts: int = 0  # Of each MLP, which then runs in `ragged_dot`.
    sharded: Sharded = Sharded()

    def hand_tuned(self, has_cudnn: bool = True) -> "Llama":
        """As an expert would write it for Optax, which needs float32 weights."""
        return self._replace(
            dtype="float32",
            compute_dtype="bfloat16",
            is_checkpointed=True,
            attention="cudnn" if has_cudnn else "xla",
            is_chunked=True,
        )

    def shapes(self) -> Tree:
        config, width = self.config, self.config.hidden_size
        layer = self._matrices() | {"attention_norm": (width,), "mlp_norm": (width,)}
        found = {"table": (config.vocab_size, width), "norm": (width,)}
        if not config.tie_word_embeddings:
            found["head"] = width, config.vocab_size
        own = {name: jax.ShapeDtypeStruct(shape, self.dtype) for name, shape in found.items()}
        return own | {"layers": self._layers(layer)}

    def specs(self) -> Tree:
        return jax.tree.map_with_path(
            lambda path, weight: self.sharded.spec_of(path[-1].key, weight.ndim), self.shapes()
        )

    def adapter_shapes(self, rank: int) -> Tree:
        """LoRA on every matrix of every layer."""
        layer = {}
        for name, (inputs, outputs) in self._matrices().items():
            layer |= {f"{name}_a": (inputs, rank), f"{name}_b": (rank, outputs)}
        return self._layers(layer)

    def loss(self, params: Tree, rows: jax.Array) -> jax.Array:
        tokens, mask = rows[:, :-1], None
        if self.is_packed:
            documents = jnp.cumsum(tokens == _END_OF_TEXT, 1)
            mask = documents[:, None, :, None] == documents[:, None, None, :]
        layer = functools.partial(self._layer, mask=mask)
        layer = jax.checkpoint(layer) if self.is_checkpointed else layer
        x = self._cast(self.sharded.rows_of(params["table"], tokens))
        if self.is_stacked:
            x, _ = jax.lax.scan(lambda x, w: (layer(x, w), None), x, params["layers"])
        else:
            x = functools.reduce(layer, params["layers"], x)
        head = self._cast(params["head"] if "head" in params else params["table"].T)

        def error(x: jax.Array, labels: jax.Array) -> jax.Array:
            x = _norm(x, self._cast(params["norm"]))
            logits = self.sharded.product(x, head, is_wide=True).astype(jnp.float32)
            if self.sharded.heads:  # An explicit mesh cannot pick along an axis that it splits.
                is_label = labels[..., None] == jnp.arange(logits.shape[-1])
                return jnp.mean(jax.nn.logsumexp(logits, -1) - jnp.sum(logits, -1, where=is_label))
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        if not self.is_chunked or tokens.shape[1] <= _CHUNK:
            return error(x, rows[:, 1:])
        chunks = [
            y.reshape(len(y), -1, _CHUNK, *y.shape[2:]).swapaxes(0, 1) for y in (x, rows[:, 1:])
        ]
        return jax.lax.map(jax.checkpoint(lambda chunk: error(*chunk)), chunks).mean()

    def adapted_loss(self, adapters: Tree, rows: jax.Array, base: Tree) -> jax.Array:
        if self.is_stacked:
            layers = base["layers"] | adapters
        else:
            layers = [own | more for own, more in zip(base["layers"], adapters, strict=True)]
        return self.loss(base | {"layers": layers}, rows)

    def _matrices(self) -> dict[str, tuple[int, ...]]:
        config = self.config
        width, hidden = config.hidden_size, config.intermediate_size
        keys = (config.num_key_value_heads or config.num_attention_heads) * config.head_size
        attention = {
            "q": (width, width),
            "k": (width, keys),
            "v": (width, keys),
            "o": (width, width),
        }
        mlp = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
        if self.experts:
            each = {name: (self.experts, *shape) for name, shape in mlp.items()}
            return {**attention, **each, "router": (width, self.experts)}
        return {**attention, **mlp}

    def _layers(self, layer: dict[str, Any]) -> Tree:
        def arrays(*leading: int) -> Tree:
            return {
                x: jax.ShapeDtypeStruct((*leading, *own), self.dtype) for x, own in layer.items()
            }

        depth = self.config.num_hidden_layers
        return arrays(depth) if self.is_stacked else [arrays() for _ in range(depth)]

    def _cast(self, weights: Tree) -> Tree:
        return optax.tree.cast(weights, self.compute_dtype)

    def _attend(self, q: jax.Array, k: jax.Array, v: jax.Array, mask: Any) -> jax.Array:
        if self.attention != "by hand":
            window = self.window and (self.window - 1, 0)
            settings: Any = {"implementation": self.attention, "local_window_size": window}
            return jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True, **settings)
        distance = jnp.arange(q.shape[1])[:, None] - jnp.arange(q.shape[1])
        is_seen = (distance >= 0) & (distance < (self.window or q.shape[1]))
        is_seen = is_seen if mask is None else is_seen & mask[:, :, None]
        q = q.reshape(*k.shape[:3], -1, q.shape[3])
        scores = jnp.einsum("bqhgd,bkhd->bhgqk", q, k).astype(jnp.float32) * q.shape[-1] ** -0.5
        weights = jax.nn.softmax(jnp.where(is_seen, scores, -1e30)).astype(v.dtype)
        return jnp.einsum("bhgqk,bkhd->bqhgd", weights, v)

    def _layer(self, x: jax.Array, w: Tree, mask: Any) -> jax.Array:
        w = self._cast(w)

        def linear(h: jax.Array, name: str) -> jax.Array:
            # Each query needs all keys and values.
            sharded = self.sharded._replace(tokens=None) if name in "kv" else self.sharded
            y = sharded.product(h, w[name], is_wide=name not in ("o", "down"))
            return y + h @ w[f"{name}_a"] @ w[f"{name}_b"] if f"{name}_a" in w else y

        h = _norm(x, w["attention_norm"])
        heads = *x.shape[:2], -1, self.config.head_size
        q, k, v = (linear(h, name).reshape(heads) for name in "qkv")
        h = self._attend(_rotated(q), _rotated(k), v, mask)
        x += linear(h.reshape(x.shape), "o")
        h = _norm(x, w["mlp_norm"])
        if self.experts:
            return x + _mixture(h.reshape(-1, h.shape[-1]), w).reshape(x.shape)
        return x + linear(jax.nn.silu(linear(h, "gate")) * linear(h, "up"), "down")


def _mixture(x: jax.Array, w: Tree) -> jax.Array:
    scores, chosen = jax.lax.top_k(x @ w["router"], _EXPERTS_OF_A_TOKEN)
    order = jnp.argsort(chosen.ravel())
    sizes = jnp.bincount(chosen.ravel(), length=w["router"].shape[1])
    dot = functools.partial(jax.lax.ragged_dot, group_sizes=sizes)
    rows = x[order // _EXPERTS_OF_A_TOKEN]
    rows = dot(jax.nn.silu(dot(rows, w["gate"])) * dot(rows, w["up"]), w["down"])
    rows = rows[jnp.argsort(order)].reshape(*chosen.shape, -1)
    return jnp.sum(jax.nn.softmax(scores)[..., None] * rows, 1)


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
