import functools
import re

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.contrib
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import optx_safe as ox
from tests.helpers import assert_close, assert_same_bits, collectives, make_step, needs_jax
from tests.training import layered_model as model
from tests.training.layered_model import BATCH

PARAMS = model.init()
MOMENTUM = optax.sgd(optax.linear_schedule(0.3, 0.1, 3), 0.9)
ADAMW = optax.adamw(
    1e-2, eps=1e-4, weight_decay=0.3, mask=lambda p: jax.tree.map(lambda x: x.ndim > 2, p)
)


def stack(**settings):
    return ox.mixed_precision(ox.quantize_state(ADAMW, **settings), residual_dtype="int8")


def build(tx, layer=model.layer, after=model.after, **settings):
    return ox.layerwise_step(tx, model.before, layer, after, **settings)


def run(step, params, state, steps=3, batch=BATCH):
    step = jax.jit(step)
    for _ in range(steps):
        params, state, info = step(params, state, batch)
    return params, state, info


def ordinary(tx, max_norm=None, frozen=lambda path: False):
    def step(params, state, batch):
        loss, grads = jax.value_and_grad(model.loss)(params, batch)
        grads = jax.tree.map_with_path(lambda path, g: 0 * g if frozen(path) else g, grads)
        info = {
            "loss": loss,
            "norm": optax.tree.norm(optax.tree.cast(grads, "float32")),
            "skipped": False,
        }
        if max_norm:
            grads = optax.clip_by_global_norm(max_norm).update(grads, ())[0]
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, info

    return step


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tx", "settings"),
    [
        (MOMENTUM, {}),
        (ADAMW, {"max_norm": 0.5}),
        (MOMENTUM, {"count": 4, "weight": model.tokens, "max_norm": 0.5}),
        (ox.adadelta(), {"count": 4, "weight": model.tokens}),
        (optax.inject_hyperparams(optax.sgd)(0.1, 0.5), {"max_norm": 1e3}),
    ],
)
def test_it_gives_what_the_ordinary_step_gives(tx, settings, piece_by_piece):
    found = run(build(tx, **settings), PARAMS, tx.init(PARAMS))
    expected = run(ordinary(tx, settings.get("max_norm")), PARAMS, tx.init(PARAMS))
    assert_close(found, expected, rtol=1e-4, atol=3e-6)


def test_equal_micro_batches_aux_and_further_arguments_with_no_jit():
    step = ox.layerwise_step(
        optax.sgd(1.0),
        lambda p, x, gain: gain * x,
        lambda w, h, x, gain: w * h,
        lambda p, h, x, gain: (jnp.mean(p[0] * h), x.max()),
        layers=lambda p: p[1],
        count=2,
        has_aux=True,
    )
    params = 1.0, jnp.array([2.0, 3.0])
    found, _, info = step(params, optax.sgd(1.0).init(params), jnp.arange(4.0), 2.0)
    assert_close(
        (found, info["loss"], info["aux"]), ((-17, np.array([-7, -3])), 18, np.array([2, 3]))
    )


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda tx: tx, ox.guard], ids=["optax", "ours"])
def test_integer_and_key_leaves_give_dropout(wrap):
    fixed = {"key": jax.random.split(jax.random.key(0), 3), "gain": jnp.arange(1, 4)}
    batch = BATCH | {"keys": jax.random.split(jax.random.key(1), 8)}

    def whole(params):
        return params | {"layers": params["layers"] | fixed}

    tx = wrap(MOMENTUM)
    found = run(
        build(tx, count=4, weight=model.tokens), whole(PARAMS), tx.init(whole(PARAMS)), 1, batch
    )[0]
    grads = jax.jit(jax.grad(lambda p: model.loss(whole(p), batch)))(PARAMS)
    assert (found["layers"].pop("key") == fixed["key"]).all() and found["layers"].pop(
        "gain"
    ).tolist() == [1, 2, 3]
    assert_close(found, optax.tree.add_scale(PARAMS, -0.3, grads), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda tx: tx, ox.mixed_precision], ids=["outside", "inside"])
def test_a_frozen_group_has_no_gradient(wrap):
    @jax.custom_vjp
    def never_differentiated(x):
        return x

    never_differentiated.defvjp(lambda x: pytest.fail("differentiated"), lambda *_: None)

    def layer(weights, carry, batch):
        return model.layer(weights | {"w": never_differentiated(weights["w"])}, carry, batch)

    labels = {"table": "on", "layers": {"w": "off", "b": "on"}}
    tx = wrap(optax.partition({"on": MOMENTUM, "off": optax.set_to_zero()}, labels))
    found = run(build(tx, layer, max_norm=0.5), PARAMS, tx.init(PARAMS))
    expected = run(ordinary(tx, 0.5, lambda path: path[-1].key == "w"), PARAMS, tx.init(PARAMS))
    assert_close(found, expected, atol=1e-6)


def test_a_group_that_only_decays_still_does():
    tx = optax.chain(optax.set_to_zero(), optax.add_decayed_weights(-0.5))
    assert_close(run(build(tx), PARAMS, tx.init(PARAMS), 1)[0], optax.tree.scale(0.5, PARAMS))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda u: u.at[:1].set(0), [1, 0.75, 0.75]),
        (lambda u: u * 0.5 ** jnp.arange(len(u))[::-1], [0.9375, 0.875, 0.75]),
        (lambda u: u * np.array([0.25, 0.5, 1], "float32"), [0.9375, 0.875, 0.75]),
    ],
)
def test_the_optimizer_sees_the_whole_stack(change, expected):
    tx = optax.chain(optax.sgd(0.25), optax.stateless_with_tree_map(lambda u, _: change(u)))
    step = ox.layerwise_step(tx, lambda p, x: x, lambda w, h, x: h + w, lambda p, h, x: h)
    params = {"layers": jnp.ones(3)}
    assert run(step, params, tx.init(params), 1, 0.0)[0]["layers"].tolist() == expected


def test_following_the_advice_on_nnx_dropout_gives_each_layer_its_own_mask(nnx):
    def block(key):
        rngs = nnx.Rngs(params=key, dropout=key)
        return nnx.Sequential(nnx.Linear(1, 64, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    def stale(layer, carry, x, key):
        return carry[0] + layer(x).sum(), carry[1] + 1

    def reseeded(layer, carry, x, key):
        nnx.reseed(layer, dropout=jax.random.fold_in(key, carry[1]))
        return stale(layer, carry, x, key)

    def biases(layer):
        step = ox.layerwise_step(tx, lambda *_: (0.0, 0), layer, lambda p, carry, *_: carry[0])
        found = step(params, tx.init(params), jnp.ones((1, 1)), jax.random.key(1))[0]
        return found["layers"].layers[0].bias[...]

    tx, params = ox.sgd(1.0), {"layers": nnx.vmap(block)(jax.random.split(jax.random.key(0), 3))}
    with pytest.raises(ValueError, match=r"(?s)same random numbers.*fold_in\(key, layer_number"):
        biases(stale)
    assert len(np.unique(biases(reseeded), axis=0)) == 3


@pytest.mark.slow
@pytest.mark.parametrize("grad_dtype", [None, "float32"])
def test_8_bit_state_moves_between_the_two_steps_and_resumes(grad_dtype, piece_by_piece):
    seen, half = set(), model.init("bfloat16")
    spy = ox.mixed_precision(ox.quantize_state(ADAMW), residual_dtype="int8", grad_dtype=grad_dtype)
    tx = optax.chain(
        optax.stateless(lambda g, _: seen.update(x.dtype.name for x in jax.tree.leaves(g)) or g),
        spy,
    )
    step = build(tx, count=4, weight=model.tokens)
    params, state, _ = run(step, half, tx.init(half), 2)
    assert seen == {grad_dtype or "bfloat16"}
    restored = flax.serialization.from_bytes(tx.init(half), flax.serialization.to_bytes(state))
    assert_same_bits(run(step, params, restored, 2), run(step, half, tx.init(half), 4))

    grads = optax.tree.cast(jax.jit(jax.grad(model.loss))(params, BATCH), grad_dtype)
    found = ox.full_precision(*jax.jit(make_step(tx))(params, state, grads))
    start = optax.tree.cast(half, "float32")
    expected = run(ordinary(ADAMW), start, ADAMW.init(start))[0]
    error, moved = (optax.tree.norm(optax.tree.sub(expected, x)) for x in (found, start))
    assert error < 0.05 * moved


def test_tiny_layers_that_share_a_header(piece_by_piece):
    tx, params = (
        ox.quantize_state(optax.sgd(0.1, 0.5), min_size=1, bits=16),
        {"layers": jnp.ones((4, 2))},
    )
    step = ox.layerwise_step(
        tx, lambda p, x: x, lambda w, h, x: w * h, lambda p, h, x: h.sum(), max_norm=2.0
    )
    found, _, info = run(step, params, tx.init(params), 1, jnp.array([3.0, 4.0]))
    assert_close((found["layers"], info["norm"]), (np.tile([0.94, 0.92], (4, 1)), 10))


@pytest.mark.slow
@pytest.mark.parametrize(
    "tx",
    [
        ox.mixed_precision(optax.sgd(1e-3), rounding="stochastic"),
        ox.mixed_precision(optax.sgd(1e-3), residual_dtype="int8"),
        ox.quantize_state(optax.trace(0.9)),
        optax.add_noise(1.0, 0.0, key=0),
    ],
    ids=["stochastic", "int8", "codes", "optax"],
)
def test_no_two_layers_share_noise(tx, piece_by_piece):
    params = {"layers": jnp.ones((3, 64, 64), jnp.bfloat16)}
    step = ox.layerwise_step(
        tx, lambda p, x: 0.0, lambda w, h, x: h + jnp.sum(w * x), lambda p, h, x: h
    )
    found = run(step, params, tx.init(params), 1, PARAMS["table"])
    stacked = [
        np.float64(x).reshape(3, -1) for x in jax.tree.leaves(found) if x.shape == (3, 64, 64)
    ]
    rows = np.concatenate(stacked, 1)
    assert all(np.sum(rows[a] != rows[b]) > 100 for a, b in [(0, 1), (1, 2), (0, 2)])


def poisoned(weights, carry, batch):
    """Its value is finite, and its gradient is not in the middle layer."""
    zero = jnp.sqrt(jnp.where(carry["depth"] == 1, 0, 1) + 0 * weights["b"][0].astype("float32"))
    return model.layer(weights, carry | {"penalty": carry["penalty"] + zero}, batch)


@pytest.mark.slow
@pytest.mark.parametrize("max_norm", [None, 1.0])
def test_a_layer_whose_gradient_is_not_finite_skips_the_whole_step(max_norm, either_plan):
    tx, half = stack(), model.init("bfloat16")
    params, state, info = run(build(tx, poisoned, max_norm=max_norm), half, tx.init(half), 1)
    assert info["skipped"] and not np.isfinite(info["norm"])
    assert_same_bits((params, state), (half, tx.init(half)))


def returning(**changes):
    return {"layer": lambda *xs: model.layer(*xs) | changes}


@pytest.mark.parametrize(
    ("params", "settings", "error", "text"),
    [
        (
            {"b": jnp.ones((2, 64)), "c": jnp.ones(3)},
            {},
            ox.ShapeError,
            r"layers\n +layers/b +\(2, 64\)",
        ),
        ({"c": jnp.ones(())}, {}, ox.ShapeError, r"layers/c +\(\)"),
        ({}, returning(depth=1.0), ox.DtypeError, r"depth +float32, was int32"),
        ({}, returning(penalty=jnp.ones(2)), ox.ShapeError, r"penalty +\(2,\), was \(\)"),
        ({}, returning(more=1), ox.StructureError, r"more +unexpected"),
        ({}, {"layers": lambda p: (p["table"], p["layers"])}, ox.StructureError, "one subtree"),
        ({}, {"after": lambda p, c, b: c["x"]}, ox.ShapeError, "must be a scalar"),
        ({}, {"max_norm": 0}, ValueError, "`max_norm` must be above 0"),
        ({}, {"count": 3}, ox.ShapeError, "3 does not divide"),
    ],
)
def test_bad_input(params, settings, error, text):
    params = PARAMS | {"layers": PARAMS["layers"] | params}
    with pytest.raises(error, match=text):
        jax.eval_shape(build(MOMENTUM, **settings), params, MOMENTUM.init(params), BATCH)


@functools.cache
def on_one_device():
    half = model.init("bfloat16")
    return run(
        build(stack(bits=16), count=2, weight=model.tokens, max_norm=0.5),
        half,
        stack(bits=16).init(half),
        2,
    )


@pytest.mark.slow
@needs_jax("0.10.2")
@pytest.mark.parametrize(
    ("kind", "spec"),
    [(AxisType.Auto, P()), (AxisType.Explicit, P(None, None, "data"))],
    ids=["data parallel", "fsdp"],
)
def test_four_devices(kind, spec, piece_by_piece):
    def layer(weights, carry, batch):
        gathered = jax.reshard(weights, P()) if kind == AxisType.Explicit else weights
        return model.layer(gathered, carry, batch)

    tx, specs = stack(bits=16), {"table": P(), "layers": {"w": spec, "b": P()}}
    step = build(tx, layer, count=2, weight=model.tokens, max_norm=0.5)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (kind,))):
        params, batch = jax.device_put((model.init("bfloat16"), BATCH), (specs, P("data")))
        state = tx.init(params)
        shardings = jax.tree.map(lambda x: x.sharding, (params, state))
        step = jax.jit(step, out_shardings=(*shardings, None)).lower(params, state, batch).compile()
        found = step(*step(params, state, batch)[:2], batch)
    weights = [ox.full_precision(*jax.device_get(one[:2])) for one in (found, on_one_device())]
    # Adam magnifies the rounding of a gradient near zero: one bias gets 0 on one device, for -1e-4.
    errors = np.concatenate([*map(np.ravel, jax.tree.leaves(optax.tree.sub(*weights)))])
    assert np.mean(abs(errors) > 1e-3) < 1e-3 and abs(errors).max() < 1e-2
    assert not any(re.search(r"\[3,64,", result) for _, result, _ in collectives(step))


@pytest.mark.slow
@needs_jax("0.10.2")
@pytest.mark.parametrize(
    ("dtype", "settings"),
    [("float32", {}), ("bfloat16", {"count": 4, "weight": model.tokens, "max_norm": 1.0})],
)
def test_temporaries_do_not_grow_with_the_layers(dtype, settings):
    def temporaries(layers):
        params = jax.eval_shape(lambda: model.init(dtype, layers))
        step = jax.jit(build(stack(), **settings), donate_argnums=(0, 1))
        batch = jax.tree.map(lambda x: x[:4, :1], BATCH)
        compiled = step.lower(params, jax.eval_shape(stack().init, params), batch).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    saved_input = 4 * (model.WIDTH * 4 + 16)
    # Before JAX 0.11, the CPU needs one copy of a bfloat16 stack.
    copy = 2 * 65 * 64 if dtype == "bfloat16" and jax.__version_info__ < (0, 11) else 0
    # With fewer layers the biases would count as small, and their gradient would be held.
    assert temporaries(112) - temporaries(80) <= 32 * (saved_input + copy)
