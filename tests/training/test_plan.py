"""What the planner chooses, and whether `plan` tells the truth. Most of these compile nothing."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import optx_safe as ox
from benchmarks.plain_llama import LLAMA_3B, LLAMA_8B, Llama
from examples.llama import Config
from tests.helpers import needs_jax, quick
from tests.training.steps import (
    TX,
    blocks,
    compiled_peak,
    error,
    l2,
    layer,
    plan_of,
    scanned,
    shape,
)

MATRIX = 4 * 256 * 256
LIST, STACK = [shape(256, 256)] * 24, shape(24, 256, 256)


def listed(params, x):
    return error(blocks(params, x))


def stacked(params, x):
    return error(scanned(params, x))


def temporaries(plan):
    return plan.peak_bytes - plan.held_bytes


def test_it_takes_shapes_and_shows_names_as_text():
    def tied(params, x):
        return error(blocks(params["<b>"], x) @ params["<b>"][0])

    plan = plan_of(TX, tied, {"<b>": [shape(2048, 2048)] * 8}, shape(2, 2048))
    assert isinstance(plan, ox.Plan) and len(plan.pieces) == 9
    assert 0 < plan.held_bytes - 16 * 4 * 2048**2 < 20_000
    assert "<b>/0: it is used from piece 1 to piece 9" in str(plan)
    assert "<svg" in plan._repr_html_() and "<b>" not in plan._repr_html_()


def test_it_counts_the_arguments_after_the_batch():
    plan = plan_of(TX, lambda w, x, base: listed([w, *base], x), LIST[0], shape(2, 256), LIST)
    assert plan.held_bytes > 26 * MATRIX


@pytest.mark.parametrize(("loss", "params"), [(listed, LIST), (stacked, STACK)])
def test_short_rows_go_piece_by_piece_and_long_ones_one_micro_batch_at_a_time(loss, params):
    short = plan_of(TX, loss, params, shape(16, 256), count=16)
    assert temporaries(short) < 10 * MATRIX and short.work > 2
    # All checkpoints of all micro-batches would be 24 * 16 * 4 = 1,536 matrices.
    long = plan_of(TX, loss, params, shape(16 * 1024, 256), count=16)
    assert temporaries(long) < 200 * MATRIX and long.work < 1.4


@pytest.mark.parametrize(
    ("loss", "params"), [(listed, [shape(2048, 2048)] * 96), (stacked, shape(96, 2048, 2048))]
)
def test_between_the_two_it_splits_the_depth_into_groups(loss, params):
    plan = plan_of(TX, loss, params, shape(32 * 64, 2048), count=32)
    # The whole gradient is 96 matrices, and so are all checkpoints.
    assert temporaries(plan) < 70 * 4 * 2048**2


def test_a_large_leaf_is_stepped_in_blocks_unless_the_budget_has_room_for_its_temporaries():
    tx, params = ox.quantize_state(optax.adam(0.1)), [shape(2048, 2048)] * 2

    def has_a_loop(memory):
        step = ox.train_step(tx, listed, memory=memory)
        return " scan[" in str(jax.make_jaxpr(step)(params, state, shape(2, 2048)))

    state = jax.eval_shape(tx.init, params)
    leanest = plan_of(tx, listed, params, shape(2, 2048)).peak_bytes
    assert has_a_loop(leanest) and not has_a_loop(10 * leanest)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "rows", "tokens", "rank", "most"),
    [
        (LLAMA_3B, 1, 16_384, 0, 23),
        (LLAMA_8B, 1, 81_920, 0, 80),
        (LLAMA_8B, 16, 4096, 16, 20),
    ],
)
def test_real_models_on_real_batches(config, rows, tokens, rank, most, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    model, batch = Llama(config), shape(rows, tokens + 1, dtype="int32")
    tx = ox.mixed_precision(ox.quantize_state(optax.adamw(1e-3)), residual_dtype="int8")
    arguments = model.loss, model.shapes(), batch
    if rank:
        arguments = model.adapted_loss, model.adapter_shapes(rank), batch, model.shapes()
    plan = plan_of(tx, *arguments, count=rows, max_norm=1.0)
    assert not plan.whole and plan.peak_bytes < most * 1e9


def recurrent(w, x):
    return error(lax.scan(lambda h, row: (layer(h + row, w),) * 2, x[:, 0], x.swapaxes(0, 1))[1])


def gated_layers(params, x):
    def cell(w, h, row):
        keep, add, reset = (jax.nn.sigmoid(row @ w[i] + h @ w[i - 1]) for i in range(3))
        return (keep * h + add * jnp.tanh(reset * h),) * 2

    @jax.checkpoint
    def gated(x, w):
        return lax.scan(functools.partial(cell, w), x[0], x)[1]

    return error(functools.reduce(gated, params, x))


def on_a_graph(params, x):
    edges = np.arange(10 * len(x))
    for w, bias in params:
        messages = jax.nn.relu(x[7 * edges % len(x)] @ w + bias)
        x += jax.ops.segment_sum(messages, edges % len(x), len(x))
    return error(x)


def spectral(params, x):
    for (w, bias), (other, other_bias) in params:
        waves = jnp.fft.rfft2(x @ w + bias, axes=(1, 2))
        x = jax.nn.gelu(jnp.fft.irfft2(waves / 2, axes=(1, 2)) + (x @ other + other_bias))
    return error(x)


def experts(params, x):
    sizes = jnp.bincount(x.argmax(1) % 4, length=4)
    for up, down in params:
        x += lax.ragged_dot(jnp.tanh(lax.ragged_dot(x, up, sizes)), down, sizes)
    return error(x)


def convolved(kernel, x, stride=1):
    return jax.nn.relu(lax.conv_general_dilated(x, kernel, (stride, stride), "SAME"))


def resnet(params, x, wrap=lambda block: block):
    """A block that doubles the channels halves the image."""

    def block(own, x):
        stride = own[0].shape[0] // own[0].shape[1]
        shortcut = x[:, :, ::stride, ::stride].repeat(stride, 1)
        return shortcut + convolved(own[1], convolved(own[0], x, stride))

    for kernels in params:
        x = wrap(block)(kernels, x)
    return error(x)


def pooled_u_net(params, x, wrap=lambda block: block):
    skips, block = [], wrap(lambda own, x: convolved(own[1], convolved(own[0], x)))
    for kernels in params[:2]:
        skips.append(block(kernels, x))
        x = lax.reduce_window(skips[-1], -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
    x = block(params[2], x)
    for kernels in params[3:]:
        x = block(kernels, x.repeat(2, 2).repeat(2, 3) + jnp.tile(skips.pop(), (1, 2, 1, 1)))
    return error(x)


def kernels_for(*channels):
    return [[shape(b, a, 3, 3), shape(b, b, 3, 3)] for a, b in itertools.pairwise(channels)]


def u_net(params, x, wrap=lambda block: block):
    skips, block = [], wrap(lambda own, x: convolved(own[1], convolved(own[0], x)))
    for kernels in params[:3]:
        skips.append(block(kernels, x))
        x = skips[-1][:, :, ::2, ::2]
    for kernels in params[3:]:
        x = block(kernels, x.repeat(2, 2).repeat(2, 3) + skips.pop())
    return error(x)


def twice(params, x, wrap=lambda block: block):
    def model(x):
        return lax.scan(lambda x, w: (wrap(layer)(x, w), None), x, params)[0]

    return error(model(x) - model(-x))


def unrolled(params, x):
    return error(lax.scan(lambda x, w: (layer(x, w), None), x, params, unroll=4)[0])


def attending(params, x):
    def block(x, w):
        q, k, v = ((x @ own).reshape(*x.shape[:2], 4, -1) for own in w)
        return x + jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape), None

    return error(lax.scan(block, x, params)[0])


def llama(params, rows, wrap=None, **options):
    return Llama(SMALL_LLAMA, "float32", is_checkpointed=bool(wrap), **options).loss(params, rows)


SMALL_LLAMA = Config(8192, 128, 512, 4, 4)
MODELS = {
    "attention": (llama, Llama(SMALL_LLAMA, "float32").shapes(), shape(1, 4097, dtype="int32"), 1),
    "a prime length": (attending, [shape(3, 64, 64)] * 3, shape(1, 8191, 64), 1),
    "unrolled": (unrolled, STACK, shape(8, 256), 1),
    "many micro-batches": (stacked, STACK, shape(16 * 512, 256), 16),
    "rnn": (recurrent, shape(128, 128), shape(32, 1024, 128), 1),
    "gated rnns": (gated_layers, [[shape(128, 128)] * 3] * 3, shape(256, 32, 128), 1),
    "experts": (experts, [(shape(4, 64, 256), shape(4, 256, 64))] * 3, shape(2048, 64), 1),
    "resnet": (resnet, kernels_for(64, 64, 64, 128, 128, 256, 256), shape(128, 64, 64, 64), 1),
    "u-net": (u_net, kernels_for(*[32] * 7), shape(8, 32, 64, 64), 2),
    "pooled u-net": (pooled_u_net, kernels_for(3, 32, 64, 128, 64, 32), shape(8, 3, 128, 128), 1),
    "scanned twice": (twice, STACK, shape(128, 256), 1),
    "l2": (lambda p, x: stacked(p, x) + l2(p), STACK, shape(2, 256), 2),
}


@functools.cache
def peaks(name):
    loss, params, batch, count = MODELS[name]
    step = ox.train_step(TX, loss, count=count, max_norm=1.0)
    arguments = params, jax.eval_shape(TX.init, params), batch
    return step.plan(*arguments).peak_bytes, compiled_peak(step, *arguments)


@needs_jax("0.10.2")
@pytest.mark.parametrize("name", quick(MODELS, "rnn", "many micro-batches"))
def test_the_plan_errs_high_on_temporaries(name):
    planned, compiled = peaks(name)
    assert 0.97 * compiled <= planned < 2 * compiled


@needs_jax("0.10.2")
@pytest.mark.parametrize(
    "name",
    quick(["attention", "resnet", "u-net", "pooled u-net", "scanned twice"], "scanned twice"),
)
def test_temporaries_are_at_most_those_of_an_ordinary_step_with_checkpoints(name):
    loss, params, batch, count = MODELS[name]
    tx = optax.chain(optax.clip_by_global_norm(1.0), TX)

    def ordinary(params, state, batch):
        own = functools.partial(loss, wrap=jax.checkpoint)
        grads = (
            jax.grad(own)(params, batch)
            if count == 1
            else ox.microbatched_grad(own, count)(params, batch)[1]
        )
        updates, state = tx.update(grads, state)
        return optax.apply_updates(params, updates), state

    # The plan errs high on convolutions, and "least" keeps residuals in that seeming room.
    most = 1.2 if name == "resnet" else 1.05
    assert peaks(name)[1] <= most * compiled_peak(
        ordinary, params, jax.eval_shape(tx.init, params), batch
    )


@pytest.mark.slow
@needs_jax("0.10.2")
@pytest.mark.parametrize("settings", [{"skip_nonfinite": False}, {"count": 2, "max_norm": 1.0}])
@pytest.mark.parametrize(
    ("model", "params"), [(lambda p, x: blocks(p, x) * blocks(p, -x), LIST[:12]), (scanned, STACK)]
)
def test_temporaries_are_those_of_a_few_layers(model, params, settings):
    step = ox.train_step(TX, lambda p, x: error(model(p, x) + l2(p)), **settings)
    arguments = params, jax.eval_shape(TX.init, params), shape(2, 256)
    assert compiled_peak(step, *arguments) - step.plan(*arguments).held_bytes < 6 * MATRIX
