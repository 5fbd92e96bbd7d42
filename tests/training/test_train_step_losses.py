"""`train_step` on losses as people write them."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import optx_safe as ox
from tests.helpers import assert_close, quick
from tests.training import plans
from tests.training.steps import (
    LIST,
    STACK,
    TX,
    WIDTH,
    X,
    assert_ordinary,
    blocks,
    directly,
    error,
    l2,
    layer,
    ordinary,
    plan_of,
    run,
    scanned,
)


def u_net(ws, x):
    down = layer(x, ws[0])
    middle = jnp.tanh(down @ ws[1][:, :8])
    return error(jnp.concatenate([middle, down[:, 8:]], 1) @ ws[2])


def encoder_decoder(p, x):
    memory = scanned(p["encoder"], x)
    return error(lax.scan(lambda y, w: (layer(y * memory, w), None), x, p["decoder"])[0])


def outputs_of_each_layer(p, x):
    def body(carry, row):
        (x, depth), (w, gain) = carry, row
        return (layer(x, w) * gain, depth + 1), (error(x) * depth, x.argmax())

    gains = jnp.tanh(x[0] * p["gains"][:6])
    return lax.scan(body, (x, 1), (p["stack"], gains))[1][0].mean()


@jax.custom_vjp
def with_extra_loss(x, extra):
    return x


with_extra_loss.defvjp(lambda x, extra: (x, None), lambda _, g: (g, 1.0))


@jax.custom_jvp
def straight_through(w):
    return jnp.round(8 * w) / 8


straight_through.defjvps(lambda tangent, *_: tangent)


def through_a_ref(ws, x):
    total = jax.new_ref(jnp.zeros(()))
    for w in ws[:2]:
        x = layer(x, w)
        total[...] += error(x)
    return total[...] + error(layer(x, ws[2]))


@jax.custom_vjp
def clipping_its_gradient(w):
    return w


clipping_its_gradient.defvjp(lambda w: (w, None), lambda _, g: (jnp.clip(g, -0.01, 0.01),))


def clipped_and_tied(ws, x):
    tied = clipping_its_gradient(ws[0])
    return 10 * error(blocks([tied, *ws[1:], tied], x))


def with_a_mask_in_its_rule(ws, x):
    mask = x > 0
    masking = jax.custom_vjp(lambda h: h)
    masking.defvjp(lambda h: (h, None), lambda _, g: (g * mask,))
    return error(blocks(ws[1:], masking(layer(x, ws[0]))))


def recurrent(ws):
    return lambda h, _: (jnp.tanh(blocks(ws[:2], h)),) * 2


# Each with its parameters, and the leaves whose gradient has to be held.
LOSSES = {
    "list": (lambda p, x: error(blocks(p, x)), LIST, []),
    "jit": (jax.jit(lambda p, x: error(jax.checkpoint(blocks)(p, x))), LIST, []),
    "called twice": (lambda p, x: error(blocks(p, x) - blocks(p, 2 * x)), LIST, []),
    "l2 first": (lambda p, x: l2(p) + error(blocks(p[::-1], x)), LIST, []),
    "tied": (lambda p, x: error(blocks(p, x) @ p[0].T), LIST, ["0"]),
    "u-net": (u_net, LIST, []),
    "unused": (lambda p, x: error(blocks(p[1:], lax.stop_gradient(x @ p[0]))), LIST, []),
    "no batch": (lambda p, x: error(blocks(p, X)), LIST, []),
    "cond": (
        lambda p, x: error(lax.cond(x[0, 0] > 0, blocks, lambda _, x: x, p, x)),
        LIST,
        list("012"),
    ),
    "stacked in the loss": (lambda p, x: error(scanned(jnp.stack(p), x)), LIST, list("012")),
    "extra loss": (
        lambda p, x: error(with_extra_loss(blocks(p[1:], x), error(x @ p[0]))),
        LIST,
        [],
    ),
    "straight through": (lambda p, x: error(blocks(map(straight_through, p), x)), LIST, []),
    "ref": (through_a_ref, LIST, ["0", "1"]),
    "clipped and tied": (clipped_and_tied, LIST, ["0"]),
    "rule with a mask": (with_a_mask_in_its_rule, LIST, []),
    "complex sign": (
        lambda p, x: jnp.sign(jnp.fft.fft(blocks(p, x))).real[:, 1:9].mean(),
        LIST,
        [],
    ),
    "checkpointed scan": (lambda p, x: error(jax.checkpoint(scanned)(p, x)), STACK, []),
    "rnn": (lambda p, x: error(lax.scan(recurrent(p), x, length=5)[1] @ p[2]), LIST, ["0", "1"]),
    "scan": (lambda p, x: error(scanned(p, x, reverse=True)), STACK, []),
    "axis 1": (lambda p, x: error(scanned(p.transpose(1, 0, 2), x)), STACK.swapaxes(0, 1), []),
    "scan and l2": (lambda p, x: l2(p) + error(scanned(p, x)), STACK, []),
    "two stacks": (encoder_decoder, {"encoder": STACK[2:], "decoder": STACK[:2]}, []),
    "each layer": (outputs_of_each_layer, {"gains": LIST[0], "stack": STACK}, []),
    "scanned twice": (lambda p, x: error(scanned(p, scanned(p, x))), STACK, ["(root)"]),
    "rounded stack": (lambda p, x: error(scanned(straight_through(p), x)), STACK, []),
    "half a stack": (lambda p, x: error(scanned(p[1:], x)), STACK, ["(root)"]),
    "shared by layers": (
        lambda p, x: error(
            lax.scan(lambda x, w: (layer(x, w + p[1]), None), p[1][:4], p[0])[0] * x[0]
        ),
        (STACK, LIST[0]),
        ["1"],
    ),
}


# A rule that is not linear, one with a closure, a reversed scan, and sums across stacks.
@pytest.mark.parametrize(
    "name", quick(LOSSES, "clipped and tied", "rule with a mask", "scan", "two stacks")
)
def test_micro_batches_and_clipping(name, piece_by_piece):
    loss, params, _ = LOSSES[name]
    assert_ordinary(TX, loss, params, X, count=2, max_norm=0.5)


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES)
def test_one_backward_pass_in_a_direct_call(name, monkeypatch):
    loss, params, _ = LOSSES[name]
    plans.force(plans.KINDS[list(LOSSES).index(name) % len(plans.KINDS)], monkeypatch)
    assert_ordinary(TX, loss, params, X, call=directly, skip_nonfinite=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES)
def test_only_the_gradients_that_must_wait_are_held(name, piece_by_piece, monkeypatch):
    plans.cut_only_where_it_is_narrow(monkeypatch)
    loss, params, late = LOSSES[name]
    plan = plan_of(TX, loss, params, X)
    assert [path for path, _ in plan.late] == late
    assert len(plan.pieces) > 1 or late


def test_a_gradient_that_is_stopped_brings_no_nan(piece_by_piece):
    def loss(p, x):
        return error(layer(x + lax.stop_gradient(jnp.sqrt(0 * layer(x, p[0]) ** 2)), p[1]))

    assert_ordinary(TX, loss, LIST[:2], X)


def test_a_frozen_group_is_not_differentiated():
    @jax.custom_vjp
    def never_differentiated(x):
        return x

    never_differentiated.defvjp(lambda x: pytest.fail("differentiated"), lambda *_: None)
    tx = optax.partition({"on": TX, "off": optax.set_to_zero()}, ["off", "on", "on"])
    step = ox.train_step(
        tx, lambda p, x: error(blocks(p[1:], never_differentiated(layer(x, p[0]))))
    )
    found, _, info = run(step, tx, LIST, X)
    expected = run(ordinary(TX, LOSSES["list"][0]), TX, LIST[1:], layer(X, LIST[0]))
    assert_close((found, info), ([LIST[0], *expected[0]], expected[2]), atol=1e-6)
    assert step.plan(LIST, tx.init(LIST), X).frozen == ("0",)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        h = nn.Dropout(0.3, deterministic=False)(nn.relu(nn.Dense(WIDTH)(nn.LayerNorm()(x))))
        return x + h, None


class Linen(nn.Module):
    axis: int

    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=False)(nn.Dense(WIDTH, use_bias=False)(x))
        axes, streams = {"params": self.axis}, {"params": True, "dropout": True}
        x, _ = nn.scan(nn.remat(Block), variable_axes=axes, split_rngs=streams, length=3)()(x)
        return nn.Dense(2)(Block()(x)[0])


@pytest.mark.slow
@pytest.mark.parametrize(("axis", "call"), [(0, jax.jit), (1, directly)])
def test_linen_with_dropout_and_batch_statistics(axis, call, piece_by_piece):
    model, key = Linen(axis), jax.random.key(0)
    variables = jax.jit(model.init)({"params": key, "dropout": key}, X)
    params, stats = variables["params"], variables["batch_stats"]

    def loss(params, x, stats, key):
        variables = {"params": params, "batch_stats": stats}
        y, new = model.apply(variables, x, rngs={"dropout": key}, mutable="batch_stats")
        return error(y), new

    step = ox.train_step(TX, loss, has_aux=True)
    found, _, info = call(step)(params, TX.init(params), X, stats, key)
    grads, aux = jax.jit(jax.grad(loss, has_aux=True))(params, X, stats, key)
    assert_close(found, optax.tree.add_scale(params, -0.1, grads), atol=1e-6)
    assert_close(info["aux"], jax.tree.map(lambda x: x[None], aux))
    plan = step.plan(params, TX.init(params), X, stats, key)
    assert not plan.late and 3 in [piece.layers for piece in plan.pieces]


@pytest.mark.slow
def test_micro_batches_draw_what_those_of_microbatched_grad_draw(piece_by_piece):
    def loss(p, x, key):
        for w, own in zip(p, jax.random.split(key, 3), strict=True):
            x = layer(x, w) * jax.random.bernoulli(own, 0.8, x.shape)
        return error(x)

    key = jax.random.key(0)
    grads = ox.microbatched_grad(loss, 2)(LIST, X, key)[1]
    found = run(ox.train_step(TX, loss, count=2, max_norm=1e3), TX, LIST, X, key, steps=1)[0]
    assert_close(found, optax.tree.add_scale(LIST, -0.1, grads), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("call", [eqx.filter_jit, directly])
def test_equinox_as_it_is(call):
    def loss(model, x):
        return error(jax.vmap(model)(x))

    model = eqx.nn.MLP(WIDTH, 2, 16, 2, key=jax.random.key(0))
    state = TX.init(eqx.filter(model, eqx.is_array))
    found = call(ox.train_step(TX, loss, count=2))(model, state, X)[0]
    expected = eqx.apply_updates(model, optax.tree.scale(-0.1, eqx.filter_grad(loss)(model, X)))
    assert_close(*(eqx.filter(one, eqx.is_array) for one in (found, expected)), atol=1e-6)
    assert found.activation is model.activation


@pytest.mark.slow
def test_equinox_with_dropout_and_a_state_for_the_whole_model():
    def loss(model, x, key):
        return error(jax.vmap(lambda row: model(row, key=key))(x.astype(jnp.bfloat16)))

    key = jax.random.key(0)
    linear = eqx.nn.Linear(WIDTH, WIDTH, dtype=jnp.bfloat16, key=key)
    model = eqx.nn.Sequential([linear, eqx.nn.Dropout(0.25)])
    tx = ox.mixed_precision(ox.quantize_state(optax.sgd(1.0, 0.9)))
    found, state, _ = run(ox.train_step(tx, loss), tx, model, X, key, steps=1)
    grad = eqx.filter_grad(loss)(model, X, key).layers[0].weight.astype("float32")
    stepped = ox.full_precision(found, state).layers[0].weight
    assert_close(stepped, linear.weight.astype("float32") - grad, atol=1e-4)
    assert found.layers[1].p == 0.25


def test_equinox_with_dropout_and_8_bit_adamw():
    def loss(model, x, key):
        return error(jax.vmap(lambda row: model(row, key=key))(x.astype(jnp.bfloat16)))

    key = jax.random.key(0)
    linear = eqx.nn.Linear(WIDTH, WIDTH, dtype=jnp.bfloat16, key=key)
    model = eqx.nn.Sequential([linear, eqx.nn.Dropout(0.25)])
    tx = ox.mixed_precision(ox.quantize_state(optax.adamw(0.01, weight_decay=0.5)))
    step = ox.train_step(tx, loss)
    found, state, _ = run(step, tx, model, X, key, steps=1)
    grad = eqx.filter_grad(loss)(model, X, key).layers[0].weight.astype("float32")
    expected = (1 - 0.005) * linear.weight.astype("float32") - 0.01 * jnp.sign(grad)
    assert_close(ox.full_precision(found, state).layers[0].weight, expected, atol=1e-4)
    assert step(found, state, X, key)[0].layers[1].p == 0.25


@pytest.mark.slow
def test_nnx_as_a_module_as_a_state_and_with_its_optimizers_state(nnx):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(WIDTH, 8, rngs=rngs), nnx.gelu, nnx.Linear(8, 2, rngs=rngs))
    graph, params = nnx.split(model)

    def loss(params, x):
        return error(nnx.merge(graph, params)(x))

    expected = run(ordinary(TX, loss), TX, params, X)[0]
    found = run(ox.train_step(TX, lambda model, x: error(model(x))), TX, model, X)[0]
    assert_close(nnx.state(found), expected, atol=1e-6)

    optimizer, step = nnx.Optimizer(model, TX, wrt=nnx.Param), ox.train_step(TX, loss)
    with pytest.raises(ox.StructureError, match=r"Pass nnx.state\(model, nnx.Param\)"):
        step(model, optimizer.opt_state, X)
    params, optimizer.opt_state, _ = step(params, optimizer.opt_state, X)
    nnx.update(model, params)
    optimizer.update(model, nnx.grad(lambda model: error(model(X)))(model))
    assert_close(nnx.state(model), expected, atol=1e-6)


@pytest.mark.slow
def test_an_nnx_module_with_dropout_and_batch_norm(nnx):
    rngs = nnx.Rngs(0)
    layers = (
        nnx.Linear(WIDTH, 8, rngs=rngs),
        nnx.BatchNorm(8, rngs=rngs),
        nnx.Dropout(0.5, rngs=rngs),
    )
    model, key = nnx.Sequential(*layers), jax.random.key(1)
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def loss(params, x, rest):
        model = nnx.merge(graph, params, rest, copy=True)
        return error(model(x)), nnx.state(model, nnx.Not(nnx.Param))

    found, _, info = ox.train_step(TX, loss, has_aux=True)(params, TX.init(params), X, rest)
    grads, aux = jax.grad(loss, has_aux=True)(params, X, rest)
    assert_close(found, optax.tree.add_scale(params, -0.1, grads), atol=1e-6)
    assert_close(info["aux"]["layers"][1]["mean"][0], aux["layers"][1]["mean"][...])

    def forgetful(model, x, key):
        nnx.reseed(model, default=key)
        return error(model(x))

    with pytest.raises(ValueError, match=r"^train_step: these changes to the model would be lost"):
        run(ox.train_step(ox.sgd(0.1), forgetful), ox.sgd(0.1), model, X, key)
