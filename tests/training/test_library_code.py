"""Sizes at which a CPU's compiler hands work to a library, against an uncompiled gradient."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import optx_safe as ox
from tests.helpers import quick, random_like
from tests.training.steps import DESCENT, directly, gradient_of, rms_norm

WS = random_like([jnp.zeros((32, 32))] * 2, 0, 0.2)
X = random_like(jnp.zeros((8192, 32)), 1)


def two_matrices(ws, x, norm=rms_norm):
    return jnp.mean(jnp.sin(norm(x @ ws[0]) @ ws[1]))


def by_the_largest(x):
    return x * lax.rsqrt(jnp.max(x**2, -1, keepdims=True) + 1e-6)


LOSSES = {
    "plain": two_matrices,
    "a maximum": lambda ws, x: two_matrices(ws, x, by_the_largest),
    "checkpoint": jax.checkpoint(two_matrices),
    "cond": lambda ws, x: lax.cond(
        x[0, 0] < 9, jax.checkpoint(two_matrices), lambda *_: 0.0, ws, x
    ),
    "scan": lambda ws, x: lax.map(jax.checkpoint(lambda x: two_matrices(ws, x)), x[None]).sum(),
}


def assert_uncompiled(found, loss):
    # Each operation is its own program there, so nothing is fused.
    expected = jax.grad(two_matrices if loss is not LOSSES["a maximum"] else loss)(WS, X)
    # A weight of 0.2 has last places of 1e-8, and its gradient is read from its step.
    for own, other in zip(found, expected, strict=True):
        assert optax.tree.norm(own - other) < 1e-3 * optax.tree.norm(other)


@pytest.mark.parametrize("name", LOSSES)
def test_a_norm_between_two_matrices(name):
    step = jax.jit(ox.train_step(DESCENT, LOSSES[name]))
    assert_uncompiled(gradient_of(step, WS, X), LOSSES[name])


@pytest.mark.parametrize("call", quick([directly, jax.jit], directly))
def test_under_either_plan(call, either_plan):
    step = call(ox.train_step(DESCENT, two_matrices, max_norm=100.0))
    assert_uncompiled(gradient_of(step, WS, X), two_matrices)


def test_microbatched_grad():
    loss = LOSSES["checkpoint"]
    assert_uncompiled(jax.jit(ox.microbatched_grad(loss, 1))(WS, X)[1], loss)
