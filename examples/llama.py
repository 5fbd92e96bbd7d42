"""The Llama family as pure functions, with its layers stacked.

Names and layouts are those of Hugging Face's files, so a matrix is (outputs, inputs).
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

Params = dict[str, Any]
PADDING = -1  # In place of a token.
# What this file computes. A configuration that leaves one of these out means the first.
ARCHITECTURE = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "rope_type": ("default", "linear", "llama3"),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1.0,),
    "quantization_config": (None,),
    "is_causal": (True,),
    "auto_map": (None,),  # It names code of the model's own.
}
UNUSED = ("rotary_emb.inv_freq",)  # Older files store what can be computed.
TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"  # In the files.


class RopeScaling(NamedTuple):
    """Rotations are slowed by `factor`. Llama 3 spares those that are fast."""

    factor: float
    # Rates, in radians for each position. Between the two, the slowing fades out.
    fading: tuple[float, float] | None = None


class Config(NamedTuple):
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10_000.0
    tie_word_embeddings: bool = False
    rope_scaling: RopeScaling | None = None

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


def normalised(settings: dict[str, Any]) -> dict[str, Any]:
    """`config.json` with its rotations spelt one way. transformers has written them in several."""
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    kind = rope.get("rope_type", rope.get("type", "default"))
    scaling = None
    if kind == "linear":
        scaling = RopeScaling(rope["factor"])
    elif kind == "llama3":
        lengths = rope | settings
        length = lengths.get("original_max_position_embeddings", lengths["max_position_embeddings"])
        one_turn = 2 * math.pi / length
        fading = rope["low_freq_factor"] * one_turn, rope["high_freq_factor"] * one_turn
        scaling = RopeScaling(rope["factor"], fading)
    return settings | rope | {"rope_type": kind, "rope_scaling": scaling}


def shapes(config: Config) -> Params:
    width, hidden = config.hidden_size, config.intermediate_size
    queries = config.num_attention_heads * config.head_size
    keys = (config.num_key_value_heads or config.num_attention_heads) * config.head_size
    block = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (hidden, width),
        "mlp.up_proj": (hidden, width),
        "mlp.down_proj": (width, hidden),
    }
    found: Params = {
        "model.embed_tokens": (config.vocab_size, width),
        "layers": {name: (config.num_hidden_layers, *shape) for name, shape in block.items()},
        "model.norm": (width,),
    }
    return found if config.tie_word_embeddings else found | {"lm_head": (config.vocab_size, width)}


def stored_names(path: tuple[str, ...], config: Config) -> list[str]:
    """What the files call a leaf, or each of its layers."""
    if path[0] == "layers":
        return [f"model.layers.{i}.{path[1]}.weight" for i in range(config.num_hidden_layers)]
    return [f"{path[0]}.weight"]


def _linear(x: jax.Array, matrix: jax.Array) -> jax.Array:
    """Products, like layers, take their inputs in the weights' dtype. The rest is in float32."""
    return jnp.einsum(
        "...i,oi->...o", x.astype(matrix.dtype), matrix, preferred_element_type=jnp.float32
    )


def _norm(x: jax.Array, gain: jax.Array, config: Config) -> jax.Array:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + config.rms_norm_eps) * gain


def _rates(config: Config) -> jax.Array:
    rates = float(config.rope_theta) ** -(jnp.arange(0, config.head_size, 2) / config.head_size)
    if config.rope_scaling is None:
        return rates
    factor, fading = config.rope_scaling
    spared = jnp.interp(rates, jnp.array(fading), jnp.array([0.0, 1.0])) if fading else 0
    return spared * rates + (1 - spared) * rates / factor


def _rotated(x: jax.Array, config: Config) -> jax.Array:
    angles = jnp.arange(x.shape[1])[:, None, None] * _rates(config)
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def before(params: Params, rows: jax.Array, config: Config) -> jax.Array:
    return params["model.embed_tokens"][jnp.maximum(rows[:, :-1], 0)]


def layer(w: Params, x: jax.Array, rows: jax.Array, config: Config) -> jax.Array:
    h = _norm(x, w["input_layernorm"], config)
    q, k, v = (
        _linear(h, w[f"self_attn.{name}_proj"]).reshape(*x.shape[:2], -1, config.head_size)
        for name in "qkv"
    )
    h = jax.nn.dot_product_attention(_rotated(q, config), _rotated(k, config), v, is_causal=True)
    y = x + _linear(h.reshape(*x.shape[:2], -1), w["self_attn.o_proj"])
    h = _norm(y, w["post_attention_layernorm"], config)
    h = jax.nn.silu(_linear(h, w["mlp.gate_proj"])) * _linear(h, w["mlp.up_proj"])
    return (y + _linear(h, w["mlp.down_proj"])).astype(x.dtype)


def logits(params: Params, x: jax.Array, config: Config) -> jax.Array:
    table = params["model.embed_tokens" if config.tie_word_embeddings else "lm_head"]
    return _linear(_norm(x, params["model.norm"], config), table)


def after(params: Params, x: jax.Array, rows: jax.Array, config: Config) -> jax.Array:
    labels = jnp.maximum(rows[:, 1:], 0)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits(params, x, config), labels)
    return jnp.mean(losses, where=rows[:, 1:] != PADDING)


def hidden_states(params: Params, rows: jax.Array, config: Config) -> jax.Array:
    """An ordinary forward pass, whose gradient computes each layer again."""
    block = jax.checkpoint(lambda x, w: (layer(w, x, rows, config), None), prevent_cse=False)
    return jax.lax.scan(block, before(params, rows, config), params["layers"])[0]


def loss(params: Params, rows: jax.Array, config: Config) -> jax.Array:
    return after(params, hidden_states(params, rows, config), rows, config)
