"""A step happens whole or not at all, and nothing that goes wrong in it loses the weights."""

import signal
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx_safe as ox
from optx_safe._ir import call_by_call
from tests.helpers import assert_close, assert_same_bits, make_step, random_like
from tests.training.steps import (
    LIST,
    TX,
    X,
    assert_ordinary,
    blocks,
    error,
    ordinary,
    plan_of,
    run,
)
from tests.training.test_train_step_optimizers import ADAM, CLIP, PARAMS, loss

pytestmark = pytest.mark.usefixtures("piece_by_piece")


def listed(params, x):
    return error(blocks(params, x))


def poisoned(params, x):
    """Its value is finite, and the gradient of the middle matrix is not."""
    return listed(params, x) + jnp.linalg.norm(0 * params[1])


def assert_skipped(step, tx, params, *inputs):
    found, state, info = run(step, tx, params, *inputs, steps=1)
    assert info["skipped"]
    assert_same_bits((found, state), (params, tx.init(params)))
    return info


@pytest.mark.parametrize(
    ("tx", "max_norm"), [(ADAM, None), (ADAM, 1.0), (optax.chain(CLIP, ADAM), None)]
)
def test_a_nan_that_first_appears_midway_changes_nothing(tx, max_norm, variant):
    step = variant(ox.train_step(tx, poisoned, max_norm=max_norm))
    assert np.isnan(assert_skipped(step, tx, LIST, X)["norm"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tx", "gain"),
    [
        (optax.adam(0.1), 1e30),
        (ox.quantize_state(optax.adam(0.1), min_size=1), 1e30),
        (optax.adam(0.1, eps=0.0), 0.0),
        (optax.sgd(0.1), np.inf),
    ],
    ids=["overflow", "overflow in codes", "0 / 0", "loss"],
)
def test_nor_does_a_loss_or_an_update_that_is_not_finite(tx, gain):
    assert_skipped(jax.jit(ox.train_step(tx, lambda p, x: gain * loss(p, x))), tx, PARAMS, X)


def test_behind_a_clip_a_small_leaf_shows_a_rate_that_is_not_finite():
    tx, params = optax.sgd(np.nan), [*LIST, jnp.ones(())]
    step = ox.train_step(tx, lambda p, x: p[3] * listed(p[:3], x), max_norm=1.0)
    assert_skipped(jax.jit(step), tx, params, X)


def test_behind_a_clip_a_large_leaf_keeps_the_entries_that_would_not_be_finite():
    tx = optax.adam(0.1, eps=0.0)
    step = jax.jit(ox.train_step(tx, lambda w, x: error(x[:, :9] @ w[:9]), max_norm=1.0))
    found, _, info = run(step, tx, LIST[0], X, steps=1)
    assert not info["skipped"] and (found[:9] != LIST[0][:9]).all()
    assert_same_bits(found[9:], LIST[0][9:])


def test_without_the_check_it_does_what_optax_does_in_one_pass():
    assert_ordinary(ADAM, poisoned, LIST, X, skip_nonfinite=False)
    assert plan_of(ADAM, poisoned, LIST, X, skip_nonfinite=False).work < 1.4


@pytest.mark.parametrize("clip", [optax.identity(), CLIP])
def test_an_optimizer_that_removes_nans_gets_them(clip):
    assert_ordinary(optax.chain(optax.zero_nans(), clip, optax.sgd(0.1)), poisoned, LIST, X)


@pytest.mark.slow
@pytest.mark.parametrize("tx", [ox.skip_nonfinite(ADAM), optax.apply_if_finite(ADAM, 3)])
@pytest.mark.parametrize("checks", [True, False])
def test_a_skip_wrapper_counts_its_skips(tx, checks):
    found = run(jax.jit(ox.train_step(tx, poisoned, skip_nonfinite=checks)), tx, LIST, X)
    assert found[2]["skipped"] and found[1].total_notfinite == 2
    assert_same_bits(found[:2], run(ordinary(tx, poisoned), tx, LIST, X)[:2])


def test_a_spike_is_a_skip():
    tx = ox.skip_spikes(optax.sgd(1e-3), window=4)
    step = jax.jit(ox.train_step(tx, lambda p, x, gain: gain * listed(p, x)))
    params, state, info = run(step, tx, LIST, X, 1.0, steps=6)
    found, state, spike = step(params, state, X, 1e4)
    assert spike["skipped"] and not info["skipped"] and state.total_spikes == 1
    assert_same_bits(found, params)


@pytest.mark.slow
@pytest.mark.parametrize("checks", [True, False])
def test_a_batch_that_weighs_nothing_changes_nothing(checks):
    tx = optax.adamw(0.1)
    step = ox.train_step(tx, listed, count=2, weight=lambda _: 0, skip_nonfinite=checks)
    assert_skipped(jax.jit(step), tx, LIST, X)


def test_a_weight_that_is_a_mask_of_minus_infinity_is_no_alarm():
    def masked(bias, x):
        return -jax.nn.log_softmax(x[:, :2] + bias)[:, 0].mean()

    tx = optax.sgd(0.1)
    assert not run(ox.train_step(tx, masked), tx, jnp.array([0, -np.inf]), X)[2]["skipped"]


def faint(w, x):
    """Each gradient is 2**-26, which is 0 in float16."""
    return (x @ w).astype("float32").sum() * 2.0**-26


def test_loss_scaling_keeps_a_faint_float16_gradient_and_info_is_unscaled():
    tx = ox.mixed_precision(ox.loss_scaling(optax.sgd(2.0**20)))
    w, x = jnp.ones((80, 80), jnp.float16), jnp.ones((2, 80), jnp.float16)
    step = ox.train_step(tx, faint, count=2, max_norm=1.0)
    found, _, info = run(jax.jit(step), tx, w, x, steps=1)
    assert (found == 1 - 2.0**-6).all()
    assert_close((info["loss"], info["norm"]), (6400 * 2.0**-26, 80 * 2.0**-26), atol=0)


def test_loss_scaling_backs_off_as_in_the_ordinary_step():
    tx, w = ox.mixed_precision(ox.loss_scaling(TX)), LIST[0].astype(jnp.float16)
    x = 100 * X.astype(jnp.float16)

    def steep(w, x):
        return (x @ w).astype("float32").sum()

    found, state, info = run(jax.jit(ox.train_step(tx, steep)), tx, w, x, steps=1)
    grad = jax.grad(lambda w: ox.scale_loss(steep(w, x), tx.init(w)))(w)
    assert info["skipped"] and ox.metrics(state)["loss_scale"] == 2.0**14
    assert_same_bits((found, state), make_step(tx)(w, tx.init(w), grad))


def test_a_saved_state_gains_loss_scaling_as_the_changelog_says():
    before, tx = ox.mixed_precision(TX), ox.mixed_precision(ox.loss_scaling(TX))
    w, x = jnp.ones(3, jnp.float16), jnp.full(3, 0.25, jnp.float16)
    w, old = make_step(before)(w, before.init(w), x)
    new = tx.init(w)
    moved = old._replace(inner_state=new.inner_state._replace(inner_state=old.inner_state))
    w, state, _ = jax.jit(ox.train_step(tx, lambda w, x: jnp.float32(w * x).sum()))(w, moved, x)
    # Two steps of 0.1 * 0.25, and 0.9 of the first again from the momentum.
    assert_close(ox.full_precision(w, state), np.full(3, 1 - 2.9 * 0.025, "float32"), rtol=1e-4)


def test_float16_without_loss_scaling_is_refused():
    with pytest.raises(ox.DtypeError, match=r"(?s)^train_step: .*loss_scaling"):
        plan_of(TX, listed, optax.tree.cast(LIST, jnp.float16), X)


def failing_at(monkeypatch, fail):
    """Calls `fail` just after the first weight has been used up."""
    params = random_like(LIST, 3, 0.1)
    compiled, waiting = call_by_call._Kind.compiled, [fail]

    def checking(*arguments):
        if waiting and any(w.is_deleted() for w in params):
            waiting.pop()()
        return compiled(*arguments)

    monkeypatch.setattr(call_by_call._Kind, "compiled", checking)
    return params, run(ordinary(TX, listed), TX, params, X, steps=1)[0]


@pytest.fixture
def interruptible():
    """A shell starts a background job with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("goes_on", [False, True])
def test_an_interrupt_arrives_once_the_caller_has_a_whole_model(
    monkeypatch, goes_on, interruptible
):
    params, expected = failing_at(monkeypatch, lambda: signal.raise_signal(signal.SIGINT))
    step, state = ox.train_step(TX, listed, donate=True), TX.init(params)
    with pytest.raises(KeyboardInterrupt):
        for _ in range(2 if goes_on else 1):
            params, state, _ = step(params, state, X)
        for _ in range(500):
            time.sleep(0.01)
    assert_close(params, expected, atol=1e-6)


def test_any_other_exception_hands_the_weights_back(monkeypatch):
    params, stepped = failing_at(monkeypatch, lambda: 1 / 0)
    before = jax.tree.map(np.array, params)
    with pytest.raises(ZeroDivisionError) as caught:
        ox.train_step(TX, listed, donate=True)(params, TX.init(params), X)
    assert "`params` and `state`" in caught.value.__notes__[0]
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(caught.value.state))
    for found, *options in zip(caught.value.params, before, stepped, strict=True):
        assert any(np.allclose(found, option, atol=1e-6) for option in options)


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_a_teacher_that_closes_over_the_first_weights_keeps_them(in_a_loop):
    params = random_like(LIST, 3, 0.1)
    shared = [jax.device_put(w) for w in params]
    teacher = jax.jit(lambda x: blocks(shared, x))

    def distilled(params, x):
        target = jax.lax.map(teacher, x) if in_a_loop else teacher(x)
        return error(blocks(params, x) - 2 * target)

    expected = run(ordinary(TX, distilled), TX, params, X)
    assert_close(run(ox.train_step(TX, distilled, donate=True), TX, params, X), expected, atol=1e-5)
    assert not any(w.is_deleted() for w in shared)
