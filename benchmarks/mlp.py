"""The ReLU network that the training benchmarks share."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

Params = list[tuple[jax.Array, jax.Array]]


def init(sizes: Sequence[int], seed: int = 0, dtype: Any = jnp.float32) -> Params:
    keys = jax.random.split(jax.random.key(seed), len(sizes) - 1)
    draw = jax.nn.initializers.lecun_normal()
    return [
        (draw(key, shape).astype(dtype), jnp.zeros(shape[1], dtype))
        for key, shape in zip(keys, itertools.pairwise(sizes), strict=True)
    ]


def predict(params: Params, images: Any) -> jax.Array:
    """The layers run in the parameters' dtype."""
    x = images.astype(params[0][0].dtype)
    for kernel, bias in params[:-1]:
        x = jax.nn.relu(x @ kernel + bias)
    return (x @ params[-1][0] + params[-1][1]).astype(jnp.float32)


def loss(params: Params, images: Any, labels: Any) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(predict(params, images), labels).mean()
