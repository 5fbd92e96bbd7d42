"""Every sum that ends in a half-precision weight's gradient is in float32. Each of these is 1."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import optx_safe as ox

TOKENS = jnp.zeros((2, 1024), jnp.int32)


def mean(x):
    return x.astype("float32").mean()


def embedded(table, tokens):
    return mean(
        nn.Embed(4, 1, param_dtype=jnp.bfloat16).apply({"params": {"embedding": table}}, tokens)
    )


def in_chunks(table, tokens):
    chunks = tokens.reshape(-1, 1, 1) + jnp.eye(1, 4, dtype=jnp.bfloat16)
    return mean(lax.map(lambda chunk: chunk @ table, chunks.astype(jnp.bfloat16)))


def unrolled(table, tokens):
    row = table[0]
    return sum(mean(row) for _ in range(512)) / 512


def on_a_mesh(table, tokens):
    mesh = jax.make_mesh((4,), ("d",), (AxisType.Auto,))
    look_up = jax.shard_map(lambda w, i: w[i], mesh=mesh, in_specs=(P(), P("d")), out_specs=P("d"))
    return mean(look_up(table, tokens.ravel()))


LOSSES = {
    "nn.Embed": embedded,
    "a head in lax.map": in_chunks,
    "scaled, in a checkpoint": jax.checkpoint(lambda w, i: mean((2 * w)[i]) / 2),
    "in a cond": lambda w, i: lax.cond(i[0, 0] == 0, lambda: mean(w[i]), lambda: 0.0),
    "in a scan": lambda w, i: mean(lax.map(lambda row: w[row], i.T)),
    "a bias": lambda w, i: mean(i[..., None].astype(w.dtype) + w[0]),
    "in a shard_map": on_a_mesh,
    "a Python loop": pytest.param(unrolled, marks=pytest.mark.slow),
}
each_loss = pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
EXPECTED = np.eye(4, 1)


@pytest.mark.slow
@each_loss
@pytest.mark.parametrize("count", [1, 2])
def test_train_step(loss, count):
    tx, table = optax.sgd(1.0), jnp.zeros((4, 1), jnp.bfloat16)
    found, _, _ = jax.jit(ox.train_step(tx, loss, count=count))(table, tx.init(table), TOKENS)
    np.testing.assert_array_equal(-found.astype("float32"), EXPECTED)


@each_loss
def test_microbatched_grad(loss):
    _, grad = jax.jit(ox.microbatched_grad(loss, 2))(jnp.zeros((4, 1), jnp.bfloat16), TOKENS)
    np.testing.assert_allclose(grad, EXPECTED, rtol=1e-6)
