"""The runs in `released/2/layouts`, each saved after three steps."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import optx_safe as ox

CASES = {
    "plain": optax.adam(0.01),
    "embedding": optax.adam(0.01),
    "partitioned": optax.adam(0.01),
    "variables": optax.adam(0.01),
    "centered": optax.rmsprop(0.01, centered=True, momentum=0.9),
    "belief": optax.adabelief(0.01),
    "window": optax.chain(optax.apply_every(4), optax.adam(0.01)),
}
FLAX_SERIALIZES = sorted(set(CASES) - {"embedding", "variables"})


def optimizer(name, **settings):
    inner = ox.quantize_state(CASES[name], min_size=64, **settings)
    return ox.mixed_precision(inner, residual_dtype=jnp.int8)


def params(name):
    weight = jnp.linspace(-1, 1, 64).reshape(2, 32).astype(jnp.bfloat16)
    if name == "variables":
        from flax import nnx

        return {"w": nnx.Param(weight)}
    boxed = {
        "embedding": eqx.nn.Embedding(weight=weight),
        "partitioned": nn.Partitioned(weight, (None, "b")),
    }
    return {"w": boxed.get(name, weight)}


def gradients(params, seed):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: jnp.asarray(rng.normal(size=x.shape), x.dtype), params)
