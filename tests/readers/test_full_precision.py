"""Integer residuals, and moving true weights out and in."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx_safe as ox
from optx_safe._numerics import compensation
from tests.helpers import assert_close, assert_same_bits, random_like, scan, train

halves = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
integers = pytest.mark.parametrize("residual", [jnp.int8, jnp.int16])
WIDE = random_like(jnp.zeros(20_000), 0)


def adding(**settings):
    return ox.mixed_precision(optax.identity(), grad_dtype=jnp.float32, **settings)


def last_place(x, dtype):
    info = jnp.finfo(dtype)
    return 2 ** np.floor(np.log2(np.maximum(np.abs(np.float64(x)), float(info.tiny)))) * float(
        info.eps
    )


@pytest.mark.slow
@halves
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("residual", "counts"), [(jnp.int8, 0.3), (jnp.int8, 7.7), (jnp.int16, 77.7)]
)
def test_integer_residuals_carry_weights_across_ties(dtype, residual, counts, sign):
    start = jnp.tile(jnp.asarray([1.25, 1.25 + float(jnp.finfo(dtype).eps), -1.5], dtype), 200)
    update = sign * counts * float(jnp.finfo(dtype).eps) * 2.0 ** -jnp.iinfo(residual).bits
    params, state = scan(adding(residual_dtype=residual), start, jnp.full((2000, 600), update))
    moved = np.float64(ox.full_precision(params, state)) - np.float64(start)
    assert state.residual.dtype == residual
    assert_close(moved.reshape(-1, 3).mean(0), np.full(3, 2000 * update), rtol=0.01, atol=0)


@integers
@pytest.mark.parametrize("weight", [1e-8, 65536.0, 1e30])
def test_integer_residuals_have_the_whole_range(residual, weight):
    start = jnp.full(100, weight, jnp.bfloat16)
    params, _ = scan(adding(residual_dtype=residual), start, jnp.full((1000, 100), 1e-4 * weight))
    assert_close((np.float64(params) / np.float64(start)).mean(), 1.1, rtol=0.005)


@pytest.mark.slow
@halves
@integers
def test_a_zero_update_changes_no_bit_and_infinity_stays(dtype, residual):
    tx, wide = adding(residual_dtype=residual), WIDE.at[:2].set(jnp.array([jnp.inf, -0.0]))
    params, state = ox.from_full_precision(wide, tx.init(wide.astype(dtype)))
    found, after = train(tx, params, [jnp.zeros_like(wide).at[0].set(1)] * 3, state=state)
    assert_same_bits((found, after.residual), (params, state.residual))
    assert found[0] == jnp.inf


@pytest.mark.slow
@halves
@pytest.mark.parametrize(
    ("settings", "places"),
    [
        ({}, 0),
        ({"residual_dtype": "int16"}, 2**-17),
        ({"residual_dtype": "int8"}, 2**-8),
        ({"residual_dtype": "bfloat16"}, 2**-8),
        ({"residual_dtype": "float16"}, 2**-9),
        ({"rounding": "stochastic"}, 0.5),
        ({"rounding": "nearest"}, 0.5),
    ],
)
def test_a_round_trip_keeps_the_low_bits(dtype, settings, places, variant):
    tx, wide = ox.mixed_precision(optax.adam(0.1), **settings), jnp.where(abs(WIDE) < 0.01, 1, WIDE)
    params, state = variant(ox.from_full_precision)(wide, tx.init(wide.astype(dtype)))
    ox.check_state(tx, state, params)
    found = variant(ox.full_precision)(params, state)
    assert (params.dtype, found.dtype) == (dtype, jnp.float32)
    assert (
        np.abs(np.float64(found) - np.float64(wide)) <= places * last_place(params, dtype)
    ).all()


@halves
@integers
def test_a_tie_is_kept_exactly_although_counts_reach_only_minus_one_half(dtype, residual):
    wide = jnp.float32(1 + float(jnp.finfo(dtype).eps) / 2)
    state = adding(residual_dtype=residual).init(jnp.ones((), dtype))
    assert ox.full_precision(*ox.from_full_precision(wide, state)) == wide


def test_changing_precision_on_resume():
    grads, inner = random_like(jnp.zeros((20, 100)), 1, 1e-3), optax.sgd(0.1, 0.9)
    halfway, old = scan(inner, WIDE[:100], grads[:10])
    tx = ox.mixed_precision(inner, grad_dtype=jnp.float32, residual_dtype=jnp.int16)
    state = tx.init(halfway.astype(jnp.bfloat16))._replace(inner_state=old)
    params, state = ox.from_full_precision(halfway, state)
    found = ox.full_precision(*train(tx, params, grads[10:], state=state))
    assert_close(found, scan(inner, WIDE[:100], grads)[0], atol=1e-5)


@pytest.mark.parametrize("residual", [jnp.float32, jnp.int8])
def test_pruned_weights_stay_zero(residual):
    tx = adding(residual_dtype=residual)
    params, state = train(tx, WIDE.astype(jnp.bfloat16), [WIDE * 1e-3])
    keep = np.arange(WIDE.size) % 2
    params, state = ox.from_full_precision(ox.full_precision(params, state) * keep, state)
    assert not ox.full_precision(*train(tx, params, [WIDE * 1e-3 * keep], state=state))[::2].any()


X = 1 + 2.0**-12
TREE = {
    "a": jnp.bfloat16(1),
    "b": jnp.float16(1),
    "c": jnp.float32(1),
    "d": jnp.bfloat16(1),
    "n": jnp.int32(3),
}
MIXED, STOCHASTIC = (
    ox.mixed_precision(ox.sgd(0.1), rounding=r) for r in ("compensated", "stochastic")
)


def groups(**transforms):
    labels = {name: name if name in transforms else "rest" for name in TREE}
    return optax.partition(transforms, labels)


@pytest.mark.parametrize(
    ("tx", "exact"),
    [
        (optax.chain(optax.clip(1), ox.skip_nonfinite(MIXED)), "abcd"),
        (groups(a=MIXED, b=STOCHASTIC, rest=ox.sgd(0.1, 0.9)), "ac"),
        (groups(a=STOCHASTIC, d=STOCHASTIC, rest=MIXED), "bc"),
        (ox.guard(groups(a=MIXED, d=STOCHASTIC, rest=optax.set_to_zero())), "ac"),
        (ox.mixed_precision(groups(a=optax.adam(1), rest=ox.sgd(0.1))), "abcd"),
    ],
)
def test_mixed_trees_chains_and_partitions(tx, exact):
    wide = dict.fromkeys("abcd", jnp.float32(X)) | {"n": TREE["n"]}
    params, state = ox.from_full_precision(wide, tx.init(TREE))
    assert_same_bits(params, TREE | {"c": wide["c"]})
    expected = wide | {name: jnp.float32(1) for name in "abcd" if name not in exact}
    assert_same_bits(ox.full_precision(params, state), expected)


def test_a_leaf_that_no_stage_of_ours_saw_comes_back_as_it_is():
    state = groups(a=MIXED, rest=optax.set_to_zero()).init(TREE)
    assert_same_bits(ox.from_full_precision(TREE | {"a": jnp.float32(X)}, state)[0], TREE)


def test_groups_that_cannot_be_told_apart_are_refused():
    state = groups(a=STOCHASTIC, rest=optax.set_to_zero()).init(TREE)
    with pytest.raises(ValueError, match=r"guard\(optax.partition"):
        ox.from_full_precision(ox.full_precision(TREE, state), state)


@pytest.mark.parametrize("function", [ox.full_precision, ox.from_full_precision])
def test_other_weights_are_refused(function):
    state = MIXED.init(TREE)
    with pytest.raises(ox.ShapeError, match=r"a +\(2,\)"):
        function(TREE | {"a": jnp.ones(2, jnp.bfloat16)}, state)
    with pytest.raises(ox.StructureError, match=r"a +missing"):
        function({"b": TREE["b"]}, state)
    with pytest.raises(ox.StructureError, match="6 leaves, but `init` saw 5"):
        function(TREE | {"e": 1.0}, state)


def test_weights_that_were_cast_already_are_refused():
    with pytest.raises(ox.DtypeError, match=r"a +float32, init saw bfloat16"):
        ox.full_precision(TREE | {"a": 1.0}, MIXED.init(TREE))


def test_an_nnx_optimizer(nnx):
    model = nnx.Linear(
        2,
        2,
        use_bias=False,
        param_dtype=jnp.bfloat16,
        kernel_init=nnx.initializers.ones,
        rngs=nnx.Rngs(0),
    )
    optimizer = nnx.Optimizer(model, ox.mixed_precision(ox.sgd(2.0**-12)), wrt=nnx.Param)
    optimizer.update(model, nnx.state(model, nnx.Param))
    found = ox.full_precision(nnx.state(model, nnx.Param), optimizer.opt_state)
    assert (found["kernel"][...] == 1 - 2.0**-12).all()


@halves
def test_a_weight_summed_earlier_in_the_same_jit_counts_as_rounded(dtype):
    state, small = adding().init(jnp.ones(64, dtype)), jnp.full(64, 2.0**-13, dtype)
    assert (jax.jit(lambda w: ox.full_precision(w + small, state))(jnp.ones(64, dtype)) == 1).all()


def test_starting_with_donation_holds_one_model_and_a_leaf(monkeypatch):
    def live_bytes():
        return sum(array.nbytes for array in jax.live_arrays() if array.shape == (67, 64))

    def counting(*arguments):
        alive.append(live_bytes())
        return split(*arguments)

    tx, leaf = ox.mixed_precision(optax.sgd(0.1), residual_dtype="int8"), 67 * 64
    expected = [np.full((67, 64), 1 + i / 1024, "float32") for i in range(8)]
    wide = [*map(jnp.array, expected)]
    state, alive, split = tx.init(optax.tree.cast(wide, "bfloat16")), [], compensation.split
    monkeypatch.setattr(compensation, "split", counting)
    params, state = ox.from_full_precision(wide, state, donate=True)
    # Each leaf goes from 4 + 1 bytes a weight to 2 + 1.
    assert alive == [(40 - 2 * done) * leaf for done in range(8)] and live_bytes() == 24 * leaf
    np.testing.assert_array_equal(ox.full_precision(params, state), expected)


def test_donation_spares_what_comes_back_and_frees_a_shared_array_last():
    tied, kept = jnp.full(4, 1.5), jnp.ones(3)
    tx = ox.mixed_precision(optax.sgd(0.1))
    state = tx.init([tied.astype("bfloat16"), tied.astype("bfloat16"), kept])
    params, _ = ox.from_full_precision([tied, tied, kept], state, donate=True)
    assert tied.is_deleted() and [leaf[0] for leaf in params] == [1.5, 1.5, 1]


def test_exporting_to_another_device_leaves_no_wide_copy_behind():
    tx, params = (
        ox.mixed_precision(optax.sgd(0.1), residual_dtype="int8"),
        [jnp.ones((67, 63), "bfloat16")] * 2,
    )
    found = ox.full_precision(params, tx.init(params), device=jax.devices()[1])
    wide = [x for x in jax.live_arrays() if (x.shape, x.dtype) == ((67, 63), "float32")]
    assert [x.devices() for x in wide] == [{jax.devices()[1]}] * 2 and (found[1] == 1).all()
