"""What `quantize_state` keeps wide, and what it says about it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.contrib
import pytest

import optx_safe as ox
from tests.compatibility import format_3
from tests.helpers import assert_close, assert_same_bits, random_like, scan, train

ADAM = optax.adam(1e-2)
MATRIX = random_like(jnp.zeros((64, 64)), 0)
HERE = MATRIX.sharding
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


@pytest.mark.slow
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
        (optax.chain(optax.trace(0.9), CENTERED), {"0/trace"}),
        (optax.chain(optax.scale_by_adam(), optax.scale_by_belief()), {"0/mu", "0/nu", "1/nu"}),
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


def test_a_keyword_of_its_own_is_refused_only_if_the_call_shows_that_codes_will_not_do():
    def stack(inner, **settings):
        return ox.quantize_state(optax.chain(format_3.with_gain(), inner), **settings)

    def run(tx):
        return train(tx, 0 * MATRIX, [1 + 0.3 * MATRIX] * 3, gain=[1.0] * 3)[0]

    assert narrowed(stack(ADAM)) == {"1/0/mu", "1/0/nu"}
    assert_close(run(stack(ADAM)), run(optax.chain(ADAM)), atol=0.005)
    with pytest.raises(ValueError, match=r"(?s)^quantize_state: .*1/0/mu .*keep="):
        run(stack(CENTERED))
    assert_close(run(stack(CENTERED, keep=lambda _: True)), run(optax.chain(CENTERED)))


def test_opaque_sam_and_sophia_are_traced():
    sam = optax.contrib.sam(CENTERED, optax.sgd(0.01, 0.9), opaque_mode=True)
    assert narrowed(ox.quantize_state(sam)) == {"adv_state/0/trace"}
    sophia = optax.chain(optax.contrib.sophia(1e-3), CENTERED)
    assert {path[0] for path in narrowed(ox.quantize_state(sophia))} == {"0"}


@pytest.mark.skipif(optax.__version__ == "0.2.6", reason="needs a newer Optax")
def test_an_aggregators_sum_stays_wide_and_row_sparse_sees_its_window():
    assert {path[-2:] for path in narrowed(ox.quantize_state(format_3.aggregated()))} == {
        "mu",
        "nu",
    }
    with pytest.raises(ValueError, match="gathers gradients over steps"):
        train(ox.row_sparse(format_3.aggregated()), MATRIX, [ox.Rows(np.arange(2), MATRIX[:2])])


@pytest.mark.parametrize(
    "average",
    [
        lambda s, p, u: 0.9 * s + 0.1 * p + 0.1 * u,
        lambda s, p, u: s + 0.1 * (jax.lax.stop_gradient(p + u) - s),
        lambda s, p, u: 0.9 * s + 0.1 * (jnp.copy(p) + u),
        lambda s, p, u: 0.9 * s + 0.1 * (jax.lax.with_sharding_constraint(p, HERE) + u),
    ],
)
@pytest.mark.parametrize("pull", [0, 0.01])
def test_an_average_of_the_weights_stays_wide_however_it_is_spelt(average, pull):
    def update(u, s, p, **_):
        return u + pull * (s - p) if pull else u, average(s, p, u)

    tx = optax.chain(ADAM, optax.GradientTransformationExtraArgs(jnp.zeros_like, update))
    assert narrowed(ox.quantize_state(tx)) == {"0/0/mu", "0/0/nu"}


def test_state_that_no_update_reads_stays_wide():
    last = optax.GradientTransformation(jnp.zeros_like, lambda g, s, p=None: (g, 0.5 * s + g))
    assert narrowed(ox.quantize_state(optax.chain(last, optax.trace(0.9)))) == {"1/trace"}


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
