import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx_safe as ox
from tests import models
from tests.helpers import assert_close, assert_same_bits, scalars, scan, train

ZERO = jnp.zeros(())


def window(k, **settings):
    return ox.accumulate(ox.sgd(1.0), k, **settings)


def updates_of(tx, grads, variant, **per_step):
    state, update, found = tx.init(ZERO), variant(tx.update), []
    for i, grad in enumerate(scalars(*grads)):
        step, state = update(grad, state, ZERO, **{k: v[i] for k, v in per_step.items()})
        found.append(float(step))
    return found


def test_complex_mean(variant):
    assert train(window(2), jnp.array(0j), [1 + 2j, 3 + 4j], variant)[0] == -2 - 3j


@pytest.mark.parametrize(("reduction", "expected"), [("mean", -1), ("sum", -4)])
def test_weights(reduction, expected, variant):
    tx = window(2, reduction=reduction)
    assert updates_of(tx, [4, 0], variant, weight=[1, 3]) == [0, expected]


@pytest.mark.slow
def test_unequal_micro_batches_give_the_big_batch_gradient():
    data = jnp.asarray(np.random.default_rng(0).normal(size=(10, 3)), jnp.float32)
    grad = jax.grad(lambda w, x: jnp.mean(jnp.tanh(x @ w) ** 2))
    w, parts = jnp.ones(3), jnp.split(data, [1, 7])
    found, _ = train(window(3), w, [grad(w, x) for x in parts], weight=[len(x) for x in parts])
    assert_close(found, w - grad(w, data))


def test_flush_closes_the_last_window(variant):
    found = updates_of(window(4), range(1, 7), variant, flush=[False] * 5 + [True])
    assert found == [0, 0, 0, -2.5, 0, -5.5]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_a_nan_does_not_outlive_its_window(bad, dtype, variant):
    found = updates_of(window(2, accumulator_dtype=dtype), [bad, 1, 1, 1], variant)
    np.testing.assert_array_equal(found, [0, -bad, 0, -1])


def test_weight_zero_fills_a_place_and_adds_nothing(variant):
    assert updates_of(window(2), [np.nan, 3, 5, np.nan], variant, weight=[0, 2, 1, 0]) == [
        *(0, -3, 0, -5)
    ]


def test_a_weightless_window_does_not_run_the_inner(variant):
    tx = ox.accumulate(ox.sgd(1.0, 0.9, weight_decay=0.5), 2)
    params, state = train(tx, ZERO + 1, scalars(np.nan, 1), variant, weight=[0, 0])
    assert params == 1
    assert_same_bits(state, tx.init(ZERO))


def test_the_inner_ticks_once_a_window():
    grads = np.arange(6, dtype=np.float32)
    tx = optax.adamw(optax.linear_schedule(1.0, 0.1, 2), weight_decay=0.1)
    found, state = scan(ox.accumulate(tx, 3), ZERO + 1, grads)
    assert_close((found, state.inner_opt_state), scan(tx, ZERO + 1, jnp.array([1.0, 4.0])))


def test_bare_mean_of_bfloat16_is_gathered_in_float32():
    tx = ox.accumulate(optax.identity(), 1024)
    assert scan(tx, jnp.bfloat16(0), jnp.ones(1024, jnp.bfloat16))[0] == 1


def test_a_narrow_buffer_does_not_round_the_update():
    tx = ox.accumulate(ox.sgd(0.1), 1, accumulator_dtype=jnp.bfloat16)
    assert train(tx, ZERO, scalars(1))[0] == np.float32(-0.1)


def test_scheduled_length(variant):
    found = updates_of(window(lambda step: step + 1), [1, 2, 4, 3, 6, 9], variant)
    assert found == [-1, 0, -3, 0, 0, -6]


@pytest.mark.parametrize("k", [2, 4])
def test_resuming_with_another_length_loses_nothing(k):
    params, state = train(window(8), ZERO, scalars(1, 2, 3))
    assert train(window(k), params, scalars(6), state=state)[0] == -3


@pytest.mark.parametrize(("allowed", "expected", "dropped"), [(0, -1 - 4, 1), (1, -1 - 51, 0)])
def test_stale_gradients(allowed, expected, dropped, variant):
    tx, grads = window(2, max_staleness=allowed), scalars(1, 1, 100, 2, 6)
    params, state = train(tx, ZERO, grads, variant, local_step=[0, 0, 0, 1, 7])
    assert (params, state.dropped) == (expected, dropped)


def test_nested_windows_pass_on_weight_and_flush(variant):
    tx, weights = ox.accumulate(window(3), 2), [1, 2, 3, 4, 0]
    found = updates_of(tx, [1, 2, 3, 4, 9], variant, weight=weights, flush=[False] * 4 + [True])
    assert_close(found, [0, 0, 0, 0, -30 / 10])


def test_extra_arguments_reach_the_inner():
    tx = ox.accumulate(optax.polyak_sgd(), 1)
    assert_close(train(tx, ZERO, scalars(2), value=[1.0])[0], -1 / 2**2 * 2)


def test_idle_steps_keep_minus_zero():
    params = jnp.array([-0.0, 0.0, jnp.inf])
    assert_same_bits(train(window(2), params, [jnp.ones(3)])[0], params)


def test_a_leaf_that_sits_out_adds_nothing_and_carries_nothing_over():
    grads = [[1.0, 8.0], [1.0, 8.0], [1.0, None], [1.0, 2.0]]
    assert_close(train(window(2), [ZERO, ZERO], grads)[0], [-2, -8 - 1])


@pytest.mark.parametrize(
    "bad",
    [
        {"weight": -1},
        {"weight": np.nan},
        {"weight": jnp.ones(2)},
        {"flush": 0.5},
        {"local_step": 1.5},
    ],
)
def test_bad_step_arguments(bad):
    with pytest.raises(ValueError, match=f"`{next(iter(bad))}`"):
        window(2).update(ZERO, window(2).init(ZERO), **bad)


def test_float64_weights_keep_their_digits(x64):
    found, _ = train(window(2), 0.0, [1.0, 2.0], weight=[0.1, 0.2])
    expected = models.windows([1, 2], [0.1, 0.2], [False] * 2, 2, True)[0]
    assert_close(found, -expected, rtol=1e-15, atol=0)


LABELS = {"a": "trained", "b": "other"}


@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        (ox.sgd(1.0), [True] * 4),
        (ox.guard(optax.chain(optax.clip(1.0), ox.mixed_precision(window(2)))), [False, True] * 2),
        (optax.named_chain(("clip", optax.clip(1.0)), ("step", window(2))), [False, True] * 2),
        (ox.accumulate(window(2), 2), [False, False, False, True]),
        (optax.MultiSteps(ox.sgd(1.0), 2), [False, True] * 2),
        (
            optax.partition({"trained": window(2), "other": optax.set_to_zero()}, LABELS),
            [False, True] * 2,
        ),
        (
            optax.partition({"trained": window(2), "other": window(3)}, LABELS),
            [False, True, True, True],
        ),
    ],
)
def test_has_updated(tx, expected):
    params = {"a": ZERO, "b": ZERO}
    state, found = tx.init(params), []
    for _ in expected:
        state = tx.update(params, state, params)[1]
        found.append(bool(jax.jit(ox.has_updated)(state)))
    assert found == expected
