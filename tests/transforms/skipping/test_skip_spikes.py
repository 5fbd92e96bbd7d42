import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import optx_safe as ox
from tests.helpers import assert_same_bits, make_step, scalars, train

ZERO = jnp.zeros(())
RNG = np.random.default_rng(0)
STEADY = np.float32(1 + 0.1 * RNG.normal(size=64))


def skipped(norms, **settings):
    """The steps that are skipped, when each gradient is one number."""
    tx = ox.skip_spikes(ox.sgd(1.0), **{"window": 32} | settings)

    def step(state, grad):
        state = tx.update(grad, state)[1]
        return state, ox.has_updated(state)

    return np.flatnonzero(~jax.lax.scan(step, tx.init(ZERO), np.float32(norms))[1]).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("sigmas", [4.0, 6.0])
@pytest.mark.parametrize("unit", [1e-15, 1, 1e30])
def test_the_threshold_is_the_mean_plus_sigmas_deviations(sigmas, unit):
    last = np.float64(STEADY[-32:])
    threshold = last.mean() + sigmas * last.std()
    assert skipped(np.append(STEADY, threshold * 1.001) * unit, sigmas=sigmas) == [64]
    assert skipped(np.append(STEADY, threshold * 0.999) * unit, sigmas=sigmas) == []


def test_it_waits_for_history_except_with_a_nan():
    assert skipped([1, 1, 1, 1e3, np.nan, np.inf, 1]) == [4, 5]


@pytest.mark.parametrize(
    "norms",
    [
        np.full(3000, 0.3),
        np.zeros(300),
        np.linalg.norm(RNG.normal(size=(3000, 50)), axis=1),
        1 + 1e-7 * (np.arange(300) == 200),
    ],
)
def test_it_does_not_fire_on_steady_gradients(norms):
    assert skipped(norms, window=128) == []


def test_a_spike_does_not_hide_the_next():
    assert skipped([*STEADY, 3e38, 1, 5, 1]) == [64, 66]


@pytest.mark.parametrize("rise", [3, 1e6])
def test_training_goes_on_after_a_lasting_rise(rise):
    assert skipped([*STEADY, *(rise * STEADY), 100 * rise]) == [*range(64, 80), 128]


@pytest.mark.slow
@pytest.mark.parametrize(("window", "wait"), [(16, 16), (48, 32), (128, 64)])
def test_the_length_of_the_warm_up(window, wait):
    assert skipped([1] * (wait - 1) + [1e3], window=window) == []
    assert skipped([1] * wait + [1e3], window=window) == [wait]


@pytest.mark.parametrize("period", [3, 200])
def test_sparse_rewards_are_learnt(period):
    assert skipped([0] * 100 + ([1] + [0] * (period - 1)) * 100, window=128) == []


@pytest.mark.parametrize(("share", "factor"), [(0.3, 2), (0.1, 100), (0.33, 1e8)])
def test_a_second_source_is_learnt_and_a_spike_or_burst_above_it_is_not(share, factor):
    rng = np.random.default_rng(0)
    second = (np.arange(3000) >= 1000) & (rng.random(3000) < share)
    norms = np.where(second, factor, 1) * rng.normal(1, 0.02, 3000)
    norms[[2000, *range(2500, 2508)]] = 50 * factor
    found = np.array(skipped(norms, window=128))
    assert found[found > 1200].tolist() == [2000, *range(2500, 2508)] and len(found) < 9 + 12


@pytest.mark.parametrize(("last", "also"), [(5.9, []), (6.1, [70])])
def test_a_rise_recurs_only_at_half_its_size_or_above(last, also):
    assert skipped([*STEADY, *[3, 1] * 3, last]) == [64, 66, 68, *also]


def test_zeros_do_not_push_the_history_out():
    assert skipped([*STEADY, *[0] * 100, 1e3]) == [164]


def test_never_more_than_half_a_window_in_a_row():
    """Random mixtures of zeros, levels and growth."""
    rng, longest = np.random.default_rng(0), 0
    norms = []
    for _ in range(200):
        steps = rng.integers(1, 80)
        level = 10 ** rng.uniform(-6, 6) * rng.choice([1, 1.3, 2]) ** np.arange(steps)
        norms += [
            *level * (rng.random(steps) < rng.choice([0.1, 0.5, 1])) * rng.lognormal(0, 0.1, steps)
        ]
    was_skipped, in_a_row = np.isin(np.arange(len(norms)), skipped(norms)), 0
    assert not was_skipped[np.equal(norms, 0)].any()
    for flag in was_skipped[np.nonzero(norms)]:
        in_a_row = (in_a_row + 1) * flag
        longest = max(longest, in_a_row)
    assert longest == 16


@pytest.mark.slow
def test_another_replicas_padding_does_not_enter_the_norm():
    tx = ox.skip_spikes(ox.accumulate(ox.sgd(1.0), 1, axis_name="d"), window=4)
    step = jax.vmap(lambda g, n: tx.update(g, tx.init(ZERO), weight=n)[1].norms[0], axis_name="d")
    assert step(jnp.array([3.0, 99, 4]), jnp.array([1, 0, 1])).tolist() == [5] * 3


def test_a_norm_beyond_float32_is_a_spike_like_any_other():
    tx, huge = ox.skip_spikes(ox.sgd(1e-38), window=4), jnp.full(100, 3e38)
    _, state = train(tx, jnp.zeros(100), [jnp.ones(100)] * 4 + [huge] * 6)
    assert (state.total_spikes, ox.has_updated(state)) == (2, True)


def test_a_skipped_step_leaves_no_trace(variant):
    tx = ox.mixed_precision(
        ox.skip_spikes(ox.quantize_state(optax.adamw(0.1), min_size=1), window=4)
    )
    params = {"half": jnp.ones(3, jnp.bfloat16), "complex": jnp.ones(2, jnp.complex64)}
    params, state = train(tx, params, [params] * 4)
    found, after = train(
        tx, params, [params | {"complex": params["complex"] * 99j}], variant, state
    )
    assert_same_bits(
        (found, after.residual, after.inner_state.inner_state),
        (params, state.residual, state.inner_state.inner_state),
    )


def test_around_a_window_it_drops_the_micro_batch_and_ignores_padding():
    tx = ox.skip_spikes(ox.accumulate(ox.sgd(1.0), 2), window=4)
    found, state = train(tx, ZERO, scalars(1, 1, 1, 1, 0, 99, 1), weight=[1, 1, 1, 1, 0, 1, 1])
    assert (found, state.total_spikes, state.norms.tolist()) == (-3, 1, [1, 99, 1, 1])


@pytest.mark.slow
@pytest.mark.parametrize("how", ["vmap", "shard_map"])
def test_replicas_agree(how):
    tx = ox.skip_spikes(ox.accumulate(ox.sgd(1.0), 1, axis_name="d"), window=4)
    grads = np.ones((6, 4), np.float32)
    grads[4, 2] = 50
    if how == "vmap":
        state = jax.vmap(tx.init, axis_name="d")(jnp.zeros(4))
        w, state = train(tx, jnp.zeros(4), grads, lambda f: jax.vmap(f, axis_name="d"), state)
    else:
        with jax.set_mesh(jax.make_mesh((4,), ("d",), (AxisType.Auto,))):
            w = jax.device_put(0.0, P())
            specs = P(), jax.tree.map(lambda leaf: leaf.sharding.spec, tx.init(w))
            step = jax.shard_map(
                lambda w, s, g: make_step(tx)(w, s, g[0]),
                in_specs=(*specs, P("d")),
                out_specs=specs,
            )
            w, state = train(tx, w, grads, lambda _: jax.jit(step))
    assert np.all(w == -5) and np.all(state.total_spikes == 1)


@pytest.mark.parametrize("bad", [{"window": 1}, {"window": 2.5}, {"sigmas": 0}, {"sigmas": np.nan}])
def test_bad_settings(bad):
    with pytest.raises(ValueError, match=f"`{next(iter(bad))}`"):
        ox.skip_spikes(ox.sgd(1.0), **bad)


def test_a_state_with_another_window_is_refused():
    with pytest.raises(ox.ShapeError, match=r"norms +\(4,\)"):
        ox.skip_spikes(ox.sgd(1.0)).update(ZERO, ox.skip_spikes(ox.sgd(1.0), window=4).init(ZERO))
