"""The ReLU network that the demo, the notebooks and the benchmarks share."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

Params = dict[str, dict[str, jax.Array]]


def init(sizes: Sequence[int], seed: int = 0, dtype: Any = jnp.float32) -> Params:
    keys = jax.random.split(jax.random.key(seed), len(sizes) - 1)
    draw = jax.nn.initializers.he_normal()
    return {
        f"layer_{i}": {
            "kernel": draw(keys[i], shape).astype(dtype),
            "bias": jnp.zeros(shape[1], dtype),
        }
        for i, shape in enumerate(itertools.pairwise(sizes))
    }


def predict(params: Params, images: Any) -> jax.Array:
    """The layers run in the parameters' dtype."""
    *hidden, output = (params[f"layer_{i}"] for i in range(len(params)))
    x = images.astype(output["kernel"].dtype)
    for layer in hidden:
        x = jax.nn.relu(x @ layer["kernel"] + layer["bias"])
    return (x @ output["kernel"] + output["bias"]).astype(jnp.float32)


def loss(params: Params, images: Any, labels: Any) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(predict(params, images), labels).mean()
