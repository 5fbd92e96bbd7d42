"""Losses whose large values once had no tiles, and plans that once were not true."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import optx_safe as ox
from optx_safe._ir.program import all_ops
from optx_safe._ir.tracing import trace
from tests.helpers import assert_close, needs_jax, quick, random_like
from tests.training import plans
from tests.training.steps import (
    DESCENT,
    LIST,
    STACK,
    TX,
    X,
    assert_ordinary,
    compiled_peak,
    error,
    gradient_of,
    layer,
    plan_of,
    shape,
)

cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def logits(params, tokens):
    return params[0][tokens] @ params[1]


def with_an_accuracy(params, tokens):
    z = logits(params, tokens)[:, :-1]
    return cross_entropy(z, tokens[:, 1:]).mean(), jnp.mean(z.argmax(-1) == tokens[:, 1:])


def with_the_top_five(params, tokens):
    """The rows are flattened for the product, and capped before a prompt is dropped."""
    z = logits(params, tokens.ravel()).reshape(*tokens.shape, -1)
    z = (3 * jnp.tanh(z / 3))[:, 5:-1]
    return cross_entropy(z, tokens[:, 6:]).mean(), lax.top_k(z, 5)[0].mean()


def contrastive(params, x):
    scores = jax.nn.log_softmax((x @ params[0]) @ (x @ params[1]).T)
    return -jnp.diag(scores).mean(), ()


def with_a_learned_bias(params, x):
    q, k, v = (x @ w for w in params[:3])
    offsets = jnp.clip(jnp.arange(len(x))[:, None] - jnp.arange(len(x)), -8, 7) + 8
    return error(jax.nn.softmax(q @ k.T + params[3][offsets]) @ v), ()


def language(rows, tokens, words):
    return [shape(words, 32), shape(32, words)], shape(rows, tokens, dtype="int32")


# Each loss, with small shapes and with shapes whose large value has 2**27 elements.
LOSSES = {
    "an accuracy": (with_an_accuracy, language(1, 40, 301), language(1, 4096, 2**15)),
    "the top five": (with_the_top_five, language(2, 40, 301), language(2, 2048, 2**15)),
    "a diagonal": (
        contrastive,
        ([shape(8, 8)] * 2, shape(99, 8)),
        ([shape(32, 32)] * 2, shape(11_586, 32)),
    ),
    "a learned bias": (
        with_a_learned_bias,
        ([*[shape(8, 8)] * 3, shape(16)], shape(99, 8)),
        ([*[shape(32, 32)] * 3, shape(16)], shape(11_586, 32)),
    ),
}


@pytest.mark.parametrize("name", quick(LOSSES, "the top five"))
def test_in_tiles_it_has_the_gradient_and_the_aux_of_jax(name, monkeypatch):
    plans.force("in tiles", monkeypatch, tile=2**10)
    loss, (params, like), _ = LOSSES[name]
    params, rng = (
        random_like(jax.tree.map(jnp.zeros_like, params), 0, 0.3),
        np.random.default_rng(0),
    )
    batch = (
        rng.integers(0, 301, like.shape) if like.dtype == "int32" else rng.normal(size=like.shape)
    )
    batch = jnp.asarray(batch, like.dtype)
    step = jax.jit(ox.train_step(DESCENT, loss, has_aux=True, attention=False))
    grads, aux = jax.jit(jax.grad(loss, has_aux=True))(params, batch)
    assert_close(gradient_of(step, params, batch), grads, rtol=1e-4, atol=1e-6)
    found = step(params, DESCENT.init(params), batch)[2]["aux"]
    assert_close(jax.tree.map(jnp.squeeze, found), aux, rtol=1e-5)


@pytest.mark.parametrize("name", quick(LOSSES, "an accuracy"))
def test_its_temporaries_are_under_half_of_its_large_value(name):
    loss, _, (params, batch) = LOSSES[name]
    step = ox.train_step(TX, loss, has_aux=True, attention=False)
    arguments = params, jax.eval_shape(TX.init, params), batch
    plan = step.plan(*arguments)
    assert not plan.whole and compiled_peak(step, *arguments) <= plan.peak_bytes < 4 * 2**26


@pytest.mark.slow
def test_the_temporaries_of_dropout_on_scores_are_counted():
    def loss(params, x, key):
        weights = jax.nn.softmax((x @ params[0]) @ (x @ params[1]).T)
        return error(weights * jax.random.bernoulli(key, 0.9, weights.shape) @ x)

    params = [shape(64, 64)] * 2
    arguments = params, jax.eval_shape(TX.init, params), shape(8192, 64), jax.random.key(0)
    step = ox.train_step(TX, loss)
    assert compiled_peak(step, *arguments) <= step.plan(*arguments).peak_bytes


def test_the_plan_names_logits_that_are_returned():
    def loss(params, tokens):
        z = logits(params, tokens)
        return cross_entropy(z, tokens).mean(), z

    plan = plan_of(TX, loss, *language(1, 4096, 2**15), has_aux=True)
    assert plan.whole == (("float32[1,4096,32768]", "the loss returns it"),)


def test_the_plan_names_large_feature_maps():
    def loss(kernels, x):
        for kernel in kernels:
            x = jax.nn.relu(lax.conv_general_dilated(x, kernel, (1, 1), "SAME"))
        return error(x)

    plan = plan_of(TX, loss, [shape(64, 64, 3, 3)] * 6, shape(64, 64, 256, 256))
    assert "float32[64,64,256,256]" in dict(plan.whole)


def offloading(is_stacked):
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["input"],
        offload_src="device",
        offload_dst="pinned_host",
    )
    block = jax.checkpoint(lambda x, w: layer(checkpoint_name(x, "input"), w), policy=policy)
    if is_stacked:
        return lambda stack, x: error(lax.scan(lambda *own: (block(*own), None), x, stack)[0])
    return lambda matrices, x: error(functools.reduce(block, matrices, x))


@needs_jax("0.10.2")
@pytest.mark.parametrize("params", [shape(32, 64, 64), [shape(64, 64)] * 32], ids=["stack", "list"])
def test_what_a_checkpoint_offloads_stays_on_the_host_and_is_not_counted(params):
    step, x = ox.train_step(TX, offloading(not isinstance(params, list))), shape(4096, 64)
    arguments = params, jax.eval_shape(TX.init, params), x
    plan = step.plan(*arguments)
    assert plan.peak_bytes - plan.held_bytes < 10 * 4 * x.size
    # XLA makes an array of zeros in the memory that it is then moved to.
    ops = [op for op in all_ops(trace(step, *arguments)[0]) if op.name != "broadcast_in_dim"]
    made = [var for op in ops for var in op.outputs]
    assert any(var.is_on_the_host for var in made)
    assert all(var.is_on_the_host for var in made if var.size > 4 * x.size)


@pytest.mark.slow
@needs_jax("0.10.2")
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("params", [STACK, LIST], ids=["stack", "list"])
def test_with_offloading_it_is_the_ordinary_step(params, count, monkeypatch):
    plans.force("piece by piece", monkeypatch)
    assert_ordinary(TX, offloading(params is STACK), params, X, count=count, max_norm=0.1)
