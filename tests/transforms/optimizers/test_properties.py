"""Random settings and gradients against the float64 models."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import optx_safe as ox
from tests import models
from tests.helpers import assert_close, train

quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)
seeds = st.integers(0, 2**31)
decays = st.sampled_from([0.0, 0.01, 0.3])


def eager(function):
    return function


def draw(seed, steps=8, scale=1.0):
    values = np.random.default_rng(seed).normal(size=(steps + 1, 5)).astype(np.float32)
    return values[0], values[1:] * np.float32(scale)


@pytest.mark.slow
@quick
@given(seeds, st.floats(0, 1), st.integers(-10, -2), st.integers(-14, 14), decays)
def test_adadelta(seed, rho, log_eps, log_scale, decay):
    _, grads = draw(seed, scale=10.0**log_scale)
    found, _ = train(ox.adadelta(0.5, rho, 10.0**log_eps, decay), jnp.zeros(5), grads, eager)
    expected = models.adadelta(np.zeros(5), grads, 0.5, rho, 10.0**log_eps, decay)
    assert_close(found, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.slow
@quick
@given(seeds, st.sampled_from([0.0, 0.3, 0.9, 1.0]), st.booleans(), st.floats(0, 1), decays)
def test_sgd(seed, momentum, nesterov, dampening, decay):
    p, grads = draw(seed)
    nesterov = nesterov and momentum > 0
    dampening = 0.0 if nesterov else dampening
    tx = ox.sgd(0.1, momentum, nesterov, dampening=dampening, weight_decay=decay)
    expected = models.sgd(p, grads, 0.1, momentum, nesterov, dampening, decay)
    assert_close(train(tx, p, grads, eager)[0], expected, atol=1e-5)


@pytest.mark.slow
@quick
@given(
    seeds,
    st.integers(1, 5),
    st.lists(st.tuples(st.integers(0, 9), st.booleans()), min_size=1, max_size=12),
    st.sampled_from(["mean", "sum"]),
)
def test_accumulate(seed, k, calls, reduction):
    weights, flushes = zip(*calls, strict=True)
    p, grads = draw(seed, len(calls))
    tx = ox.accumulate(ox.sgd(0.01, 0.9), k, reduction=reduction)
    found, _ = train(tx, p, grads, eager, weight=weights, flush=flushes)
    reduced = models.windows(grads, weights, flushes, k, reduction == "mean")
    assert_close(found, models.sgd(p, reduced, 0.01, 0.9), atol=1e-5)
