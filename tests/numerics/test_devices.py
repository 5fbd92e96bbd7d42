"""Four CPU devices."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optx_safe as ox
from tests.helpers import (
    TRANSFORMATIONS,
    assert_close,
    assert_same_bits,
    collectives,
    in_turn,
    is_scalar,
    make_step,
    needs_jax,
    random_like,
    train,
)

SKIPPING = ("skip_nonfinite", "skip_spikes", "stack")
mesh_kinds = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
SHARDED = TRANSFORMATIONS | {"around-optax": ox.mixed_precision(ox.accumulate(optax.adam(0.1), 2))}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind"), in_turn(SHARDED, [AxisType.Explicit, AxisType.Auto]), ids=str
)
def test_state_follows_its_parameters_and_nothing_is_gathered(name, kind, variant):
    tx, mesh = SHARDED[name], jax.make_mesh((2, 2), ("x", "y"), (kind,) * 2)
    plain = random_like({"a": jnp.ones((8, 4), jnp.bfloat16), "b": jnp.ones((4, 6))}, 0)
    shardings = {"a": NamedSharding(mesh, P("x", "y")), "b": NamedSharding(mesh, P(None, "y"))}
    grads = [random_like(plain, seed) for seed in range(1, 4)]
    params = jax.device_put(plain, shardings)

    def assert_placed(state):
        def check(leaf, sharding):
            assert leaf.sharding.is_equivalent_to(sharding, leaf.ndim)

        for leaf in jax.tree.leaves(state):
            by_shape = {(8, 4): shardings["a"], (4, 6): shardings["b"]}
            check(leaf, by_shape.get(leaf.shape, NamedSharding(mesh, P())))

    state = variant(tx.init)(params)
    if name != "sgd":  # Its state is one counter, which a jitted `init` leaves uncommitted.
        assert_placed(state)
    step = jax.jit(make_step(tx)).lower(params, state, params).compile()
    for grad in grads:
        params, state = step(params, state, jax.device_put(grad, shardings))
    assert_placed(state)
    assert_close((params, state), train(tx, plain, grads), atol=1e-6)
    # Only the verdict on a step, and the range of a row, may cross devices.
    assert all(op == "all-reduce" and is_scalar(result) for op, result, _ in collectives(step))
    assert not collectives(step) or name in (*SKIPPING, "quantized", "8-bit-stack")


def loss(w, x, mask):
    return jnp.sum(mask * jnp.tanh(x @ w) ** 2) / jnp.maximum(mask.sum(), 1)


RNG = np.random.default_rng(0)
X = RNG.normal(size=(6, 16, 5)).astype(np.float32)
MASKS = (RNG.random((6, 16)) < 0.6).astype(np.float32)
MASKS[0, :4] = 0
W = np.full(5, 0.3, np.float32)


def big_batch_result():
    w, tx = jnp.asarray(W), optax.sgd(0.5, 0.9)
    state = tx.init(w)
    for x, mask in zip(X.reshape(2, -1, 5), MASKS.reshape(2, -1), strict=True):
        w, state = make_step(tx)(w, state, jax.grad(loss)(w, x, mask))
    return w


def data_parallel(tx, state, local_step, **options):
    specs = jax.tree.map(lambda leaf: leaf.sharding.spec, state)
    return jax.jit(
        jax.shard_map(
            local_step,
            in_specs=(P(), specs, P("data"), P("data")),
            out_specs=(P(), specs),
            **options,
        )
    )


@mesh_kinds
@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_communicates_once_a_window(kind, check_vma, variant):
    tx = ox.accumulate(ox.sgd(0.5, 0.9), 3, axis_name="data")

    def local_step(w, state, x, mask):
        grads = jax.grad(loss)(w + 0 * mask[0], x, mask)  # Makes `w` vary, as `pcast` does.
        return make_step(tx)(w, state, grads, weight=mask.sum())

    with jax.set_mesh(jax.make_mesh((4,), ("data",), (kind,))):
        w = jax.device_put(W, P())
        state = variant(tx.init)(w)
        step = data_parallel(tx, state, local_step, check_vma=check_vma)
        for batch in zip(X, MASKS, strict=True):
            batch = jax.device_put(batch, P("data"))
            w, state = step(w, state, *batch)
            # As a checkpoint would: nothing may hide in a replica that claims to be a copy.
            state = jax.tree.map(lambda x: jax.device_put(np.asarray(x), x.sharding), state)
        ox.check_state(tx, state, w)
        found = collectives(step.lower(w, state, *batch).compile())
    assert_close(w, big_batch_result())
    assert [(op, always) for op, _, always in found] == [("all-reduce", False)]


@pytest.mark.slow
@needs_jax("0.10.2")
@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: tx,
        ox.skip_nonfinite,
        lambda tx: ox.mixed_precision(ox.loss_scaling(tx, init_scale=1.0)),
    ],
)
@pytest.mark.parametrize("axis_name", ["data", None])
def test_unreduced_gradients_under_jit(wrap, axis_name):
    tx = wrap(ox.accumulate(ox.sgd(0.5, 0.9), 3, axis_name=axis_name))

    @jax.jit
    def step(w, state, x, mask, count):
        def mean_loss(w):
            return jnp.sum(mask * jnp.tanh(x @ w) ** 2) / count

        grads = jax.grad(mean_loss)(jax.reshard(w, P(reduced={"data"})))
        return make_step(tx)(w, state, grads, weight=count)

    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Explicit,))):
        w = jax.device_put(W, P())
        state = tx.init(w)
        for x, mask in zip(X, MASKS, strict=True):
            batch = (*jax.device_put((x, mask), P("data")), mask.sum())
            w, state = step(w, state, *batch)
        found = collectives(step.lower(w, state, *batch).compile())
    assert_close(w, big_batch_result())
    large = [always for _, result, always in found if not is_scalar(result)]
    assert len(large) == 1 and (axis_name is None or large == [False])


def test_multisteps_communicates_on_every_step():
    tx = optax.MultiSteps(optax.sgd(0.5), 3)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Auto,))):
        step = jax.jit(lambda w, s, x: make_step(tx)(w, s, jax.grad(loss)(w, x, MASKS[0])))
        found = collectives(step.lower(W, tx.init(W), jax.device_put(X[0], P("data"))).compile())
    assert [always for _, _, always in found] == [True]


STACK = ox.mixed_precision(
    ox.loss_scaling(ox.accumulate(ox.sgd(0.01), 2, axis_name="data"), init_scale=2.0),
    rounding="stochastic",
)
ALONE = ox.mixed_precision(
    ox.loss_scaling(ox.accumulate(ox.sgd(0.01), 2), init_scale=2.0), rounding="stochastic"
)
ONES = np.ones(64, jnp.bfloat16)
LOCAL_GRADS = RNG.integers(-4, 5, (5, 4, 64)).astype(jnp.bfloat16)
LOCAL_GRADS[1, 2, 7] = np.nan


@pytest.mark.slow
@pytest.mark.parametrize("how", ["shard_map", "unchecked", "pmap", "vmap"])
def test_replicas_agree_when_one_overflows(how):
    expected, state_alone = train(ALONE, ONES, LOCAL_GRADS.mean(1))
    if how in ("pmap", "vmap"):
        w = np.stack([ONES] * 4)
        state = getattr(jax, how)(STACK.init, axis_name="data")(w)
        step = getattr(jax, how)(make_step(STACK), axis_name="data")
        for grads in LOCAL_GRADS:
            w, state = step(w, state, grads)
        copies, scales = np.asarray(w), np.asarray(state.inner_state.scale)
    else:
        with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Auto,))):
            w, state = ONES, STACK.init(jax.device_put(ONES, P()))
            step = data_parallel(
                STACK,
                state,
                lambda w, s, g, _: make_step(STACK)(w, s, g[0]),
                check_vma=how == "shard_map",
            )
            for grads in LOCAL_GRADS:
                w, state = step(w, state, grads, grads)
        copies = [shard.data for shard in w.addressable_shards]
        scales = [shard.data for shard in state.inner_state.scale.addressable_shards]
    assert_same_bits(list(copies), [expected] * 4)
    assert [float(scale) for scale in scales] == [state_alone.inner_state.scale] * 4 == [1.0] * 4


# Each shard dithers its codes by its own positions; test_quantize_state.py has that case.
@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(TRANSFORMATIONS) - {"quantized", "8-bit-stack"}))
def test_shards_of_one_parameter_inside_shard_map(name):
    tx, plain = TRANSFORMATIONS[name], jnp.linspace(-1, 1, 8)
    grads = [random_like(plain, seed) for seed in range(4)]
    if name in SKIPPING:
        grads[1] = grads[1].at[0].set(jnp.nan)
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (AxisType.Auto,))):
        params = jax.device_put(plain, P("x"))
        specs = jax.tree.map(lambda leaf: leaf.sharding.spec, tx.init(params))

        def sharded(step):
            specs_in = (P("x"), specs, P("x"))
            return jax.jit(jax.shard_map(step, in_specs=specs_in, out_specs=specs_in[:2]))

        found = train(tx, params, grads, sharded)
    assert_close(found, train(tx, plain, grads))


def test_a_stale_replica_keeps_in_step():
    tx = ox.accumulate(ox.sgd(1.0), 1, axis_name="data")
    state = jax.vmap(tx.init, axis_name="data")(jnp.zeros(2))
    step = jax.vmap(lambda g, s, t: tx.update(g, s, local_step=t), axis_name="data")
    for _ in range(2):
        updates, state = step(jnp.array([1.0, 3.0]), state, jnp.array([0, 1]))
    assert (updates.tolist(), state.dropped.tolist()) == ([-3, -3], [[1], [0]])


def test_a_misspelt_axis():
    tx = ox.accumulate(ox.sgd(1.0), 2, axis_name="dta")
    mesh = jax.make_mesh((4,), ("data",))
    with jax.set_mesh(mesh), pytest.raises(ValueError, match=r"is 'dta', but .* are 'data'"):
        tx.init(jnp.ones(2))


@pytest.mark.slow
@pytest.mark.parametrize("between", [optax.chain, ox.guard, lambda tx: tx])
def test_replicas_under_vmap_skip_together_through_any_stage(between):
    tx = ox.skip_nonfinite(between(ox.accumulate(ox.sgd(1.0), 2, axis_name="d")))
    w = jnp.zeros(2)
    state, step = jax.vmap(tx.init, axis_name="d")(w), jax.vmap(make_step(tx), axis_name="d")
    for grads in ([1, 3], [5, np.nan], [2, 6]):
        w, state = step(w, state, jnp.array(grads, jnp.float32))
    assert (w.tolist(), state.total_notfinite.tolist()) == ([-3, -3], [1, 1])


@pytest.mark.parametrize("skip", [ox.skip_nonfinite, ox.loss_scaling])
def test_a_skip_takes_an_axis_name(skip):
    tx, w = skip(ox.sgd(1.0), axis_name="d"), jnp.zeros(2)
    step = jax.vmap(lambda w, g: make_step(tx)(w, tx.init(w), g), axis_name="d")
    w, state = step(w, jnp.array([1, np.nan]))
    assert (w.tolist(), state.total_notfinite.tolist()) == ([0, 0], [1, 1])


def test_one_replicas_padding_is_no_skip():
    tx = ox.loss_scaling(optax.chain(ox.accumulate(ox.sgd(1.0), 1, axis_name="data")), init_scale=1)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Auto,))):
        w = jax.device_put(0.0, P())
        state = tx.init(w)
        step = data_parallel(tx, state, lambda w, s, g, n: make_step(tx)(w, s, g[0], weight=n[0]))
        w, state = step(w, state, np.float32([1, np.nan, 4, 1]), np.float32([1, 0, 1, 1]))
    assert (w, state.scale, state.total_notfinite) == (-2, 1, 0)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "gradients"), in_turn(SHARDED, [P(), P("x")]), ids=str)
def test_sharded_state_for_replicated_weights(name, gradients):
    tx, plain = SHARDED[name], random_like(jnp.ones((8, 2), jnp.bfloat16), 0)
    grads = [random_like(plain, seed) for seed in range(1, 4)]
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (AxisType.Explicit,))):
        start = tx.init(jax.device_put(plain, P("x")))
        params, state = train(
            tx, jax.device_put(plain, P()), jax.device_put(grads, gradients), state=start
        )
        assert params.sharding.is_fully_replicated
        assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, start)
    assert_close((params, state), train(tx, plain, grads), atol=1e-6)


@mesh_kinds
@pytest.mark.parametrize("name", ["adadelta", "compensated"])
def test_large_leaves_on_a_mesh_do_not_communicate(name, kind):
    tx, sharding = SHARDED[name], NamedSharding(jax.make_mesh((4,), ("x",), (kind,)), P("x"))
    params = jax.device_put([jnp.ones((256, 256), jnp.bfloat16)] * 2, sharding)
    assert not collectives(jax.jit(make_step(tx)).lower(params, tx.init(params), params).compile())
