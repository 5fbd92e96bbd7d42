"""GPT-2 as pure functions of a flat dict, under the names that Hugging Face's files use."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

Params = dict[str, jax.Array]
PADDING = -1  # In place of a token.
# What this file computes. A configuration that leaves one of these out means the first.
ARCHITECTURE = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),  # One function.
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "is_causal": (True,),
    "auto_map": (None,),  # It names code of the model's own.
}
UNUSED = (".attn.bias", ".attn.masked_bias")  # Older files store the causal mask.
TABLE, HEAD = "transformer.wte.weight", "lm_head.weight"  # In the files.


class Config(NamedTuple):
    vocab_size: int
    n_positions: int
    n_embd: int
    n_layer: int
    n_head: int
    layer_norm_epsilon: float = 1e-5
    n_inner: int | None = None
    tie_word_embeddings: bool = True

    @property
    def max_position_embeddings(self) -> int:
        return self.n_positions


def normalised(settings: dict[str, Any]) -> dict[str, Any]:
    """`config.json` has one spelling."""
    return settings


def shapes(config: Config) -> dict[str, tuple[int, ...]]:
    width, hidden = config.n_embd, config.n_inner or 4 * config.n_embd
    block = {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, hidden),
        "mlp.c_proj": (hidden, width),
    }
    layers = {
        f"h.{i}.{name}": shape for i in range(config.n_layer) for name, shape in block.items()
    }
    found = {"wte.weight": (config.vocab_size, width), "wpe.weight": (config.n_positions, width)}
    for name, shape in (layers | {"ln_f": (width,)}).items():
        found |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return found if config.tie_word_embeddings else found | {HEAD: (config.vocab_size, width)}


def stored_names(path: tuple[str, ...], config: Config) -> list[str]:
    return [HEAD if path[0] == HEAD else f"transformer.{path[0]}"]


def random_params(config: Config, seed: int = 0) -> Params:
    rng = np.random.default_rng(seed)
    return {
        name: jnp.asarray(
            rng.normal(0, 0.02, shape)
            if len(shape) == 2
            else np.full(shape, name.endswith("weight")),
            jnp.float32,
        )
        for name, shape in shapes(config).items()
    }


def logits(params: Params, tokens: jax.Array, config: Config) -> jax.Array:
    """The blocks' products take their inputs in the weights' dtype. The rest is in float32."""

    def linear(x: jax.Array, name: str) -> jax.Array:
        matrix, bias = params[f"{name}.weight"], params[f"{name}.bias"]
        return jnp.matmul(x.astype(matrix.dtype), matrix, preferred_element_type=jnp.float32) + bias

    def norm(x: jax.Array, name: str) -> jax.Array:
        x = jax.nn.standardize(x, epsilon=config.layer_norm_epsilon)
        return x * params[f"{name}.weight"] + params[f"{name}.bias"]

    # Widened once, so that the gradients of its two uses share a buffer.
    table = params["wte.weight"].astype(jnp.float32)
    x = table[tokens] + params["wpe.weight"][: tokens.shape[1]]
    for block in (f"h.{i}" for i in range(config.n_layer)):
        mixed = linear(norm(x, f"{block}.ln_1"), f"{block}.attn.c_attn")
        heads = (part.reshape(*tokens.shape, config.n_head, -1) for part in jnp.split(mixed, 3, -1))
        attended = jax.nn.dot_product_attention(*heads, is_causal=True)
        x += linear(attended.reshape(x.shape), f"{block}.attn.c_proj")
        hidden = jax.nn.gelu(linear(norm(x, f"{block}.ln_2"), f"{block}.mlp.c_fc"))
        x += linear(hidden, f"{block}.mlp.c_proj")
    head = table if config.tie_word_embeddings else params[HEAD].astype(jnp.float32)
    return norm(x, "ln_f") @ head.T


def targets(rows: Any) -> jax.Array:
    """The number of tokens that `loss` averages over."""
    return jnp.sum(rows[:, 1:] != PADDING)


def loss(params: Params, rows: jax.Array, config: Config) -> jax.Array:
    tokens = jnp.maximum(rows, 0)
    losses = optax.softmax_cross_entropy_with_integer_labels(
        logits(params, tokens[:, :-1], config), tokens[:, 1:]
    )
    return jnp.mean(losses, where=rows[:, 1:] != PADDING)
