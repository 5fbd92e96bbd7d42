"""Sizes at which a CPU's compiler hands work to a library, against an uncompiled gradient."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import optx_safe as ox
from tests.helpers import random_like
from tests.training.steps import DESCENT, directly, gradient_of, rms_norm

WS = random_like([jnp.zeros((32, 32))] * 2, 0, 0.2)
X = random_like(jnp.zeros((8192, 32)), 1)


def two_matrices(ws, x):
    return jnp.mean(jnp.sin(rms_norm(x @ ws[0]) @ ws[1]))


def one_matrix(w, x):
    return jnp.mean(rms_norm(x @ w) * jnp.sin(x))


def in_a_cond(w, x):
    return lax.cond(x[0, 0] < 9, jax.checkpoint(one_matrix), lambda *_: 0.0, w, x)


def in_a_scan(w, x):
    return lax.map(jax.checkpoint(lambda x: one_matrix(w, x)), jnp.stack([x, x])).mean()


def assert_uncompiled(found, loss, params):
    """Each operation of the reference is its own program, so nothing is fused."""
    expected = jax.grad(loss)(params, X)
    for own, other in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        # A step's gradient is read from weights whose last places are 1e-8. The fault is over 5%.
        assert optax.tree.norm(own - other) < 1e-3 * optax.tree.norm(other)


@pytest.mark.parametrize("call", [directly, jax.jit])
def test_a_norm_between_two_matrices(call, either_plan):
    step = call(ox.train_step(DESCENT, two_matrices))
    assert_uncompiled(gradient_of(step, WS, X), two_matrices, WS)


@pytest.mark.parametrize("loss", [in_a_cond, in_a_scan])
def test_a_norm_inside_control_flow(loss):
    step = jax.jit(ox.train_step(DESCENT, loss))
    assert_uncompiled(gradient_of(step, WS[0], X), one_matrix, WS[0])


@pytest.mark.parametrize("loss", [one_matrix, jax.checkpoint(one_matrix)], ids=["plain", "remat"])
def test_microbatched_grad(loss):
    gradient = jax.jit(lambda *arguments: ox.microbatched_grad(loss, 1)(*arguments)[1])
    assert_uncompiled(gradient(WS[0], X), one_matrix, WS[0])
