"""A small language model with tied embeddings, dropout and an auxiliary loss in its carry."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests.helpers import random_like

LAYERS, WIDTH = 3, 64
RNG = np.random.default_rng(0)
BATCH = {
    "tokens": RNG.integers(0, 64, (8, 5)),
    "mask": RNG.random((8, 5)) < np.tile([0.9, 0.5, 0, 0.7], 2)[:, None],  # One part is padding.
}


def init(dtype="float32", layers=LAYERS):
    shapes = {"table": (64, WIDTH), "layers": {"w": (layers, WIDTH, WIDTH), "b": (layers, WIDTH)}}
    zeros = jax.tree.map(lambda s: jnp.zeros(s, dtype), shapes, is_leaf=lambda s: type(s) is tuple)
    return random_like(zeros, 0, 0.2)


def tokens(batch):
    return batch["mask"].sum()


def before(params, batch):
    assert params["layers"] is None
    x = jax.nn.one_hot(batch["tokens"], 64) @ params["table"].astype("float32")
    return {"x": x, "mask": batch["mask"], "penalty": 0.0, "depth": 0}


def layer(weights, carry, batch):
    h = jnp.tanh(carry["x"] @ weights["w"].astype("float32") + weights["b"].astype("float32"))
    if "key" in weights:
        keys = jax.vmap(lambda key: jax.random.fold_in(key, jax.random.bits(weights["key"])))(
            batch["keys"]
        )
        h *= (
            jax.vmap(lambda key: jax.random.bernoulli(key, 0.8, h.shape[1:]))(keys)
            * weights["gain"]
        )
    penalty = carry["penalty"] + jnp.mean(jnp.mean(h**2, -1), where=carry["mask"])
    return carry | {"x": carry["x"] + h, "penalty": penalty, "depth": carry["depth"] + 1}


def after(params, carry, batch):
    logits = carry["x"] @ params["table"].astype("float32").T
    losses = optax.softmax_cross_entropy(logits, jax.nn.one_hot(batch["tokens"][:, ::-1], 64))
    return jnp.mean(losses, where=batch["mask"]) + carry["penalty"] / carry["depth"]


def loss(params, batch):
    """The same with a Python loop, for `jax.value_and_grad`."""
    carry = before(params | {"layers": None}, batch)
    for i in range(len(params["layers"]["w"])):
        carry = layer(jax.tree.map(lambda x, i=i: x[i], params["layers"]), carry, batch)
    return after(params, carry, batch)
