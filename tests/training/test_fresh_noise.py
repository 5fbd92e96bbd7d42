"""Random numbers and a model's own state, across micro-batches."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optx_safe as ox
from tests.helpers import assert_close, quick
from tests.training.steps import TX

X, KEY = jnp.arange(8.0).reshape(8, 1), jax.random.key(1)


def normal(key):
    return jax.random.normal(key)


def in_a_scan(key):
    return jax.lax.scan(lambda _, key: (0, normal(key)), 0, jax.random.split(key, 2))[1][1]


def dropped(key):
    return nn.Dropout(0.5, deterministic=False).apply({}, 1.5 ** jnp.arange(32), rngs=key).sum()


def draws(noise, count, *args, **kwargs):
    def loss(w, x, *args, **kwargs):
        drawn = noise(*args, **kwargs)
        return w * drawn, drawn

    (_, drawn), grad = ox.microbatched_grad(loss, count, has_aux=True)(1.0, X, *args, **kwargs)
    assert_close(grad, drawn.mean(), atol=1e-6)
    return drawn


@pytest.mark.slow
@pytest.mark.parametrize(
    ("noise", "key"),
    [
        (normal, KEY),
        (normal, jax.random.PRNGKey(1)),
        (normal, np.array([0, 1], np.uint32)),
        (jax.jit(normal), jax.random.key(1, impl="rbg")),
        (jax.checkpoint(normal), KEY),
        (in_a_scan, KEY),
        (lambda key: jax.lax.cond(True, normal, normal, key), KEY),
        (lambda key: jax.random.gamma(key, 2.0), KEY),
        (lambda key: jax.random.poisson(key, 1e4).astype("float32"), KEY),
        (lambda key: jax.random.binomial(key, 1e6, 0.5), jax.random.PRNGKey(1)),
        (lambda step: normal(jax.random.fold_in(KEY, step)), jnp.int32(3)),
        (dropped, {"dropout": KEY}),
    ],
)
def test_each_micro_batch_draws_its_own(noise, key):
    assert len(np.unique(draws(noise, 4, key))) == 4
    assert_close(draws(noise, 1, key)[0], noise(key))


@pytest.mark.parametrize("key", [KEY, jax.random.PRNGKey(1)], ids=["typed", "raw"])
def test_one_key_gives_the_same_inside_and_outside_a_checkpoint(key):
    def difference(key):
        def draw(key):
            return normal(jax.random.split(key)[1])

        return jax.checkpoint(draw)(key) - draw(key)

    assert_close(draws(difference, 2, key), np.zeros(2), atol=1e-6)


def test_a_key_that_a_loop_makes_from_an_integer_is_refused():
    def in_a_loop(seed):
        return jax.lax.map(lambda i: normal(jax.random.key(seed + i)), jnp.arange(2)).sum()

    with pytest.raises(ValueError, match=r"(?s)^microbatched_grad: .*Make the key first"):
        draws(in_a_loop, 2, jnp.int32(0))


def test_so_with_a_keyword_or_a_key_that_the_step_was_given():
    assert len(np.unique(draws(normal, 4, key=KEY))) == 4
    assert len(np.unique(jax.jit(lambda key: draws_in(key))(KEY))) == 4


def test_a_key_that_the_loss_of_a_step_closes_over_stays_fixed():
    @jax.jit
    def drawn(key):
        step = ox.train_step(TX, lambda w, x: (w, normal(key)), count=2, has_aux=True)
        return step(1.0, TX.init(1.0), X)[2]["aux"]

    assert_close(drawn(KEY), np.full(2, normal(KEY)))


def onwards(x, key):
    return x + 1, jax.random.split(key)[0]


BESIDE_THE_BATCH = {
    "while_loop": lambda *pair: jax.lax.while_loop(lambda c: c[0] < 2, lambda c: onwards(*c), pair),
    "scan": lambda *pair: jax.lax.scan(lambda c, _: (onwards(*c), None), pair, length=2)[0],
    "cond": lambda x, key: jax.lax.cond(x < 1, onwards, onwards, x, key),
    "jit": jax.jit(onwards),
    "checkpoint": jax.checkpoint(onwards),
    "barrier": lambda *pair: jax.lax.optimization_barrier(pair),
}


@pytest.mark.parametrize("name", quick(BESIDE_THE_BATCH, "while_loop", "jit"))
def test_a_key_is_fresh_whatever_it_has_passed_through(name):
    def loss(w, x, key):
        return w, normal(BESIDE_THE_BATCH[name](0 * x.sum(), key)[1])

    first, second = ox.microbatched_grad(loss, 2, has_aux=True)(1.0, X, KEY)[0][1]
    info = ox.train_step(TX, loss, count=2, has_aux=True)(1.0, TX.init(1.0), X, KEY)[2]
    assert first != second
    assert_close(info["aux"], np.array([first, second]))


@pytest.mark.parametrize(
    "key_of",
    [
        lambda step: jax.lax.fori_loop(0, step, lambda _, key: jax.random.split(key)[0], KEY),
        lambda step: jax.lax.cond(step > 0, lambda: KEY, lambda: jax.random.key(2)),
    ],
    ids=["turns", "branch"],
)
def test_so_is_one_that_an_argument_only_steers(key_of):
    assert len(np.unique(draws(lambda step: normal(key_of(step)), 2, jnp.int32(3)))) == 2


def draws_in(key):
    return ox.microbatched_grad(lambda w, x: (w, normal(key)), 4, has_aux=True)(1.0, X)[0][1]


def test_a_constant_seed_and_a_key_in_the_batch_are_used_as_they_are():
    assert_close(draws(lambda _: normal(jax.random.key(1)), 4, KEY), normal(KEY))
    keys = jax.random.split(KEY, 4)
    f = ox.microbatched_grad(lambda w, keys: (w, normal(keys[0])), 4, has_aux=True)
    assert_close(f(1.0, keys)[0][1], jax.vmap(normal)(keys))


def test_a_change_to_an_nnx_model_must_be_returned(nnx):
    def loss(model, x):
        return model(x).sum()

    def returning(model, x):
        return loss(model, x), nnx.state(model, nnx.BatchStat)

    model = nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"(?s)^microbatched_grad: .*mean.*has_aux=True"):
        ox.microbatched_grad(loss, 2)(model, X)
    with pytest.raises(ValueError, match="would be lost"):
        ox.microbatched_grad(lambda w, x, model: w * loss(model, x), 2)(1.0, X, model)
    stats = ox.microbatched_grad(returning, 2, has_aux=True)(model, X)[0][1]
    nnx.update(model, jax.tree.map(lambda x: x.mean(0), stats))
    assert model.mean[...] == 3.5 / 2
    model.eval()
    assert jnp.isfinite(ox.microbatched_grad(loss, 2)(model, X)[0])
