"""Every sum that ends in a half-precision weight's gradient is in float32. Each of these is 1."""

import inspect

import equinox.internal as eqxi
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental.compute_on import compute_on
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


def in_equinoxs_scan(table, tokens):
    def add(total, _):
        return total + mean(table[0]), None

    return eqxi.scan(add, 0.0, tokens[0], kind="checkpointed")[0] / tokens.shape[1]


def computed_on_the_device(table, tokens):
    # In later releases it is a primitive, and has to be told where its results go.
    new = {"out_memory_spaces": jax.memory.Space.Device}
    settings = new if new.keys() <= inspect.signature(compute_on).parameters.keys() else {}
    return mean(compute_on(compute_type="device", **settings)(jax.jit(lambda w: w[tokens]))(table))


def carried_through_selects(table, tokens):
    def turn(row, token):
        return jnp.where(token == 0, row, 0), mean(row)

    return lax.scan(turn, table[0], tokens[0])[1].mean()


def reshaped_in_a_loop(table, tokens):
    row, total = table[0], 0
    for _ in range(256):
        row = row[None].reshape(1)
        total += mean(row) + mean(-row) / -1
    return total / 512


LOSSES = {
    "Equinox's checkpointed scan": in_equinoxs_scan,
    "compute_on": computed_on_the_device,
    "carried through selects": carried_through_selects,
    "a cumulative sum": lambda w, i: mean(jnp.cumsum(jnp.pad(w[0], (0, i.size - 1)))),
    "reshaped in a loop": pytest.param(reshaped_in_a_loop, marks=pytest.mark.slow),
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
