"""Data-parallel language models on both kinds of mesh, against one device."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import optx_safe as ox
from tests.helpers import assert_close, needs_jax, quick, random_like
from tests.training import plans
from tests.training.steps import (
    DESCENT,
    LIST,
    STACK,
    TX,
    X,
    blocks,
    error,
    gradient_of,
    l2,
    looked_up,
    on_a_mesh,
    ordinary,
    run,
    scanned,
)

pytestmark = needs_jax("0.10.2")


def assert_as_on_one_device(kind, loss, params, batch, **settings):
    expected = run(ordinary(TX, loss, **settings), TX, params, batch, steps=1)
    with on_a_mesh(kind):
        params, batch = jax.device_put((params, batch), (P(), P("data")))
        step = jax.jit(ox.train_step(TX, loss, **settings))
        assert_close(run(step, TX, params, batch, steps=1), expected, rtol=2e-4, atol=1e-5)
        return str(step.trace(params, TX.init(params), batch).jaxpr)


def classifier(w, batch):
    x, labels = batch
    return optax.softmax_cross_entropy_with_integer_labels(x @ w, labels).mean()


@pytest.mark.parametrize("kind", quick(["Explicit", "Auto"], "Explicit"))
def test_cross_entropy_on_logits_that_take_tiles_by_default(kind):
    w, x = random_like((jnp.zeros((16, 32_000)), jnp.zeros((512, 16))), 0, 0.3)
    labels = jnp.asarray(np.random.default_rng(0).integers(0, 32_000, 512))
    assert " scan[" in assert_as_on_one_device(kind, classifier, w, (x, labels))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Explicit", "Auto"])
def test_a_tied_table_and_attention_in_tiles(kind, monkeypatch):
    def loss(params, tokens):
        table, w = params
        x = looked_up(table, tokens[:, :-1])
        x += jax.nn.softmax(jnp.einsum("bqd,bkd->bqk", x @ w, x)) @ x
        return classifier(table.T, (x, tokens[:, 1:]))

    plans.force("in tiles", monkeypatch)
    params = random_like((jnp.zeros((601, 8)), jnp.zeros((8, 8))), 0, 0.3)
    tokens = jnp.asarray(np.random.default_rng(0).integers(0, 601, (8, 38)))
    assert " scan[" in assert_as_on_one_device(kind, loss, params, tokens, count=2, max_norm=0.5)


def test_as_many_rows_as_a_stack_has_layers():
    def loss(stack, x):
        return error(scanned(stack, x)) + l2(stack)

    assert_as_on_one_device("Explicit", loss, STACK[:4], X)


@pytest.mark.parametrize("kind", quick(["default", "in tiles"], "default"))
def test_a_bfloat16_embedding_with_out_sharding(kind, nnx, monkeypatch):
    def loss(params, tokens):
        rows = nnx.merge(graph, params)(tokens, out_sharding=P("data"))
        return rows.astype("float32").sum()

    plans.force(kind, monkeypatch)
    with on_a_mesh("Explicit"):
        zeros = nnx.initializers.zeros
        graph, params = nnx.split(
            nnx.Embed(601, 8, param_dtype=jnp.bfloat16, embedding_init=zeros, rngs=nnx.Rngs(0))
        )
        tokens = jax.device_put(jnp.zeros((8, 125), int), P("data"))
        (found,) = jax.tree.leaves(
            gradient_of(jax.jit(ox.train_step(DESCENT, loss)), params, tokens)
        )
    assert_close(found, np.zeros((601, 8)) + 1000 * np.eye(601, 1))


@pytest.mark.parametrize(
    ("kind", "is_set"), [("Auto", False), pytest.param("Explicit", True, marks=pytest.mark.slow)]
)
def test_a_direct_call_moves_nothing_implicitly(kind, is_set, piece_by_piece):
    def loss(params, x):
        return error(blocks(params, x * np.ones(x.shape[1], "float32")))

    x = jnp.tile(X, (2, 1))
    expected = run(ordinary(TX, loss, max_norm=0.5), TX, LIST, x)[0]
    mesh = jax.make_mesh((4,), ("data",), (getattr(jax.sharding.AxisType, kind),))
    params, state = jax.device_put((LIST, TX.init(LIST)), jax.NamedSharding(mesh, P()))
    x = jax.device_put(x, jax.NamedSharding(mesh, P("data")))
    step = ox.train_step(TX, loss, count=2, max_norm=0.5)
    with jax.set_mesh(mesh if is_set else None), jax.transfer_guard("disallow"):
        for _ in range(2):
            params, state, _ = step(params, state, x)
    assert_close(params, expected, atol=1e-6)
