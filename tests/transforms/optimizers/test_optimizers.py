import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx_safe as ox
from tests import models
from tests.helpers import assert_close, random_like, scalars, scan, train

PARAMS = {"bias": jnp.array([0.5, -1.0]), "layer": {"w": jnp.ones((2, 3)), "v": jnp.ones(1)}}
GRADS = [random_like(PARAMS, seed) for seed in range(4)]
MASK = {"bias": False, "layer": True}
SCHEDULE = optax.linear_schedule(0.5, 0.1, 3)


def first_update(tx, grad):
    return tx.update(grad, tx.init(jnp.zeros_like(grad)))


def test_default_adadelta_goes_downhill():
    assert_close(train(ox.adadelta(), jnp.array(1.0), scalars(2))[0], 0.9968377, rtol=1e-7)


def test_bfloat16_average_does_not_stick():
    _, state = scan(ox.adadelta(rho=0.999), jnp.bfloat16(0), jnp.ones(3000, jnp.bfloat16))
    assert_close(state.e_g, 1 - 0.999**3000, rtol=1e-4)


@pytest.mark.parametrize("rho", [0.0, 0.9, 1.0])
@pytest.mark.parametrize("eps", [1e-8, 1e-44])
def test_zero_gradient_gives_zero_update(rho, eps):
    assert first_update(ox.adadelta(rho=rho, eps=eps), jnp.float16(0))[0] == 0


def test_large_float16_gradient():
    update, state = first_update(ox.adadelta(eps=1e-4), jnp.float16(300))
    assert update == jnp.float16(-0.03162)
    assert_close(state.e_g, 9000.0)


@pytest.mark.parametrize("rho", [0.0, 0.9, 1.0])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64", "complex64"])
def test_the_largest_gradient_leaves_finite_state(x64, dtype, rho, variant):
    huge = jnp.array([1, -1], dtype) * jnp.finfo(dtype).max
    tx = ox.adadelta(rho=rho)
    params, state = train(tx, jnp.zeros(2, dtype), [huge, huge, huge * 0], variant)
    assert all(jnp.isfinite(leaf).all() for leaf in jax.tree.leaves((params, state)))


def test_weights_move_again_after_a_huge_gradient():
    after_spike, _ = scan(ox.adadelta(), jnp.array(0.0), jnp.array([2e19]))
    assert_close(after_spike, models.adadelta(0.0, [2e19]))
    later, _ = scan(ox.adadelta(), jnp.array(0.0), jnp.array([2e19] + [1.0] * 1000))
    assert later < after_spike - 0.1


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_a_nonfinite_gradient_is_not_hidden(bad, variant):
    assert jnp.isnan(train(ox.adadelta(), jnp.array(0.0), scalars(bad), variant)[0])


def test_complex_adadelta_treats_each_part_alone():
    assert_close(first_update(ox.adadelta(), jnp.array(3 + 4j))[0], -0.00316228 * (1 + 1j))
    grads = np.array([1 + 1e-3j, -2 + 2e-3j, 0.5 - 1e-4j], np.complex64)
    expected = models.adadelta(0, grads.real) + 1j * models.adadelta(0, grads.imag)
    assert_close(train(ox.adadelta(), jnp.array(0j), grads)[0], expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [
        lambda lib: lib.adadelta(SCHEDULE, 0.8, 1e-3, 0.1, MASK),
        pytest.param(
            lambda lib: lib.adadelta(1.0, weight_decay=SCHEDULE),
            marks=pytest.mark.skipif(
                optax.__version__ == "0.2.6", reason="it never advances a schedule of the decay"
            ),
        ),
        lambda lib: lib.adadelta(
            1.0, weight_decay=0.5, weight_decay_mask=lambda p: jax.tree.map(lambda x: x.ndim > 1, p)
        ),
        lambda lib: lib.sgd(SCHEDULE, 0.9, True),
        lambda lib: optax.chain(optax.clip(0.5), lib.scale_by_adadelta(0.5), lib.sgd(0.1, 0.5)),
        lambda lib: optax.masked(lib.adadelta(1.0), MASK),
        lambda lib: optax.partition(
            {"a": lib.adadelta(1.0), "b": lib.sgd(0.1, 0.9), "unused": lib.sgd(1.0, 0.9)},
            {"bias": "a", "layer": "b"},
        ),
        lambda lib: optax.inject_hyperparams(lib.adadelta)(SCHEDULE, weight_decay=0.1),
        lambda lib: optax.inject_hyperparams(lib.sgd)(0.1, momentum=SCHEDULE, nesterov=True),
    ],
)
def test_swapping_the_module_name_changes_nothing(build, variant):
    ours, theirs = (train(build(lib), PARAMS, GRADS, variant)[0] for lib in (ox, optax))
    assert_close(ours, theirs, atol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
@pytest.mark.parametrize("build", [ox.adadelta, ox.sgd])
def test_injected_settings_take_the_dtype_of_the_parameters(x64, build, dtype, variant):
    ones = jnp.ones(2, dtype)
    injected = train(optax.inject_hyperparams(build)(0.5, 0.5), ones, [ones] * 2, variant)[0]
    model = models.adadelta if build is ox.adadelta else models.sgd
    assert_close(injected, model(np.ones(2), np.ones((2, 2)), 0.5, 0.5))


def test_sgd_decay_mask():
    tx = ox.sgd(1.0, weight_decay=0.5, weight_decay_mask=MASK)
    params, _ = train(tx, PARAMS, [optax.tree.zeros_like(PARAMS)])
    assert_close(params, {**PARAMS, "layer": optax.tree.scale(0.5, PARAMS["layer"])})


def test_accumulator_dtype_spares_complex_leaves():
    params = [jnp.zeros(2), jnp.zeros(2, jnp.complex64)]
    _, state = train(ox.sgd(1.0, 0.9, accumulator_dtype=jnp.bfloat16), params, [params] * 2)
    assert [leaf.dtype for leaf in state.trace] == [jnp.bfloat16, jnp.complex64]


def test_hyperparameters_under_vmap():
    grads, rhos = np.array([1.0, -0.5, 2.0], np.float32), [0.1, 0.5, 0.99]
    found = jax.vmap(lambda rho: scan(ox.adadelta(rho=rho), 0.0, grads)[0])(jnp.array(rhos))
    assert_close(found, np.array([models.adadelta(0, grads, rho=rho) for rho in rhos]))


@pytest.mark.parametrize(
    ("build", "model"),
    [
        (lambda x: ox.adadelta(rho=x, eps=0.1), lambda g, x: models.adadelta(0, g, 1, x, 0.1)),
        (lambda x: ox.sgd(x, x), lambda g, x: models.sgd(0, g, x, x)),
        (
            lambda x: ox.accumulate(ox.sgd(x, x), 2),
            lambda g, x: models.sgd(0, g.reshape(2, 2).mean(1), x, x),
        ),
    ],
)
def test_derivatives_match_finite_differences(x64, build, model):
    grads, h = np.array([0.0, 1.0, -0.5, 2.0]), 1e-6
    by_grads, by_setting = jax.grad(lambda g, x: scan(build(x), 0.0, g)[0], (0, 1))(grads, 0.5)
    assert_close(by_setting, (model(grads, 0.5 + h) - model(grads, 0.5 - h)) / (2 * h))
    slopes = [(model(grads + d, 0.5) - model(grads - d, 0.5)) / (2 * h) for d in np.eye(4) * h]
    assert_close(by_grads, np.array(slopes))


def test_decay_without_params():
    with pytest.raises(ValueError, match=r"`weight_decay` needs the parameters"):
        first_update(ox.sgd(1.0, weight_decay=0.1), jnp.ones(1))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64"])
def test_large_leaves_that_take_turns_do_not_affect_each_other(dtype):
    tx, leaf = ox.mixed_precision(ox.adadelta()), jnp.ones((256, 256), dtype)
    grad = random_like(leaf, 0)
    together, _ = train(tx, [leaf, leaf], [[leaf * jnp.nan, grad]] * 3)
    assert_close(together[1], train(tx, leaf, [grad] * 3)[0])
