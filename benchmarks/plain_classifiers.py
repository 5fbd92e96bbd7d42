"""A vision transformer and an MLP in plain JAX, each with a list of layers."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

Tree = Any
_PATCH, _CLASSES, _HEAD = 16, 1000, 64


def _dense(inputs: int, outputs: int, dtype: str) -> Tree:
    return jax.ShapeDtypeStruct((inputs, outputs), dtype), jax.ShapeDtypeStruct((outputs,), dtype)


def _linear(x: jax.Array, w: Tree) -> jax.Array:
    return x @ w[0] + w[1]


def _error(logits: jax.Array, labels: jax.Array) -> jax.Array:
    labels %= logits.shape[-1]
    return optax.softmax_cross_entropy_with_integer_labels(
        logits.astype(jnp.float32), labels
    ).mean()


class Mlp(NamedTuple):
    widths: tuple[int, ...]

    def shapes(self) -> Tree:
        return [
            _dense(*pair, "float32") for pair in zip(self.widths, self.widths[1:], strict=False)
        ]

    def batch(self, rows: int) -> Tree:
        examples = jax.ShapeDtypeStruct((rows, self.widths[0]), "float32")
        return examples, jax.ShapeDtypeStruct((rows,), "int32")

    def loss(self, params: Tree, batch: Tree) -> jax.Array:
        x, labels = batch
        for w in params[:-1]:
            x = jax.nn.relu(_linear(x, w))
        return _error(_linear(x, params[-1]), labels)


class Vit(NamedTuple):
    width: int
    depth: int
    pixels: int
    dtype: str
    attention: Literal["xla", "cudnn"] = "xla"

    def shapes(self) -> Tree:
        width, dtype = self.width, self.dtype
        norm = (jax.ShapeDtypeStruct((width,), dtype),) * 2
        layer = {
            "norms": [norm, norm],
            "qkv": _dense(width, 3 * width, dtype),
            "out": _dense(width, width, dtype),
            "up": _dense(width, 4 * width, dtype),
            "down": _dense(4 * width, width, dtype),
        }
        return {
            "patches": _dense(3 * _PATCH**2, width, dtype),
            "places": jax.ShapeDtypeStruct(((self.pixels // _PATCH) ** 2, width), dtype),
            "layers": [layer] * self.depth,
            "head": _dense(width, _CLASSES, dtype),
        }

    def batch(self, rows: int) -> Tree:
        images = jax.ShapeDtypeStruct((rows, self.pixels, self.pixels, 3), self.dtype)
        return images, jax.ShapeDtypeStruct((rows,), "int32")

    def loss(self, params: Tree, batch: Tree) -> jax.Array:
        (images, labels), side = batch, self.pixels // _PATCH
        patches = images.reshape(-1, side, _PATCH, side, _PATCH, 3).swapaxes(2, 3)
        x = _linear(patches.reshape(len(images), side**2, -1), params["patches"]) + params["places"]
        for w in params["layers"]:
            joint = _linear(_norm(x, w["norms"][0]), w["qkv"]).reshape(*x.shape[:2], -1, _HEAD)
            h = jax.nn.dot_product_attention(*jnp.split(joint, 3, 2), implementation=self.attention)
            x += _linear(h.reshape(x.shape), w["out"])
            x += _linear(jax.nn.gelu(_linear(_norm(x, w["norms"][1]), w["up"])), w["down"])
        return _error(_linear(x.mean(1), params["head"]), labels)


def _norm(x: jax.Array, w: Tree) -> jax.Array:
    return jax.nn.standardize(x.astype(jnp.float32)).astype(x.dtype) * w[0] + w[1]
