"""The two ways to call `train_step`, on one device and on several, and its plan."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import optx_safe as ox
from tests.helpers import assert_close, needs_jax, random_like
from tests.training.steps import directly, ordinary, run
from tests.training.test_train_step_losses import (
    LIST,
    STACK,
    TX,
    X,
    blocks,
    error,
    l2,
    layer,
    scanned,
)

pytestmark = pytest.mark.usefixtures("broadcasting")
EIGHT_BITS = ox.mixed_precision(ox.quantize_state(optax.adamw(0.01)), residual_dtype="int8")


def loss(params, x):
    return error(blocks(params, x))


def noisy(params, x, key):
    for i, w in enumerate(params):
        x = jax.nn.relu(layer(x, w)) * jax.random.bernoulli(
            jax.random.fold_in(key, i), 0.9, x.shape
        )
    return error(x.astype("float32")) + l2(params)


def test_a_direct_call_compiles_no_more_for_a_deeper_model(caplog):
    def compiled(depth):
        params = random_like([jnp.zeros((64, 64), jnp.bfloat16)] * depth, 0, 0.1)
        inputs = params, EIGHT_BITS.init(params), params[0][:4], jax.random.key(0)
        step = ox.train_step(EIGHT_BITS, noisy, count=2, max_norm=1.0)
        counts = []
        for _ in range(2):
            caplog.clear()
            with jax.log_compiles(), caplog.at_level(logging.WARNING):
                inputs = *step(*inputs)[:2], *inputs[2:]
            counts.append(sum("Finished XLA compilation" in line for line in caplog.messages))
        return counts

    first, again = compiled(4)
    assert again == 0 and 0 < compiled(9)[0] <= first


def test_like_pieces_with_other_rules_or_constants_do_not_share_a_program():
    def scaling_the_gradient(factor):
        identity = jax.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (x, None), lambda _, g: (factor * g,))
        return identity

    def uneven(params, x):
        for i, w in enumerate(params):
            x = scaling_the_gradient(i + 1.0)(layer(x, w)) * np.full(32, 1 / (i + 1), "float32")
        return error(x)

    found, expected = (run(f(TX, uneven), TX, LIST * 2, X) for f in (ox.train_step, ordinary))
    assert_close(found, expected, atol=1e-5)


@pytest.mark.parametrize("donate", [False, True])
def test_only_donation_uses_up_the_arguments(donate):
    params, x = jax.tree.map(jnp.copy, (LIST, X))
    state = TX.init(params)
    found = ox.train_step(TX, loss, donate=donate)(params, state, x)
    assert {leaf.is_deleted() for leaf in jax.tree.leaves((params, state))} == {donate}
    assert_close(found, run(ordinary(TX, loss), TX, LIST, x, steps=1), atol=1e-6)


def test_an_array_that_is_in_use_elsewhere_is_not_donated():
    w = jnp.copy(LIST[0])
    found = run(ox.train_step(TX, loss, donate=True), TX, [w, w], X)
    assert_close(found, run(ordinary(TX, loss), TX, [w, w], X), atol=1e-6)


def test_numbers_are_traced_unless_the_loss_needs_their_values():
    traces = []

    def scaled(params, x, gain, trains):
        traces.append(gain)
        return gain * loss(params, x) if trains else 0.0

    step, state = ox.train_step(TX, scaled), TX.init(LIST)
    losses = [step(LIST, state, X, gain, True)[2]["loss"] for gain in (1.0, 2.0)]
    assert len(traces) == 1 and losses[1] == 2 * losses[0]
    step = ox.train_step(TX, lambda params, x, depth: loss(params[:depth], x))
    for depth in (1, 2):
        assert_close(step(LIST, state, X, depth)[2]["loss"], loss(LIST[:depth], X))


def mixed(params, x):
    first, stack = params
    if jax.sharding.get_abstract_mesh().explicit_axes:
        first, stack = jax.reshard(params, P())
    return error(scanned(stack, layer(x, first)))


@pytest.mark.costly
@needs_jax("0.10.2")
@pytest.mark.parametrize("call", [jax.jit, directly])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_fsdp_shardings_are_kept(kind, call):
    params, x, settings = (LIST[0], STACK), jnp.tile(X, (2, 1)), {"count": 2, "max_norm": 0.5}
    expected = run(ordinary(TX, mixed, **settings), TX, params, x)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (kind,))):
        params, x = jax.device_put((params, x), ((P("data"), P(None, "data")), P("data")))
        step = ox.train_step(TX, mixed, **settings)
        found = run(call(step), TX, params, x)
        assert [path for path, _ in step.plan(params, TX.init(params), x).late] == []
    assert_close(found, expected, atol=1e-6)
    for new, old in zip(jax.tree.leaves(found[:2]), params * 2, strict=True):
        assert new.sharding.is_equivalent_to(old.sharding, old.ndim)


def mapped(how, step):
    """Over two replicas, which each get half of the batch."""
    if how == "shard_map":
        mesh = jax.make_mesh((2,), ("i",), (AxisType.Auto,), devices=jax.devices()[:2])
        return jax.jit(jax.shard_map(step, mesh=mesh, in_specs=(P(), P(), P("i")), out_specs=P()))
    each = getattr(jax, how)(step, axis_name="i", in_axes=(None, None, 0))
    return lambda *xs: jax.tree.map(
        lambda x: np.asarray(x)[1], each(*xs[:2], xs[2].reshape(2, -1, 32))
    )


@pytest.mark.parametrize("how", ["shard_map", "pmap", "vmap"])
def test_replicas_average_clip_and_skip_together(how):
    params = LIST[0], STACK
    step = mapped(how, ox.train_step(TX, mixed, count=2, max_norm=0.5, axis_name="i"))
    expected = run(ordinary(TX, mixed, max_norm=0.5), TX, params, X, steps=1)
    assert_close(run(step, TX, params, X, steps=1), expected, atol=1e-6)
    found, _, info = run(step, TX, params, X.at[0, 0].set(np.nan), steps=1)
    assert info["skipped"]
    assert_close(found, params, rtol=0, atol=0)


def test_replicas_weigh_their_examples():
    def masked(w, x):
        return jnp.mean(jnp.mean(layer(x, w) ** 2, 1), where=x[:, 0] < 5)

    x = X.at[0, 0].set(9)
    step = ox.train_step(TX, masked, count=2, weight=lambda x: jnp.sum(x[:, 0] < 5), axis_name="i")
    found = run(mapped("shard_map", step), TX, LIST[0], x)
    assert_close(found, run(ordinary(TX, masked), TX, LIST[0], x), atol=1e-6)


def temporaries(model, params, **settings):
    step = jax.jit(
        ox.train_step(TX, lambda p, x: error(model(p, x)), **settings), donate_argnums=(0, 1)
    )
    x = jax.ShapeDtypeStruct((2, 256), "float32")
    compiled = step.lower(params, jax.eval_shape(TX.init, params), x).compile()
    return compiled.memory_analysis().temp_size_in_bytes / (4 * 256 * 256)


@needs_jax("0.10.2")
@pytest.mark.parametrize("settings", [{}, {"count": 2, "max_norm": 1.0}])
def test_temporaries_are_those_of_a_few_layers(settings):
    matrix, stack = (jax.ShapeDtypeStruct((*n, 256, 256), "float32") for n in ((), (12,)))
    assert (
        temporaries(lambda p, x: blocks(p, x) * blocks(p, -x) + l2(p), [matrix] * 12, **settings)
        < 6
    )
    assert temporaries(lambda p, x: scanned(p, x) + l2(p), stack, **settings) < 6


def test_the_plan_takes_shapes_and_shows_names_as_text():
    def tied(params, x):
        return error(blocks(params["<b>"], x) @ params["<b>"][0])

    params = {"<b>": [jax.ShapeDtypeStruct((4096, 4096), "float32")] * 8}
    x = jax.ShapeDtypeStruct((2, 4096), "float32")
    plan = ox.train_step(TX, tied).plan(params, jax.eval_shape(TX.init, params), x)
    matrix = 4 * 4096**2
    assert (plan.held_bytes, len(plan.pieces)) == (16 * matrix, 9)
    assert 18 * matrix < plan.peak_bytes < 20 * matrix
    assert "<b>/0: it is used from piece 1 to piece 9" in str(plan)
    assert "<svg" in plan._repr_html_() and "<b>" not in plan._repr_html_()


@pytest.mark.parametrize(
    ("settings", "text"),
    [({"count": 0}, "`count`"), ({"max_norm": -1}, "`max_norm`"), ({"donate": (0, 1)}, "`donate`")],
)
def test_bad_settings(settings, text):
    with pytest.raises(ValueError, match=f"^train_step: {text} must be"):
        ox.train_step(TX, loss, **settings)
