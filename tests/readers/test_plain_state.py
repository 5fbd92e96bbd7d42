import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.contrib
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optx_safe as ox
from tests.helpers import assert_close, assert_same_bits, random_like, train

ADAM = optax.adam(1e-2)
PARAMS = random_like({"b": jnp.zeros(64), "w": jnp.zeros((64, 64))}, 0)
GRADS = [random_like(PARAMS, seed) for seed in range(1, 5)]
LABELS = {"b": "b", "w": "w"}


def every_wrapper(tx):
    inner = ox.accumulate(ox.skip_spikes(ox.quantize_state(tx, bits=16)), 1)
    return ox.guard(ox.mixed_precision(ox.skip_nonfinite(inner)))


STACKS = {
    "alone": lambda wrap: wrap(ADAM),
    "chain": lambda wrap: optax.chain(optax.trace(0.5), wrap(ox.adadelta())),
    "partition": lambda wrap: optax.partition({"b": optax.sgd(0.1, 0.9), "w": wrap(ADAM)}, LABELS),
    "around one": lambda wrap: wrap(optax.partition({"b": optax.set_to_zero(), "w": ADAM}, LABELS)),
    "MultiSteps": lambda wrap: optax.MultiSteps(wrap(ADAM), 3),
}


def near(found, expected, share):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert np.linalg.norm(np.float64(a) - np.float64(b)) <= share * np.linalg.norm(
            np.float64(b)
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", STACKS)
def test_a_float32_run_goes_on_in_codes_and_comes_back(name):
    plain_tx, tx = STACKS[name](lambda tx: tx), STACKS[name](every_wrapper)
    params, plain = train(plain_tx, PARAMS, GRADS[:2])
    state = jax.jit(ox.from_plain_state)(plain, tx.init(params))
    ox.check_state(tx, state, params)
    params, state = train(tx, params, GRADS[2:], state=state)
    back = jax.jit(ox.plain_state)(state)
    ox.check_state(plain_tx, back, params)
    near((params, back), train(plain_tx, PARAMS, GRADS), 2e-3)


def test_through_row_sparse_and_loss_scaling():
    table, tx = jnp.ones((512, 8)), ox.row_sparse(ox.loss_scaling(ox.quantize_state(ADAM)))
    plain = train(ADAM, table, [random_like(table, 1)])[1]
    state = ox.from_plain_state(plain, tx.init(table))
    ox.check_state(tx, state, table)
    near(ox.plain_state(state), plain, 0.08)


def test_codes_whose_rows_share_a_header_get_one_each_under_row_sparse():
    table, dense = jnp.ones((512, 8)), ox.quantize_state(ADAM)
    old, tx = train(dense, table, [random_like(table, 1)])[1], ox.row_sparse(dense)
    state = ox.from_plain_state(old.inner_state, tx.init(table))
    ox.check_state(tx, state, table)
    near(ox.plain_state(state), ox.plain_state(old), 0.08)


def stack(bits):
    inner = ox.accumulate(ox.quantize_state(ADAM, bits=bits), 3)
    return ox.mixed_precision(ox.loss_scaling(inner, init_scale=2.0, growth_interval=2))


@pytest.mark.slow
def test_other_bits_keep_the_window_only_if_the_wrappers_come_along():
    half, grads = optax.tree.cast((PARAMS, GRADS), jnp.bfloat16)
    params, state = train(stack(8), half, grads)
    whole = ox.from_plain_state(state, stack(16).init(params))
    ox.check_state(stack(16), whole, params)
    assert_same_bits(ox.plain_state(whole), ox.plain_state(state))
    assert_same_bits((whole.residual, ox.metrics(whole)), (state.residual, ox.metrics(state)))
    assert_same_bits(ox.from_plain_state(state, stack(8).init(params)), state)
    bare = ox.metrics(ox.from_plain_state(ox.plain_state(state), stack(16).init(params)))
    assert (bare["window_fill"], bare["loss_scale"], bare["steps"]) == (0, 2, 1)


def test_schedule_free_gives_its_weights_for_evaluation():
    inner = optax.contrib.schedule_free_adamw(1e-2)
    params, state = train(ox.mixed_precision(ox.quantize_state(inner, bits=16)), PARAMS, GRADS)
    found = optax.contrib.schedule_free_eval_params(ox.plain_state(state), params)
    expected = optax.contrib.schedule_free_eval_params(*train(inner, PARAMS, GRADS)[::-1])
    assert_close(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("plain", "error", "text"),
    [
        (ADAM.init(PARAMS | {"w": jnp.ones((65, 64))}), ox.ShapeError, r"0/mu/w +\(65, 64\)"),
        (
            ADAM.init(PARAMS | {"w": jnp.ones((64, 64), "bfloat16")}),
            ox.DtypeError,
            r"0/nu/w +bfloat16",
        ),
        (ADAM.init({"w": PARAMS["w"]}), ox.StructureError, r"0/mu/b +missing"),
        (optax.sgd(0.1, 0.9).init(PARAMS), ox.StructureError, r"0/trace/b +unexpected"),
        (ox.guard(ADAM).init(PARAMS), ox.StructureError, r"Pass plain_state\(state\)"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_by_leaf(plain, error, text, variant):
    with pytest.raises(error, match=text):
        variant(ox.from_plain_state)(plain, ox.quantize_state(ADAM).init(PARAMS))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_state_from_the_host_takes_the_sharding_of_like(kind):
    sharding = NamedSharding(jax.make_mesh((2, 2), ("x", "y"), (kind,) * 2), P("x", "y"))
    like = ox.quantize_state(ADAM).init(jax.device_put(PARAMS["w"], sharding))
    plain = jax.device_get(train(ADAM, PARAMS["w"], [GRADS[0]["w"]])[1])
    state = ox.from_plain_state(plain, like)
    for found, expected in zip(jax.tree.leaves(state), jax.tree.leaves(like), strict=True):
        assert found.sharding.is_equivalent_to(expected.sharding, found.ndim)
    near(ox.plain_state(state), plain, 0.08)


def growing(inner):
    return ox.accumulate(inner, lambda steps: steps + 1)


@pytest.mark.parametrize("inner", [ox.sgd(1.0), ADAM])
def test_a_schedule_for_every_k_carries_on(inner):
    tx = growing(inner)
    params, state = train(tx, 0.0, [1.0] * 3)
    state = ox.from_plain_state(ox.plain_state(state), tx.init(params))
    assert train(tx, params, [1.0] * 2, state=state)[0] == params
    assert train(tx, params, [1.0] * 3, state=state)[0] < params


def test_it_is_refused_if_nothing_has_counted_the_steps():
    plain = optax.sgd(1.0).init(0.0)
    with pytest.raises(ValueError, match=r"^from_plain_state: the schedule for `every_k`"):
        ox.from_plain_state(plain, growing(optax.sgd(1.0)).init(0.0))
    assert ox.from_plain_state(plain, ox.accumulate(optax.sgd(1.0), 2).init(0.0)).mini_step == 0
