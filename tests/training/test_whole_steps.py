"""A step happens whole or not at all, and nothing that goes wrong in it loses the weights."""

import functools
import signal
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import io_callback

import optx_safe as ox
from optx_safe._ir import call_by_call
from tests.helpers import assert_close, assert_same_bits, make_step, quick, random_like
from tests.training import plans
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
def test_a_nan_that_first_appears_midway_changes_nothing(tx, max_norm, variant, piece_by_piece):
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
def test_nor_does_a_loss_or_an_update_that_is_not_finite(tx, gain, either_plan):
    assert_skipped(jax.jit(ox.train_step(tx, lambda p, x: gain * loss(p, x))), tx, PARAMS, X)


def half_unused(params, x):
    """Half of the gradient of `first` is exactly 0."""
    return loss(params, x * (jnp.arange(x.shape[1]) % 2))


# Each makes every leaf wait for a value that all of them share.
FRONTS = {
    "max_norm": (lambda tx: tx, 0.5),
    "8 bits": (ox.quantize_state, 0.5),
    "a chained clip": (lambda tx: optax.chain(CLIP, tx), None),
    "a clip last": (lambda tx: optax.chain(tx, CLIP), None),
    "apply_if_finite": (lambda tx: optax.apply_if_finite(tx, 3), None),
    "skip_nonfinite": (ox.skip_nonfinite, None),
    "skip_spikes round a clip": (lambda tx: ox.skip_spikes(optax.chain(CLIP, tx)), None),
    "loss_scaling": (ox.loss_scaling, 0.5),
}


def with_settings(tx, params, **settings):
    """The state for an optimizer whose settings are injected, so that one program serves all."""
    return optax.tree.set(tx.init(params), **jax.tree.map(jnp.float32, settings))


@pytest.mark.parametrize("name", quick(FRONTS, "max_norm"))
def test_behind_a_clip_or_a_skip_a_bad_update_changes_nothing(name, either_plan):
    wrap, max_norm = FRONTS[name]
    tx = wrap(optax.inject_hyperparams(optax.adam)(0.01))
    step = jax.jit(ox.train_step(tx, half_unused, max_norm=max_norm))
    assert not step(PARAMS, tx.init(PARAMS), X)[2]["skipped"]
    for settings in ({"learning_rate": np.nan}, {"learning_rate": np.inf}, {"eps": 0}):
        state = with_settings(tx, PARAMS, **settings)
        *found, info = step(PARAMS, state, X)
        assert info["skipped"]
        assert_same_bits(found, [PARAMS, state])


def spiking(params, x, height):
    return listed(params, x) + height * params[1][0, 0]


@pytest.mark.parametrize("name", quick(["apply_if_finite", "skip_nonfinite"], "apply_if_finite"))
def test_a_finite_spike_that_overflows_the_state_behind_a_skip_changes_nothing(name, either_plan):
    tx = FRONTS[name][0](ADAM)
    assert_skipped(jax.jit(ox.train_step(tx, spiking)), tx, LIST, X, 3e22)


@pytest.mark.parametrize("by_value", quick([False, True], False))
def test_a_spike_that_the_clip_tames_is_stepped(by_value, either_plan):
    # The square of 1e19 is finite, and a thousand times it is not.
    adam = optax.chain(optax.scale(1e3), optax.adam(0.01))
    tx, settings = (optax.chain(CLIP, adam), {}) if by_value else (adam, {"max_norm": 0.5})
    assert_ordinary(tx, spiking, LIST, X, 1e19, **settings)


def normalised(grads, _):
    return optax.tree.scale(-0.1 / optax.tree.norm(grads), grads)


@pytest.mark.parametrize(
    "tx",
    [optax.stateless(normalised), pytest.param(optax.contrib.prodigy(), marks=pytest.mark.slow)],
    ids=["normalised", "prodigy"],
)
def test_a_leaf_with_no_gradient_yet_is_no_alarm(tx, piece_by_piece, lenient):
    """As in LoRA's first step. By that leaf's statistics alone, these optimizers give 0 / 0."""

    def adapted(params, x):
        return error(x + x @ params[0] @ params[1])

    assert_ordinary(tx, adapted, [LIST[0], 0 * LIST[1]], X)


def test_what_no_trial_foresees_is_skipped_if_gradients_are_held_and_else_written_whole(
    monkeypatch,
):
    def overflowing(grads, _):
        return optax.tree.scale(jnp.exp(1e3 * optax.tree.norm(grads)), grads)

    tx = optax.stateless(overflowing)
    assert_skipped(jax.jit(ox.train_step(tx, listed, memory=10**9)), tx, LIST, X)
    plans.force("piece by piece", monkeypatch)
    found, _, info = run(jax.jit(ox.train_step(tx, listed)), tx, LIST, X, steps=1)
    assert not info["skipped"] and np.isinf(found).all()
    assert_same_bits(found, run(ordinary(tx, listed), tx, LIST, X, steps=1)[0])


def test_without_the_check_it_does_what_optax_does_in_one_pass(piece_by_piece):
    assert_ordinary(ADAM, poisoned, LIST, X, skip_nonfinite=False)
    assert plan_of(ADAM, poisoned, LIST, X, skip_nonfinite=False).work < 1.4


@pytest.mark.parametrize("clip", [optax.identity(), CLIP])
def test_an_optimizer_that_removes_nans_gets_them(clip, piece_by_piece):
    assert_ordinary(optax.chain(optax.zero_nans(), clip, optax.sgd(0.1)), poisoned, LIST, X)


@pytest.mark.slow
@pytest.mark.parametrize("tx", [ox.skip_nonfinite(ADAM), optax.apply_if_finite(ADAM, 3)])
@pytest.mark.parametrize("checks", [True, False])
def test_a_skip_wrapper_counts_its_skips(tx, checks, piece_by_piece):
    found = run(jax.jit(ox.train_step(tx, poisoned, skip_nonfinite=checks)), tx, LIST, X)
    assert found[2]["skipped"] and found[1].total_notfinite == 2
    assert_same_bits(found[:2], run(ordinary(tx, poisoned), tx, LIST, X)[:2])


def test_a_spike_is_a_skip(piece_by_piece):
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
    """Calls `fail` with the next call on a weight, once the first weight has been used up."""
    params = random_like(LIST, 3, 0.1)
    compiled, waiting = call_by_call._Kind.compiled, [fail]

    def checking(function, *arguments):
        takes_a_weight = any(array is w for array in arguments for w in params)
        if waiting and takes_a_weight and any(w.is_deleted() for w in params):
            waiting.pop()(lambda: function(*arguments))
        return function(*arguments)

    monkeypatch.setattr(
        call_by_call._Kind, "compiled", lambda *xs: functools.partial(checking, compiled(*xs))
    )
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
    params, expected = failing_at(monkeypatch, lambda _: signal.raise_signal(signal.SIGINT))
    step, state = ox.train_step(TX, listed, donate=True), TX.init(params)
    with pytest.raises(KeyboardInterrupt):
        for _ in range(2 if goes_on else 1):
            params, state, _ = step(params, state, X)
        for _ in range(500):
            time.sleep(0.01)
    assert_close(params, expected, atol=1e-6)


def test_any_other_exception_hands_the_weights_back(monkeypatch):
    params, stepped = failing_at(monkeypatch, lambda _: 1 / 0)
    before = jax.tree.map(np.array, params)
    with pytest.raises(ZeroDivisionError) as caught:
        ox.train_step(TX, listed, donate=True)(params, TX.init(params), X)
    assert "`params` and `state`" in caught.value.__notes__[0]
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(caught.value.state))
    for found, *options in zip(caught.value.params, before, stepped, strict=True):
        assert any(np.allclose(found, option, atol=1e-6) for option in options)


def test_a_call_that_runs_out_of_memory_names_what_it_took_with_it(monkeypatch):
    def exhausted(call):
        call()
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")

    params, _ = failing_at(monkeypatch, exhausted)
    with pytest.raises(jax.errors.JaxRuntimeError) as caught:
        ox.train_step(TX, listed, donate=True, memory=10**9)(params, TX.init(params), X)
    error = caught.value
    (lost,) = (i for i, w in enumerate(error.params) if w is None)
    assert f"params/{lost}" in error.__notes__[1] and f"trace/{lost}" in error.__notes__[1]
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves((error.params, error.state)))


@pytest.mark.parametrize("max_norm", [None, 1.0])
@pytest.mark.parametrize("callback", quick([jax.pure_callback, io_callback], jax.pure_callback))
def test_a_callback_in_the_optimizer_that_raises_loses_nothing(callback, max_norm):
    calls = []

    def second_fails(update):
        calls.append(None)
        return update + np.float32(0 / (2 - len(calls)))

    calling = optax.stateless_with_tree_map(lambda u, _: callback(second_fails, u, u))
    tx, params = optax.chain(TX, calling), random_like(LIST, 3, 0.1)
    state = tx.init(params)
    with pytest.raises(Exception, match="ZeroDivisionError") as caught:
        ox.train_step(tx, listed, donate=True, max_norm=max_norm)(params, state, X)
    found = vars(caught.value).get("params", params), vars(caught.value).get("state", state)
    assert jax.tree.structure(found) == jax.tree.structure((params, state))
    assert np.isfinite(jax.tree.leaves(found)).all()


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_a_teacher_that_closes_over_the_first_weights_keeps_them(in_a_loop, piece_by_piece):
    params = random_like(LIST, 3, 0.1)
    shared = [jax.device_put(w) for w in params]
    teacher = jax.jit(lambda x: blocks(shared, x))

    def distilled(params, x):
        target = jax.lax.map(teacher, x) if in_a_loop else teacher(x)
        return error(blocks(params, x) - 2 * target)

    expected = run(ordinary(TX, distilled), TX, params, X)
    assert_close(run(ox.train_step(TX, distilled, donate=True), TX, params, X), expected, atol=1e-5)
    assert not any(w.is_deleted() for w in shared)
