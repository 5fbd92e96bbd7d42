"""Random losses on random schedules, against `jax.grad`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import optx_safe as ox
from optx_safe._engine import cutting, planner
from tests.helpers import assert_close, quick
from tests.training.steps import (
    LIST,
    STACK,
    TX,
    X,
    blocks,
    directly,
    error,
    l2,
    layer,
    ordinary,
    run,
    scanned,
)
from tests.training.test_train_step_losses import clipping_its_gradient, straight_through

PARAMS = LIST, [STACK, STACK[:2]]


def random_loss(rng, calls):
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
        lambda a, b, w, s: a + w[jnp.argmax(b, 1)],
        lambda a, b, w, s: jax.nn.softmax(a[:, :, None] * b[:, None, :] @ w, 2).max(1),
        lambda a, b, w, s: lax.cond(a.sum() > 0, layer, lambda a, _: -a, a, w),
        lambda a, b, w, s: blocks([clipping_its_gradient(w)] * 2, a),
        lambda a, b, w, s: layer(a, straight_through(w)),
        lambda a, b, w, s: layer(jax.jit(printing)(a), w),
        lambda a, b, w, s: calling_out(layer(a, w)),
        lambda a, b, w, s: scanned(s, a),
        lambda a, b, w, s: scanned(s.swapaxes(1, 2), a, reverse=True),
        lambda a, b, w, s: lax.scan(lambda x, v: (layer(printing(x), v), None), a, s)[0],
        lambda a, b, w, s: lax.scan(lambda x, v: (layer(x, v * w), x * b), a, 2 * s)[1].mean(0),
        lambda a, b, w, s: lax.scan(jax.checkpoint(lambda x, v: (layer(x, v + w), x)), a, s)[0],
    ]
    choices = [
        (rng.choice(operations), rng.random(2), rng.integers(3), rng.integers(2)) for _ in range(6)
    ]

    def loss(params, x):
        values = [x]
        for operation, places, matrix, stack in choices:
            a, b = (values[-1 - int(place**3 * len(values))] for place in places)
            values.append(operation(a, b, params[0][matrix], params[1][stack]))
        return error(jnp.tanh(sum(values))) + l2(params[1][0])

    return loss


def choose_at_random(rng, monkeypatch):
    def anywhere(forward, *_):
        ops = forward.ops
        places = {i for i in range(len(ops)) if rng.random() < 0.2}
        places |= {i + side for i, op in enumerate(ops) if op.is_stack for side in (0, 1)}
        return tuple(sorted({0, len(ops), *places}))

    def any_choice(self):
        if self._takes_turns or (self._count > 1 and rng.random() < 0.5):
            choice = self._in_groups(1 if self._takes_turns else rng.integers(1, 4))
        else:
            choice = self._piece_by_piece(self._with_tables_in_blocks(self._stacked))
        if len(choice.groups) > 1 and rng.random() < 0.5:
            choice = choice._replace(first_held=choice.groups[rng.integers(len(choice.groups))][0])
        return self._costed(choice)

    monkeypatch.setattr(cutting, "leanest_cuts", anywhere)
    monkeypatch.setattr(planner.Planner, "fastest", any_choice)
    monkeypatch.setattr(planner, "_SMALLEST_TILE", 2**11)
    monkeypatch.setattr(planner, "_TABLE_SHARE", 0)


SETTINGS = list(itertools.product([{}, {"max_norm": 0.1}, {"skip_nonfinite": False}], [1, 2]))


@pytest.mark.parametrize("seed", quick(range(18), 1, 2))
def test_any_schedule_gives_the_gradient_and_each_effect_once(seed, monkeypatch):
    rng, calls = np.random.default_rng(seed), []
    loss, (settings, count) = random_loss(rng, calls), SETTINGS[seed % len(SETTINGS)]
    choose_at_random(rng, monkeypatch)

    def outcome(step):
        calls.clear()
        result = jax.block_until_ready(run(step, TX, PARAMS, X, steps=1))
        jax.effects_barrier()
        return result, sorted(calls)

    call = directly if seed % 5 == 0 else jax.jit
    found, found_calls = outcome(call(ox.train_step(TX, loss, count=count, **settings)))
    expected, expected_calls = outcome(ordinary(TX, loss, count=count, **settings))
    assert_close(found, expected, rtol=2e-4, atol=1e-5)
    assert found_calls == expected_calls
