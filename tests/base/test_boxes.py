"""The recommended stack on boxed parameters that are large enough to be narrowed."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax.training.train_state import TrainState
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import optx_safe as ox
from tests.helpers import assert_close, assert_same_bits, needs_jax, random_like, train

pytestmark = pytest.mark.usefixtures("broadcasting")
ADAMW = optax.adamw(1e-2)
STACK = ox.mixed_precision(ox.quantize_state(ADAMW), residual_dtype=jnp.int8)
KERNEL = np.asarray(random_like(jnp.zeros((64, 64), jnp.bfloat16), 0, 0.1))
TARGET = np.float32(random_like(KERNEL, 1))
mesh_kinds = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)


def loss(kernel):
    return jnp.sum((kernel.astype(jnp.float32) - TARGET) ** 2)


def assert_follows_float32(weights, steps):
    w, state = jnp.float32(KERNEL), ADAMW.init(np.float32(KERNEL))
    for _ in range(steps):
        w, state = train(ADAMW, w, [jax.grad(loss)(w)], state=state)
    assert np.linalg.norm(np.asarray(weights) - w) < 0.06 * np.linalg.norm(w - np.float32(KERNEL))


def codes_in(state):
    leaves = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, ox.Codes))
    return [jax.tree.leaves(leaf.codes)[0] for leaf in leaves if isinstance(leaf, ox.Codes)]


def mesh(kind):
    return jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), (kind,) * 2))


def nnx_pair(nnx, tx=STACK, names=("a", "b")):
    def init(*_):
        return jnp.asarray(KERNEL)

    init = nnx.with_partitioning(init, names) if names else init
    model = nnx.Linear(64, 64, use_bias=False, kernel_init=init, rngs=nnx.Rngs(0))
    return model, nnx.Optimizer(model, tx, wrt=nnx.Param)


def nnx_steps(nnx, model, optimizer, steps, jit=True):
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: loss(model.kernel[...]))(model))

    step = nnx.jit(step) if jit else step
    for _ in range(steps):
        step(model, optimizer)
    return ox.full_precision(nnx.state(model, nnx.Param), optimizer.opt_state)["kernel"][...]


@pytest.mark.slow
@pytest.mark.parametrize("jit", [False, True])
def test_nnx_optimizer(nnx, jit):
    model, optimizer = nnx_pair(nnx, names=None)
    assert_follows_float32(nnx_steps(nnx, model, optimizer, 3, jit), 3)
    assert len(codes_in(optimizer.opt_state)) == 2


@pytest.mark.slow
@needs_jax("0.10.2")
@mesh_kinds
@pytest.mark.parametrize("jit", [False, True])
def test_sharded_nnx_resumes_into_its_abstract_self(nnx, kind, jit, tmp_path):
    with mesh(kind), ocp.StandardCheckpointer() as checkpointer:
        pair = nnx_pair(nnx)
        nnx_steps(nnx, *pair, 2, jit)
        checkpointer.save(tmp_path / "run", nnx.state(pair))
        checkpointer.wait_until_finished()
        graph, abstract = nnx.split(nnx.eval_shape(lambda: nnx_pair(nnx)))
        devices = jax.sharding.get_mesh()  # NNX gives an abstract mesh, as it does for Optax.
        abstract = jax.tree.map(
            lambda x: x.update(sharding=x.sharding.update(mesh=devices)), abstract
        )
        resumed = nnx.merge(graph, checkpointer.restore(tmp_path / "run", abstract))
        found, expected = (nnx_steps(nnx, *one, 2, jit) for one in (resumed, pair))
        assert [code.sharding.spec for code in codes_in(resumed[1].opt_state)] == [P("a", "b")] * 2
    assert_same_bits(found, expected)
    assert_follows_float32(found, 4)


@pytest.mark.slow
def test_readers_on_an_nnx_optimizer(nnx):
    inner = ox.accumulate(ox.skip_spikes(ox.quantize_state(optax.trace(0.5))), 2)
    model, optimizer = nnx_pair(
        nnx, ox.mixed_precision(ox.loss_scaling(inner, init_scale=4.0)), None
    )
    nnx_steps(nnx, model, optimizer, 2)
    state = optimizer.opt_state
    found = ox.metrics(state)
    assert (found["steps"], found["skipped"], ox.has_updated(state), ox.scale_loss(1.0, state)) == (
        1,
        0,
        True,
        4,
    )
    trace = ox.plain_state(state).trace["kernel"][...]
    # A small value of a signed row has two mantissa bits, and dither may round it either way.
    assert_close(trace, (np.float32(KERNEL) - TARGET) / 2, rtol=0.25, atol=1e-3)

    fresh = nnx_pair(nnx, optimizer.tx, None)[1]
    nnx.update(fresh.opt_state, nnx.state(ox.from_plain_state(state, fresh.opt_state)))
    assert_same_bits(jax.tree.leaves(fresh.opt_state), jax.tree.leaves(state))


@pytest.mark.slow
@needs_jax("0.10.2")
@mesh_kinds
@pytest.mark.parametrize("names", [(None, "b"), ("a", "b")])
def test_linen_with_get_sharding(kind, names):
    def create():
        params = {"kernel": nn.Partitioned(jax.device_put(jnp.asarray(KERNEL), P(*names)), names)}
        return TrainState.create(apply_fn=None, params=params, tx=STACK)

    def step(state):
        return state.apply_gradients(
            grads=jax.grad(lambda p: loss(p["kernel"].value))(state.params)
        )

    with mesh(kind):
        shardings = nn.get_sharding(jax.eval_shape(create), jax.sharding.get_mesh())
        state = jax.jit(create, out_shardings=shardings)()
        step = jax.jit(step, in_shardings=(shardings,), out_shardings=shardings)
        state = step(step(step(state)))
        weights = ox.full_precision(state.params, state.opt_state)["kernel"].value
    assert [code.sharding.spec for code in codes_in(state.opt_state)] == [P(*names)] * 2
    assert_follows_float32(weights, 3)


@pytest.mark.slow
def test_boxes_change_no_bit_with_a_leaf_left_out_and_in_a_partition():
    def run(box):
        params = {"a": box(KERNEL), "b": box(KERNEL), "c": box(KERNEL)}
        groups = {0: optax.chain(optax.clip(1.0), STACK), 1: optax.set_to_zero()}
        tx = ox.skip_nonfinite(optax.partition(groups, {"a": 0, "b": 0, "c": 1}))
        assert ox.audit(tx, params).leaves[0].state_dtypes == ("int8", *["uint8", "uint16"] * 2)
        return jax.tree.leaves(train(tx, params, [params, params | {"b": box(None)}]))

    assert_same_bits(run(lambda x: nn.Partitioned(x, (None, "b"))), run(lambda x: x))


def test_equinox_keeps_codes_inside_a_module_of_one_array():
    model = eqx.nn.Embedding(weight=jnp.asarray(KERNEL))
    with mesh(AxisType.Auto):
        model = jax.device_put(model, P("a", "b"))
        state = STACK.init(model)

        @eqx.filter_jit
        def step(model, state):
            updates, state = STACK.update(
                eqx.filter_grad(lambda m: loss(m.weight))(model), state, model
            )
            return eqx.apply_updates(model, updates), state

        model, state = step(*step(model, state))
        weights = ox.full_precision(model, state).weight
    assert isinstance(state.inner_state.inner_state[0].mu.weight, ox.Codes)
    assert_follows_float32(weights, 2)
