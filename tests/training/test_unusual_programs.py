"""Losses and optimizers that use the less common parts of JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import optx_safe as ox
from tests.helpers import assert_close, needs_jax, quick, random_like
from tests.training import plans
from tests.training.steps import (
    DESCENT,
    LIST,
    STACK,
    TX,
    WIDTH,
    X,
    assert_ordinary,
    blocks,
    error,
    gradient_of,
    layer,
    ordinary,
    plan_of,
    run,
    shape,
)


@pytest.mark.slow
def test_layers_read_their_own_part_of_a_reshaped_weight():
    def loss(params, x):
        def modulated(x, own):
            w, gain, bias = own
            return jnp.tanh(x @ w * (1 + gain) + bias), None

        stack, film = params
        return error(lax.scan(modulated, x, (stack, *film.reshape(2, 16, WIDTH)))[0])

    def transposed(params, x):
        def modulated(x, own):
            w, (gain, bias) = own
            return jnp.tanh(x @ w * (1 + gain) + bias), None

        stack, film = params
        return error(lax.scan(modulated, x, (stack, film.reshape(2, 16, WIDTH).swapaxes(0, 1)))[0])

    params = random_like((jnp.zeros((16, WIDTH, WIDTH)), jnp.zeros(2 * 16 * WIDTH)), 0, 0.1)
    x = random_like(jnp.zeros((1024, WIDTH)), 1)
    assert_ordinary(TX, lambda *xs: loss(*xs) + transposed(*xs), params, x, count=8)


@pytest.mark.parametrize("kind", quick(["default", "in tiles"], "in tiles"))
@pytest.mark.parametrize("dtype", quick(["float8_e4m3fn", "float8_e5m2"], "float8_e4m3fn"))
def test_a_rule_that_rounds_a_gradient_is_followed(dtype, kind, monkeypatch):
    def rounded(_, g):
        narrow = g.astype(dtype)
        jnp.abs(narrow)  # As for a scale that nothing trains.
        return (narrow.astype(g.dtype),)

    rounding = jax.custom_vjp(lambda w: w)
    rounding.defvjp(lambda w: (w, None), rounded)

    def loss(w, x):
        return jnp.sum(jnp.sin(x @ rounding(w)))

    plans.force(kind, monkeypatch)
    w, x = jnp.zeros((8, 80)), jnp.full((2 * 201, 8), 0.25)
    # Each micro-batch's gradient is 50.25, between 48 and 52 or 56.
    expected = {"float8_e4m3fn": 52, "float8_e5m2": 48}[dtype]
    assert (gradient_of(jax.jit(ox.train_step(DESCENT, loss, count=2)), w, x) == expected).all()
    assert (ox.microbatched_grad(loss, 2)(w, x)[1] == expected).all()


@pytest.mark.parametrize(
    ("mode", "ids", "rows"),
    [
        ("clip", np.uint32([2**32 - 1, 3]), [600, 3]),
        pytest.param("fill", np.uint32([2**32 - 1, 3]), [3], marks=pytest.mark.slow),
        pytest.param("clip", np.int8([-128, 127]), [0, 127], marks=pytest.mark.slow),
        pytest.param("clip", np.int32([-(2**31), 2**31 - 1]), [0, 600], marks=pytest.mark.slow),
    ],
)
def test_an_id_out_of_range_steps_the_row_that_it_reads(mode, ids, rows, monkeypatch):
    def loss(table, ids):
        return jnp.nansum(jnp.take(table, ids, axis=0, mode=mode))

    plans.force("in tiles", monkeypatch)
    table = jnp.zeros((601, 8))
    step = jax.jit(ox.train_step(DESCENT, loss))
    assert " scan[" in str(step.trace(table, DESCENT.init(table), ids).jaxpr)
    assert_close(gradient_of(step, table, ids), table.at[np.array(rows)].set(1))


def test_composites_keep_their_own_attributes(either_plan):
    activation = lax.composite(lambda x, *, number: jnp.tanh(x), name="own.activation")
    with_a_rule = jax.custom_jvp(lambda x, number: activation(x, number=number), (1,))
    with_a_rule.defjvp(lambda n, xs, ts: (with_a_rule(*xs, n), ts[0] / jnp.cosh(xs[0]) ** 2))

    def loss(ws, x):
        for number, w in enumerate(ws):
            x = with_a_rule(x @ w, 100 + number)
        return error(x)

    text = jax.jit(ox.train_step(TX, loss)).lower(LIST * 2, TX.init(LIST * 2), X).as_text()
    assert all(f"number = {100 + number}" in text for number in range(6))


def changed_logits(change):
    return lambda w, x: error(jax.nn.logsumexp(change(x @ w, x), -1))


CHANGES = {
    "roll": lambda z, _: z * jnp.roll(z, 1, 1),
    "barrier": lambda z, x: (lambda x, z: z * x[:, None])(*lax.optimization_barrier((x[:, 0], z))),
    "exact GELU": lambda z, _: jax.nn.gelu(z, approximate=False),
    "custom_vmap": lambda z, _: (
        z * jax.custom_batching.sequential_vmap(jnp.cos)(lax.stop_gradient(z))
    ),
}


@needs_jax("0.10.2")
@pytest.mark.parametrize("name", CHANGES)
def test_tiles_go_through(name, monkeypatch):
    loss = changed_logits(CHANGES[name])
    plan = plan_of(TX, loss, shape(64, 32_768), shape(8192, 64))
    assert not plan.whole and plan.peak_bytes < 4 * 8192 * 32_768 / 3
    plans.force("in tiles", monkeypatch)
    assert_ordinary(TX, loss, LIST[0][:8], random_like(jnp.zeros((99, 8)), 0))


@needs_jax("0.10.2")
@pytest.mark.parametrize("count", quick([1, 2], 1))
def test_a_scan_over_a_stacked_ref(count):
    def loss_with(means):
        def recording(x, own):
            w, mean = own
            mean[...] = 0.5 * mean[...] + lax.stop_gradient(x).mean()
            return layer(x, w), None

        return lambda stack, x: error(lax.scan(recording, x, (stack, means))[0])

    ours, theirs = (jax.new_ref(jnp.ones(len(STACK))) for _ in range(2))
    found = run(jax.jit(ox.train_step(TX, loss_with(ours), count=count)), TX, STACK, X)
    assert_close(found, run(ordinary(TX, loss_with(theirs), count), TX, STACK, X), atol=1e-5)
    assert_close(ours[...], theirs[...], atol=1e-6)


def moved(space, tree):
    return jax.tree.map(lambda leaf: jax.device_put(leaf, space), tree)


@needs_jax("0.10.2")
@pytest.mark.parametrize("max_norm", quick([None, 0.5], 0.5))
def test_state_that_lives_in_the_hosts_memory(max_norm, either_plan):
    adam = optax.adam(0.01, eps=1e-4)

    def update(grads, state, params=None):
        updates, state = adam.update(grads, moved(jax.memory.Space.Device, state))
        return updates, moved(jax.memory.Space.Host, state)

    def loss(params, x):
        return error(blocks(params, x))

    host = X.sharding.with_memory_kind("pinned_host")
    tx = optax.GradientTransformation(lambda params: moved(host, adam.init(params)), update)
    step = jax.jit(ox.train_step(tx, loss, max_norm=max_norm))
    expected = run(ordinary(adam, loss, max_norm=max_norm), adam, LIST, X)
    assert_close(run(step, tx, LIST, X), expected, atol=1e-5)
    types = jax.make_jaxpr(lambda *xs: step(*xs)[1])(LIST, tx.init(LIST), X).out_avals
    assert {kind.memory_space for kind in types} == {jax.memory.Space.Host}


def test_an_optimizer_takes_the_branch_of_the_platform_that_it_is_lowered_for():
    only_for_a_gpu = jax.ffi.ffi_call("only_for_a_gpu", shape(WIDTH, WIDTH))

    def update(grads, _):
        def on_a_gpu(grads):
            return [only_for_a_gpu(grad) * -0.625 for grad in grads]

        return lax.platform_dependent(
            grads, cuda=on_a_gpu, default=lambda gs: [-0.375 * g for g in gs]
        )

    def loss(params, x):
        return error(blocks(params, x))

    tx = optax.stateless(update)
    step = jax.jit(ox.train_step(tx, loss))
    text = step.trace(LIST, tx.init(LIST), X).lower(lowering_platforms=("cuda",)).as_text()
    assert "only_for_a_gpu" in text and "-6.250000e-01" in text
    expected = optax.tree.add_scale(LIST, -0.375, jax.grad(loss)(LIST, X))
    assert_close(run(step, tx, LIST, X, steps=1)[0], expected, atol=1e-6)


def test_the_arrays_platform_counts_and_not_the_default(monkeypatch):
    def peak():
        params = jax.device_put(optax.tree.cast(LIST, "bfloat16"), jax.devices()[0])
        return plan_of(TX, lambda p, x: error(blocks(p, x)), params, X).peak_bytes

    on_a_cpu = peak()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert peak() == on_a_cpu
