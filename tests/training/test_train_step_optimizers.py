"""`train_step` with any optimizer that works leaf by leaf, and with what is not finite."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.contrib
import pytest

import optx_safe as ox
from tests.helpers import assert_close, assert_same_bits, make_step, random_like
from tests.training.steps import assert_ordinary, directly, run
from tests.training.test_train_step_losses import LIST, STACK, X, blocks, error, scanned

pytestmark = pytest.mark.usefixtures("broadcasting")
PARAMS = {"first": LIST[0], "stack": STACK}


def loss(params, x):
    return error(scanned(params["stack"], x @ params["first"]))


def then(change):
    return optax.chain(optax.sgd(0.25), optax.stateless_with_tree_map(lambda u, _: change(u)))


# Each with whether it treats the layers of a stack alone.
OPTIMIZERS = {
    "adamw": (
        optax.adamw(0.01, eps=1e-4, mask=lambda p: jax.tree.map(lambda x: x.size > 2000, p)),
        True,
    ),
    "adadelta": (ox.adadelta(optax.linear_schedule(1.0, 0.1, 3), weight_decay=0.1), True),
    "injected": (optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(0.1, 0, 3), 0.5), True),
    "by depth": (then(lambda u: (u.T * 0.5 ** jnp.arange(len(u))[::-1]).T), True),
    "by a constant": (then(lambda u: (u.T * np.linspace(0, 1, len(u), dtype="float32")).T), True),
    "lowest frozen": (then(lambda u: u.at[:1].set(0)), False),
    "lamb": (optax.lamb(0.01, eps=1e-4), False),
    "adafactor": (optax.adafactor(0.01, min_dim_size_to_factor=8), False),
    "novograd": (optax.novograd(0.01), False),
    "muon": (optax.contrib.muon(0.01, adam_eps_root=1e-8), True),
    "sm3": (optax.sm3(0.01), False),
    "zero_nans": (optax.chain(optax.zero_nans(), optax.sgd(0.1)), False),
    "schedule-free": (optax.contrib.schedule_free_sgd(0.1), True),
}


@pytest.mark.costly
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_equals_the_ordinary_step(name, lenient):
    tx, by_layer = OPTIMIZERS[name]
    assert bool(assert_ordinary(tx, loss, PARAMS, X).late) != by_layer


def test_noise_is_that_of_the_ordinary_step():
    tx = optax.noisy_sgd(0.1, key=0)
    found = run(jax.jit(ox.train_step(tx, loss)), tx, PARAMS, X, steps=1)[0]
    assert_close(
        found, make_step(tx)(PARAMS, tx.init(PARAMS), jax.grad(loss)(PARAMS, X))[0], atol=1e-6
    )


def eight_bits(**rounding):
    return ox.mixed_precision(ox.quantize_state(optax.adamw(0.01)), **rounding)


@pytest.mark.costly
@pytest.mark.parametrize(
    ("rounding", "call"),
    [({"residual_dtype": "int8"}, directly), ({"rounding": "stochastic"}, jax.jit)],
)
def test_layers_and_blocks_of_rows_get_the_very_dither_of_the_ordinary_step(rounding, call):
    def linear(params, grads):
        def add(total, pair):
            return total + jnp.sum(pair[0] * pair[1]), None

        total = jnp.sum(params[0] * grads[0])
        return jax.lax.scan(add, total, (params[1], grads[1]))[0]

    shapes = [jnp.zeros((1031, 1024), jnp.bfloat16), jnp.zeros((3, 64, 64), jnp.bfloat16)]
    tx, params, grads = eight_bits(**rounding), random_like(shapes, 0), random_like(shapes, 1)
    found = run(call(ox.train_step(tx, linear)), tx, params, grads)[:2]
    step = jax.jit(make_step(tx))
    expected = step(*step(params, tx.init(params), grads), grads)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert np.mean(a != b) < 1e-3  # Fusion may change a last place.


def poisoned(params, x):
    """Its value is finite, and the gradient of the middle matrix is not."""
    return error(blocks(params, x)) + jnp.linalg.norm(0 * params[1])


@pytest.mark.parametrize("max_norm", [None, 1.0])
def test_a_gradient_that_is_not_finite_is_never_written(max_norm, variant):
    tx = optax.adam(0.1)
    step = variant(ox.train_step(tx, poisoned, max_norm=max_norm))
    params, state, info = run(step, tx, LIST, X, steps=1)
    assert info["skipped"] and not np.isfinite(info["norm"]) and state[0].count == 0
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((params, state)))
    untouched = 3 if max_norm else 2
    assert_same_bits(params[:untouched], LIST[:untouched])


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
def test_nor_is_a_loss_or_an_update_that_is_not(tx, gain):
    step = jax.jit(ox.train_step(tx, lambda p, x: gain * loss(p, x)))
    params, state, info = run(step, tx, PARAMS, X, steps=1)
    assert info["skipped"]
    assert_same_bits((params, state), (PARAMS, tx.init(PARAMS)))


def test_an_optimizer_that_removes_nans_gets_them():
    tx = optax.chain(optax.zero_nans(), optax.sgd(0.1))
    assert_ordinary(tx, poisoned, LIST, X)


def test_a_float16_weight_that_would_overflow_stays():
    tx, w = optax.sgd(1.0), jnp.full(2, 65_000, jnp.float16)
    step = jax.jit(ox.train_step(tx, lambda w, x: -1000 * w.astype("float32").sum()))
    found, _, info = run(step, tx, w, X, steps=1)
    assert info["skipped"] and (found == w).all()


def test_a_weight_that_is_a_mask_of_minus_infinity_is_no_alarm():
    def masked(bias, x):
        return -jax.nn.log_softmax(x[:, :2] + bias)[:, 0].mean()

    tx = optax.sgd(0.1)
    assert not run(ox.train_step(tx, masked), tx, jnp.array([0, -np.inf]), X)[2]["skipped"]


def test_a_print_in_the_optimizer_happens_once():
    printed = []
    printing = then(
        lambda u: (
            jax.debug.callback(printed.append, u.size)
            or jax.debug.callback(printed.append, u.sum())
            or u
        )
    )
    tx = ox.quantize_state(optax.chain(optax.trace(0.9), printing), min_size=1)
    run(ox.train_step(tx, loss), tx, PARAMS, X, steps=1)
    jax.effects_barrier()
    assert len(printed) == 4


CLIP, ADAM = optax.clip_by_global_norm(1.0), optax.adam(0.1)


@pytest.mark.parametrize(
    ("tx", "text"),
    [
        (optax.chain(CLIP, ADAM), "joins leaves.*max_norm="),
        (ox.mixed_precision(ox.quantize_state(optax.chain(ADAM, CLIP))), "max_norm="),
        (optax.chain(optax.snapshot("norm", optax.tree.norm), ADAM), "joins leaves"),
        (optax.contrib.prodigy(), "joins leaves"),
        (ox.skip_nonfinite(ADAM), "joins leaves"),
        (ox.skip_spikes(ADAM), "joins leaves"),
        (optax.apply_if_finite(ADAM, 1), "joins leaves"),
        (ox.accumulate(ADAM, 2), "several steps.*count="),
        (optax.MultiSteps(ADAM, 2), "several steps"),
        (optax.chain(optax.apply_every(2), ADAM), "several steps"),
    ],
)
def test_an_optimizer_that_joins_is_refused(tx, text):
    with pytest.raises(ValueError, match=f"(?s)^train_step.*{text}"):
        ox.train_step(tx, loss).plan(PARAMS, jax.eval_shape(tx.init, PARAMS), X)


def test_strict_promotion():
    tx = ox.mixed_precision(ox.quantize_state(ox.sgd(0.1, 0.9), min_size=1), residual_dtype="int8")
    params, x = optax.tree.cast((PARAMS, X), jnp.bfloat16)
    step = ox.train_step(tx, loss, count=2, weight=len, max_norm=1.0)
    with jax.numpy_dtype_promotion("strict"):
        assert jax.eval_shape(step, params, tx.init(params), x)[2]["norm"].dtype == jnp.float32
