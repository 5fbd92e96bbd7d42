"""The two ways to call `train_step`, on one device and on several."""

import copy
import dataclasses
import logging
import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import optx_safe as ox
from optx_safe._ir.program import Var
from tests.helpers import assert_close, needs_jax, random_like
from tests.training.steps import (
    LIST,
    STACK,
    TX,
    WIDTH,
    X,
    blocks,
    directly,
    error,
    l2,
    layer,
    ordinary,
    run,
    scanned,
)

EIGHT_BITS = ox.mixed_precision(ox.quantize_state(optax.adamw(0.01)), residual_dtype="int8")


def loss(params, x):
    return error(blocks(params, x))


def noisy(params, x, key):
    for i, w in enumerate(params):
        x = jax.nn.relu(layer(x, w)) * jax.random.bernoulli(
            jax.random.fold_in(key, i), 0.9, x.shape
        )
    return error(x.astype("float32")) + l2(params)


@pytest.mark.slow
def test_a_direct_call_compiles_no_more_for_a_deeper_model(caplog, piece_by_piece):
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


def test_like_pieces_with_other_rules_or_constants_do_not_share_a_program(piece_by_piece):
    def scaling_the_gradient(factor):
        identity = jax.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (x, None), lambda _, g: (factor * g,))
        return identity

    def uneven(params, x):
        for i, w in enumerate(params):
            x = scaling_the_gradient(i + 1.0)(layer(x, w)) * np.full(WIDTH, 1 / (i + 1), "float32")
        return error(x)

    found, expected = (run(f(TX, uneven), TX, LIST * 2, X) for f in (ox.train_step, ordinary))
    assert_close(found, expected, atol=1e-5)


@pytest.mark.parametrize("donate", [False, True])
def test_only_donation_uses_up_the_arguments(donate, either_plan):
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


def test_a_number_is_traced_beside_one_whose_value_is_needed():
    traces = []

    def drawing(params, x, depth, seed):
        traces.append(seed)
        noise = jax.random.normal(jax.random.key(seed))
        return loss(params[:depth], x) + noise, noise

    step, state = ox.train_step(TX, drawing, count=2, has_aux=True), TX.init(LIST)
    first = step(LIST, state, X, 2, 0)[2]["aux"]
    before = len(traces)
    second = step(LIST, state, X, 2, 1)[2]["aux"]
    assert len(traces) == before and len(np.unique([first, second])) == 4


@pytest.mark.slow
def test_keywords_go_to_the_loss(variant):
    step = ox.train_step(TX, lambda p, x, *, gain, train: gain * loss(p, x) if train else 0.0)
    call = variant(lambda *arguments, gain: step(*arguments, gain=gain, train=True))
    assert_close(call(LIST, TX.init(LIST), X, gain=3.0)[2]["loss"], 3 * loss(LIST, X))


def test_a_dataclass_that_is_edited_between_calls_is_read_again():
    config = dataclasses.make_dataclass("Config", ["gain"])(1.0)
    step, state = ox.train_step(TX, lambda w, x, config: config.gain * w * x.sum()), TX.init(1.0)
    first = step(1.0, state, X, config)[2]["loss"]
    config.gain = 2.0
    assert step(1.0, state, X, config)[2]["loss"] == 2 * first


def test_a_python_number_in_an_nnx_param_is_trained(nnx):
    def product(params, x):
        return params["w"] * x.mean()

    params, x, tx = {"w": nnx.Param(2.0)}, jnp.ones(2), optax.sgd(0.5)
    assert jax.tree.leaves(run(ox.train_step(tx, product), tx, params, x, steps=1)[0]) == [1.5]
    assert jax.tree.leaves(ox.microbatched_grad(product, 2)(params, x)[1]) == [1]


def test_a_step_can_be_pickled_and_copied_after_use():
    tx = ox.sgd(0.1)
    step = ox.train_step(tx, loss, max_norm=1.0)
    expected = run(step, tx, LIST, X, steps=1)
    for other in (pickle.loads(pickle.dumps(step)), copy.deepcopy(step)):
        assert_close(run(other, tx, LIST, X, steps=1), expected, rtol=0, atol=0)


def test_a_direct_call_moves_nothing_implicitly():
    step = ox.train_step(TX, lambda p, x: loss(p, x * np.ones(WIDTH, "float32")), count=2)
    state = TX.init(LIST)
    with jax.transfer_guard("disallow"):
        found = step(LIST, state, X)
    assert_close(found, run(ordinary(TX, loss), TX, LIST, X, steps=1), atol=1e-6)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_warning_that_shows_once_does_not_show_again_in_each_step(is_sharded):
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    params = jax.device_put(LIST, jax.NamedSharding(mesh, P())) if is_sharded else LIST
    step = ox.train_step(TX, loss)
    params, state, _ = run(step, TX, params, X)
    with warnings.catch_warnings(record=True, action="default") as shown:
        for _ in range(3):
            warnings.warn("once", stacklevel=1)
            params, state, _ = step(params, state, X)
    assert len(shown) == 1


def test_later_direct_calls_compare_no_leaf_with_the_others(monkeypatch):
    """That would take time quadratic in the leaves."""
    step, params = ox.train_step(TX, lambda p, x: l2(p) * x.sum()), [jnp.ones(2)] * 100
    params, state, _ = run(step, TX, params, X, steps=1)
    comparisons = []
    monkeypatch.setattr(Var, "__eq__", lambda a, b: comparisons.append(a) or a is b, raising=False)
    step(params, state, X)
    assert len(comparisons) <= len(params)


def test_a_direct_call_frees_each_value_after_its_last_use(piece_by_piece):
    @jax.custom_vjp
    def noting(x):
        return x

    def note(_, cotangent):
        jax.debug.callback(lambda _: alive.append(matrices()), cotangent)
        return (cotangent,)

    def matrices():
        return sum(array.shape == (80, 80) for array in jax.live_arrays())

    noting.defvjp(lambda x: (x, None), note)
    alive, tx = [], optax.sgd(0.1)
    params = random_like([jnp.zeros((80, 80))] * 12, 0, 0.1)
    step = ox.train_step(tx, lambda p, x: loss(p[1:], noting(layer(x, p[0]))), donate=True)
    for w in params:  # JAX 0.7 lists an array twice once it has been asked for its buffer.
        w.unsafe_buffer_pointer()
    before = matrices()
    step(params, tx.init(params), jnp.ones((2, 80)))
    jax.effects_barrier()
    assert alive[0] <= before + 3  # When the last gradient is due, the other eleven are gone.


@pytest.mark.parametrize("count", [1, 2])
def test_debug_nans_names_the_operation(count, piece_by_piece):
    step = ox.train_step(TX, lambda p, x: error(jnp.log(blocks(p, x))), count=count)
    with jax.debug_nans(), pytest.raises(FloatingPointError, match="encountered in log"):
        step(LIST, TX.init(LIST), X)


def test_an_inner_jit_keeps_its_sharding_and_its_scope(piece_by_piece):
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    inner = jax.jit(layer, out_shardings=jax.NamedSharding(mesh, P(None, "data")))

    def named(params, x):
        for i, w in enumerate(params):
            with jax.named_scope(f"block_{i}"):
                x = inner(x, w)
        return error(x)

    step = jax.jit(ox.train_step(TX, named))
    text = step.lower(LIST, TX.init(LIST), X).as_text(debug_info=True)
    assert all(f"block_{i}" in text for i in range(3)) and '[{}, {"data"}]' in text


def mixed(params, x):
    first, stack = params
    if jax.sharding.get_abstract_mesh().explicit_axes:
        first, stack = jax.reshard(params, P())
    return error(scanned(stack, layer(x, first)))


@pytest.mark.slow
@needs_jax("0.10.2")
@pytest.mark.parametrize("call", [jax.jit, directly])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_fsdp_shardings_are_kept(kind, call, piece_by_piece):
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
        lambda x: np.asarray(x)[1], each(*xs[:2], xs[2].reshape(2, -1, WIDTH))
    )


@pytest.mark.slow
@pytest.mark.parametrize("how", ["shard_map", "pmap", "vmap"])
def test_replicas_average_clip_and_skip_together(how, either_plan):
    params = LIST[0], STACK
    step = mapped(how, ox.train_step(TX, mixed, count=2, max_norm=0.5, axis_name="i"))
    expected = run(ordinary(TX, mixed, max_norm=0.5), TX, params, X, steps=1)
    assert_close(run(step, TX, params, X, steps=1), expected, atol=1e-6)
    found, _, info = run(step, TX, params, X.at[0, 0].set(np.nan), steps=1)
    assert info["skipped"]
    assert_close(found, params, rtol=0, atol=0)


def on_four(step, weights, **options):
    mesh = jax.make_mesh((4,), ("d",), (AxisType.Auto,))
    specs = {"in_specs": (weights, weights, P("d")), "out_specs": (weights, weights, P())}
    return jax.jit(jax.shard_map(step, mesh=mesh, **specs, **options))


@pytest.mark.slow
@pytest.mark.parametrize("check_vma", [True, False])
def test_a_loss_that_is_already_a_mean_over_the_replicas(check_vma):
    def ratio(params, x, total=lambda value: value):
        return total(jnp.sum(blocks(params, x) ** 2, where=x > 0)) / total(jnp.sum(x > 0))

    def summed(params, x):
        return ratio(params, x, lambda value: jax.lax.psum(value, "d"))

    step = on_four(ox.train_step(TX, summed, axis_name="d"), P(), check_vma=check_vma)
    assert_close(run(step, TX, LIST, X), run(ordinary(TX, ratio), TX, LIST, X), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("check_vma", [True, False])
def test_each_shard_of_a_gathered_weight_takes_its_own_step(check_vma, piece_by_piece):
    def gathering(params, x):
        return loss([jax.lax.all_gather(w, "d", tiled=True) for w in params], x)

    step = ox.train_step(TX, gathering, axis_name="d", max_norm=0.5)
    found = run(on_four(step, P("d"), check_vma=check_vma), TX, LIST, X)
    assert_close(found, run(ordinary(TX, loss, max_norm=0.5), TX, LIST, X), atol=1e-6)


@pytest.mark.slow
def test_replicas_weigh_their_examples():
    def masked(w, x):
        return jnp.mean(jnp.mean(layer(x, w) ** 2, 1), where=x[:, 0] < 5)

    x = X.at[0, 0].set(9)
    step = ox.train_step(TX, masked, count=2, weight=lambda x: jnp.sum(x[:, 0] < 5), axis_name="i")
    found = run(mapped("shard_map", step), TX, LIST[0], x)
    assert_close(found, run(ordinary(TX, masked), TX, LIST[0], x), atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"count": 0}, "`count`"),
        ({"max_norm": -1}, "`max_norm`"),
        ({"donate": (0, 1)}, "`donate`"),
        ({"memory": "80GB"}, "`memory`"),
        ({"skip_nonfinite": 3}, "`skip_nonfinite`"),
    ],
)
def test_bad_settings(settings, text):
    with pytest.raises((TypeError, ValueError), match=f"^train_step: {text} must be"):
        ox.train_step(TX, loss, **settings)


@pytest.mark.parametrize(("width", "is_one"), [(8, True), (72, False)])
def test_a_direct_call_on_small_leaves_is_one_program(width, is_one):
    params = [jnp.eye(width)] * 15
    step = ox.train_step(TX, lambda ws, x: error(blocks(ws, x)))
    prepared = step._direct.prepared(params, TX.init(params), jnp.ones((4, width)), (), {})
    # Another one gives the micro-batches their shares.
    assert (len(prepared.calls.calls) == 2) == is_one
