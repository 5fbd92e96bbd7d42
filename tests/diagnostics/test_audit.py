import dataclasses
import json
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx_safe as ox

HALF = {"w": jnp.ones(4, jnp.bfloat16)}
WIDE = {"w": jnp.ones(4)}


def kinds(report):
    return [finding.kind for finding in report.findings]


@pytest.mark.slow
def test_a_seven_billion_weight_model_from_shapes():
    matrix = jax.ShapeDtypeStruct((2048, 3500), jnp.bfloat16)
    params = {f"layer_{i}": {"up": matrix, "down": matrix} for i in range(500)}
    report = ox.audit(ox.mixed_precision(optax.adam(1e-3)), params)
    weights = 1000 * 2048 * 3500
    assert (report.weights, report.param_bytes) == (weights, 2 * weights)
    assert (report.state_bytes, report.findings) == (12 * weights + 4, ())
    assert str(report).splitlines()[1:] == [
        "7,168,000,000 weights in 14.3 GB; state 86 GB, 12.00 B/weight",
        "",
        "leaves        count        weights  parameter  gradient  update    state        B/weight",
        "layer_*/down    500  3,584,000,000  bfloat16   bfloat16  bfloat16  3 x float32     12.00",
        "layer_*/up      500  3,584,000,000  bfloat16   bfloat16  bfloat16  3 x float32     12.00",
        "",
        "No findings.",
    ]


def test_unlike_names_stay_short_too():
    params = {"".join(chr(97 + int(d)) for d in str(i)): HALF["w"] for i in range(1000)}
    report = ox.audit(optax.sgd(0.1, 0.9), params)
    assert len(report.leaves) == 1000 and len(str(report).splitlines()) < 25


STOCHASTIC = ox.mixed_precision(ox.sgd(1.0), rounding="stochastic")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tx", "params", "grads", "expected"),
    [
        (optax.adam(0.1), WIDE, WIDE, []),
        (optax.adam(0.1), {}, None, []),
        (optax.adam(0.1), WIDE | {"n": 1, "f": jnp.tanh, "k": jax.random.key(0)}, None, []),
        (ox.sgd(0.1), WIDE, {"w": None}, []),
        (STOCHASTIC, HALF, HALF, []),
        (ox.mixed_precision(ox.sgd(0.1), residual_dtype="bfloat16"), HALF, None, []),
        (ox.mixed_precision(ox.sgd(0.1), grad_dtype="float32"), HALF, WIDE, []),
        (optax.lookahead(optax.sgd(0.1), 2, 0.5), optax.LookaheadParams(WIDE, WIDE), WIDE, []),
        (ox.adadelta(), HALF, None, ["half-precision-weights"]),
        (
            ox.mixed_precision(optax.adam(1), rounding="nearest"),
            HALF,
            None,
            ["half-precision-weights"],
        ),
        (ox.sgd(0.1, 0.9, accumulator_dtype="bfloat16"), WIDE, None, ["half-precision-state"]),
        (optax.chain(STOCHASTIC, optax.scale(0.1)), HALF, None, ["rounding-not-last"]),
        (optax.sgd(0.1), WIDE, HALF, ["gradient-mismatch", "update-mismatch"]),
        (optax.sgd(0.1), WIDE, {"v": 1.0}, ["gradient-mismatch"]),
        (ox.sgd(0.1), WIDE, HALF, ["gradient-mismatch", "raises"]),
        (ox.loss_scaling(ox.sgd(0.1)), jnp.float16(1), None, ["raises", "half-precision-weights"]),
        (optax.polyak_sgd(), WIDE, None, ["raises"]),
        (optax.sgd(1e-9), WIDE, WIDE, ["lost-updates"]),
    ],
)
def test_findings(tx, params, grads, expected):
    report = ox.audit(tx, params, grads)
    assert kinds(report) == expected
    assert all(finding.remedy in str(report) for finding in report.findings)
    assert json.loads(json.dumps(dataclasses.asdict(report)))["weights"] == report.weights


def test_drift_names_the_leaf():
    drift = ox.audit(optax.trace(0.9), HALF, WIDE).findings[1]
    assert (drift.kind, drift.leaves) == ("state-drift", (("trace/w", "float32, was bfloat16"),))


def test_only_uncovered_groups_lose_updates():
    groups = {"a": ox.mixed_precision(ox.sgd(0.1)), "b": ox.sgd(0.1)}
    report = ox.audit(optax.partition(groups, {"a": "a", "b": "b"}), {"a": HALF, "b": HALF})
    assert [finding.leaves for finding in report.findings] == [(("b/w", "bfloat16"),)]


@pytest.mark.parametrize("wrap", [lambda tx: tx, lambda tx: ox.accumulate(tx, 4)])
def test_share_of_lost_updates(wrap):
    # Below 1, bfloat16 has steps of 2**-8. The zero is no update at all.
    grads = {"w": jnp.array([1.0, 2.0**-10, 2.0**-12, 0.0], jnp.bfloat16)}
    assert ox.audit(wrap(ox.sgd(1.0)), HALF, grads).leaves[0].lost_updates == 2 / 3
    assert ox.audit(ox.mixed_precision(wrap(ox.sgd(1.0))), HALF, grads).leaves[0].lost_updates == 0


def test_an_update_that_underflows_is_lost():
    report = ox.audit(optax.sgd(1e-6), jnp.zeros(2, "float16"), jnp.array([1e-3, 1], "float16"))
    assert report.leaves[0].lost_updates == 0.5


def test_nonfinite_and_underflowed_gradients():
    grads = {"a": [np.inf, np.nan, 1e-6, 0.0], "b": [0.0] * 4, "c": [0.0, 0.0, 0.0, 1.0]}
    grads = {name: jnp.array(values, jnp.float16) for name, values in grads.items()}
    report = ox.audit(ox.mixed_precision(ox.sgd(1.0)), optax.tree.ones_like(grads), grads)
    shares = [(leaf.nonfinite_grads, leaf.underflowed_grads) for leaf in report.leaves]
    assert shares == [(0.5, 0.25), (0, 1), (0, 0)]
    assert kinds(report) == ["nonfinite-gradients", "underflowed-gradients"]


def test_names_stay_text_in_html():
    name = '<script>alert("x")</script>&'
    report = ox.audit(ox.guard(ox.sgd(1.0), name=name), {name: HALF["w"]}, {name: WIDE["w"]})
    page = ElementTree.fromstring(report._repr_html_())
    assert not page.findall(".//script")
    assert page.find(".//td").text == name


def test_a_bare_array_does_not_own_counters_and_keys():
    tx = ox.mixed_precision(optax.adam(0.1), rounding="stochastic")
    assert ox.audit(tx, HALF["w"]).leaves[0].state_dtypes == ("float32", "float32")


CLIP, ADAM, FROZEN = optax.clip_by_global_norm(1.0), optax.adam(0.01), optax.set_to_zero()
MIXED = ox.mixed_precision(ox.sgd(1e-4))


def lora(trained):
    return optax.partition(
        {"trained": trained, "frozen": FROZEN}, {"w": "trained", "base": "frozen"}
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        (optax.chain(CLIP, ox.loss_scaling(ox.sgd(0.1))), "depends-on-loss-scale"),
        (optax.chain(CLIP, ox.loss_scaling(ox.accumulate(ADAM, 4))), "depends-on-loss-scale"),
        (
            optax.chain(optax.add_decayed_weights(0.1), ox.loss_scaling(ADAM)),
            "depends-on-loss-scale",
        ),
        (optax.chain(ox.accumulate(optax.identity(), 4), ADAM), "moves-while-idle"),
        (optax.chain(ox.accumulate(ADAM, 4), optax.add_decayed_weights(-0.1)), "moves-while-idle"),
        (optax.chain(optax.MultiSteps(optax.identity(), 4), ADAM), "moves-while-idle"),
        (optax.chain(ox.skip_nonfinite(CLIP), ADAM), "moves-while-idle"),
        (ox.loss_scaling(lora(ADAM)), "frozen-but-wrapped"),
        (ox.accumulate(lora(ADAM), 2), "frozen-but-wrapped"),
        (ox.loss_scaling(ox.accumulate(optax.chain(CLIP, ADAM), 4)), None),
        (ox.accumulate(ox.loss_scaling(ADAM), 4), None),
        (
            ox.accumulate(
                optax.adamw(lambda n: 0.1 * (n > 99), mask={"w": True, "base": False}), 2
            ),
            None,
        ),
        (optax.chain(optax.snapshot("norm", optax.tree.norm), ox.loss_scaling(ADAM)), None),
        (optax.chain(CLIP, ox.accumulate(optax.scale_by_adam(), 4), optax.scale(-0.1)), None),
        (ox.guard(lora(ox.loss_scaling(ox.accumulate(ADAM, 2)))), None),
    ],
)
def test_wrong_orders_are_found_by_what_they_do(tx, expected):
    matrix = jax.ShapeDtypeStruct((4096, 4096), jnp.float32)
    assert kinds(ox.audit(tx, {"w": matrix, "base": matrix})) == ([expected] if expected else [])


@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        (ox.mixed_precision(ox.accumulate(lora(ADAM), 4)), [("frozen-but-wrapped", "base")]),
        (lora(ox.mixed_precision(ox.accumulate(ADAM, 4))), []),
        (lora(STOCHASTIC), []),
        (FROZEN, []),
        (lora(ox.sgd(0.1)), [("half-precision-weights", "w")]),
        (lora(optax.chain(MIXED, optax.identity(), optax.snapshot("norm", optax.tree.norm))), []),
        (lora(optax.chain(MIXED, optax.scale(0.5))), [("rounding-not-last", "w")]),
        (lora(optax.chain(MIXED, optax.add_decayed_weights(-1e-3))), [("rounding-not-last", "w")]),
    ],
)
def test_frozen_half_precision_weights_and_stages_after_rounding(tx, expected):
    report = ox.audit(tx, {"w": HALF["w"], "base": HALF["w"]})
    assert [(one.kind, path) for one in report.findings for path, _ in one.leaves] == expected


def test_a_name_does_not_make_a_counter_a_parameters_state():
    tx = optax.inject_hyperparams(optax.sgd)(0.1)
    assert ox.audit(tx, {"learning_rate": jnp.ones(())}).leaves[0].state_dtypes == ()


def jitted(tx):
    return optax.GradientTransformationExtraArgs(tx.init, jax.jit(tx.update))


def test_a_jitted_update_hides_no_wrong_order():
    report = ox.audit(jitted(optax.chain(CLIP, ox.loss_scaling(ox.sgd(0.1)))), WIDE)
    assert kinds(report) == ["depends-on-loss-scale"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tx", "params", "reason"),
    [
        (
            optax.chain(optax.stateless(lambda g, _: g.reshape(4)), ox.skip_nonfinite(ADAM)),
            jnp.ones(4),
            "tiny leaves raises",
        ),
        (optax.MultiSteps(ADAM, 100), WIDE, "did not step in 18 calls"),
        (jitted(optax.chain(MIXED, optax.scale(0.5))), HALF, "whether rounding comes last"),
    ],
)
def test_it_says_what_it_could_not_check(tx, params, reason):
    report = ox.audit(tx, params)
    assert not report.findings and reason in report.unchecked[0]
    for shown in (str(report), report._repr_html_()):
        assert "Not checked: " in shown and "No findings" not in shown
