import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.contrib
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optx_safe as ox
from benchmarks import streams
from tests.helpers import (
    assert_close,
    assert_same_bits,
    collectives,
    make_step,
    random_like,
    scan,
    train,
)

ADAM = optax.adam(1e-2)
MATRIX = random_like(jnp.zeros((64, 64)), 0)
both_widths = pytest.mark.parametrize("bits", [8, 16])


def stored(values, bits=8, times=1):
    """`values` after they have been kept as state, and stored again `times - 1` times."""
    keep = optax.GradientTransformation(
        jnp.zeros_like, lambda g, s, p=None: (s, jnp.where(g == 0, s, g))
    )
    tx, values = ox.quantize_state(keep, bits=bits, min_size=1), jnp.asarray(values, jnp.float32)
    state = tx.update(values, tx.init(values))[1]
    for _ in range(times):
        found, state = tx.update(jnp.zeros_like(values), state)
    return np.asarray(found)


@pytest.mark.parametrize(
    ("binades", "signed", "bits", "mantissa"),
    [
        (3, False, 8, 6),
        (7, False, 8, 5),
        (60, False, 8, 2),
        (3, True, 8, 3),
        (26, True, 8, 2),
        (1, True, 16, 14),
        (120, True, 16, 8),
    ],
)
def test_a_rows_range_sets_its_precision(binades, signed, bits, mantissa):
    rng = np.random.default_rng(0)
    values = np.float32(2.0 ** rng.uniform(-binades / 2, binades / 2, (8, 512)))
    values *= rng.choice([-1, 1], values.shape) if signed else 1
    error = stored(values, bits) / values - 1
    assert 2.0 ** -(mantissa + 1) < np.abs(error).max() <= 2.0**-mantissa
    assert abs(error.mean()) < 2.0**-mantissa / 30


@both_widths
def test_an_unchanged_value_is_stored_exactly(bits):
    values = MATRIX * 10.0 ** np.arange(-32, 32)[:, None]
    np.testing.assert_array_equal(stored(values, bits, times=20), stored(values, bits))


@both_widths
@pytest.mark.parametrize("sign", [1, -1])
def test_zero_inf_and_nan_stay_in_their_places(sign, bits):
    values = np.float32([0, 1, sign * 2, np.nan, sign * np.inf, 1.5])
    np.testing.assert_array_equal(stored(values, bits), values)
    assert np.isfinite(stored(np.float32([3.4e38, sign * 3e38]), bits)).all()


def test_only_zero_is_stored_as_zero_in_a_row_with_no_sign():
    assert (stored([1e30, 1e-30, 0]) > 0).tolist() == [True, True, False]


def test_a_signed_row_keeps_three_bits_at_the_top_and_one_value_far_below():
    values = np.float32(np.random.default_rng(0).uniform(1, 2, (8, 512)))
    values[:, -1], values[:, 0] = -1, 1e-7
    found = stored(values)
    assert_close(found[:, 0], np.array(1e-7), rtol=0.25, atol=0)
    assert 1 / 16 < np.abs(found - values).max() <= 1 / 8


def test_a_header_depends_only_on_the_present_values():
    tx = ox.quantize_state(optax.trace(0.0), min_size=1)
    histories = [[MATRIX], [1e9 * MATRIX**9, MATRIX], [abs(MATRIX), 0 * MATRIX, MATRIX]]
    headers = [train(tx, MATRIX, grads)[1].inner_state.trace.header for grads in histories]
    assert_same_bits(headers[:2], headers[1:])


def test_momentum_that_only_decays_costs_its_row_no_precision():
    """Half the row sinks out of reach. Three mantissa bits keep the rest within an eighth."""
    tx = ox.quantize_state(optax.trace(0.5), min_size=1)
    steady = np.float32(np.random.default_rng(0).uniform(0.55, 0.95, (8, 64)))
    grads = np.tile(np.hstack([steady, 0 * steady]), (25, 1, 1))
    grads[0, :, 64:] = -1e-3

    def step(state, grad):
        exact, state = tx.update(grad, state)
        return state, jnp.abs(ox.plain_state(state).trace - exact).max()

    assert 1 / 16 < jax.lax.scan(step, tx.init(steady.repeat(2, 1)), grads)[1].max() <= 1 / 8


def test_a_wide_row_keeps_its_small_momentum_through_steps_with_no_gradient():
    tx = ox.quantize_state(optax.trace(0.9), min_size=1)
    grad = np.tile(np.float32([1, -1e-6]), (8, 32))
    grads = np.stack([grad] * 2 + [0 * grad] * 3)
    state = scan(tx, 0 * grad, grads)[1]
    found = np.mean(ox.plain_state(state).trace[:, 1::2]) / -1e-6
    assert found == pytest.approx(1.9 * 0.9**3, rel=0.05)


def moves(tx, grads):
    found, expected = (scan(one, 0 * grads[0], grads)[0] for one in (ox.quantize_state(tx), tx))
    return np.float64(found), np.float64(expected)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1e-5, 1e-7])
@pytest.mark.parametrize("mean", [0, 1])
def test_one_column_of_small_gradients_moves_as_in_float32(size, mean):
    grads = (mean + random_like(jnp.zeros((100, 16, 256)), 1)).at[:, :, 7].multiply(size)
    found, expected = (move[:, 7] for move in moves(optax.adam(1e-3), grads))
    assert np.linalg.norm(found - expected) < 0.2 * np.linalg.norm(expected)


def test_adam_on_even_gradients():
    found, expected = moves(optax.adam(1e-3), random_like(jnp.zeros((100, 16, 256)), 1))
    assert np.linalg.norm(found - expected) < 0.07 * np.linalg.norm(expected)


@pytest.mark.slow
@pytest.mark.parametrize("stored_as", [lambda w: w, jnp.transpose], ids=["flax", "transposed"])
def test_rare_tokens_of_a_softmax_layer_keep_their_momentum(stored_as):
    x = 1 + random_like(jnp.zeros((64, 32)), 0, 0.5)
    bias = jnp.where(jnp.arange(512) < 64, 0, -14)[None]

    def rare_move(tx):
        def loss(w):
            logits = x @ stored_as(w) + bias
            return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(64)).mean()

        w = stored_as(jnp.zeros((32, 512)))
        w, _ = jax.lax.fori_loop(
            0, 300, lambda _, c: make_step(tx)(*c, jax.grad(loss)(c[0])), (w, tx.init(w))
        )
        return stored_as(w)[:, 64:].mean()

    adam = optax.adam(1e-3)
    assert_close(rare_move(ox.quantize_state(adam)), rare_move(adam), rtol=0.1)


@pytest.mark.parametrize("rare", [448, 16])
def test_rare_tokens_keep_their_momentum_on_noisy_batches(rare):
    """Their gradients all follow the same inputs, so on some steps all their momentum shrinks."""
    rng = np.random.default_rng(0)
    x = np.float32(0.5 + rng.standard_normal((300, 16, 32)))
    labels = np.eye(512, dtype=np.float32)[rng.integers(rare, 512, (300, 16))]
    predicted = np.float32(np.exp(np.where(np.arange(512) < rare, -14, 0)) / (512 - rare))
    grads = np.einsum("sbi,sbo->sio", x, predicted - labels) / 16
    found, expected = moves(optax.adam(1e-3), grads)
    assert_close(found[:, :rare].mean(), expected[:, :rare].mean(), rtol=0.05)


def test_small_momentum_that_gets_a_gradient_now_and_then_beside_a_steady_one():
    grads = jnp.zeros((400, 64, 64)).at[::5].set(1e-6).at[:, :, 0].set(-1)
    found, expected = moves(optax.sgd(1.0, 0.9), grads)
    assert_close(found[:, 1:].mean(), expected[:, 1:].mean(), rtol=0.05)


def test_small_momentum_beside_a_large_one():
    grads = jnp.zeros((1000, 64, 64)).at[500:].set(1e-3).at[:, :, 0].set(-1)
    found, expected = moves(optax.sgd(1.0, 0.99), grads)
    assert_close(found[:, 1:].mean(), expected[:, 1:].mean(), rtol=0.05)


def test_one_loud_row_of_a_narrow_table():
    grads = (0.5 + random_like(jnp.zeros((100, 2048, 16)), 1)).at[:, 0].multiply(1e6)
    found, expected = moves(optax.adam(1e-3), grads)
    assert_close(found[1:].mean(), expected[1:].mean(), rtol=0.05)


def test_the_key_sets_the_dither():
    def codes(key):
        return train(ox.quantize_state(ADAM, key=key), MATRIX, [MATRIX])[1].inner_state[0].mu.codes

    assert_same_bits(codes(None), codes(0))
    assert 0.2 < np.mean(codes(0)["float32_in_8_bits"] != codes(1)["float32_in_8_bits"]) < 0.5


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1, 1e-3])
@pytest.mark.parametrize("tx", [ADAM, ox.adadelta()], ids=["adam", "adadelta"])
@pytest.mark.parametrize("stream", streams.STREAMS)
def test_updates_follow_float32_on_hard_gradients(stream, tx, scale):
    error, norm = streams.compare(ox.quantize_state(tx), tx, stream, scale)
    # With m mantissa bits, one dithered rounding errs by 0.3 / 2**m of the value, as a root mean
    # square. Momentum of 0.9 gathers 1 / sqrt(1 - 0.9**2) = 2.3 times that. So Adam's error lies
    # between 0.09, near a row's top where m is 3, and 0.17, far below it where m is 2.
    assert error < (0.15 if tx is ADAM else 0.2) and abs(norm - 1) < 0.08


@pytest.mark.slow
@pytest.mark.parametrize(
    "inner",
    [
        optax.adamw(1e-2),
        optax.adagrad(0.1),
        optax.rmsprop(1e-2, momentum=0.9),
        optax.lamb(1e-2),
        optax.adam(1e-2, mu_dtype=jnp.bfloat16),
        ox.accumulate(ox.sgd(0.1, 0.9), 2),
        optax.contrib.schedule_free_adamw(1e-2),
    ],
)
def test_any_optimizer_in_16_bits_is_close_to_itself(inner):
    grads = random_like(jnp.zeros((10, 64, 64)), 1)
    found, state = scan(ox.quantize_state(inner, bits=16), MATRIX, grads)
    moved = scan(inner, MATRIX, grads)[0] - MATRIX
    assert 0 < jnp.linalg.norm(found - MATRIX - moved) < 0.01 * jnp.linalg.norm(moved)
    assert any(leaf.dtype == jnp.uint16 for leaf in jax.tree.leaves(state))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inner", "dtype", "expected"),
    [
        (ADAM, "float32", "uint8 uint16 uint8 uint16"),
        (ADAM, "complex64", "complex64 complex64"),
        (optax.contrib.schedule_free_adamw(1e-2), "float32", "uint8 uint16 float32"),
        (optax.adafactor(1e-2), "float32", "float32 float32 float32"),
        (ox.accumulate(ox.sgd(0.1, 0.9), 2), "float32", "float32 uint8 uint16"),
        (optax.MultiSteps(optax.sgd(0.1, 0.9), 2), "float32", "uint8 uint16 float32"),
        (ox.mixed_precision(ox.sgd(0.1, 0.9)), "bfloat16", "float32 uint8 uint16"),
        (ox.quantize_state(ox.sgd(0.1, 0.9), min_size=10**6), "float32", "uint8 uint16"),
    ],
)
def test_audit_shows_what_is_narrowed(inner, dtype, expected):
    params = {"large": jax.ShapeDtypeStruct((256, 256), dtype), "small": jnp.ones(4095, dtype)}
    report = ox.audit(ox.quantize_state(inner), params)
    assert " ".join(report.leaves[0].state_dtypes) == expected
    assert "uint8" not in report.leaves[1].state_dtypes and not report.findings


@pytest.mark.slow
@pytest.mark.parametrize(
    "inner", [optax.lbfgs(), optax.lbfgs(1.0, linesearch=None)], ids=["line search", "fixed rate"]
)
def test_lbfgs_finds_the_minimum_of_a_quadratic(inner):
    tx, minimum = ox.quantize_state(inner), MATRIX + random_like(MATRIX, 1, scale=0.1)
    curvature = 10.0 ** jnp.linspace(-1, 1, 64)[None]

    def loss(params):
        return jnp.sum(curvature * (params - minimum) ** 2)

    def step(_, carry):
        value, grad = jax.value_and_grad(loss)(carry[0])
        return make_step(tx)(*carry, grad, value=value, grad=grad, value_fn=loss)

    found = jax.lax.fori_loop(0, 60, step, (MATRIX, tx.init(MATRIX)))[0]
    np.testing.assert_allclose(found, minimum, atol=1e-3)


def remembering(new_value):
    return optax.GradientTransformation(jnp.zeros_like, lambda u, s, p: (u, new_value(u, s, p)))


@pytest.mark.parametrize(
    "new_value",
    [
        lambda u, s, p: p,
        lambda u, s, p: 0.9 * s + 0.1 * p,
        lambda u, s, p: optax.incremental_update(optax.apply_updates(p, u), s, 0.1),
        lambda u, s, p: s + 0.1 * (p - 2 * u - s),
        lambda u, s, p: (p + u.astype("bfloat16").astype("float32")).astype("float16") + s + u,
    ],
    ids=["copy", "average", "average after the step", "average ahead", "through a cast"],
)
def test_state_that_starts_at_zero_and_follows_the_weights_stays_wide(new_value):
    inner, grads = remembering(new_value), random_like(jnp.zeros((3, 64, 64)), 1, scale=0.01)
    found = scan(ox.quantize_state(inner), MATRIX, grads)[1].inner_state
    assert_same_bits(found, scan(inner, MATRIX, grads)[1])


def needing_a_keyword(updates, state, params, *, factor):
    return factor * updates, state


@pytest.mark.parametrize(
    "before",
    [
        optax.add_decayed_weights(1.0),
        optax.scale_by_trust_ratio(),
        optax.adaptive_grad_clip(0.1),
        optax.GradientTransformationExtraArgs(optax.identity().init, needing_a_keyword),
    ],
    ids=["decay", "trust ratio", "adaptive clip", "unknown keyword"],
)
def test_moments_are_narrowed_whatever_the_gradient_went_through(before):
    adam = ox.quantize_state(optax.chain(before, ADAM)).init(MATRIX).inner_state[1][0]
    assert isinstance(adam.mu, ox.Codes) and isinstance(adam.nu, ox.Codes)


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape", [(4099,), (1, 4097), (5000, 1), (2049, 3), (3, 3, 37, 13), (130, 33)]
)
@pytest.mark.parametrize(
    ("settings", "limit"), [({"rounding": "stochastic"}, 4.2), ({"residual_dtype": "int8"}, 5.2)]
)
def test_any_shape_takes_few_bytes(shape, settings, limit):
    tx, params = (
        ox.mixed_precision(ox.quantize_state(ADAM), **settings),
        jnp.zeros(shape, "bfloat16"),
    )
    found, state = scan(tx, params, jnp.ones((3, *shape), "bfloat16"))
    assert sum(leaf.nbytes for leaf in jax.tree.leaves((found, state))) <= limit * params.size
    assert abs(found.astype("float32").mean() + 0.03) < 1e-3


def test_half_precision_weights_get_a_float32_optimizer():
    tx, params = ox.quantize_state(ADAM), jnp.zeros((64, 64), jnp.float16)
    assert_close(train(tx, params, [params + 2.0**-14])[0], np.full((64, 64), -0.01), rtol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"rounding": "stochastic"}, {"residual_dtype": "int8"}])
def test_a_nan_or_a_zero_gradient_concerns_one_weight(settings):
    tx, start = ox.mixed_precision(ox.quantize_state(ADAM), **settings), MATRIX.astype("bfloat16")
    grads = random_like(jnp.zeros((20, 64, 64), "bfloat16"), 1).at[:, :, 0].set(0)
    found = scan(tx, start, grads.at[3, 5, 5].set(jnp.nan))[0]
    assert np.argwhere(np.isnan(found.astype("float32"))).tolist() == [[5, 5]]
    assert_same_bits(found[:, 0], start[:, 0])


def test_a_print_inside_happens_once(capsys):
    chatty = optax.stateless(lambda g, _: jax.debug.print("step") or g)
    train(ox.quantize_state(optax.chain(chatty, ADAM)), MATRIX, [MATRIX])
    jax.effects_barrier()
    assert capsys.readouterr().out == "step\n"


@pytest.mark.parametrize(
    "bad", [{"bits": 4}, {"bits": 8.0}, {"min_size": -1}, {"key": "a"}, {"layout": 2}]
)
def test_bad_settings(bad):
    with pytest.raises(ValueError, match=f"`{next(iter(bad))}`"):
        ox.quantize_state(ADAM, **bad)


def small(bits=8, **settings):
    return ox.mixed_precision(ox.quantize_state(optax.adamw(1e-2), bits=bits), **settings)


@pytest.mark.parametrize(
    ("other", "name"),
    [
        (small(16, residual_dtype="int8"), "float32_in_(8|16)_bits"),
        (small(residual_dtype="int16"), "int(8|16)_residual"),
        (small(residual_dtype="float32"), "int8_residual|rounding_key"),
    ],
)
def test_a_state_from_other_settings_is_refused_by_name(other, name, tmp_path):
    params = MATRIX.astype("bfloat16")
    state = small(residual_dtype="int8").init(params)
    with pytest.raises(ox.StructureError, match=name):
        other.update(params, state, params)
    with pytest.raises(ox.StructureError, match=name):
        ox.check_state(other, state, params)
    with pytest.raises((ValueError, ox.StructureError), match=name):
        restored = flax.serialization.from_bytes(
            other.init(params), flax.serialization.to_bytes(state)
        )
        other.update(params, restored, params)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        with pytest.raises((ValueError, ox.StructureError), match=name):
            other.update(
                params, checkpointer.restore(tmp_path / "state", other.init(params)), params
            )


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("spec", [P("x"), P(None, "x")], ids=["rows", "columns"])
@pytest.mark.parametrize("settings", [{"rounding": "stochastic"}, {"residual_dtype": "int8"}])
def test_four_devices_give_the_same_bits_and_resume_on_one(settings, spec, kind, tmp_path):
    tx, plain = small(**settings), MATRIX.astype("bfloat16")
    grads = [random_like(plain, seed) for seed in range(1, 7)]
    sharding = NamedSharding(jax.make_mesh((4,), ("x",), (kind,)), spec)
    params = jax.device_put(plain, sharding)
    start = jax.jit(tx.init)(params)
    halfway = train(tx, params, jax.device_put(grads[:3], sharding), state=start)
    for leaf in jax.tree.leaves((start, tx.init(params), halfway)):
        assert leaf.shape != plain.shape or leaf.sharding.is_equivalent_to(sharding, 2)
    crossing = collectives(jax.jit(make_step(tx)).lower(*halfway, params).compile())
    assert all(op == "all-reduce" and "64," not in result for op, result, _ in crossing)

    like = plain, tx.init(plain)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", halfway)
        checkpointer.wait_until_finished()
        from_orbax = checkpointer.restore(tmp_path / "state", like)
    from_flax = flax.serialization.from_bytes(like, flax.serialization.to_bytes(halfway))
    for params, state in (from_orbax, from_flax):
        assert_same_bits(train(tx, params, grads[3:], state=state), train(tx, plain, grads))


def test_rows_split_across_shard_map_share_their_header():
    tx, grads = (
        ox.quantize_state(optax.trace(0.9), bits=16),
        MATRIX * 2.0 ** (np.arange(64)[None] // 16),
    )
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (AxisType.Auto,))):
        params = jax.device_put(jnp.zeros((64, 64)), P(None, "x"))
        specs = P(None, "x"), jax.tree.map(lambda leaf: leaf.sharding.spec, tx.init(params))
        step = jax.shard_map(make_step(tx), in_specs=(*specs, specs[0]), out_specs=specs)
        found = train(tx, params, [grads] * 2, lambda _: jax.jit(step))[0]
    assert_close(found, 2.9 * grads, rtol=1e-3)


def test_a_jitted_init_is_not_folded_into_constants():
    text = jax.jit(ox.quantize_state(ADAM).init).lower(jnp.zeros((256, 256))).compile().as_text()
    assert " reduce(" in text or " reduce-window(" in text


def test_a_group_inside_keeps_its_own_number_of_bits():
    groups = {"wide": ox.quantize_state(optax.trace(0.9), bits=16), "narrow": optax.trace(0.9)}
    tx = ox.quantize_state(optax.partition(groups, {name: name for name in groups}))
    grads = dict.fromkeys(groups, random_like(MATRIX, 0))
    _, state = train(tx, grads, [grads] * 2)
    assert {"uint8", "uint16"} <= {x.dtype.name for x in jax.tree.leaves(state) if x.size > 4000}
    narrow, wide = jax.tree.leaves(ox.plain_state(state))
    assert_close(wide, 1.9 * grads["wide"], rtol=2**-6)
    assert_close(narrow, 1.9 * grads["narrow"], rtol=0.5)


def test_one_inside_another_raises_no_alarm():
    tx = ox.quantize_state(ox.quantize_state(ADAM))
    assert_close(train(tx, MATRIX, [MATRIX])[0], train(ADAM, MATRIX, [MATRIX])[0], atol=1e-5)
