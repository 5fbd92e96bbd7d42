"""`train_step` with the optimizers that people write."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.contrib
import pytest

import optx_safe as ox
from tests.helpers import assert_close, make_step, quick, random_like
from tests.training.steps import (
    LIST,
    STACK,
    X,
    assert_ordinary,
    directly,
    error,
    plan_of,
    run,
    scanned,
)

PARAMS = {"first": LIST[0], "stack": STACK}


def loss(params, x):
    return error(scanned(params["stack"], x @ params["first"]))


def then(change):
    return optax.chain(optax.sgd(0.25), optax.stateless_with_tree_map(lambda u, _: change(u)))


CLIP, ADAM = optax.clip_by_global_norm(0.5), optax.adam(0.01, eps=1e-4)
MOVING = optax.stateless(lambda updates, _: jax.device_put(updates, jax.memory.Space.Device))
# Each with whether it treats the layers of a stack alone.
OPTIMIZERS = {
    "adamw": (
        optax.adamw(0.01, eps=1e-4, mask=lambda p: jax.tree.map(lambda x: x.size > 6000, p)),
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
    "sm3": (optax.sm3(0.01), True),
    "zero_nans": (optax.chain(optax.zero_nans(), optax.sgd(0.1)), True),
    "schedule-free": (optax.contrib.schedule_free_sgd(0.1), True),
    "from the host": (optax.chain(MOVING, ADAM), False),
    # Their leaves meet.
    "clip": (optax.chain(CLIP, ADAM), True),
    "clip last": (optax.chain(ADAM, CLIP), True),
    "two clips": (optax.chain(CLIP, ADAM, CLIP), True),
    "a clip in each group": (
        optax.partition(dict.fromkeys("ab", optax.chain(CLIP, ADAM)), {"first": "a", "stack": "b"}),
        True,
    ),
    "logged norm": (optax.chain(ADAM, optax.snapshot("norm", optax.tree.norm)), True),
    "apply_if_finite round a clip": (optax.apply_if_finite(optax.chain(CLIP, ADAM), 3), True),
    "skip_nonfinite": (ox.skip_nonfinite(ADAM), True),
    "skip_spikes": (ox.skip_spikes(optax.chain(CLIP, ADAM)), True),
    "plateau": (optax.chain(ADAM, optax.contrib.reduce_on_plateau(patience=0, rtol=0.9)), True),
    "prodigy": (optax.contrib.prodigy(), True),
}
if hasattr(optax.contrib, "galore"):
    OPTIMIZERS["galore"] = optax.contrib.galore(0.01, rank=4, update_proj_gap=5), True


# A position in a stack, and joins inside a conditional.
@pytest.mark.parametrize("name", quick(OPTIMIZERS, "by depth", "apply_if_finite round a clip"))
def test_it_equals_the_ordinary_step(name, lenient, piece_by_piece):
    assert_ordinary(OPTIMIZERS[name][0], loss, PARAMS, X)


@pytest.mark.parametrize(
    "name", quick(["two clips", "skip_spikes", "prodigy", "muon"], "two clips")
)
def test_so_it_does_with_all_gradients_held(name, lenient):
    assert_ordinary(OPTIMIZERS[name][0], loss, PARAMS, X, memory=10**9)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_stack_is_stepped_by_layer_if_the_optimizer_allows(name, lenient, piece_by_piece):
    tx, by_layer = OPTIMIZERS[name]
    assert bool(plan_of(tx, loss, PARAMS, X).late) != by_layer


@pytest.mark.slow
def test_noise_is_that_of_the_ordinary_step():
    tx = optax.noisy_sgd(0.1, key=0)
    found = run(jax.jit(ox.train_step(tx, loss)), tx, PARAMS, X, steps=1)[0]
    assert_close(
        found, make_step(tx)(PARAMS, tx.init(PARAMS), jax.grad(loss)(PARAMS, X))[0], atol=1e-6
    )


def eight_bits(**rounding):
    return ox.mixed_precision(ox.quantize_state(optax.adamw(0.01)), **rounding)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rounding", "call"),
    [({"residual_dtype": "int8"}, directly), ({"rounding": "stochastic"}, jax.jit)],
)
def test_layers_and_blocks_of_rows_get_the_very_dither_of_the_ordinary_step(
    rounding, call, piece_by_piece
):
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


@pytest.mark.slow
def test_a_print_in_the_optimizer_happens_once(piece_by_piece):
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


@pytest.mark.parametrize(
    ("tx", "text"),
    [
        (optax.flatten(ADAM), "joins whole leaves.*microbatched_grad"),
        (ox.accumulate(ADAM, 2), "several steps.*count="),
        (optax.MultiSteps(ADAM, 2), "several steps"),
        (optax.chain(optax.apply_every(2), ADAM), "several steps"),
    ],
)
def test_a_window_and_a_join_of_whole_leaves_are_refused(tx, text):
    with pytest.raises(ValueError, match=f"(?s)^train_step.*{text}"):
        plan_of(tx, loss, PARAMS, X)


def test_a_chained_clip_costs_what_max_norm_does(piece_by_piece):
    chained = plan_of(optax.chain(CLIP, ADAM), loss, PARAMS, X)
    given = plan_of(ADAM, loss, PARAMS, X, max_norm=0.5)
    assert chained.work == given.work == plan_of(ADAM, loss, PARAMS, X).work
    assert chained.peak_bytes <= 1.01 * given.peak_bytes


def test_a_logged_norm_needs_no_further_pass(piece_by_piece):
    logged = optax.chain(optax.snapshot("norm", optax.tree.norm), ADAM)
    works = [plan_of(tx, loss, PARAMS, X, skip_nonfinite=False).work for tx in (logged, ADAM)]
    assert works[0] == works[1] < 1.4


def test_a_clip_of_one_stack_still_steps_it_by_layer(piece_by_piece):
    assert not plan_of(optax.chain(CLIP, ADAM), lambda p, x: error(scanned(p, x)), STACK, X).late


def test_a_large_leaf_is_stepped_in_blocks_only_if_its_rows_are_alone(piece_by_piece):
    def linear(w, grad):
        return jnp.sum(w * grad)

    w, grad = random_like([jnp.zeros((1024, 1024))] * 2, 0)
    grad *= jnp.linspace(0.01, 1, 1024)[:, None]  # So that each block's own norm would differ.
    assert_ordinary(optax.chain(optax.scale_by_trust_ratio(), optax.sgd(0.1)), linear, w, grad)
    assert (
        plan_of(ADAM, linear, w, grad).peak_bytes
        < plan_of(optax.lamb(0.1), linear, w, grad).peak_bytes
    )


@pytest.mark.slow
def test_strict_promotion():
    tx = ox.mixed_precision(ox.quantize_state(ox.sgd(0.1, 0.9), min_size=1), residual_dtype="int8")
    params, x = optax.tree.cast((PARAMS, X), jnp.bfloat16)
    step = ox.train_step(tx, loss, count=2, weight=len, max_norm=1.0)
    with jax.numpy_dtype_promotion("strict"):
        assert jax.eval_shape(step, params, tx.init(params), x)[2]["norm"].dtype == jnp.float32
