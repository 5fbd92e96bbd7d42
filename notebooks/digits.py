"""What the notebooks share: scikit-learn's copy of the UCI digits, and a 64-64-10 network."""

import functools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import optx_safe

sys.path.append(str(Path(__file__).parent.parent))
from examples import mlp

Params = mlp.Params
Batch = tuple[jax.Array, jax.Array]

_data = load_digits()
_order = np.random.default_rng(0).permutation(len(_data.target))
_images, _labels = jnp.asarray(_data.data[_order] / 16), jnp.asarray(_data.target[_order])
TRAIN, TEST = (_images[360:], _labels[360:]), (_images[:360], _labels[:360])


def batches(steps: int, size: int = 32) -> Batch:
    """Random training batches, stacked along a leading axis."""
    rows = np.random.default_rng(1).integers(0, len(TRAIN[1]), (steps, size))
    return TRAIN[0][rows], TRAIN[1][rows]


def init() -> Params:
    return mlp.init((64, 64, 10))


loss = jax.jit(mlp.loss)


@jax.jit
def accuracy(params: Params) -> jax.Array:
    return jnp.mean(mlp.predict(params, TEST[0]).argmax(1) == TEST[1])


@functools.partial(jax.jit, static_argnums=0)
def train(
    tx: optax.GradientTransformation, params: Params, batches: Batch
) -> tuple[Params, jax.Array]:
    """The final parameters, and the loss of each batch. An equal `tx` is not compiled again."""

    def step(carry: tuple, batch: Batch) -> tuple[tuple, jax.Array]:
        params, state = carry
        value, grads = jax.value_and_grad(loss)(params, *batch)
        updates, state = tx.update(grads, state, params)
        return (optx_safe.apply_updates(params, updates), state), value

    (params, _), losses = jax.lax.scan(step, (params, tx.init(params)), batches)
    return params, losses
