"""Random losses on each kind of plan, against `jax.grad`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import optx_safe as ox
from tests.helpers import assert_close, needs_jax, quick, random_like
from tests.training import plans
from tests.training.steps import (
    LIST,
    STACK,
    TX,
    WIDTH,
    X,
    blocks,
    directly,
    error,
    l2,
    layer,
    looked_up,
    on_a_mesh,
    ordinary,
    rms_norm,
    run,
    scanned,
    uncompiled,
)
from tests.training.test_train_step_losses import clipping_its_gradient, straight_through

PARAMS = LIST, [STACK, STACK[:2]]


def modulated(x, film):
    return jnp.tanh(x * (1 + film[0]) + film[1]), None


def random_loss(rng, calls=None, normalises=False):
    """Some random operations, each on any earlier values and any weights. Effects go to `calls`."""

    def printing(a):
        jax.debug.callback(lambda _: calls.append("print"), a.sum())
        return jnp.sin(a)

    @jax.custom_vjp
    def calling_out(a):
        return a

    def halved(cotangent):
        calls.append("callback")
        return cotangent / 2

    calling_out.defvjp(lambda a: (a, None), lambda _, g: (io_callback(halved, g, g),))
    operations = [
        lambda a, b, w, s: jnp.tanh(a @ w),
        lambda a, b, w, s: a * jnp.sin(b) + w[0],
        lambda a, b, w, s: jax.jit(layer)(a, w.T) - b,
        lambda a, b, w, s: jax.checkpoint(blocks)([w, s[0]], a),
        lambda a, b, w, s: a + lax.stop_gradient(b @ w),
        lambda a, b, w, s: jax.nn.relu(a) / (1 + jnp.sum(w**2)),
        lambda a, b, w, s: jnp.where(b > 0, a, a.argmax() * w[1] / 100),
        lambda a, b, w, s: a + looked_up(w, jnp.argmax(b, 1)),
        lambda a, b, w, s: jax.nn.softmax(a[:, :, None] * b[:, None, :] @ w, 2).max(1),
        lambda a, b, w, s: lax.cond(a.sum() > 0, layer, lambda a, _: -a, a, w),
        lambda a, b, w, s: blocks([clipping_its_gradient(w)] * 2, a),
        lambda a, b, w, s: layer(a, straight_through(w)),
        lambda a, b, w, s: scanned(s, a),
        lambda a, b, w, s: scanned(s.swapaxes(1, 2), a, reverse=True),
        lambda a, b, w, s: lax.scan(lambda x, v: (layer(x, v * w), x * b), a, 2 * s)[1].mean(0),
        lambda a, b, w, s: lax.scan(jax.checkpoint(lambda x, v: (layer(x, v + w), x)), a, s)[0],
        lambda a, b, w, s: lax.scan(modulated, a, w[:4].reshape(2, 2, -1).swapaxes(0, 1))[0],
        lambda a, b, w, s: jax.nn.gelu(jnp.roll(a, 1, 1), approximate=False) @ w,
    ]
    if calls is not None:
        operations += [
            lambda a, b, w, s: layer(jax.jit(printing)(a), w),
            lambda a, b, w, s: calling_out(layer(a, w)),
            lambda a, b, w, s: lax.scan(lambda x, v: (layer(printing(x), v), None), a, s)[0],
        ]
    choices = [
        (rng.choice(operations), rng.random(2), rng.integers(3), rng.integers(2)) for _ in range(6)
    ]

    def loss(params, x):
        values = [x]
        for operation, places, matrix, stack in choices:
            a, b = (values[-1 - int(place**3 * len(values))] for place in places)
            a = rms_norm(a) if normalises else a
            values.append(operation(a, b, params[0][matrix], params[1][stack]))
        return error(jnp.tanh(sum(values))) + l2(params[1][0])

    return loss


SETTINGS = [{}, {"max_norm": 0.1}, {"skip_nonfinite": False}]


def case(seed, monkeypatch, tile=2**11):
    """The numbers of plans, settings and counts have no common factor, so all come to meet."""
    rng, kind = np.random.default_rng(seed), plans.KINDS[seed % len(plans.KINDS)]
    plans.force(kind, monkeypatch, tile)
    if kind != "default":
        plans.cut_at_random(rng, monkeypatch)
    count = 2 if kind == "in groups" else 1 + seed % 2
    return rng, SETTINGS[seed % 3] | {"count": count}, directly if seed % 5 == 0 else jax.jit


@pytest.mark.parametrize("seed", quick(range(14), 2))
def test_any_plan_gives_the_gradient_and_each_effect_once(seed, monkeypatch):
    (rng, settings, call), calls = case(seed, monkeypatch), []
    loss = random_loss(rng, calls)

    def outcome(step):
        calls.clear()
        result = jax.block_until_ready(run(step, TX, PARAMS, X, steps=1))
        jax.effects_barrier()
        return result, sorted(calls)

    found, found_calls = outcome(call(ox.train_step(TX, loss, **settings)))
    expected, expected_calls = outcome(ordinary(TX, loss, **settings))
    assert_close(found, expected, rtol=2e-4, atol=1e-5)
    assert found_calls == expected_calls


@needs_jax("0.10.2")
@pytest.mark.parametrize("seed", quick(range(14, 28), 25))
def test_any_plan_on_a_mesh_gives_the_gradient_of_one_device(seed, monkeypatch):
    rng, settings, call = case(seed, monkeypatch)
    loss, x = random_loss(rng), random_like(jnp.zeros((24, WIDTH)), seed)
    expected = run(ordinary(TX, loss, **settings), TX, PARAMS, x, steps=1)
    with on_a_mesh("Auto" if seed % 2 == 0 else "Explicit"):
        params, x = jax.device_put((PARAMS, x), (jax.P(), jax.P("data")))
        found = run(call(ox.train_step(TX, loss, **settings)), TX, params, x, steps=1)
    assert_close(found, expected, rtol=2e-4, atol=1e-5)


@pytest.mark.parametrize("seed", quick(range(28, 35)))
def test_any_plan_on_thousands_of_rows_gives_the_uncompiled_gradient(seed, monkeypatch):
    """A CPU's compiler hands products and reductions of this size to a library."""
    rng, settings, call = case(seed, monkeypatch, tile=2**20)
    narrow = jax.tree.map(lambda w: 3 * w[..., :8, :8], PARAMS)
    loss, x = random_loss(rng, normalises=True), random_like(jnp.zeros((16_384, 8)), seed)
    found = run(call(ox.train_step(TX, loss, **settings)), TX, narrow, x, steps=1)
    expected = run(uncompiled(TX, loss, **settings), TX, narrow, x, steps=1)
    assert_close(found, expected, rtol=1e-3, atol=1e-4)  # Sums of 16,384 terms, in other orders.
