"""Real training in Flax and Equinox."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import optx_safe as ox
from tests.helpers import assert_close, assert_same_bits

X = jnp.asarray(np.random.default_rng(0).normal(size=(32, 4)), jnp.float32)
Y = X[:, :1] - 2 * X[:, 1:2]
SGD = ox.sgd(0.05, 0.5)
setups = pytest.mark.parametrize(
    ("tx", "dtype"),
    [
        (ox.adadelta(eps=1e-3), jnp.float32),
        (ox.guard(ox.mixed_precision(optax.adamw(0.05))), jnp.float32),
        (ox.mixed_precision(ox.skip_nonfinite(ox.accumulate(SGD, 2))), jnp.bfloat16),
        (
            ox.mixed_precision(
                ox.quantize_state(optax.adamw(0.05), min_size=1), residual_dtype="int8"
            ),
            jnp.bfloat16,
        ),
        (ox.mixed_precision(SGD, rounding="stochastic"), jnp.float16),
    ],
)


pytestmark = pytest.mark.usefixtures("broadcasting")


def error(prediction):
    return jnp.mean((prediction.astype(jnp.float32) - Y) ** 2)


@pytest.mark.slow
@setups
def test_nnx(nnx, tx, dtype):
    class NnxModel(nnx.Module):
        def __init__(self, dtype):
            rngs = nnx.Rngs(0)
            self.frozen = nnx.Linear(4, 16, param_dtype=dtype, rngs=rngs)
            self.dropout = nnx.Dropout(0.01, rngs=rngs)
            self.head = nnx.Linear(16, 1, use_bias=False, param_dtype=dtype, rngs=rngs)
            self.calls = nnx.Variable(jnp.int32(0))

        def __call__(self, x):
            self.calls[...] += 1
            return self.head(self.dropout(self.frozen(x)))

    trained = nnx.All(nnx.Param, nnx.PathContains("head"))
    model = NnxModel(dtype)
    optimizer, frozen = nnx.Optimizer(model, tx, wrt=trained), model.frozen.kernel[...]

    @nnx.jit
    def step(model, optimizer):
        differentiate = nnx.value_and_grad(lambda m: error(m(X)), argnums=nnx.DiffState(0, trained))
        loss, grads = differentiate(model)
        optimizer.update(model, grads, weight=len(X))
        return loss

    losses = [step(model, optimizer) for _ in range(40)]
    assert losses[-1] < losses[0] / 4
    assert (model.calls[...], model.head.kernel[...].dtype) == (40, dtype)
    assert_same_bits(model.frozen.kernel[...], frozen)


def test_a_rebuilt_nnx_optimizer_does_not_trace_again(nnx):
    traces = []

    @nnx.jit
    def step(model, optimizer):
        traces.append(1)
        optimizer.update(model, nnx.grad(lambda m: error(m(X)))(model))

    model = nnx.Linear(4, 1, rngs=nnx.Rngs(0))
    for _ in range(3):
        step(model, nnx.Optimizer(model, ox.accumulate(ox.adadelta(), 2), wrt=nnx.Param))
    assert len(traces) == 1


@pytest.mark.slow
@setups
def test_train_state(tx, dtype):
    init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, None))
    model = nn.Dense(1, param_dtype=dtype, kernel_init=init)
    params = {"net": model.init(jax.random.key(0), X), "version": jnp.int32(3)}
    state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)

    @jax.jit
    def step(state):
        differentiate = jax.value_and_grad(
            lambda p: error(model.apply(p["net"], X)), allow_int=True
        )
        loss, grads = differentiate(state.params)
        return state.apply_gradients(grads=grads), loss

    first = step(state)[1]
    for _ in range(60):
        state, loss = step(state)
    assert loss < first / 4
    assert_same_bits(state.params["version"], jnp.int32(3))


def test_train_state_with_weights_and_a_key():
    tx = ox.accumulate(ox.sgd(1.0), 2)
    state = TrainState.create(apply_fn=None, params={"w": 0.0, "key": jax.random.key(7)}, tx=tx)

    @jax.jit
    def step(state, slope, weight):
        grads = jax.grad(lambda p: slope * p["w"], allow_int=True)(state.params)
        updates, opt_state = state.tx.update(grads, state.opt_state, state.params, weight=weight)
        params = ox.apply_updates(state.params, updates)
        return state.replace(step=state.step + 1, params=params, opt_state=opt_state)

    state = step(step(state, 4.0, 1), 0.0, 3)
    assert state.params["w"] == -1 and state.params["key"] == jax.random.key(7)


class EqxModel(eqx.Module):
    mlp: eqx.nn.MLP
    gain: jax.Array
    version: jax.Array
    key: jax.Array

    def __call__(self, x):
        return self.gain * jax.vmap(self.mlp)(x)


@pytest.mark.slow
@setups
@pytest.mark.parametrize("seen", [lambda _: True, eqx.is_array, eqx.is_inexact_array])
def test_equinox(tx, dtype, seen):
    key = jax.random.key(0)
    model = EqxModel(
        eqx.nn.MLP(4, 1, 16, 1, dtype=dtype, key=key), jnp.ones((), dtype), jnp.int32(3), key
    )
    trained = eqx.tree_at(lambda m: m.gain, jax.tree.map(eqx.is_inexact_array, model), False)

    @eqx.filter_jit
    def step(model, state):
        moving, fixed = eqx.partition(model, trained)
        loss, grads = jax.value_and_grad(lambda m: error(eqx.combine(m, fixed)(X)))(moving)
        updates, state = tx.update(grads, state, model)
        return eqx.apply_updates(model, updates), state, loss

    state = tx.init(eqx.filter(model, seen))
    first = step(model, state)[2]
    for _ in range(40):
        model, state, loss = step(model, state)
    assert loss < first / 4
    assert (model.gain, model.version) == (1, 3) and model.key == key


def test_an_equinox_module_as_the_decay_mask():
    model = eqx.nn.Linear(2, 2, key=jax.random.key(0))
    tx = ox.sgd(1.0, weight_decay=1.0, weight_decay_mask=jax.tree.map(lambda x: x.ndim > 1, model))
    updates, _ = tx.update(optax.tree.zeros_like(model), tx.init(model), model)
    assert_close((updates.weight, updates.bias), (-model.weight, jnp.zeros(2)))
