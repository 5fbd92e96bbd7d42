"""`skip_nonfinite` and `loss_scaling`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx_safe as ox
from tests.helpers import assert_close, assert_same_bits, make_step, scalars, scan, train

ZERO = jnp.zeros(())
skippers = pytest.mark.parametrize(
    "skip", [ox.skip_nonfinite, lambda tx: ox.loss_scaling(tx, init_scale=1.0, factor=1 + 1e-9)]
)


@skippers
def test_any_number_of_bad_steps_change_nothing(skip, variant):
    tx, good = skip(optax.adamw(0.1)), [jnp.ones(2), jnp.ones(2, jnp.complex64)]
    params, state = train(tx, good, [good])
    bad = [[jnp.array([1, np.nan]), good[1]], [good[0], good[1].at[0].set(complex(0, np.inf))]]
    found, after = train(tx, params, bad * 10, variant, state)
    assert_same_bits((found, after.inner_state), (params, state.inner_state))
    assert (after.notfinite_count, after.total_notfinite, ox.has_updated(after)) == (20, 20, False)
    _, after = train(tx, params, [good], variant, after)
    assert (after.notfinite_count, after.total_notfinite, ox.has_updated(after)) == (0, 20, True)


@skippers
def test_outside_it_drops_the_micro_batch_and_inside_the_window(skip, variant):
    grads = scalars(1, np.nan, 3, 5)
    assert train(skip(ox.accumulate(ox.sgd(1.0), 2)), ZERO, grads, variant)[0] == -2
    assert train(ox.accumulate(skip(ox.sgd(1.0)), 2), ZERO, grads, variant)[0] == -4


@pytest.mark.slow
@skippers
@pytest.mark.parametrize("chained", [False, True])
def test_a_skipped_step_keeps_its_flush(skip, chained, variant):
    window = ox.accumulate(ox.sgd(1.0), 8)
    tx = skip(optax.chain(optax.clip_by_global_norm(100.0), window) if chained else window)
    calls = {"weight": [1, 3, 5], "flush": [False, False, True]}
    params, state = train(tx, ZERO, scalars(4, 8, np.nan), variant, **calls)
    assert (params, state.total_notfinite, ox.has_updated(state)) == (-7, 1, True)
    params, state = train(tx, params, scalars(np.nan), variant, state, flush=[True])
    assert (params, ox.has_updated(state)) == (-7, False)


def test_the_scale_backs_off_and_grows(variant):
    tx = ox.loss_scaling(ox.sgd(1.0), init_scale=8.0, growth_interval=2)
    params, state, step, scales = ZERO, tx.init(ZERO), variant(make_step(tx)), []
    for grad in [1, np.inf, 1, 1, 1, np.nan, np.nan, 1]:
        params, state = step(params, state, grad * ox.scale_loss(1.0, state))
        scales.append(float(state.scale))
    assert (scales, params) == ([8, 4, 4, 8, 8, 4, 2, 2], -5)


def test_the_scale_stays_finite_and_positive():
    tx = ox.loss_scaling(ox.sgd(1.0), init_scale=2.0**126, growth_interval=1)
    params, state = scan(tx, ZERO, jnp.full(5, 2.0**126))
    assert (params, state.scale) == (-5, 2.0**126)
    assert scan(tx, ZERO, jnp.full(500, np.nan))[1].scale == 2.0**-14


def test_exact_when_the_scale_changes_inside_a_window():
    inner = ox.accumulate(ox.sgd(2.0**24), 4)
    tx = ox.mixed_precision(ox.loss_scaling(inner, init_scale=1024.0, growth_interval=1))
    params = jnp.zeros((), jnp.float16)
    state, step = tx.init(params), jax.jit(make_step(tx))
    # Unscaled, each of these is zero in float16.
    for grad in np.array([1, 2, np.inf, 3, 6]) * 2.0**-28:
        params, state = step(params, state, ox.scale_loss(grad, state).astype(jnp.float16))
    assert params == -3 * 2.0**-4


def test_float16_is_unscaled_in_float32_or_refused():
    with pytest.raises(ox.DtypeError, match=r"(?s)w +float16.*mixed_precision\(loss_scaling"):
        ox.loss_scaling(ox.sgd(1.0)).init({"w": jnp.float16(0)})
    tx = ox.loss_scaling(ox.sgd(1.0), init_scale=4.0)
    assert train(tx, jnp.bfloat16(0), [jnp.bfloat16(2)])[0] == -0.5


def test_scale_loss_finds_exactly_one_scale():
    scaled = ox.loss_scaling(ox.sgd(1.0), init_scale=4.0)
    assert_close(ox.scale_loss(2.0, ox.guard(optax.chain(scaled, optax.scale(2))).init(ZERO)), 8)
    for tx, count in [(ox.sgd(1.0), 0), (ox.loss_scaling(scaled), 2)]:
        with pytest.raises(ValueError, match=f"holds {count} loss scales"):
            ox.scale_loss(1.0, tx.init(ZERO))


@skippers
def test_a_traced_nan_weight_is_skipped(skip):
    tx = skip(ox.accumulate(ox.sgd(1.0), 2))
    assert train(tx, ZERO, scalars(1, 9, 3), weight=[1.0, np.nan, 1.0])[0] == -2


@pytest.mark.parametrize("before", range(4))
def test_a_skip_leaves_a_window_bit_for_bit(before, variant):
    tx = ox.skip_nonfinite(ox.accumulate(ox.adadelta(), 3))
    params, state = train(tx, jnp.ones(2), [jnp.array([0.0, 0.3])] * before)
    found, after = train(tx, params, [jnp.array([1, np.inf])], variant, state, local_step=[0])
    assert_same_bits((found, after.inner_state), (params, state.inner_state))
    assert not ox.has_updated(after)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"init_scale": 8, "min_scale": 2, "max_scale": 16}, [8, 4, 2, 2, 4, 8, 16, 16]),
        ({"min_scale": 4, "max_scale": 4}, [4] * 8),
        ({"init_scale": 1, "min_scale": 4}, [4, 4, 4, 4, 8, 16, 32, 64]),
        ({"init_scale": 2.0**-20}, [2.0**-20] * 4 + [2.0**e for e in range(-19, -15)]),
    ],
)
def test_the_scale_keeps_to_its_bounds(settings, expected):
    tx = ox.loss_scaling(ox.sgd(1.0), growth_interval=1, **settings)
    grads = scalars(*[np.nan] * 3, 1, 1, 1, 1)
    assert [train(tx, ZERO, grads[:n])[1].scale for n in range(8)] == expected


@pytest.mark.parametrize(
    "bad", [{"min_scale": 0}, {"max_scale": np.inf}, {"min_scale": 4, "max_scale": 2}]
)
def test_bad_bounds(bad):
    with pytest.raises(ValueError, match=f"`{next(iter(bad))}`"):
        ox.loss_scaling(ox.sgd(1.0), **bad)


def float16_run(tx, grads):
    """The weight, from 1, and the state, after each of these true gradients."""

    def step(carry, grad):
        return make_step(tx)(*carry, ox.scale_loss(grad, carry[1]).astype(jnp.float16)), None

    w = jnp.float16(1)
    w, state = jax.lax.scan(step, (w, tx.init(w)), jnp.array(grads, jnp.float32))[0]
    return ox.full_precision(w, state), state.inner_state


@pytest.mark.parametrize(("bad", "grad"), [(30, 1e-4), (200, 1e-7), (10, 1e-9)])
def test_bad_batches_do_not_cost_a_run_its_scale(bad, grad):
    tx = ox.mixed_precision(ox.loss_scaling(optax.adam(1e-3, eps=1e-15)))
    weight, state = float16_run(tx, [np.nan] * bad + [grad] * 500)
    assert state.scale == 2**15
    assert_close(weight, 0.5, atol=0.01)


@pytest.mark.parametrize("bad", [0, 30])
def test_a_run_that_needs_a_scale_below_1_finds_it_and_keeps_it(bad):
    tx = ox.mixed_precision(ox.loss_scaling(optax.adam(1e-3)))
    weight, state = float16_run(tx, [np.nan] * bad + [1e6] * 300)
    assert state.scale == 2.0**-4  # The largest with which 1e6 fits float16.
    assert_close(weight, 1 - 1e-3 * (300 + bad - state.total_notfinite), atol=1e-3)
    assert state.total_notfinite - bad < 40
