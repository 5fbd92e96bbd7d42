"""Trains a small classifier three ways, then shows a float16 gradient being refused."""

import argparse
import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import mlp
import mnist_files
import numpy as np
import optax
from mlp import Params, loss, predict
from mnist_files import Split
from sklearn.datasets import load_digits

import optx_safe

HIDDEN = 128
# Each optimizer, and the sizes into which it cuts a batch of 64.
RUNS = {
    "Adadelta": (optx_safe.adadelta(), [64]),
    "SGD with momentum": (optx_safe.sgd(0.05, momentum=0.9), [64]),
    "Accumulated Adadelta": (optx_safe.accumulate(optx_safe.adadelta(), every_k=3), [8, 40, 16]),
}


def digits() -> tuple[Split, Split]:
    data: Any = load_digits()
    order = np.random.default_rng(0).permutation(len(data.target))
    images, labels = data.data[order].astype(np.float32) / 16, data.target[order]
    return (images[360:], labels[360:]), (images[:360], labels[:360])


def train(tx: Any, sizes: list[int], params: Params, data: Split, epochs: int) -> Params:
    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Params, state: Any, images: Any, labels: Any) -> tuple[Params, Any]:
        grads = jax.grad(loss)(params, images, labels)
        # With `weight`, unequal micro-batches give exactly the gradient of the whole batch.
        updates, state = tx.update(grads, state, params, weight=len(labels))
        return optx_safe.apply_updates(params, updates), state

    images, labels = data
    state, rng, batch_size = tx.init(params), np.random.default_rng(0), sum(sizes)
    for epoch in range(1, epochs + 1):
        order = rng.permutation(len(labels))
        for batch in order[: len(order) // batch_size * batch_size].reshape(-1, batch_size):
            for part in np.split(batch, np.cumsum(sizes)[:-1]):
                params, state = step(params, state, images[part], labels[part])
        if epoch % max(epochs // 4, 1) == 0:
            print(
                f"  epoch {epoch:>2}  training loss {loss(params, images, labels):.4f}", flush=True
            )
    return params


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder of MNIST-format files")
    folder = parser.parse_args().data
    try:
        data, (test_images, test_labels) = mnist_files.load(folder) if folder else digits()
    except ValueError as error:
        parser.exit(2, f"{error}\n")
    layers = data[0].shape[1], HIDDEN, int(data[1].max()) + 1

    for name, (tx, sizes) in RUNS.items():
        print(f"{name}, on batches of {' + '.join(map(str, sizes))}")
        params = train(tx, sizes, mlp.init(layers), data, 4 if folder else 40)
        accuracy = np.mean(predict(params, test_images).argmax(1) == test_labels)
        print(f"  test accuracy {accuracy:.1%}\n")

    print("Now a mistake, on purpose: float16 gradients for float32 weights.\n")
    tx, params = optx_safe.adadelta(), mlp.init(layers)
    grads = jax.grad(loss)(params, test_images, test_labels)
    try:
        tx.update(optax.tree.cast(grads, jnp.float16), tx.init(params), params)
    except optx_safe.DtypeError as error:
        print(f"DtypeError: {error}")


if __name__ == "__main__":
    main()
