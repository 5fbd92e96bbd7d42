import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx_safe as ox
from optx_safe._numerics.rounding import rounded
from tests.helpers import assert_close, assert_same_bits, make_step, random_like, scan, train

halves = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
roundings = pytest.mark.parametrize("rounding", ["compensated", "stochastic", "nearest"])


def adding(**settings):
    """The float32 "gradient" is the update."""
    return ox.mixed_precision(optax.identity(), grad_dtype=jnp.float32, **settings)


def wide(x):
    return np.asarray(x).astype(np.float64)


@halves
def test_rounding_equals_numpy(dtype):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=100_000) * 2.0 ** rng.integers(-30, 13, 100_000)).astype(np.float32)
    ties = np.float32(2.0**-25) * np.arange(5000, dtype=np.float32)
    x = np.concatenate([x, ties])
    found = jax.jit(rounded, static_argnums=1)(x, dtype)
    np.testing.assert_array_equal(found, x.astype(dtype).astype(np.float32))


@pytest.mark.parametrize("apply", [optax.apply_updates, eqx.apply_updates, ox.apply_updates])
@pytest.mark.parametrize("loop", ["jit", "scan", "unrolled"])
def test_small_updates_add_up(apply, loop):
    tx, one = ox.mixed_precision(ox.sgd(1e-3)), jnp.ones(2, jnp.bfloat16)

    def step(carry, _=None):
        updates, state = tx.update(one, carry[1], carry[0])
        return (apply(carry[0], updates), state), None

    carry = (one, tx.init(one))
    if loop == "jit":
        for _ in range(500):
            carry = jax.jit(step)(carry)[0]
    else:
        carry = jax.lax.scan(step, carry, length=500, unroll=5 if loop == "unrolled" else 1)[0]
    assert_same_bits(carry[0], one / 2)


def test_a_weight_summed_in_the_same_jit_counts_as_rounded():
    """XLA hands on a bfloat16 sum with the extra bits of float32."""
    tx, one = ox.mixed_precision(ox.sgd(1.0)), jnp.ones(8, jnp.bfloat16)

    @jax.jit
    def step(one, crumb, grad):
        return tx.update(grad, tx.init(one), one + crumb)

    update, state = step(one, one * 2**-9, one * -3 * 2**-10)
    assert np.all(update == 0) and np.all(state.residual == 3 * 2**-10)


def test_so_does_a_float16_one_which_only_accelerators_leave_unrounded():
    """No result on the CPU shows it, so this reads the program that a GPU would get."""
    tx, one = ox.mixed_precision(ox.sgd(1.0)), jnp.ones(8, jnp.float16)
    traced = jax.jit(ox.full_precision).trace(one, tx.init(one))
    assert "format = e8m10" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_nearest_only_widens_the_state():
    tx = ox.mixed_precision(optax.sgd(1e-3, 0.5), rounding="nearest")
    params, state = scan(tx, jnp.bfloat16(1), jnp.full(500, 0.5, jnp.bfloat16))
    assert params == 1 and state.residual is None
    assert state.inner_state[0].trace.dtype == jnp.float32


@halves
def test_weights_track_the_rounded_float64_sum(dtype):
    rng = np.random.default_rng(0)
    start = jnp.asarray(rng.normal(size=4096), dtype)
    updates = rng.normal(1e-5, 1e-4, (2000, 4096)).astype(np.float32)
    params, state = scan(adding(), start, updates)
    exact = wide(start) + wide(updates).sum(0)
    error = np.abs(wide(params) + wide(state.residual) - exact)
    # Near zero, an update outgrows its weight, and its own rounding is lost.
    assert error[np.abs(wide(start)) > 0.1].max() < 2**-22 and error.max() < 1e-5
    assert np.mean(wide(params) == wide(exact.astype(dtype))) > 0.999


@halves
@pytest.mark.parametrize("residual", [jnp.bfloat16, jnp.float16])
def test_half_residuals(dtype, residual):
    start = jnp.asarray([0.01, 0.02], dtype)
    step = float(jnp.finfo(dtype).eps) * 2.0**-7 / 10
    params, state = scan(adding(residual_dtype=residual), start, jnp.full((500, 2), step))
    assert state.residual.dtype == residual
    assert_close(wide(params) - wide(start), np.full(2, 500 * step), rtol=0.05)


@pytest.mark.slow
@halves
@pytest.mark.parametrize("residual", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_a_residual_is_at_most_half_of_the_last_place(dtype, residual):
    rng, tx = np.random.default_rng(0), adding(residual_dtype=residual)
    params = random_like(jnp.zeros(5000, dtype), 0)
    state, info = tx.init(params), jnp.finfo(dtype)
    for size in (1e-4, 1e-2, 1.0, 1e-3):
        update = -wide(params) * 0.999 if size == 1 else rng.normal(0, size, 5000)
        params, state = train(tx, params, [np.float32(update)], state=state)
        power = 2 ** np.floor(np.log2(np.maximum(np.abs(wide(params)), float(info.tiny))))
        scale = 1024 if residual == jnp.float16 else 1
        assert (np.abs(wide(state.residual)) / scale <= power * float(info.eps) / 2).all()


def test_a_pruned_weight_does_not_come_back(variant):
    _, state = train(adding(), jnp.bfloat16(-100), [100.2], variant)
    assert train(adding(), jnp.bfloat16(0), [1e-6], variant, state)[0] == jnp.bfloat16(1e-6)


def test_a_constraint_acts_on_the_true_weight(variant):
    tx = ox.mixed_precision(optax.chain(ox.sgd(1.0), optax.keep_params_nonnegative()))
    grads = [jnp.bfloat16(g) for g in (2.0**-10, 2, -(2.0**-12))]
    assert train(tx, jnp.bfloat16(1), grads, variant)[0] == 2.0**-12


def test_decay_acts_on_the_true_weight():
    tx = ox.mixed_precision(ox.sgd(1.0, weight_decay=1e-3))
    params, state = scan(tx, jnp.bfloat16(1), jnp.zeros(300, jnp.bfloat16))
    assert_close(wide(params) + wide(state.residual), 0.999**300, rtol=1e-6)


NARROW = [name for name in dir(jnp) if name.startswith(("float8_", "float4_"))]
UNSIGNED = [name for name in NARROW if name.endswith("fnu")]


@pytest.mark.parametrize("name", UNSIGNED)
def test_unsigned_dtypes_are_refused(name):
    # Abstract, since some JAX versions name a dtype that they cannot yet allocate.
    params = {"w": jax.ShapeDtypeStruct((2,), getattr(jnp, name))}
    with pytest.raises(ox.DtypeError, match=rf"negative update\n +w +{name}"):
        jax.eval_shape(ox.mixed_precision(ox.sgd(0.01)).init, params)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in NARROW if name not in UNSIGNED])
def test_narrower_dtypes_train(name):
    tx, start = ox.mixed_precision(ox.sgd(0.01)), jnp.full(2, 2, name)
    assert wide(scan(tx, start, jnp.ones((100, 2), name))[0]).tolist() == [1, 1]
    tx = ox.mixed_precision(ox.sgd(0.01), rounding="stochastic")
    found = scan(tx, jnp.full(4000, 2, name), jnp.ones((100, 4000), name))[0]
    assert abs(wide(found).mean() - 1) < 0.05


@pytest.mark.parametrize("sign", [1, -1])
def test_stochastic_rounding_does_not_overflow(sign):
    largest = jnp.full(1000, sign * 65504, jnp.float16)
    found, _ = train(adding(rounding="stochastic"), largest, [jnp.full(1000, sign * 1.0)])
    assert_same_bits(found, largest)


def test_a_key_means_the_same_under_either_threefry_setting():
    flips = coin_flips(1)
    with jax.threefry_partitionable(False):
        np.testing.assert_array_equal(coin_flips(1), flips)


@halves
@pytest.mark.parametrize("edited", [0.0, 0.5, -3.0])
def test_an_edited_weight_stays_edited(dtype, edited):
    _, state = train(adding(), jnp.asarray(1000, dtype), [0.2])
    assert_close(state.residual, 0.2)
    assert train(adding(), jnp.asarray(edited, dtype), [1e-9], state=state)[0] == jnp.asarray(
        edited + 1e-9, dtype
    )


@halves
@roundings
def test_infinite_weights_stay_infinite(dtype, rounding):
    params = jnp.asarray([np.inf, -np.inf], dtype)
    found, state = train(adding(rounding=rounding), params, [jnp.ones(2)] * 2)
    assert_same_bits(found, params)
    assert all(jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(state))


@halves
@roundings
def test_nonfinite_updates_show_in_the_weights(dtype, rounding):
    found, state = train(
        adding(rounding=rounding), jnp.ones(2, dtype), [jnp.array([np.nan, np.inf])]
    )
    np.testing.assert_array_equal(wide(found), [np.nan, np.inf])
    assert all(jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(state))


@pytest.mark.slow
@halves
@roundings
def test_idle_micro_steps_change_no_bit(dtype, rounding):
    tx = ox.mixed_precision(ox.accumulate(ox.sgd(0.3), 3), rounding=rounding)
    params = random_like(jnp.zeros(2000, dtype), 0)
    state, step = tx.init(params), jax.jit(make_step(tx))
    for i in range(9):
        before = params.at[0].set(-0.0)
        params, state = step(before, state, random_like(params, i + 1))
        assert (np.asarray(params).tobytes() == np.asarray(before).tobytes()) == (i % 3 != 2)


@pytest.mark.slow
@halves
@pytest.mark.parametrize(
    ("weight", "update"),
    [
        (1.0, 1e-4),
        (1.0, -1e-4),
        (-3.0, 0.1),
        (0.0, 1e-7),
        (1.0, -0.999),
        (1e-3, 0.7),
        (0.75 + 2**-8, 1.1),
        (0.75 + 2**-8, 1.107),
    ],
)
def test_stochastic_rounding_is_unbiased(dtype, weight, update):
    n = 200_000
    start = jnp.full(n, weight, dtype)
    found = wide(train(adding(rounding="stochastic"), start, [jnp.full(n, update)])[0])
    exact = wide(start[0]) + wide(np.float32(update))
    assert len(np.unique(found)) == 2 and found.min() < exact < found.max()
    assert abs(found.mean() - exact) < 4 * found.std() / np.sqrt(n)


@halves
def test_stochastic_rounding_picks_a_neighbour(dtype):
    start = random_like(jnp.zeros(50_000, dtype), 0)
    update = jnp.asarray(wide(start) * np.random.default_rng(1).uniform(-0.1, 0.1, 50_000))
    found = wide(train(adding(rounding="stochastic"), start, [update])[0])
    exact = wide(start) + wide(update)
    info = jnp.finfo(dtype)
    unit = np.maximum(2 ** np.floor(np.log2(np.abs(exact))), float(info.tiny)) * float(info.eps)
    assert (np.abs(found - exact) < unit).all()


def coin_flips(key):
    """Two leaves by two steps of updates that are half a unit each."""
    tx, params = adding(rounding="stochastic", key=key), [jnp.ones((200, 200), jnp.bfloat16)] * 2
    state, flips = tx.init(params), []
    for _ in range(2):
        updates, state = tx.update([jnp.full((200, 200), 2.0**-8)] * 2, state, params)
        flips += [wide(update) > 0 for update in updates]
    return flips


def test_stochastic_rounding_is_independent_and_reproducible():
    flips = coin_flips(jax.random.key(1))
    np.testing.assert_array_equal(flips, coin_flips(jax.random.PRNGKey(1)))
    shifted = [np.roll(flips[0], 1, axis) for axis in (0, 1)]
    samples = np.reshape([*flips, *shifted, *coin_flips(2), *coin_flips(None)], (14, -1))
    assert np.abs(np.corrcoef(samples) - np.eye(14)).max() < 4 / 200


@roundings
def test_wide_leaves_pay_nothing(rounding):
    params = {"half": jnp.ones(3, jnp.bfloat16), "wide": jnp.ones(3)}
    grads = [random_like(params, seed) for seed in range(3)]
    found, state = train(ox.mixed_precision(optax.adam(0.1), rounding=rounding), params, grads)
    expected, _ = train(optax.adam(0.1), params["wide"], [g["wide"] for g in grads])
    assert_same_bits(found["wide"], expected)
    assert state.residual is None or state.residual["wide"] is None


def test_the_inner_sees_float32():
    seen = []
    spy = optax.stateless(lambda g, p: seen.append((g.dtype, p.dtype)) or g)
    train(ox.mixed_precision(spy), jnp.float16(1), [jnp.float16(1)])
    assert seen == [(jnp.float32, jnp.float32)]


@pytest.mark.parametrize(("param", "grad"), [("float32", "float16"), ("bfloat16", "float32")])
def test_grad_dtype_is_what_gets_checked(param, grad):
    tx, one = ox.mixed_precision(ox.sgd(0.5), grad_dtype=grad), jnp.ones((), param)
    assert_same_bits(train(tx, one, [one.astype(grad)])[0], one / 2)
    with pytest.raises(ox.DtypeError, match=f"{param}, declared {grad}"):
        train(tx, one, [one])


def test_grad_dtype_may_be_a_tree(variant):
    params = {"layer": {"a": jnp.ones(()), "b": jnp.ones(())}, "norm": jnp.ones(())}
    grads = {"layer": optax.tree.cast(params["layer"], jnp.bfloat16), "norm": params["norm"]}
    tx = ox.guard(ox.mixed_precision(ox.sgd(0.5), grad_dtype={"layer": jnp.bfloat16, "norm": None}))
    assert_same_bits(train(tx, params, [grads], variant)[0], optax.tree.scale(0.5, params))
    with pytest.raises(ox.DtypeError, match=r"layer/a +float32, declared bfloat16"):
        train(tx, params, [params], variant)
    with pytest.raises(ox.StructureError, match="`grad_dtype` is not a prefix"):
        tx.init({"other": 1.0})


def test_missing_params():
    tx = ox.mixed_precision(ox.sgd(1.0))
    with pytest.raises(ValueError, match=r"`params` is missing"):
        tx.update(1.0, tx.init(1.0))


@pytest.mark.parametrize("outer", [ox.loss_scaling, lambda tx: ox.accumulate(tx, 2)])
def test_the_wrong_order_is_refused(outer):
    tx = outer(optax.chain(optax.clip(1.0), ox.mixed_precision(ox.sgd(1.0))))
    with pytest.raises(ValueError, match=r"Swap the two: mixed_precision\("):
        tx.init(jnp.ones(1, jnp.float16))
    assert train(tx, jnp.ones(()), [0.0])[0] == 1  # In float32 nothing is lost.
