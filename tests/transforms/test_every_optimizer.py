"""Every optimizer of Optax in 8 bits, beside itself in float32."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.contrib
import pytest

import optx_safe as ox

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("lenient")]
SHAPE, STEPS = (64, 64), 100
RNG = np.random.default_rng(0)
START = np.float32(RNG.normal(0, 0.1, SHAPE))
NOISE = RNG.normal(size=(STEPS, *SHAPE))
SIGNS = RNG.choice([-1, 1], SHAPE)
STREAMS = {
    "mean above the noise": np.float32(SIGNS * (1 + 0.03 * NOISE)),
    "the same, of any size": np.float32(SIGNS * (1 + 0.01 * NOISE) * np.logspace(-2, 0, SHAPE[1])),
    "rows of six orders": np.float32((0.5 * SIGNS + NOISE) * np.logspace(-6, 0, SHAPE[1])),
}


def optimizers():
    """The public factories that take a learning rate and no other transformation."""
    for module in (optax, optax.contrib):
        for name, factory in inspect.getmembers(module, callable):
            if not (inspect.isfunction(factory) or name.startswith("nadam")):
                continue
            parameters = inspect.signature(factory).parameters
            required = {p.name for p in parameters.values() if p.default is p.empty}
            if "learning_rate" in parameters and required <= {"learning_rate"}:
                key = {"key": 0} if "key" in parameters else {}
                yield name, functools.partial(factory, learning_rate=1e-3, **key)


ADAM = optax.adam(1e-3)
FACTORIES = dict(optimizers())
del FACTORIES["lbfgs"]  # It needs real curvature, and has a test of its own.
OTHERS = {
    "momentum": optax.sgd(1e-3, 0.9, nesterov=True),
    "centered": optax.rmsprop(1e-3, centered=True, momentum=0.9),
    "polyak_sgd": optax.polyak_sgd(),
    "mechanize": optax.contrib.mechanize(ADAM),
    "sam": optax.contrib.sam(ADAM, optax.chain(optax.contrib.normalize(), optax.sgd(1e-3))),
    "apply_every": optax.chain(optax.apply_every(4), ADAM),
    "ema": optax.chain(ADAM, optax.ema(0.9)),
}


def total_moves(name, tx):
    def move(grads):
        def step(carry, grad):
            def loss(w):
                return jnp.sum(grad["w"] * w["w"] + jnp.abs(grad["w"]) * w["w"] ** 2)

            extra = {"obj_fn": loss} if name == "sophia" else {}
            if name.startswith(("momo", "polyak")):
                extra = {"value": jnp.float32(100)}
            updates, state = tx.update(grad, *carry[::-1], **extra)
            return (optax.apply_updates(carry[0], updates), state), updates["w"]

        params = {"w": jnp.asarray(START)}
        return jax.lax.scan(step, (params, tx.init(params)), {"w": grads})[1].sum(0)

    return [np.float64(found) for found in map(jax.jit(move), STREAMS.values())]


@pytest.mark.parametrize("name", FACTORIES | OTHERS)
def test_its_total_move_is_that_of_float32_state(name):
    tx = OTHERS.get(name) or FACTORIES[name]()
    found, expected = total_moves(name, ox.quantize_state(tx)), total_moves(name, tx)
    errors = [
        np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(found, expected, strict=True)
    ]
    # Mechanic bets on its own step size, and so magnifies any small change.
    assert max(errors) < (0.3 if name == "mechanize" else 0.2)
