"""Steps on a mesh that XLA partitions, or whose arguments or losses are unusual."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import optx_safe as ox
from tests.helpers import assert_close, needs_jax, quick, random_like
from tests.spmd.meshes import KINDS, mesh_of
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


def assert_as_on_one_device(kind, loss, params, batch, **settings):
    """On an automatic mesh the step is not told of its shardings."""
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
    w, x = random_like((jnp.zeros((16, 32_000)), jnp.zeros((2048, 16))), 0, 0.3)
    labels = jnp.asarray(np.random.default_rng(0).integers(0, 32_000, 2048))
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


def test_a_tied_table_that_is_split_by_its_rows_in_blocks(monkeypatch):
    """Each block has some rows of each shard, and a label must be found among those."""

    def loss(params, tokens):
        table, w = params
        return classifier(table.T, (jnp.tanh(table[tokens[:, :-1]] @ w), tokens[:, 1:]))

    plans.force("in tiles", monkeypatch, tile=2**9)
    params = random_like((jnp.zeros((640, 8)), jnp.zeros((8, 8))), 0, 0.3)
    tokens = jnp.asarray(np.random.default_rng(0).integers(0, 640, (8, 38)))
    expected = run(ordinary(TX, loss), TX, params, tokens)
    found = run(ox.train_step(TX, loss), TX, *placed(mesh_of(data=4), params, tokens))
    assert_close(found, expected, rtol=2e-4, atol=1e-6)


def test_as_many_rows_as_a_stack_has_layers():
    def loss(stack, x):
        return error(scanned(stack, x)) + l2(stack)

    assert_as_on_one_device("Explicit", loss, STACK[:4], X)


@pytest.mark.parametrize("kind", quick(["default", "in tiles"], "default"))
@needs_jax("0.10.2")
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
@needs_jax("0.10.2")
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


def plain(params, x):
    return error(blocks(params, x))


def placed(mesh, *trees):
    return jax.device_put(trees, jax.NamedSharding(mesh, P("data")))


def test_a_loss_with_a_print_is_left_to_xla_and_prints_once():
    calls = []

    def loss(params, x):
        jax.debug.callback(calls.append, x.sum())
        return plain(params, x)

    params, x = placed(mesh_of(data=4), LIST, X)
    step = ox.train_step(TX, loss)
    found = run(step, TX, params, x, steps=1)
    jax.effects_barrier()
    assert_close(found, run(ordinary(TX, plain), TX, LIST, X, steps=1), atol=1e-6)
    assert len(calls) == 1
    assert "XLA partitions this step" in str(plan := step.plan(*found[:2], x))
    assert "a print" in plan.left_to_xla


def test_a_budget_for_shards_is_refused_with_the_remedy_if_tracing_cannot_see_them():
    params, state, x = placed(mesh := mesh_of(data=4), LIST, TX.init(LIST), X)
    memory = ox.train_step(TX, plain).plan(params, state, x).peak_bytes
    with pytest.raises(ValueError, match=r"(?s)^train_step: `memory`.*Pass `in_shardings`"):
        jax.jit(ox.train_step(TX, plain, memory=memory)).trace(params, state, x)
    for told in (jax.NamedSharding(mesh, P("data")), (P("data"),) * 3):
        step = ox.train_step(TX, plain, memory=memory, in_shardings=told)
        assert "reduce_scatter" in str(jax.jit(step).trace(params, state, x).jaxpr)


@pytest.mark.parametrize(
    ("in_shardings", "error_type", "text"),
    [
        ("data", TypeError, "must be a NamedSharding"),
        ((P(), P()), ValueError, "an entry for `params`, `state` and `batch`"),
        (({"w": P()}, P(), P()), ValueError, r"`in_shardings\[0\]` is no prefix"),
    ],
)
def test_bad_in_shardings(in_shardings, error_type, text):
    with pytest.raises(error_type, match=f"^train_step: .*\n?.*{text}"):
        ox.train_step(TX, plain, in_shardings=in_shardings).plan(LIST, TX.init(LIST), X)


def test_a_direct_call_plans_again_when_the_shardings_change(piece_by_piece):
    mesh, step = mesh_of(data=4), ox.train_step(TX, plain)
    expected = run(ordinary(TX, plain), TX, LIST, X, steps=1)
    for spec in (P("data"), P(None, "data")):
        params = jax.device_put(LIST, jax.NamedSharding(mesh, spec))
        found = run(step, TX, params, *placed(mesh, X), steps=1)
        assert_close(found, expected, atol=1e-6)
        assert found[0][0].sharding.spec == spec


@pytest.mark.parametrize("kind", quick(KINDS, "Auto"))
def test_dropout_aux_padding_and_a_frozen_base_in_its_closure(kind, piece_by_piece):
    """Each device draws its own rows of the numbers that one device would draw."""

    def step_with(base, **settings):
        def loss(params, batch, key):
            x, mask = batch
            x = blocks(params, x * jax.random.bernoulli(key, 0.5, x.shape) * base[0])
            return jnp.sum(mask * jnp.mean(x**2, 1)) / mask.sum(), {"rows": x.max(1)}

        weight = {"count": 2, "weight": lambda batch: batch[1].sum(), "has_aux": True}
        return ox.train_step(TX, loss, **weight, **settings)

    batch = random_like(jnp.zeros((256, 72)), 3), jnp.arange(256.0) % 3 * (jnp.arange(256) < 100)
    key = jax.random.key(0)
    expected = run(step_with(LIST[0]), TX, LIST, batch, key)
    with jax.set_mesh(mesh_of(kind, data=4)):
        base, params, batch = jax.device_put(
            (LIST[0], LIST, batch), (P(None, None), P(), P("data"))
        )
        step = step_with(base)
        found = run(step, TX, params, batch, key)
        assert step.plan(*found[:2], batch, key).left_to_xla is None
    assert_close(found, expected, rtol=2e-4, atol=1e-6)
    assert found[2]["aux"]["rows"].sharding.spec == P(None, "data")


@pytest.mark.parametrize("kind", quick(KINDS, "Auto"))
def test_a_nan_on_one_device_skips_the_step_on_all(kind, piece_by_piece):
    with jax.set_mesh(mesh_of(kind, data=4)):
        params, x = jax.device_put((LIST, X.at[3, 0].set(jnp.nan)), (P(), P("data")))
        new, _, info = run(ox.train_step(TX, plain), TX, params, x)
    assert all(shard.data for shard in info["skipped"].addressable_shards)
    for shard in new[0].addressable_shards:
        np.testing.assert_array_equal(shard.data, LIST[0])


def small(x):
    """A matrix that is the same on all devices."""
    is_explicit = jax.sharding.get_abstract_mesh().explicit_axes
    product = jnp.matmul(x[:, :4].T, x[:, :4], out_sharding=P() if is_explicit else None)
    return product + 9 * jnp.eye(4)


def in_shards(x):
    if jax.sharding.get_abstract_mesh().empty:
        return error(x)
    return jax.shard_map(
        lambda x: jax.lax.pmean(error(x), "data"), in_specs=P("data"), out_specs=P()
    )(x)


ZOO = {
    "a solve": lambda x: jnp.linalg.solve(small(x), jnp.ones(4)).sum(),
    "eigenvalues": lambda x: jnp.linalg.eigvalsh(small(x))[0],
    "an FFT": lambda x: error(jnp.fft.rfft(small(x)).real),
    "a while": lambda x: (
        error(x)
        * jax.lax.while_loop(lambda y: y < 9, lambda y: 2 * y + 1, jax.lax.stop_gradient(error(x)))
    ),
    "a median": lambda x: error(x) * jnp.median(jax.lax.stop_gradient(x), 1).mean(),
    "a cumulative product": lambda x: jnp.cumprod(jnp.tanh(x), 1).mean(),
    "a switch": lambda x: jax.lax.switch(x[:, 0].sum().astype(int) % 2, [error, jnp.mean], x),
    "complex numbers": lambda x: abs(jnp.exp(1j * x).mean()),
    "a normal distribution": lambda x: error(
        x + jax.random.normal(jax.random.key(0, impl="rbg"), x.shape[1:])
    ),
    "a gamma distribution": lambda x: error(x * jax.random.gamma(jax.random.key(0), 2.0)),
    "a composite": lambda x: error(
        jax.lax.composite(jnp.sin, "tests.sine")(jax.lax.stop_gradient(x)) * x
    ),
    "a shard_map": in_shards,
    "two arrays in one device_put": lambda x: error(jnp.multiply(*jax.device_put((x, jnp.sin(x))))),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", quick(ZOO, "a solve", "a shard_map"))
def test_less_common_operations(name, kind):
    def loss(params, x):
        return ZOO[name](blocks(params, x))

    expected = run(ordinary(TX, loss), TX, LIST[:1], X, steps=1)
    with on_a_mesh(kind):
        params, x = jax.device_put((LIST[:1], X), (P(), P("data")))
        found = run(ox.train_step(TX, loss), TX, params, x, steps=1)
    assert_close(found, expected, rtol=2e-4, atol=1e-5)


def test_weakly_typed_weights_keep_their_shardings():
    params, x = placed(mesh_of(data=4), [jnp.full((72, 72), 0.01)], X)
    assert ox.train_step(TX, plain).plan(params, TX.init(params), x).left_to_xla is None


def test_a_stack_that_is_split_by_layers(piece_by_piece):
    def loss(stack, x):
        return error(scanned(stack, x))

    expected = run(ordinary(TX, loss), TX, STACK[:4], X)
    found = run(ox.train_step(TX, loss), TX, *placed(mesh_of(data=4), STACK[:4], X))
    assert_close(found, expected, atol=1e-6)
