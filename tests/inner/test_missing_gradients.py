"""`None` as a leaf's gradient in some steps, with results derived by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx_safe as ox
from tests.helpers import assert_close, assert_same_bits, train

ZERO = jnp.zeros(())
PAIR = {"a": ZERO, "b": ZERO}
WINDOWS = {
    "accumulate": lambda tx: ox.accumulate(tx, 2),
    "replicas": lambda tx: ox.accumulate(tx, 2, axis_name="data"),
    "in a skip": lambda tx: ox.skip_nonfinite(ox.accumulate(tx, 2)),
    "in a chain": lambda tx: ox.guard(optax.chain(optax.clip(1e3), ox.accumulate(tx, 2))),
    "nested": lambda tx: ox.accumulate(ox.accumulate(tx, 2), 1),
    "MultiSteps": lambda tx: ox.guard(optax.MultiSteps(tx, 2)),
}


def only_b(*values):
    return [{"a": 1.0, "b": value} for value in values]


@pytest.mark.slow
@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("values", [(4.0, None), (None, 4.0)])
def test_a_window_counts_it_as_zero(window, values):
    assert train(WINDOWS[window](ox.sgd(1.0)), PAIR, only_b(*values))[0] == {"a": -1, "b": -2}


def test_so_does_one_that_is_flushed_or_part_of_a_chain(variant):
    flushed = ox.accumulate(ox.sgd(1.0), 9)
    assert train(flushed, PAIR, only_b(4.0, None), variant, flush=[False, True])[0]["b"] == -2
    every = ox.guard(optax.chain(optax.apply_every(2), optax.sgd(1.0)))
    assert train(every, PAIR, only_b(4.0, None), variant)[0]["b"] == -4


@pytest.mark.slow
@pytest.mark.parametrize("window", WINDOWS)
def test_a_leaf_with_no_gradient_in_a_whole_window_stays_still(window):
    tx, ones = WINDOWS[window](optax.adamw(0.1, weight_decay=0.5)), dict.fromkeys("ab", ZERO + 1)
    before, state = train(tx, ones, only_b(1.0, 1.0))
    after, later = train(tx, before, only_b(None, None), state=state)
    assert after["b"] == before["b"] and after["a"] < before["a"]
    assert_same_bits(*(optax.tree.get(x, "mu")["b"] for x in (later, state)))


@pytest.mark.slow
@pytest.mark.parametrize("values", [(0.0, None), (-0.0, None), (1.0, -1.0, None)])
def test_gradients_that_sum_to_zero_still_bring_decay(values):
    tx = ox.accumulate(ox.sgd(1.0, weight_decay=0.5), len(values))
    assert train(tx, dict.fromkeys("ab", ZERO + 1), only_b(*values))[0]["b"] == 0.5


def test_the_residual_of_a_released_leaf_is_kept():
    tx, ones = ox.mixed_precision(ox.accumulate(ox.sgd(1.0), 2)), [jnp.bfloat16(1)]
    assert ox.full_precision(*train(tx, ones, [[jnp.bfloat16(2.0**-11)], [None]])) == [1 - 2.0**-12]


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrap",
    [lambda tx: tx, ox.quantize_state, lambda tx: ox.quantize_state(ox.accumulate(tx, 1))],
    ids=["wide", "coded", "around a window"],
)
def test_dampening_spares_each_leafs_first_gradient(wrap, variant):
    """As in PyTorch. The traces of `b` are 1 and 0.9 + 0.5, and a zero is a gradient too."""
    ones = jnp.ones((64, 64))
    grads = [
        {"a": 0 * ones, "b": None},
        {"a": ones, "b": ones},
        {"a": None, "b": ones},
    ]
    params = dict.fromkeys("ab", 0 * ones)
    found = train(wrap(ox.sgd(1.0, 0.9, dampening=0.5)), params, grads, variant)[0]
    assert_close(found, {"a": np.array(-0.5), "b": np.array(-2.4)})


@pytest.mark.parametrize("optimizer", [ox.sgd, ox.adadelta])
def test_injected_decay_without_params_is_an_error(optimizer):
    def update(decay):
        tx = optax.inject_hyperparams(optimizer)(0.1, weight_decay=decay)
        return jax.block_until_ready(jax.jit(tx.update)(ZERO + 1, tx.init(ZERO)))[0]

    assert update(0.0) < 0
    with pytest.raises(Exception, match="`params` is missing"):
        update(0.1)
