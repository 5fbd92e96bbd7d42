"""Gradients on which 8-bit state goes wrong, although a training run may not show it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

SHAPE, STEPS, SCORED = (32, 128), 4000, 500
_ONE_IN_32 = (np.arange(4096) % 32 == 0).reshape(SHAPE)
_SPREAD = 1000 ** -np.random.default_rng(0).random(SHAPE, np.float32)

# The size of each weight's gradient, from the step and a uniform random number.
STREAMS: dict[str, Callable[[jax.Array, jax.Array], Any]] = {
    "All of one size": lambda step, draw: 1.0,
    "Neighbours spread over 1,000x": lambda step, draw: _SPREAD,
    "Most fall 10x at step 1,000": lambda step, draw: jnp.where(_ONE_IN_32 | (step < 1000), 1, 0.1),
    "Most are rare and 30x smaller": lambda step, draw: jnp.where(
        _ONE_IN_32, 1, (draw < 0.01) / 30
    ),
}


def gradients(stream: str, scale: float = 1.0) -> Any:
    """Noise around a fixed mean of three tenths of its size, for every step."""
    rng = np.random.default_rng(1)
    mean, noise = (rng.standard_normal((n, *SHAPE), np.float32) for n in (1, STEPS))
    sizes = jax.vmap(lambda *arguments: jnp.broadcast_to(STREAMS[stream](*arguments), SHAPE))
    return (
        scale * (0.3 * mean + noise) * sizes(np.arange(STEPS), rng.random(noise.shape, np.float32))
    )


@functools.partial(jax.jit, static_argnums=0)
def updates(tx: Any, grads: jax.Array) -> jax.Array:
    params = jnp.zeros(SHAPE)
    return jax.lax.scan(lambda s, g: tx.update(g, s, params)[::-1], tx.init(params), grads)[1]


def score(found: Any, expected: Any) -> tuple[float, float]:
    """The relative error of the last updates, and the ratio of their norms."""
    found, expected = (np.asarray(x[-SCORED:], np.float64) for x in (found, expected))
    norm = np.linalg.norm(expected)
    return float(np.linalg.norm(found - expected) / norm), float(np.linalg.norm(found) / norm)


def median_error(tx: Any, reference: Any, stream: str, scale: float = 1.0) -> float:
    """That of the median weight that moves, which a few wild ones do not move."""
    grads = gradients(stream, scale)
    found, expected = (np.float64(updates(one, grads)[-SCORED:]) for one in (tx, reference))
    errors, sizes = (np.linalg.norm(x, axis=0) for x in (found - expected, expected))
    return float(np.median(errors[sizes > 0] / sizes[sizes > 0]))


def compare(tx: Any, reference: Any, stream: str, scale: float = 1.0) -> tuple[float, float]:
    grads = gradients(stream, scale)
    return score(updates(tx, grads), updates(reference, grads))
