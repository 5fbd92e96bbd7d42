"""What `quantize_state` keeps wide, and what it says about it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.contrib
import pytest

import optx_safe as ox
from tests.helpers import assert_same_bits, random_like, scan, train

ADAM = optax.adam(1e-2)
MATRIX = random_like(jnp.zeros((64, 64)), 0)
LAYERS = {"head": MATRIX, "body": MATRIX}


def narrowed(tx, params=MATRIX):
    state = jax.eval_shape(tx.init, params).inner_state
    leaves = jax.tree.leaves_with_path(state, is_leaf=lambda x: isinstance(x, ox.Codes))
    paths = [path for path, leaf in leaves if isinstance(leaf, ox.Codes)]
    return {jax.tree_util.keystr(path, simple=True, separator="/") for path in paths}


def own_centered(update_mean):
    def update(g, state, params=None):
        mean, square = update_mean(state["mean"], g), 0.9 * state["square"] + 0.1 * g * g
        return -1e-3 * g / jnp.sqrt(square - mean * mean + 1e-8), {"mean": mean, "square": square}

    return optax.GradientTransformation(
        lambda p: dict.fromkeys(["mean", "square"], 0 * jnp.ones(p.shape)), update
    )


CENTERED = optax.rmsprop(1e-3, centered=True)


@pytest.mark.parametrize(
    "inner",
    [
        CENTERED,
        ox.skip_nonfinite(CENTERED),
        optax.GradientTransformation(CENTERED.init, jax.jit(CENTERED.update)),
        own_centered(lambda mean, g: 0.9 * mean + 0.1 * g),
        own_centered(lambda mean, g: mean + 0.1 * (g - mean)),
        optax.adabelief(1e-3, b2=0.9),
        optax.contrib.acprop(1e-3, b2=0.9),
    ],
    ids=["rmsprop", "in a skip", "jitted", "own", "own with a difference", "adabelief", "acprop"],
)
def test_a_centred_variance_survives_a_large_mean(inner):
    grads = (1 + random_like(jnp.zeros((150, 64, 64)), 1, 0.03)) * jnp.logspace(-3, 0, 64)[
        None, None
    ]
    found, expected = (scan(tx, 0 * MATRIX, grads)[0] for tx in (ox.quantize_state(inner), inner))
    assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("inner", "expected"),
    [
        (optax.chain(optax.apply_every(4), optax.trace(0.9)), {"1/trace"}),
        (optax.adagrad(0.1), {"0/sum_of_squares"}),
        (optax.scale_by_yogi(), {"mu", "nu"}),
        (optax.scale_by_adan(), {"m", "v", "n", "g"}),
        (optax.scale_by_belief(), {"nu"}),
        (
            optax.chain(optax.scale_by_schedule(lambda n: 1.0 * (n % 2 == 0)), optax.trace(0.9)),
            {"1/trace"},
        ),
    ],
)
def test_only_what_must_stays_wide(inner, expected):
    assert narrowed(ox.quantize_state(inner)) == expected


@pytest.mark.skipif(not hasattr(optax.contrib, "madgrad"), reason="needs a newer Optax")
def test_madgrad_stays_wide():
    assert narrowed(ox.quantize_state(optax.contrib.madgrad(0.1))) == set()


def test_a_copy_of_the_weights_is_found_inside_a_jit_and_a_window():
    def update(u, s, p, **_):
        return u, 0.9 * s + 0.1 * (p + u)

    average = optax.GradientTransformationExtraArgs(jnp.zeros_like, jax.jit(update))
    assert narrowed(ox.quantize_state(ox.accumulate(average, 2))) == set()


def test_an_update_that_cannot_be_traced_is_reported(caplog):
    needy = optax.GradientTransformationExtraArgs(jnp.zeros_like, lambda u, s, p, *, k: (u, s))
    ox.quantize_state(needy).init(MATRIX)
    assert "could not trace" in caplog.text and "keep=" in caplog.text


@pytest.mark.parametrize(
    ("keep", "expected"),
    [
        (lambda path: "head" in path, {"0/mu/body", "0/nu/body"}),
        (lambda path: "nu" in path, {"0/mu/body", "0/mu/head"}),
        (lambda path: jax.tree_util.keystr(path) != "[0].mu['head']", {"0/mu/head"}),
        (lambda path: str(path) != "0/nu/body", {"0/nu/body"}),
    ],
)
def test_keep_by_layer_or_by_field(keep, expected):
    tx = ox.quantize_state(ADAM, keep=keep)
    assert narrowed(tx, LAYERS) == expected
    ox.check_state(tx, train(tx, LAYERS, [LAYERS] * 2)[1], LAYERS)


def test_a_kept_layer_has_the_bits_of_float32_state():
    tx, grads = (
        ox.quantize_state(ADAM, keep=lambda path: "head" in path),
        [random_like(LAYERS, 1)] * 3,
    )
    assert_same_bits(
        train(tx, LAYERS, grads)[1].inner_state[0].nu["head"],
        train(ADAM, LAYERS, grads)[1][0].nu["head"],
    )


def test_wide_moments_are_warned_of_and_still_work(variant):
    tx = ox.quantize_state(ADAM)
    edited = optax.tree.set(tx.init(LAYERS), mu=LAYERS)
    for state in (edited, ox.quantize_state(ADAM, min_size=10**6).init(LAYERS)):
        with pytest.warns(UserWarning, match=r"(?s)0/mu/body +float32.*from_plain_state"):
            found = variant(lambda *xs: tx.update(*xs))(LAYERS, state, LAYERS)[1]
        train(tx, LAYERS, [LAYERS], state=ox.from_plain_state(found, tx.init(LAYERS)))


def test_more_rows_than_a_small_table_has_are_no_wide_moments():
    tx, table = ox.row_sparse(ox.quantize_state(ADAM)), jnp.zeros((8, 32))
    found, _ = train(tx, table, [ox.Rows(np.arange(256) % 8, jnp.ones((256, 32)))])
    np.testing.assert_allclose(found, -0.01, rtol=1e-4)


def test_audit_says_when_nothing_can_be_narrowed():
    report = ox.audit(ox.quantize_state(optax.flatten(ADAM)), LAYERS)
    assert [finding.kind for finding in report.findings] == ["not-narrowed"]
    report = ox.audit(optax.flatten(ox.quantize_state(ADAM)), LAYERS)
    assert not report.findings and report.state_bytes_per_weight < 2.01
