from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx_safe as ox
from tests.helpers import scalars, train

ZERO = jnp.zeros(())
NORM = optax.snapshot("norm", optax.tree.norm)
ADAM = optax.inject_hyperparams(lambda learning_rate: optax.adam(learning_rate))(
    lambda n: 1 / (n + 1)
)
STACK = ox.mixed_precision(
    ox.loss_scaling(
        ox.accumulate(ox.skip_spikes(ox.quantize_state(optax.chain(NORM, ADAM))), 2), init_scale=4.0
    )
)


def read(state, variant=jax.jit):
    found = variant(ox.metrics)(state)
    assert all(isinstance(value, jax.Array) and value.shape == () for value in found.values())
    return {name: value.item() for name, value in found.items()}


def test_a_whole_stack(variant):
    grads = scalars(4, 4, np.nan, 99, 6, 10, 2)
    calls = {"weight": [1, 1, 1, 1, 1, 1, 3], "local_step": [0, 0, 1, 0, 1, 1, 2]}
    assert read(train(STACK, ZERO, grads, **calls)[1], variant) == {
        "updated": False,
        "steps": 2,
        "loss_scale": 2,
        "skipped": 1,
        "window_fill": 1,
        "window_weight": 3,
        "dropped": 1,
        "learning_rate": 0.5,
        "norm": 4,
    }


@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        (optax.sgd(0.1), {}),
        (optax.adam(0.1), {"steps": 4}),
        (ox.skip_nonfinite(ox.adadelta()), {"steps": 3, "skipped": 1}),
        (optax.apply_if_finite(optax.adam(0.1), 9), {"steps": 3, "skipped": 1}),
        (optax.MultiSteps(optax.sgd(0.1), 2), {"steps": 2, "window_fill": 0}),
        (
            optax.chain(optax.MultiSteps(optax.adam(0.1), 2), optax.scale_by_schedule(lambda _: 1)),
            {"steps": 2, "window_fill": 0},
        ),
        (
            optax.MultiSteps(ox.skip_nonfinite(optax.sgd(0.1)), 1),
            {"steps": 3, "skipped": 1, "window_fill": 0},
        ),
    ],
)
def test_steps_are_those_of_the_innermost_optimizer(tx, expected):
    state = tx.init(ZERO)
    for grad in scalars(1, 1, 1, np.nan):
        state = tx.update(grad, state, ZERO)[1]
    found = read(state)
    del found["updated"]
    assert found == expected


def test_groups_get_a_prefix():
    groups = {
        "fast": ox.sgd(0.1),
        "slow": ox.accumulate(optax.adam(0.1), 2),
        "frozen": optax.set_to_zero(),
    }
    tx, params = ox.skip_nonfinite(optax.partition(groups, list(groups))), [ZERO] * 3
    found = read(train(tx, params, [params] * 3)[1])
    assert {name: value for name, value in found.items() if "window" not in name} == {
        "updated": True,
        "skipped": 0,
        "fast/updated": True,
        "fast/steps": 3,
        "slow/updated": False,
        "slow/steps": 1,
        "slow/dropped": 0,
    }


class Confusing(NamedTuple):
    count: jax.Array
    scale: jax.Array
    hyperparams: dict


@pytest.mark.slow
def test_no_parameters_name_confuses_it():
    named = Confusing(ZERO, ZERO, {"learning_rate": ZERO, "inner_states": {"steps": ZERO}})
    tx = optax.chain(STACK, optax.trace(0.5))
    plain = jax.tree.leaves(named)
    assert read(train(tx, named, [named] * 3)[1]) == read(train(tx, plain, [plain] * 3)[1])


def test_measurements_keep_their_names_and_lose_none():
    tx = optax.chain(
        optax.snapshot("steps", lambda g: {"a": g + 1, "b": g + 2, "array": jnp.ones(2)}),
        optax.snapshot("steps", lambda g: g + 3),
        ox.sgd(1.0),
    )
    assert read(train(tx, ZERO, [ZERO])[1]) == {
        "updated": True,
        "steps": 1,
        "steps/a": 1,
        "steps/b": 2,
        "steps_2": 3,
    }


@pytest.mark.slow
def test_an_nnx_optimizer(nnx):
    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, STACK, wrt=nnx.Param)
    for _ in range(2):
        optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model, nnx.Param)))
    found = read(optimizer.opt_state, lambda f: f)
    assert (found["updated"], found["steps"], found["learning_rate"]) == (True, 1, 1)
