"""Each effect of a loss happens once for each micro-batch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

import optx_safe as ox
from tests.helpers import assert_close, needs_jax, quick
from tests.training import plans
from tests.training.steps import (
    LIST,
    STACK,
    TX,
    X,
    blocks,
    compiled_peak,
    error,
    layer,
    ordinary,
    run,
    shape,
)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint])
def test_a_print_in_an_activation(wrap, variant, piece_by_piece):
    printed = []

    @wrap
    def activation(x):
        jax.debug.callback(printed.append, x.sum())
        return jnp.tanh(x)

    def loss(params, x):
        x = jax.lax.scan(
            lambda x, w: (activation(x @ w), None), activation(x @ params[0]), params[1]
        )[0]
        return error(x)

    step = variant(ox.train_step(TX, loss, count=2, max_norm=1.0))
    run(step, TX, (LIST[0], STACK), X, steps=1)
    jax.effects_barrier()
    assert len(printed) == 2 * (1 + len(STACK))


def in_a_checkpointed_scan(activation):
    def loss(stack, x):
        body = jax.checkpoint(lambda x, w: (activation(layer(x, w)), None))
        return error(jax.lax.scan(body, x, stack)[0])

    return loss


def in_a_list(activation):
    return lambda stack, x: error(functools.reduce(lambda x, w: activation(layer(x, w)), stack, x))


@pytest.mark.parametrize("kind", quick(plans.KINDS, "ample memory"))
def test_a_print_in_a_checkpointed_scan(kind, monkeypatch):
    printed = []
    plans.force(kind, monkeypatch)
    loss = in_a_checkpointed_scan(lambda x: jax.debug.callback(printed.append, x.sum()) or x)
    run(jax.jit(ox.train_step(TX, loss, count=2, max_norm=1.0)), TX, STACK[:2], X, steps=1)
    jax.effects_barrier()
    assert len(printed) == 2 * 2


@pytest.mark.parametrize("kind", quick(plans.KINDS, "piece by piece"))
@pytest.mark.parametrize("model", [in_a_list, in_a_checkpointed_scan])
def test_a_pure_callback_that_draws_noise(model, kind, monkeypatch):
    calls = []

    def noise(_):
        calls.append(None)
        return np.float32(len(calls))

    def noisy(x):
        return x * jax.pure_callback(noise, shape(), jax.lax.stop_gradient(x))

    def known(stack, x):
        return error(layer(layer(x, stack[0]) * 1, stack[1]) * 2)

    plans.force(kind, monkeypatch)
    step = jax.jit(ox.train_step(TX, model(noisy), max_norm=100.0))
    expected = run(ordinary(TX, known, max_norm=100.0), TX, STACK[:2], X, steps=1)
    assert_close(run(step, TX, STACK[:2], X, steps=1), expected, atol=1e-5)
    assert len(calls) == 2


def test_a_pure_callback_in_a_checkpointed_map():
    calls = []

    def row(w, x):
        gain = jax.pure_callback(lambda _: np.float32(calls.append(None) or 2), shape(), x)
        return jnp.sin(gain * x @ w)

    def loss(w, x):
        return error(jax.lax.map(jax.checkpoint(functools.partial(row, w)), x))

    found = run(jax.jit(ox.train_step(TX, loss)), TX, LIST[0], X, steps=1)
    known = ordinary(TX, lambda w, x: error(jnp.sin(2 * x @ w)))
    assert_close(found, run(known, TX, LIST[0], X, steps=1), atol=1e-5)
    assert len(calls) == len(X)


@pytest.mark.parametrize("count", [1, 2])
def test_a_callback_in_a_backward_rule_whose_result_is_used(count, either_plan):
    calls = []

    def doubled(cotangent):
        calls.append(None)
        return 2 * cotangent

    def loss_with(rule):
        identity = jax.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (x, None), lambda _, g: (rule(g),))
        return lambda p, x: error(blocks(p[2:], identity(blocks(p[:2], x))))

    settings = {"count": count, "max_norm": 1.0}
    step = ox.train_step(TX, loss_with(lambda g: io_callback(doubled, g, g)), **settings)
    found = jax.block_until_ready(run(step, TX, LIST, X, steps=1))
    expected = run(ordinary(TX, loss_with(lambda g: 2 * g), **settings), TX, LIST, X, steps=1)
    assert_close(found, expected, atol=1e-6)
    assert len(calls) == count


def test_a_micro_batch_sees_what_the_one_before_wrote_to_a_ref(variant, piece_by_piece):
    calls = jax.new_ref(0.0)

    def loss(params, x):
        calls[...] += 1
        return error(blocks(params, x)), calls[...]

    step = variant(ox.train_step(TX, loss, count=2, max_norm=1.0, has_aux=True))
    assert run(step, TX, LIST, X, steps=1)[2]["aux"].tolist() == [1, 2]
    assert calls[...] == 2


@needs_jax("0.10.2")
def test_temporaries_with_a_ref_are_at_most_those_of_the_ordinary_step():
    calls = jax.new_ref(0)

    def loss(params, x):
        calls[...] += 1
        for first, second in params:
            x = jax.checkpoint(lambda x, a, b: layer(x + jnp.tanh(x @ a) @ b, a @ b))(
                x, first, second
            )
        return error(x)

    params = [(shape(64, 256), shape(256, 64))] * 12
    arguments = params, jax.eval_shape(TX.init, params), shape(4096, 64)
    ours = compiled_peak(ox.train_step(TX, loss), *arguments)
    # Each block's input, and the values of the block at work.
    assert ours < 4 * 4096 * (14 * 64 + 4 * 256) + 3 * 12 * 2 * 4 * 64 * 256
