"""Checks that tell a right result from a wrong one, on whatever device JAX finds.

Each runs one feature under `jit`, with donation, and compares the weights' move with a float64
model in NumPy. It returns the error as a share of that move. A feature that is lost altogether
gives an error near 1, and `tests/benchmarks/test_device_checks.py` breaks each one to see that.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optx_safe

Host = np.ndarray[Any, Any]
_SHAPE = (256, 256)  # Large enough for every kernel's real path.


class Check(NamedTuple):
    error: Callable[[], float]
    tolerance: float


def _random(steps: int, mean: float = 0.0, dtype: str = "float32") -> Host:
    """Values that `dtype` holds exactly, in float64."""
    values = np.random.default_rng(steps).normal(mean, 1, (steps, *_SHAPE))
    return values.astype(jnp.dtype(dtype)).astype(np.float64)


def _error(found: Any, expected: Any) -> float:
    return float(np.linalg.norm(np.float64(found) - expected) / np.linalg.norm(expected))


def _move(
    tx: Any,
    grads: Sequence[Any] | Host,
    dtype: str = "float32",
    as_gradient: Callable[[Any, Any], Any] = lambda grad, _: grad,
    **per_step: Sequence[Any],
) -> Host:
    """Of the true weights, which start at 1.5."""

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(w: jax.Array, state: Any, grad: Any, keywords: Any) -> tuple[jax.Array, Any]:
        grad = as_gradient(grad, state)
        grad = grad if isinstance(grad, optx_safe.Rows) else grad.astype(dtype)
        updates, state = tx.update(grad, state, w, **keywords)
        return optx_safe.apply_updates(w, updates), state

    w = jnp.full(_SHAPE, 1.5, dtype)
    state = tx.init(w)
    for i, grad in enumerate(grads):
        w, state = step(w, state, grad, {name: values[i] for name, values in per_step.items()})
    return np.asarray(optx_safe.full_precision(w, state), np.float64) - 1.5


def _adadelta() -> float:
    grads, move, e_g, e_x = _random(10), 0.0, 0.0, 0.0
    for grad in grads:
        e_g = 0.9 * e_g + 0.1 * grad**2
        step = grad * np.sqrt((e_x + 1e-6) / (e_g + 1e-6))
        move, e_x = move - step, 0.9 * e_x + 0.1 * step**2
    return _error(_move(optx_safe.adadelta(), grads), move)


def _sgd() -> float:
    grads, move, trace = _random(10), 0.0, 0.0
    for grad in grads:
        decayed = grad + 0.1 * (1.5 + move)
        trace = 0.9 * trace + decayed
        move = move - 0.01 * (decayed + 0.9 * trace)
    return _error(_move(optx_safe.sgd(0.01, 0.9, nesterov=True, weight_decay=0.1), grads), move)


def _accumulate() -> float:
    grads, weights = _random(7), [1.0, 2.0, 5.0] * 3
    means = [np.average(grads[i : i + 3], 0, weights[:3]) for i in (0, 3)]
    found = _move(optx_safe.accumulate(optx_safe.sgd(0.1), 3), grads, weight=weights)
    return _error(found, -0.1 * sum(means))


def _small_updates(dtype: str, summary: Callable[[Host], Any], **rounding: Any) -> float:
    """Each update is a twentieth of the weight's last place, and would be rounded away."""
    grads, rate = _random(40, 1.0, dtype), float(jnp.finfo(dtype).eps) / 20
    found = _move(optx_safe.mixed_precision(optx_safe.sgd(rate), **rounding), grads, dtype)
    return _error(summary(found), summary(-rate * grads.sum(0)))


def _loss_scaling() -> float:
    """Unscaled, these gradients are zero in float16. The third step must be skipped."""
    grads = 2.0**-27 * _random(6, 1.0)
    grads[2, 0, 0] = np.inf
    tx = optx_safe.mixed_precision(optx_safe.loss_scaling(optx_safe.sgd(2.0**20)))
    found = _move(tx, grads, "float16", optx_safe.scale_loss)
    return _error(found, -(2.0**20) * np.delete(grads, 2, 0).sum(0))


def _adam_move(grads: Host) -> Any:
    move, mu, nu = 0.0, 0.0, 0.0
    for count, grad in enumerate(grads, 1):
        mu, nu = 0.9 * mu + 0.1 * grad, 0.999 * nu + 0.001 * grad**2
        move = move - 1e-3 * mu / (1 - 0.9**count) / (np.sqrt(nu / (1 - 0.999**count)) + 1e-8)
    return move


def _codes(columns: slice) -> float:
    grads = _random(60)
    grads[:, :, 0] *= 1e-6
    found = _move(optx_safe.quantize_state(optax.adam(1e-3)), grads)
    return _error(found[:, columns], _adam_move(grads)[:, columns])


def _row_sparse() -> float:
    indices, values = np.array([3, 200, 3, -1]), _random(5)[:, :4]
    dense = np.zeros((5, *_SHAPE))
    dense[:, 3], dense[:, 200] = values[:, 0] + values[:, 2], values[:, 1]
    rows = [optx_safe.Rows(indices, np.float32(one)) for one in values]
    return _error(_move(optx_safe.row_sparse(optax.adam(1e-3)), rows), _adam_move(dense))


def _train_step(call: Callable[[Any], Any]) -> float:
    """Two single layers and a stack of three, with micro-batches and clipping."""

    def layer(x: jax.Array, w: jax.Array) -> tuple[jax.Array, None]:
        return jnp.tanh(jnp.matmul(x, w, precision="highest")), None

    def loss(params: Any, x: jax.Array) -> jax.Array:
        x, _ = jax.lax.scan(layer, layer(x, params[0])[0], params[1])
        return jnp.mean(layer(x, params[2])[0] ** 2)

    weights, batch = _random(5) / 16, _random(1)[0, :8]
    inputs, grads = [batch], []
    for w in weights:
        inputs.append(np.tanh(inputs[-1] @ w))
    cotangent = 2 * inputs[-1] / inputs[-1].size
    for w, x, y in zip(weights[::-1], inputs[-2::-1], inputs[:0:-1], strict=True):
        grads.insert(0, x.T @ (cotangent * (1 - y**2)))
        cotangent = (cotangent * (1 - y**2)) @ w.T

    params = [jnp.asarray(part, jnp.float32) for part in (weights[0], weights[1:4], weights[4])]
    tx = optx_safe.sgd(100.0)
    step = call(optx_safe.train_step(tx, loss, count=2, max_norm=0.01, donate=True))
    first, stack, last = step(params, tx.init(params), np.float32(batch))[0]
    return _error(
        np.stack([first, *stack, last]) - weights, -np.stack(grads) / np.linalg.norm(grads)
    )


def _tiles() -> float:
    """The logits have 16 million elements."""

    def loss(w: jax.Array, x: jax.Array, labels: jax.Array) -> jax.Array:
        logits = jnp.matmul(x, w, precision="highest")
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    x, w = _random(2).reshape(-1, 32), _random(3).reshape(32, -1)[:, :4096] / 8
    labels = np.arange(len(x))
    odds = np.exp(x @ w)
    cotangent = odds / odds.sum(1, keepdims=True) - np.eye(len(x))

    tx, params = optx_safe.sgd(100.0), jnp.asarray(w, jnp.float32)
    step = jax.jit(optx_safe.train_step(tx, loss))
    found = step(params, tx.init(params), np.float32(x), labels)[0]
    return _error(np.float64(found) - w, -100 * x.T @ cotangent / len(x))


def _attention(padding: int) -> float:
    """Causal and in bfloat16, so in cuDNN on an NVIDIA GPU. A row of padding has no key."""
    rng, tokens = np.random.default_rng(0), 1101
    q, k, v, cotangent = rng.normal(size=(4, 8, tokens, 32)).astype(jnp.bfloat16).astype(float)
    is_real = np.arange(tokens) >= padding

    def loss(qkv: jax.Array, is_real: jax.Array) -> jax.Array:
        mask = jnp.tri(tokens, dtype=bool)
        mask = mask & is_real[None] if padding else mask
        scores = (qkv[0] @ qkv[1].mT).astype(jnp.float32) / 6
        weights = jax.nn.softmax(jnp.where(mask[None], scores, -1e30)).astype(qkv.dtype)
        return jnp.sum(weights @ qkv[2] * np.float32(cotangent))

    mask = np.tri(tokens, dtype=bool) & is_real
    scores = np.where(mask, q @ k.mT / 6, -1e30)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    of_weights = cotangent @ v.mT
    of_scores = mask * weights * (of_weights - (weights * of_weights).sum(-1, keepdims=True)) / 6
    grads = np.stack([of_scores @ k, of_scores.mT @ q, weights.mT @ cotangent])

    tx, qkv = optx_safe.mixed_precision(optx_safe.sgd(1.0)), np.stack([q, k, v])
    params = jnp.asarray(qkv, jnp.bfloat16)
    stepped = jax.jit(optx_safe.train_step(tx, loss))(params, tx.init(params), is_real)
    return _error(np.float64(optx_safe.full_precision(*stepped[:2])) - qkv, -grads)


CHECKS = {
    "Adadelta": Check(_adadelta, 1e-3),
    "SGD": Check(_sgd, 1e-3),
    "accumulate": Check(_accumulate, 1e-3),
    "bfloat16, float32 residual": Check(lambda: _small_updates("bfloat16", np.ravel), 1e-3),
    "bfloat16, int8 residual": Check(
        lambda: _small_updates("bfloat16", np.ravel, residual_dtype="int8"), 0.02
    ),
    "bfloat16, stochastic": Check(
        lambda: _small_updates("bfloat16", np.mean, rounding="stochastic"), 0.02
    ),
    "float16": Check(lambda: _small_updates("float16", np.ravel), 1e-3),
    "loss scaling": Check(_loss_scaling, 2e-3),
    "8-bit state": Check(lambda: _codes(slice(1, None)), 0.08),
    "8-bit state, small gradients": Check(lambda: _codes(slice(1)), 0.2),
    "row_sparse": Check(_row_sparse, 1e-3),
    "train_step under jit": Check(lambda: _train_step(jax.jit), 1e-3),
    "train_step called directly": Check(lambda: _train_step(lambda step: step), 1e-3),
    "train_step in tiles": Check(_tiles, 1e-3),
    "causal attention": Check(lambda: _attention(0), 0.02),
    "attention with padding": Check(lambda: _attention(100), 0.02),
}
