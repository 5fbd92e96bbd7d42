import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import optx_safe as ox
from tests.helpers import (
    assert_close,
    assert_same_bits,
    collectives,
    is_scalar,
    needs_jax,
    random_like,
)

RNG = np.random.default_rng(0)
PARAMS = random_like({"b": jnp.zeros(3), "w": jnp.zeros((5, 3))}, 0)
BATCH = {"x": np.float32(RNG.normal(size=(32, 5))), "mask": np.float32(RNG.random(32) < 0.5)}


def tokens(batch):
    return batch["mask"].sum()


def loss(params, batch, gain=1.0):
    hidden = batch["x"] @ params["w"] + (params["b"][None] if "b" in params else 0)
    return gain * jnp.sum(batch["mask"] * jnp.tanh(hidden).sum(1) ** 2) / tokens(batch)


@pytest.mark.parametrize("count", [1, 4, 32])
def test_it_equals_the_whole_batch(count, variant):
    """With 32, half of the micro-batches are padding, whose loss is 0 / 0."""
    found = variant(ox.microbatched_grad(loss, count, weight=tokens))(PARAMS, BATCH, 3.0)
    assert_close(found, jax.value_and_grad(loss)(PARAMS, BATCH, 3.0), atol=1e-6)


def test_padding_alone_gives_zeros():
    found = ox.microbatched_grad(loss, 4, weight=tokens)(PARAMS, BATCH | {"mask": np.zeros(32)})
    assert_close(found, (0, optax.tree.zeros_like(PARAMS)), atol=0)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_is_summed_in_float32(dtype):
    f = ox.microbatched_grad(lambda w, x: jnp.mean(w * x), 1024)
    assert_same_bits(
        f(jnp.ones((), dtype), jnp.ones(1024, dtype)), (jnp.float32(1), jnp.float32(1))
    )


def test_aux_is_stacked():
    f = ox.microbatched_grad(lambda w, x: (jnp.mean(w * x), {"max": x.max()}), 2, has_aux=True)
    (value, aux), grad = f(2.0, jnp.arange(6.0))
    assert_close((value, aux["max"], grad), (5, np.array([4, 5]), 2.5))


def test_loss_scaling_and_frozen_leaves():
    tx = ox.mixed_precision(ox.loss_scaling(ox.sgd(2.0**20)), grad_dtype=jnp.float32)
    params = {
        "w": jnp.float16(0),
        "n": jnp.int32(2),
        "key": jax.random.key(0),
        "f": jnp.sin,
        "none": None,
    }
    state = tx.init(params)

    def scaled(p, x, state):
        return ox.scale_loss(jnp.mean(p["f"](p["w"]).astype("float32") * x) * p["n"], state)

    _, grads = ox.microbatched_grad(scaled, 2)(params, jnp.full(4, 2.0**-28), state)
    assert (grads["n"].dtype, grads["f"]) == (jax.dtypes.float0, None)
    assert ox.apply_updates(params, tx.update(grads, state, params)[0])["w"] == -(2.0**-7)


@pytest.mark.slow
def test_equinox_with_a_key_for_each_example():
    layers = [eqx.nn.MLP(5, 4, 8, 1, key=jax.random.key(0)), eqx.nn.Dropout(0.5)]
    batch = BATCH["x"], jax.random.split(jax.random.key(1), 32)

    def mean(model, batch):
        return jax.vmap(lambda x, key: model(x, key=key))(*batch).mean()

    with jax.numpy_rank_promotion("allow"):
        found = eqx.filter_jit(ox.microbatched_grad(mean, 4))(eqx.nn.Sequential(layers), batch)
        assert_close(found, eqx.filter_value_and_grad(mean)(eqx.nn.Sequential(layers), batch))


def test_nnx(nnx):
    model = nnx.Linear(5, 2, rngs=nnx.Rngs(0))
    graph, params = nnx.split(model)

    def mean(params, x):
        return jnp.mean(nnx.merge(graph, params)(x) ** 2)

    expected = jax.value_and_grad(mean)(params, BATCH["x"])
    assert_close(ox.microbatched_grad(mean, 4)(params, BATCH["x"]), expected)
    whole = ox.microbatched_grad(lambda model, x: jnp.mean(model(x) ** 2), 4)(model, BATCH["x"])
    assert_close(nnx.state(whole[1]), expected[1])


@pytest.mark.parametrize(
    ("f", "batch", "error", "text"),
    [
        (
            ox.microbatched_grad(loss, 4),
            BATCH | {"y": np.ones(31)},
            ox.ShapeError,
            r"one length\n +y +\(31,\)",
        ),
        (
            ox.microbatched_grad(loss, 4),
            BATCH | {"rate": 0.1},
            ox.ShapeError,
            r"(?s)rate +\(\).*further argument",
        ),
        (ox.microbatched_grad(loss, 4), {}, ox.ShapeError, "one length"),
        (
            ox.microbatched_grad(loss, 5),
            BATCH,
            ox.ShapeError,
            r"(?s)5 does not divide a batch of 32.*mask.*pad",
        ),
        (
            ox.microbatched_grad(lambda p, b: b["mask"], 4),
            BATCH,
            ox.ShapeError,
            r"(?s)loss has shape \(8,\).*mean",
        ),
        (ox.microbatched_grad(lambda p, b: (1.0, 2.0), 4), BATCH, TypeError, "has_aux=True"),
        (ox.microbatched_grad(loss, 4, has_aux=True), BATCH, TypeError, "must return a pair"),
        (
            ox.microbatched_grad(loss, 4, weight=lambda b: b["mask"]),
            BATCH,
            ox.ShapeError,
            "weight has shape",
        ),
    ],
)
def test_bad_input(f, batch, error, text):
    with pytest.raises(error, match=text):
        f(PARAMS, batch)


@pytest.mark.parametrize("count", [0, -1, 2.0, True, None])
def test_a_bad_count(count):
    with pytest.raises(ValueError, match="`count` must be an integer of at least 1"):
        ox.microbatched_grad(loss, count)


def test_a_weight_must_be_a_function():
    with pytest.raises(TypeError, match="`weight` must be a function"):
        ox.microbatched_grad(loss, 2, weight=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("names", ["w", "bw"])
def test_a_data_parallel_mesh(kind, names):
    params = {name: PARAMS[name] for name in names}
    f = jax.jit(
        ox.microbatched_grad(
            lambda p, b: (loss(p, b), b["x"].max()), 4, weight=tokens, has_aux=True
        )
    )
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (kind,))):
        arguments = jax.device_put(params, P()), jax.device_put(BATCH, P("data"))
        found, compiled = f(*arguments), f.lower(*arguments).compile()
    value, grads = jax.value_and_grad(loss)(params, BATCH)
    assert_close(found, ((value, BATCH["x"].reshape(8, 4, 5).max((0, 2))), grads), atol=1e-6)
    # No example moves, and each device multiplies 2 of a micro-batch's 8.
    assert {op for op, _, _ in collectives(compiled)} == {"all-reduce"}
    assert "f32[8,3]" not in compiled.as_text()
    in_loop = [result for _, result, once in collectives(compiled) if not once]
    unreduced = kind == AxisType.Explicit and names == "w" and jax.__version_info__ >= (0, 10, 2)
    assert not unreduced or all(map(is_scalar, in_loop))


def test_inside_shard_map():
    def local(params, batch):
        varying = jax.tree.map(lambda x: x + 0 * batch["mask"][0], params)
        value, grads = ox.microbatched_grad(loss, 2, weight=tokens)(varying, batch)
        return jax.lax.psum(optax.tree.scale(tokens(batch), (value, grads)), "data")

    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Auto,))):
        found = jax.jit(jax.shard_map(local, in_specs=(P(), P("data")), out_specs=P()))(
            PARAMS, BATCH
        )
    assert_close(
        found, optax.tree.scale(tokens(BATCH), jax.value_and_grad(loss)(PARAMS, BATCH)), atol=1e-5
    )


def temporaries(count, width, length):
    def deep(params, x):
        for w in params:
            x = jnp.tanh(x @ w)
        return x.mean()

    arguments = (
        [jax.ShapeDtypeStruct((width, width), "float32")] * 8,
        jax.ShapeDtypeStruct((length, width), "float32"),
    )
    compiled = jax.jit(ox.microbatched_grad(deep, count)).lower(*arguments).compile()
    return compiled.memory_analysis().temp_size_in_bytes


@needs_jax("0.10.2")
def test_memory():
    assert temporaries(16, 32, 4096) < temporaries(1, 32, 4096) / 8
    # The sum is the result itself, so at most one micro-batch's gradient is beside it.
    assert temporaries(4, 512, 8) < 1.05 * 8 * 512 * 512 * 4


def variance(params, x):
    return jnp.var(x @ params["w"] + params["b"][None])


@pytest.mark.parametrize("count", [1, 2])
def test_a_mesh_never_changes_a_loss_that_is_no_mean_over_examples(count):
    params, x = (
        {"w": jnp.ones((2, 1)), "b": jnp.zeros(1)},
        np.arange(16, dtype="float32").reshape(8, 2),
    )
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Explicit,))):
        found = jax.jit(ox.microbatched_grad(variance, count))(
            *jax.device_put((params, x), (P(), P("data")))
        )
    # The rows sum to 1, 5, ..., 29, and every other one to 1, 9, 17, 25 or 4 more.
    value = {1: 84, 2: 80}[count]
    assert_close(found, (value, {"w": np.full((2, 1), value), "b": np.zeros(1)}), atol=1e-5)


def test_a_device_that_holds_only_padding():
    batch = BATCH | {"mask": np.float32(np.arange(32) >= 8)}
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Explicit,))):
        found = jax.jit(ox.microbatched_grad(loss, 1))(
            *jax.device_put((PARAMS, batch), (P(), P("data")))
        )
    assert_close(found, jax.value_and_grad(loss)(PARAMS, batch), atol=1e-6)


def test_nnx_dropout_gets_fresh_masks_or_is_refused(nnx):
    model = nnx.Sequential(
        nnx.Linear(1, 64, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(dropout=1))
    )
    batch = jnp.ones((4, 1)), jax.random.split(jax.random.key(0), 4)

    def stale(model, batch):
        return model(batch[0]).mean(), model(batch[0])[0] == 0

    def seeded(model, batch):
        nnx.reseed(model, dropout=batch[1][0])
        return stale(model, batch)

    with jax.numpy_rank_promotion("allow"):
        with pytest.raises(ValueError, match=r"(?s)same random numbers.*rngs/count.*nnx.reseed"):
            ox.microbatched_grad(stale, 4, has_aux=True)(model, batch)
        masks = ox.microbatched_grad(seeded, 4, has_aux=True)(model, batch)[0][1]
        assert len(np.unique(masks, axis=0)) == 4
        model.eval()
        assert not ox.microbatched_grad(stale, 4, has_aux=True)(model, batch)[0][1].any()
