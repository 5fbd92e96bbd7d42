"""Attention in `train_step`, as users meet it."""

import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx_safe as ox
from optx_safe._attention.rewriting import Rewriter
from optx_safe._ir.contexts import reshard
from tests.attention import spellings
from tests.attention.rewritten import rewritten, stand_in
from tests.attention.spellings import causal, distance, mixed, packed, padded, scores
from tests.helpers import assert_close, collectives, quick, random_like
from tests.training import plans
from tests.training.steps import (
    DESCENT,
    TX,
    assert_ordinary,
    compiled_peak,
    directly,
    error,
    gradient_of,
    on_a_mesh,
    plan_of,
    shape,
)

WIDTH, HEADS = 16, 2
PARAMS = random_like(
    {"layers": {x: jnp.zeros((2, WIDTH, WIDTH)) for x in "qkv"}, "table": jnp.zeros((HEADS, 8))},
    0,
    0.4,
)
CHANGES = {
    "causal": lambda s, _, ids: jnp.where(causal(s.shape[-1]), s, -1e30),
    "packed": lambda s, _, ids: jnp.where(packed(ids), s, -1e30),
    "padded, with a learned bias": lambda s, table, ids: jnp.where(
        padded(ids), s + table[:, jnp.clip(distance(s.shape[-1]), 0, 7)], -1e30
    ),
}


def decoder(change=CHANGES["causal"], softmax=jax.nn.softmax, wrap=directly):
    def loss(params, batch):
        def layer(x, w):
            own = {name: (x @ w[name]).reshape(*x.shape[:2], HEADS, -1) for name in w}
            weights = softmax(change(scores(own), params["table"], batch["ids"]))
            return x + mixed(weights, own).reshape(x.shape), None

        return error(jax.lax.scan(wrap(layer), batch["x"], params["layers"])[0])

    return loss


def batch_of(rows, tokens):
    ids = np.arange(tokens) // (3 + tokens // 5 * np.arange(rows)[:, None] % tokens)
    return {"x": random_like(jnp.zeros((rows, tokens, WIDTH)), 1), "ids": jnp.int32(ids)}


def shapes_of(rows, tokens):
    return {"x": shape(rows, tokens, WIDTH), "ids": shape(rows, tokens, dtype="int32")}


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("causal", jax.jit),
        pytest.param("packed", directly, marks=pytest.mark.slow),
        pytest.param("padded, with a learned bias", jax.jit, marks=pytest.mark.slow),
    ],
)
def test_long_rows_run_in_blocks_by_default(name, call):
    loss, batch = decoder(CHANGES[name]), batch_of(2, 1501 if name != "causal" else 801)
    (found,) = plan_of(TX, loss, PARAMS, batch).attention
    assert found.how.startswith("blocks")
    assert_ordinary(TX, loss, PARAMS, batch, call=call, max_norm=0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "kernel"), [("in tiles", None), ("in groups", None), ("partly held", stand_in)]
)
def test_each_kind_of_plan_takes_it(kind, kernel, monkeypatch, small_blocks):
    plans.force(kind, monkeypatch, tile=2**8)
    loss = decoder(CHANGES["padded, with a learned bias"], wrap=jax.checkpoint)
    assert_ordinary(TX, loss, PARAMS, batch_of(4, 40), count=2, max_norm=0.5, attention=kernel)


@pytest.mark.slow
def test_bfloat16_blocks_follow_the_float32_gradient():
    params, batch = optax.tree.cast(PARAMS, "bfloat16"), batch_of(1, 1024)
    batch["x"] = batch["x"].astype("bfloat16")
    tx = ox.mixed_precision(DESCENT)
    new = ox.full_precision(
        *jax.jit(ox.train_step(tx, decoder()))(params, tx.init(params), batch)[:2]
    )
    wide = optax.tree.cast(params, "float32")
    expected = jax.grad(decoder())(wide, batch | {"x": batch["x"].astype("float32")})
    off = optax.tree.sub(optax.tree.sub(wide, new), expected)
    assert optax.tree.norm(off) < 0.02 * optax.tree.norm(expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_rows_stay_on_their_devices(kind, small_blocks):
    loss, batch = decoder(CHANGES["packed"]), batch_of(4, 40)
    expected = jax.grad(loss)(PARAMS, batch)
    with on_a_mesh(kind):
        params, batch = jax.device_put((PARAMS, batch), (jax.P(), jax.P("data")))
        (found,) = plan_of(DESCENT, loss, params, batch).attention
        step = jax.jit(ox.train_step(DESCENT, loss)).lower(params, DESCENT.init(params), batch)
        step = step.compile()
        assert_close(gradient_of(step, params, batch), expected, atol=1e-5)
    assert found.how.startswith("blocks")
    assert {name for name, *_ in collectives(step)} == {"all-reduce"}


def test_tokens_that_a_mesh_splits_are_left_as_written(small_blocks):
    def loss(w, x):
        keys = reshard(x, jax.P())
        return error(jax.nn.softmax((x @ w) @ keys.T) @ keys)

    with on_a_mesh("Explicit"):
        w, x = jax.device_put((jnp.eye(8), jnp.ones((64, 8))), (jax.P(), jax.P("data")))
        (found,) = plan_of(DESCENT, loss, w, x).attention
    assert found.how == "as written" and "mesh" in found.why


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [None, stand_in])
@pytest.mark.parametrize("where", ["round the step", "in the loss"])
def test_it_runs_inside_shard_map(where, kernel, small_blocks):
    loss, batch = decoder(CHANGES["padded, with a learned bias"]), batch_of(4, 40)
    expected, data = jax.grad(loss)(PARAMS, batch), jax.P("data")
    with on_a_mesh("Explicit"):
        params, batch = jax.device_put((PARAMS, batch), (jax.P(), data))
        if where == "in the loss":
            each = jax.shard_map(lambda *own: loss(*own)[None], out_specs=data)
            step = ox.train_step(DESCENT, lambda *own: each(*own).mean(), attention=kernel)
            (found,) = step.plan(params, DESCENT.init(params), batch).attention
            assert found.how != "as written"
        else:
            step = ox.train_step(DESCENT, loss, axis_name="data", attention=kernel)
            step = jax.shard_map(step, out_specs=jax.P())
        assert_close(gradient_of(jax.jit(step), params, batch), expected, atol=1e-5)


@pytest.mark.parametrize("name", quick(CHANGES, "padded, with a learned bias"))
def test_no_temporary_grows_with_the_square_of_the_tokens(name):
    tokens, step = 16_384, ox.train_step(DESCENT, decoder(CHANGES[name]))
    arguments = PARAMS, DESCENT.init(PARAMS), shapes_of(1, tokens)
    # One mask of booleans would take a byte for each pair.
    assert compiled_peak(step, *arguments) <= step.plan(*arguments).peak_bytes < tokens**2 / 4


def test_a_window_runs_only_the_pairs_that_it_meets():
    def window(s, *_):
        return jnp.where((distance(4096) >= 0) & (distance(4096) < 257), s, -1e30)

    plan = plan_of(TX, decoder(window), PARAMS, shapes_of(1, 4096))
    # Each of 8 blocks of queries meets its own keys, and all but the first meet 256 more.
    assert "2 x 4,096 queries x 4,096 keys: blocks of 512 x 256, 23 of 128 pairs" in str(plan)


@pytest.mark.slow
def test_blocks_that_the_batch_masks_are_not_run():
    """Were the first document to meet the second, even with no weight, it would get its NaN."""

    def loss(w, batch):
        x = batch["x"].reshape(1, -1, HEADS, WIDTH // HEADS)
        own = {"q": w * x, "k": x, "v": jnp.where(batch["ids"][..., None, None], jnp.nan, x)}
        mask = batch["ids"][:, None, :, None] == batch["ids"][:, None, None, :]
        return error(mixed(jax.nn.softmax(jnp.where(mask, scores(own), -1e30)), own)[:, :2048])

    batch = batch_of(1, 4096) | {"ids": jnp.arange(4096)[None] // 2048}
    _, _, info = jax.jit(ox.train_step(DESCENT, loss))(1.0, DESCENT.init(1.0), batch)
    assert_close(info["loss"], loss(1.0, jax.tree.map(lambda x: x[:, :2048], batch)))


@pytest.mark.parametrize(
    ("softmax", "tokens", "reason"),
    [
        (jax.nn.softmax, 512, "too short"),
        (spellings.with_dropout, 2048, "`mul`"),
        (lambda s: spellings.with_a_sink(s, {"heads": jnp.ones(HEADS)}), 2048, "`concatenate`"),
    ],
)
def test_what_is_left_as_written_gets_the_plan_that_it_had(softmax, tokens, reason):
    arguments = TX, decoder(softmax=softmax), PARAMS, shapes_of(2, tokens)
    plan, as_written = plan_of(*arguments), plan_of(*arguments, attention=False)
    (found,) = plan.attention
    assert found.how == "as written" and reason in found.why and not as_written.attention
    assert (plan.peak_bytes, plan.work) == (as_written.peak_bytes, as_written.work)


@pytest.mark.parametrize("kernel", [None, jax.nn.dot_product_attention])
@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_it_needs_no_promotion_that_the_model_does_not(dtype, kernel, x64):
    def loss(w, mask):
        s = jnp.where(mask, (w @ w.mT).astype("float32") * w[:, :1, :1].astype("float32"), -1e9)
        return error(jax.nn.softmax(s).astype(dtype) @ w)

    arguments = shape(2, 4096, 8, dtype=dtype), shape(1, 1, 4096, dtype="bool")
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        gradient = jax.grad(rewritten(loss, rewriter := Rewriter(kernel)))
        assert jax.eval_shape(gradient, *arguments).dtype == dtype
    assert rewriter.summaries[0].how != "as written"


@pytest.mark.slow
def test_like_layers_share_their_programs_in_a_direct_call(monkeypatch):
    def programs(layers):
        def loss(ws, x):
            for w in ws:
                q = jnp.tanh(x @ w)
                x = x + jax.nn.dot_product_attention(q, q, q, is_causal=True)
            return error(x)

        ws, step = [shape(128, 128)] * layers, ox.train_step(DESCENT, loss, skip_nonfinite=False)
        prepared = step._direct.prepared(ws, DESCENT.init(ws), shape(1024, 2, 128), (), {})
        return len({id(call.kind) for call in prepared.calls.calls})

    plans.force("piece by piece", monkeypatch)
    assert programs(4) == programs(8)


def test_microbatched_grad_leaves_it_as_written():
    """Blocks would hold no array with both lengths."""
    gradient = ox.microbatched_grad(decoder(), 2)
    assert "2048,2048]" in str(jax.make_jaxpr(gradient)(PARAMS, shapes_of(2, 2048)))


def test_the_loss_is_traced_once():
    chex.clear_trace_counter()
    loss = chex.assert_max_traces(decoder(), n=1)
    assert plan_of(TX, loss, PARAMS, shapes_of(1, 2048)).attention


@pytest.mark.slow
def test_a_custom_rule_may_close_over_a_value_of_the_loss():
    def loss(params, batch):
        factor = jnp.mean(batch["x"] ** 2)
        scaled = jax.custom_vjp(lambda x: x)
        scaled.defvjp(lambda x: (x, None), lambda _, cotangent: (factor * cotangent,))
        return scaled(decoder()(params, batch))

    (found,) = plan_of(TX, loss, PARAMS, batch_of(1, 8), attention=stand_in).attention
    assert found.how == "as written" and "closes over" in found.why
    assert_ordinary(TX, loss, PARAMS, batch_of(1, 8), attention=stand_in)


def test_a_step_is_pickled_with_its_kernel():
    step = ox.train_step(ox.sgd(0.1), error, attention=jax.nn.dot_product_attention)
    assert pickle.loads(pickle.dumps(step))._settings.attention is jax.nn.dot_product_attention


@pytest.mark.parametrize("attention", [True, "cudnn", 0])
def test_another_setting_is_refused(attention):
    with pytest.raises(TypeError, match=r"`attention` is .*\nPass None"):
        ox.train_step(TX, decoder(), attention=attention)


def test_a_kernel_with_another_result_is_refused():
    with pytest.raises(ox.ShapeError, match=r"`attention` returned \(1, 2, 8, 8\)"):
        plan_of(
            TX, decoder(), PARAMS, shapes_of(1, 8), attention=lambda q, *_, **__: q.swapaxes(1, 2)
        )
