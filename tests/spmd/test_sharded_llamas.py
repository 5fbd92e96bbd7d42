"""A Llama on each kind of mesh, against the ordinary step on one device."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import optx_safe as ox
from benchmarks.plain_llama import Llama, Sharded
from examples.llama import Config
from tests.helpers import assert_close, quick, random_like
from tests.spmd.meshes import KINDS, mesh_of, shardings_of
from tests.training import plans
from tests.training.steps import TX, directly, ordinary, run

CONFIG = Config(512, 64, 192, 2, 4, 2, tie_word_embeddings=True)
LAYOUTS = {
    "data parallel": (Sharded(rows="a"), {"a": 4}),
    "FSDP": (Sharded(rows="a", weights="a"), {"a": 4}),
    "tensor parallel": (Sharded(rows="a", weights="a", heads="b"), {"a": 2, "b": 2}),
    "a sharded sequence": (Sharded(rows="a", weights="a", tokens="b"), {"a": 2, "b": 2}),
}


def problem(model, rows=8, tokens=32):
    params = random_like(model.shapes(), 0, 0.1)
    ids = np.random.default_rng(0).integers(0, model.config.vocab_size, (rows, tokens + 1))
    return params, jnp.asarray(ids)


def assert_as_on_one_device(model, layout, kind, call, sizes=(), tx=TX, **settings):
    """Returns the plan."""
    params, ids = problem(model, *sizes)
    expected = run(ordinary(tx, model.loss, **settings), tx, params, ids)
    sharded, axes = LAYOUTS[layout]
    model = model._replace(sharded=sharded)
    with jax.set_mesh(mesh_of(kind, **axes)):
        params, ids = jax.device_put((params, ids), (model.specs(), P("a")))
        arguments = params, tx.init(params), ids
        if call is not directly and kind == "Auto":
            settings["in_shardings"] = shardings_of(arguments)
        step = ox.train_step(tx, model.loss, **settings)
        found = run(call(step), tx, params, ids)
        plan = step.plan(*arguments)
    assert_close(found, expected, rtol=1e-3, atol=1e-5)
    for new, old in zip(*map(jax.tree.leaves, (found[:2], arguments[:2])), strict=True):
        assert new.sharding.is_equivalent_to(old.sharding, old.ndim)
    assert plan.left_to_xla is None
    return plan


@pytest.mark.parametrize("kind", quick(KINDS, "Auto"))
@pytest.mark.parametrize("layout", quick(LAYOUTS, "tensor parallel"))
def test_in_tiles_and_with_its_table_in_blocks(layout, kind, monkeypatch):
    plans.force("in tiles", monkeypatch)
    model = Llama(CONFIG, "float32", attention="by hand")
    assert_as_on_one_device(model, layout, kind, jax.jit, max_norm=0.5)


@pytest.mark.slow
@pytest.mark.parametrize("number", range(12))
def test_each_kind_of_plan_with_micro_batches(number, monkeypatch):
    plans.force(plans.KINDS[number % 7], monkeypatch)
    model = Llama(CONFIG, "float32", is_stacked=number % 3 > 0, is_checkpointed=number % 5 == 1)
    model = model._replace(attention="by hand", is_packed=number % 5 == 2)
    layout, kind = [*LAYOUTS][number % 4], KINDS[number // 4 % 2]
    call = directly if number % 3 < 2 else jax.jit
    assert_as_on_one_device(model, layout, kind, call, count=2, max_norm=0.5)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_default_settings_at_sizes_that_take_tiles_and_blocks(layout):
    """On each device the logits have 16 million elements."""
    model = Llama(Config(16_384, 32, 64, 2, 4, 2), "float32")
    plan = assert_as_on_one_device(model, layout, "Auto", directly, (4, 1024), max_norm=0.5)
    assert plan.peak_bytes < 4 * 1024 * 16_384 * 3 and plan.attention[0].how.startswith("blocks")


@pytest.mark.parametrize("kind", quick(KINDS, "Auto"))
@pytest.mark.parametrize("layout", quick(["tensor parallel", "FSDP"], "tensor parallel"))
def test_a_kernel_gets_each_devices_rows_and_heads(layout, kind):
    seen = []

    def kernel(q, k, v, **settings):
        seen.append((q.shape, k.shape, len(settings["mask"])))
        return jax.nn.dot_product_attention(q, k, v, **settings)

    model = Llama(
        CONFIG._replace(num_hidden_layers=1), "float32", attention="by hand", is_packed=True
    )
    assert_as_on_one_device(model, layout, kind, jax.jit, attention=kernel)
    rows, heads = (2, 4) if layout == "FSDP" else (4, 2)
    assert seen[-1] == ((rows, 32, heads, 16), (rows, 32, heads // 2, 16), rows)


OPTIMIZERS = {
    "8-bit AdamW": ox.mixed_precision(ox.quantize_state(optax.adamw(1e-3)), residual_dtype="int8"),
    "stochastic rounding": ox.mixed_precision(ox.adadelta(), rounding="stochastic"),
    "Adafactor": ox.mixed_precision(optax.adafactor(1e-3, min_dim_size_to_factor=8)),
    "LAMB": ox.mixed_precision(optax.lamb(1e-3)),
    "a skip": ox.mixed_precision(optax.apply_if_finite(optax.adam(1e-3), 3)),
}


@pytest.mark.parametrize("kind", quick(KINDS, "Auto"))
@pytest.mark.parametrize("name", quick(OPTIMIZERS, "8-bit AdamW"))
def test_an_optimizer_steps_shards_as_it_steps_whole_leaves(name, kind, lenient, piece_by_piece):
    """The gradient is the batch, so that both get the very same one."""
    if (name, kind) == ("Adafactor", "Explicit"):
        pytest.skip("Optax cannot trace it there.")
    tx, specs = OPTIMIZERS[name], [P("a", "b"), P(None, ("b", "a"))]
    params, grads = (random_like([jnp.zeros((96, 256), "bfloat16")] * 2, seed) for seed in (0, 1))

    def loss(params, grads):
        return sum(jnp.sum(w * g, dtype="float32") for w, g in zip(params, grads, strict=True))

    expected = run(ordinary(tx, loss), tx, params, grads, steps=3)
    with jax.set_mesh(mesh_of(kind, a=2, b=2)):
        params, grads = jax.device_put((params, grads), (specs, specs))
        step = ox.train_step(tx, loss)
        found = run(step, tx, params, grads, steps=3)
        assert step.plan(*found[:2], grads).left_to_xla is None
    differ = [
        np.mean(np.asarray(a) != np.asarray(b)) for a, b in zip(found[0], expected[0], strict=True)
    ]
    assert max(differ) < 0.01  # A sum over devices may tip a rounding.
    assert_close(found[0], expected[0], rtol=2**-7, atol=1e-5)
