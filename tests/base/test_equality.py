import copy
import inspect
import itertools
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx_safe as ox

ADAM = optax.adam(0.1)
SCHEDULE = optax.constant_schedule(1.0)


def all_different():
    return [
        ox.adadelta(),
        ox.adadelta(0.5),
        ox.adadelta(SCHEDULE),
        ox.adadelta(jnp.array(0.25)),
        ox.adadelta(jnp.array(0.75)),
        ox.adadelta(weight_decay_mask={"a": True}),
        ox.adadelta(weight_decay_mask={"b": True}),
        ox.scale_by_adadelta(),
        ox.sgd(1.0),
        ox.sgd(1.0, 0.0),
        ox.sgd(1.0, 0.0, accumulator_dtype=jnp.float16),
        ox.sgd(1.0, 0.0, accumulator_dtype=jnp.bfloat16),
        ox.accumulate(ox.sgd(1.0), 2),
        ox.accumulate(ox.sgd(2.0), 2),
        ox.accumulate(ADAM, 2),
        ox.mixed_precision(ADAM, key=jax.random.key(0)),
        ox.mixed_precision(ADAM, key=jax.random.key(1)),
        ox.skip_nonfinite(ADAM),
        ox.loss_scaling(ADAM),
        ox.guard(ADAM),
        ox.guard(ADAM, name="adam"),
        ox.accumulator(shape=[None, 2]),
        ox.accumulator(shape=[2, None]),
    ]


def test_equal_exactly_when_the_arguments_are():
    for (i, a), (j, b) in itertools.product(enumerate(all_different()), enumerate(all_different())):
        assert (a == b, a != b) == (i == j, i != j)
        assert i != j or hash(a) == hash(b)


def test_spelling_does_not_matter():
    assert ox.adadelta() == ox.adadelta(1, rho=0.9)
    assert ox.sgd(1.0, 0.9, False, "float16") == ox.sgd(1.0, 0.9, accumulator_dtype=jnp.float16)


@pytest.mark.parametrize("jit", [lambda f: jax.jit(f, static_argnums=0), eqx.filter_jit])
def test_rebuilding_does_not_trace_again(jit):
    traces = []

    @jit
    def step(tx, x):
        traces.append(tx)
        return tx.update(x, tx.init(x), x)

    for _ in range(3):
        step(ox.mixed_precision(ox.accumulate(ox.adadelta(1.0), 2)), jnp.ones(2))
    assert len(traces) == 1


def test_tracers_compare_by_identity():
    @jax.jit
    def check(a, b):
        assert ox.sgd(a) == ox.sgd(a) != ox.sgd(b)

    check(1.0, 1.0)


def test_repr():
    tx = ox.mixed_precision(ox.accumulate(ox.sgd(0.1, 0.9), 4), grad_dtype=jnp.float16)
    assert repr(tx) == (
        "mixed_precision(accumulate(sgd(learning_rate=0.1, momentum=0.9), every_k=4), "
        "grad_dtype=float16)"
    )
    assert repr(ox.guard(ADAM)) == "guard(chain(...))"
    assert repr(ox.adadelta(SCHEDULE)) == "adadelta(learning_rate=<constant_schedule>)"
    assert repr(ox.accumulator("sum")) == "accumulator(reduction='sum')"


def test_behaves_like_a_pair_of_functions():
    tx = ox.accumulate(ox.adadelta(0.5), 2)
    assert pickle.loads(pickle.dumps(tx)) == copy.deepcopy(tx) == tx
    assert "flush" in inspect.signature(tx.update).parameters
    init, update = tx
    assert update(1.0, init(1.0))[1].mini_step == 1


def test_a_replaced_function_makes_it_someone_elses():
    tx = ox.accumulate(ox.sgd(1.0), 1)
    custom = tx._replace(update=lambda grads, state, params=None, **_: tx.update(grads, state))
    assert custom != tx and "accumulate(" not in repr(custom)
    skipping = ox.skip_nonfinite(custom)
    assert skipping.update(jnp.nan, skipping.init(0.0))[0] == 0


@pytest.mark.parametrize("build", [ox.sgd, ox.adadelta])
def test_an_argument_edited_later_changes_nothing(build):
    mask, params, rate = {"w": True}, {"w": jnp.ones(())}, np.array(1.0)
    tx = build(rate, weight_decay=1.0, weight_decay_mask=mask)
    mask["w"], rate[...] = False, 0
    assert tx == build(np.array(1.0), weight_decay=1.0, weight_decay_mask={"w": True})
    assert tx.update({"w": 0.0}, tx.init(params), params)[0]["w"] < 0
