"""Large values in tiles: the same result, whatever the loss and the length."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx_safe as ox
from optx_safe._ir import tiling
from tests.helpers import quick, random_like
from tests.training import plans
from tests.training.steps import TX, assert_ordinary, error, ordinary, plan_of, run, shape

WORDS, SIZE = 601, 8  # A prime vocabulary, so that its last block is short.


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def preference(logits, labels):
    chosen, rejected = cross_entropy(logits, labels).sum(1)
    return -jax.nn.log_sigmoid(0.1 * (rejected - chosen))


def by_numbered_rows(logits, labels):
    flat = jax.nn.log_softmax(logits.reshape(-1, logits.shape[-1]))
    return -flat[jnp.arange(labels.size), labels.ravel()].mean()


def smoothed(logits, labels):
    targets = optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[-1]), 0.1)
    return optax.softmax_cross_entropy(logits, targets).mean()


def picked_beside_an_entropy(logits, labels):
    """The pick is shifted by a token and the entropy is not, so they share no axis of tokens."""
    logs = jax.nn.log_softmax(logits)
    picked = jnp.take_along_axis(logs[:, :-1], labels[:, 1:, None], -1)
    return jnp.exp(picked).mean() + jnp.mean(jnp.sum(jnp.exp(logs) * logs, -1))


HEADS = {
    "masked": lambda z, y: cross_entropy(z, y).mean(where=y % 3 > 0),
    "capped, with a z-loss": lambda z, y: jnp.mean(
        cross_entropy(5 * jnp.tanh(z / 5), y) + 0.01 * jax.nn.logsumexp(z, -1) ** 2
    ),
    "flattened": lambda z, y: cross_entropy(z.reshape(-1, z.shape[-1]), y.ravel()).mean(),
    "shifted": lambda z, y: cross_entropy(z[:, :-1], y[:, 1:]).mean(),
    "numbered rows": by_numbered_rows,
    "smoothed": smoothed,
    "preference": preference,
    "picked beside an entropy": picked_beside_an_entropy,
    "top five": lambda z, y: jnp.mean(cross_entropy(z, y) + jax.lax.top_k(z, 5)[0].mean(-1)),
}


def by_hand(q, k, v):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / 2
    scores = jnp.where(jnp.tril(jnp.ones(scores.shape[-2:], bool)), scores, -1e9)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)


def with_a_window(q, k, v):
    distance = jnp.arange(q.shape[1])[:, None] - jnp.arange(q.shape[1])
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    weights = jnp.exp(jnp.tanh(q @ k.mT) - 0.1 * jnp.abs(distance)) * (jnp.abs(distance) < 9)
    return (weights / weights.sum(-1, keepdims=True) @ v).swapaxes(1, 2)


def by_a_switch(q, k, v):
    return jax.lax.cond(jnp.sin(50 * q[0, 0, 0, 0]) > 0, by_hand, with_a_window, q, k, v)


ATTENTIONS = {
    "JAX's, with grouped heads": lambda q, k, v: jax.nn.dot_product_attention(
        q, k[:, :, :1], v[:, :, :1], is_causal=True
    ),
    "by hand": by_hand,
    "with a window": with_a_window,
    "in a conditional": by_a_switch,
}


def language_model(head, attention=None):
    def block(x, w):
        if attention:
            q, k, v = (jnp.tanh(x @ own).reshape(*x.shape[:2], 2, -1) for own in w["attention"])
            x += attention(q, k, v).reshape(x.shape)
        return x + (jax.nn.silu(x @ w["gate"]) * (x @ w["up"])) @ w["down"], None

    def loss(params, tokens):
        x, _ = jax.lax.scan(block, params["table"][tokens], params["layers"])
        return head(x @ params["table"].T, jnp.roll(tokens, 1, 1))

    return loss


def shapes(words, size, hidden):
    mlp = {"gate": shape(2, size, hidden), "up": shape(2, size, hidden)}
    layers = mlp | {"down": shape(2, hidden, size), "attention": [shape(2, size, size)] * 3}
    return {"table": shape(words, size), "layers": layers}


PARAMS = random_like(jax.tree.map(jnp.zeros_like, shapes(WORDS, SIZE, 64)), 0, 0.2)
TOKENS = jnp.asarray(np.random.default_rng(0).integers(0, WORDS, (4, 37)))
CASES = {name: language_model(head) for name, head in HEADS.items()}
CASES |= {name: language_model(HEADS["masked"], own) for name, own in ATTENTIONS.items()}

COVERED = "masked", "flattened"  # Each attention's head is masked, and numbered rows are flattened.


# Its logits are needed twice, and the axis of its tiles is merged with another.
@pytest.mark.parametrize("name", quick([x for x in CASES if x not in COVERED], "numbered rows"))
def test_tiles_give_the_ordinary_step(name, monkeypatch):
    plans.force("in tiles", monkeypatch, tile=2**10)
    loops, in_tiles = [], tiling._in_tiles
    monkeypatch.setattr(tiling, "_in_tiles", lambda *own: loops.append(own) or in_tiles(*own))
    assert_ordinary(TX, CASES[name], PARAMS, TOKENS, count=2, max_norm=0.5)
    assert len(loops) >= 3


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2])
def test_bfloat16_tiles_follow_the_float32_gradient(count, monkeypatch):
    plans.force("in tiles", monkeypatch)
    loss = language_model(lambda z, y: HEADS["masked"](z.astype("float32"), y), by_hand)
    tx = ox.mixed_precision(ox.quantize_state(optax.sgd(1.0, 0.9)))
    half = optax.tree.cast(PARAMS, "bfloat16")
    found = run(jax.jit(ox.train_step(tx, loss, count=count)), tx, half, TOKENS, steps=1)
    wide = optax.tree.cast(half, "float32")
    expected = run(ordinary(optax.sgd(1.0), loss, count), optax.sgd(1.0), wide, TOKENS, steps=1)
    off, moved = (optax.tree.sub(x, expected[0]) for x in (ox.full_precision(*found[:2]), wide))
    # Each activation has 8 bits, and some dozens of them lie between a weight and the loss.
    assert optax.tree.norm(off) < 0.03 * optax.tree.norm(moved)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_no_large_value_is_held_whole(name):
    rows, length, words = 2, 8191, 50_257
    plan = plan_of(TX, CASES[name], shapes(words, 64, 256), shape(rows, length, dtype="int32"))
    assert not plan.whole
    # The scores of both heads are a third of the logits. A CPU's tiles and their copies are less.
    assert plan.peak_bytes - plan.held_bytes < 4 * rows * length * words / 6


def distilled(own, other, tokens):
    return optax.losses.kl_divergence(jax.nn.log_softmax(own()), jax.nn.softmax(other())).mean()


def beside_a_reference(own, other, tokens):
    gain = cross_entropy(other(), tokens) - cross_entropy(own(), tokens)
    return jnp.mean(jnp.exp(gain) - gain)


@pytest.mark.parametrize("compare", quick([distilled, beside_a_reference], distilled))
def test_no_logits_are_held_whole_while_a_second_model_runs(compare):
    def loss(params, tokens, frozen):
        logits = language_model(lambda z, _: z)
        return compare(lambda: logits(params, tokens), lambda: logits(frozen, tokens), tokens)

    rows, length, words = 2, 8191, 50_257
    params = shapes(words, 64, 256)
    plan = plan_of(TX, loss, params, shape(rows, length, dtype="int32"), params)
    assert plan.peak_bytes - plan.held_bytes < 4 * rows * length * words / 8


def test_a_tied_tables_gradient_is_never_whole():
    params = shapes(128_256, 1024, 256)
    plan = plan_of(TX, CASES["masked"], params, shape(4, 512, dtype="int32"), count=4)
    assert not plan.late and plan.peak_bytes - plan.held_bytes < 4 * params["table"].size * 0.7


@pytest.mark.parametrize(
    ("change", "dtype", "cause"),
    [
        (lambda z: jnp.fft.rfft(z).real, "float32", "fft"),
        (lambda z: z * jax.random.bernoulli(jax.random.key(0), 0.9, z.shape), "uint32", "random"),
    ],
)
def test_the_plan_names_what_stays_whole(change, dtype, cause):
    plan = plan_of(TX, lambda w, x: error(change(x @ w)), shape(64, 8192), shape(8192, 64))
    assert cause in dict(plan.whole)[f"{dtype}[8192,8192]"]


def test_a_small_model_is_not_tiled():
    loss = CASES["by hand"]
    assert plan_of(TX, loss, PARAMS, TOKENS, skip_nonfinite=False).work <= 4 / 3
