import pickle

import equinox as eqx
import flax.serialization
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest

import optx_safe as ox
from tests.helpers import (
    TRANSFORMATIONS,
    assert_close,
    assert_same_bits,
    in_turn,
    random_like,
    train,
)

PARAMS = random_like({"half": jnp.ones(16, jnp.bfloat16), "wide": jnp.ones((2, 3))}, 0)
GRADS = [random_like(PARAMS, seed) for seed in range(1, 9)]
SAVED = TRANSFORMATIONS | {
    "stochastic-stack": ox.mixed_precision(
        ox.loss_scaling(ox.accumulate(optax.adam(0.01), 3), init_scale=4.0, growth_interval=3),
        rounding="stochastic",
        key=jax.random.key(3),
    )
}


def with_orbax(tree, like, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "state", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "state", like)


def with_flax(tree, like, _):
    return flax.serialization.from_bytes(like, flax.serialization.to_bytes(tree))


def with_equinox(tree, like, folder):
    eqx.tree_serialise_leaves(folder / "state.eqx", tree)
    return eqx.tree_deserialise_leaves(folder / "state.eqx", like)


def with_pickle(tree, *_):
    return pickle.loads(pickle.dumps(tree))


SAVERS = [with_orbax, with_flax, with_equinox, with_pickle]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "round_trip"), in_turn(SAVED, SAVERS))
def test_resuming_inside_a_window_is_bit_exact(name, round_trip, tmp_path):
    tx = SAVED[name]
    params, state = round_trip(train(tx, PARAMS, GRADS[:4]), (PARAMS, tx.init(PARAMS)), tmp_path)
    ox.check_state(tx, state, params)
    assert_same_bits(train(tx, params, GRADS[4:], state=state), train(tx, PARAMS, GRADS))


@pytest.mark.parametrize("round_trip", SAVERS)
def test_a_long_record_of_dtypes_and_a_frozen_leaf(round_trip, tmp_path):
    params = [jnp.ones(1, dtype) for dtype in ["float32", "bfloat16"] * 30 + ["int32"]]
    state = ox.mixed_precision(ox.sgd(0.1)).init(params)
    assert_same_bits(round_trip(state, state, tmp_path), state)


@pytest.mark.parametrize(
    ("build", "fields"),
    [
        (lambda lib, rate: lib.adadelta(rate), ["count", "e_g", "e_x"]),
        (lambda lib, rate: lib.sgd(rate, 0.9), ["count", "trace"]),
    ],
)
def test_carrying_an_optax_state_over(build, fields):
    params, grads = PARAMS["wide"], [g["wide"] for g in GRADS]
    theirs, ours = (build(lib, optax.linear_schedule(1.0, 0.1, 8)) for lib in (optax, ox))
    halfway, old = train(theirs, params, grads[:4])
    state = ours.init(halfway)._replace(**{name: optax.tree.get(old, name) for name in fields})
    assert_close(train(ours, halfway, grads[4:], state=state)[0], train(theirs, params, grads)[0])


def test_carrying_a_pytorch_state_over():
    """PyTorch's Adadelta after two steps from weights of 1 and 2, and after its third."""
    tx, weights = ox.adadelta(), jnp.array([0.99475259, 1.9991215])
    e_g, e_x = jnp.array([[0.11499999, 0.1225], [1.3347677e-06, 2.5325717e-06]])
    state = tx.init(weights)._replace(count=2, e_g=e_g, e_x=e_x)
    found = train(tx, weights, [jnp.array([0.25, -2.0])], state=state)[0]
    assert_close(found, jnp.array([0.99359953, 2.004384]), rtol=1e-6)
