"""Ways to write attention, and things that only look like it. Each is a function of `w` and `ids`.

Queries, keys and values are `[rows, tokens, heads, width]`. `ids` number the documents of a row,
and are 0 for padding, which stands on the left.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn

from tests.helpers import random_like

ROWS, TOKENS, HEADS, WIDTH = 2, 40, 4, 8
_SHAPES = dict.fromkeys("qkv", (ROWS, TOKENS, HEADS, WIDTH))
_SHAPES |= {"table": (HEADS, 2 * TOKENS), "heads": (HEADS,)}
W = random_like({name: np.zeros(shape, "float32") for name, shape in _SHAPES.items()}, 0)
IDS = np.int32([[0] * 3 + [1] * 14 + [2] * 23, [1] * 17 + [2] * 23])
TRIANGLE = np.tril(np.ones((64, 64), "float32"))


def scores(w):
    return jnp.einsum("bqhd,bkhd->bhqk", w["q"], w["k"]) / jnp.sqrt(w["q"].shape[-1])


def mixed(probabilities, w):
    return jnp.einsum("bhqk,bkhd->bqhd", probabilities, w["v"])


def distance(tokens=TOKENS):
    return jnp.arange(tokens)[:, None] - jnp.arange(tokens)


def causal(tokens=TOKENS):
    return jnp.tril(jnp.ones((tokens, tokens), bool))


def packed(ids):
    return (ids[:, None, :, None] == ids[:, None, None, :]) & causal(ids.shape[1])


def padded(ids):
    """The rows of the padding have no key."""
    return (ids[:, None, None, :] > 0) & causal(ids.shape[1])


def with_scores(change):
    return lambda w, ids: mixed(nn.softmax(change(scores(w), w, ids)), w)


def with_softmax(softmax):
    return lambda w, ids: mixed(softmax(jnp.where(causal(), scores(w), -1e30)), w)


def masked(mask, fill=-1e30):
    return with_scores(lambda s, _, ids: jnp.where(mask(ids), s, fill))


def added(mask, fill):
    return with_scores(lambda s, _, ids: s + jnp.where(mask(ids), 0, fill))


plain = with_softmax(nn.softmax)


def heads_first(w, _):
    q, k, v = (w[name].swapaxes(1, 2) for name in "qkv")
    return nn.softmax(jnp.where(~causal(), -jnp.inf, q @ k.mT * 0.3)) @ v


def heads_as_rows(w, _):
    q, k, v = (w[name].swapaxes(1, 2).reshape(-1, TOKENS, WIDTH) for name in "qkv")
    s = (q @ k.mT).reshape(ROWS, HEADS, TOKENS, TOKENS) + jnp.triu(
        jnp.full(causal().shape, -1e9), 1
    )
    return nn.softmax(s).reshape(-1, TOKENS, TOKENS) @ v


def keys_first(w, _):
    s = jnp.einsum("bkhd,bqhd->kbqh", w["k"], w["q"])
    s = jnp.where(causal().T[:, None, :, None], s, -1e9)
    return jnp.einsum("bkhd,kbqh->dhqb", w["v"], nn.softmax(s, 0))


def groups_merged_round_the_softmax(w, ids, mask=lambda _: causal()):
    q, k, v = w["q"].reshape(ROWS, TOKENS, 2, 2, WIDTH), w["k"][:, :, :2], w["v"][:, :, :2]
    s = jnp.einsum("btkgh,bskh->btkgs", q, k).reshape(ROWS, TOKENS, HEADS, TOKENS)
    p = nn.softmax(jnp.where(jnp.expand_dims(mask(ids), -2), s, -2.3819763e38))
    return jnp.einsum("btkgs,bskh->btkgh", p.reshape(ROWS, TOKENS, 2, 2, TOKENS), v)


def groups_folded_into_the_queries(w, _):
    q = w["q"].swapaxes(1, 2).reshape(ROWS, HEADS * TOKENS, WIDTH)
    s = (q @ w["k"][:, :, 0].mT).reshape(ROWS, HEADS, TOKENS, TOKENS)
    return nn.softmax(jnp.where(causal(), s, -1e9)) @ w["v"][:, None, :, 0]


def one_head(q, k, v):
    return nn.softmax(jnp.where(causal(), q @ k.T, -1e9)) @ v


def divided_last(w, _):
    s = jnp.where(causal(), scores(w), -1e30)
    e = jnp.exp(s - s.max(-1, keepdims=True))
    return mixed(e, w) / e.sum(-1).swapaxes(1, 2)[..., None]


def exps_masked(w, _):
    e = jnp.exp(scores(w)) * causal()
    return mixed(e / e.sum(-1, keepdims=True), w)


def with_jaxs_custom_rule(s):
    with jax.softmax_custom_jvp(True):
        return nn.softmax(s)


def by_the_inverse(s):
    e = jnp.exp(s - lax.stop_gradient(s.max(-1))[..., None])
    return e * (1 / e.sum(-1, keepdims=True))


def blended(s, mask, move=lambda same: same):
    flags = mask.astype(s.dtype)
    return s * move(flags) - 1e10 * (1 - flags)


def in_bodies(wrap):
    """The mask is made outside the body."""

    def attention(w, ids):
        mask = causal()
        return wrap(lambda w: mixed(nn.softmax(jnp.where(mask, scores(w), -1e9)), w), w, ids)

    return attention


def _in_a_scan(attend, w, _):
    def layer(q, factor):
        return factor * attend(w | {"q": q}), q.sum()

    return lax.scan(jax.checkpoint(layer), w["q"], w["heads"][:2], reverse=True)


CAUSAL = {
    "plain": plain,
    "heads first": heads_first,
    "heads as rows": heads_as_rows,
    "keys first": keys_first,
    "groups merged round the softmax": groups_merged_round_the_softmax,
    "groups folded into the queries": groups_folded_into_the_queries,
    "JAX's, with groups": lambda w, _: nn.dot_product_attention(
        w["q"], w["k"][:, :, :2], w["v"][:, :, :2], is_causal=True
    ),
    "under two vmaps": lambda w, _: jax.vmap(jax.vmap(one_head, 1))(w["q"], w["k"], w["v"]),
    "shared queries": lambda w, _: jax.vmap(one_head, (None, 0, 0))(
        w["q"][0, :, 0], w["k"][:, :, 0], w["v"][:, :, 0]
    ),
    "a slice of a stored triangle": with_scores(
        lambda s, *_: jnp.where(jnp.asarray(TRIANGLE)[:TOKENS, :TOKENS] == 0, -1e9, s)
    ),
    "multiplied and added": with_scores(lambda s, *_: s - 1e4 * (1 - causal().astype(s.dtype))),
    "blended, as in GPT-2": with_scores(lambda s, *_: blended(s, causal())),
    "scaled after the mask": with_scores(lambda s, *_: jnp.where(causal(), s, -1e9) / 3),
    "a learned scale": with_scores(
        lambda s, w, _: jnp.where(causal(), s * w["heads"][:, None, None], -1e9)
    ),
    "a negative scale": with_scores(lambda s, *_: jnp.where(causal(), -0.5 * s, -1e9)),
    "by log_softmax": with_softmax(lambda s: jnp.exp(nn.log_softmax(s))),
    "by logsumexp": with_softmax(lambda s: jnp.exp(s - nn.logsumexp(s, -1, keepdims=True))),
    "less the highest of all scores": with_softmax(lambda s: nn.softmax(s - s.max())),
    "by the inverse": with_softmax(by_the_inverse),
    "by JAX's custom rule": with_softmax(with_jaxs_custom_rule),
    "softmax with where": lambda w, _: mixed(nn.softmax(scores(w), where=causal()), w),
    "divided last": divided_last,
    "exps masked": exps_masked,
    "with a mask of heads, as in BERT": lambda w, _: mixed(
        jnp.einsum("...hqk,h->...hqk", nn.softmax(scores(w) - 1e9 * ~causal()), IDS[0, :4]), w
    ),
    "with a factor for each query": with_softmax(lambda s: 2 * nn.softmax(s) * W["q"][0, :, 0, :1]),
    "in a checkpoint": in_bodies(lambda attend, w, _: jax.checkpoint(attend)(w)),
    "in a scan": in_bodies(_in_a_scan),
    "in a cond": in_bodies(lambda f, w, ids: lax.cond(ids[0, 0] == 0, f, lambda w: w["q"], w)),
}


def masked_twice(w, ids):
    mask = padded(ids)
    return mixed(jnp.where(mask, nn.softmax(jnp.where(mask, scores(w), -1e9)), 0), w)


def with_a_bias(s, w, mask):
    return jnp.where(mask, s + w["table"][:, distance() + TOKENS], -1e9)


def across(w, mask):
    s = scores(w | {"q": w["q"][:, :24]})
    return mixed(nn.softmax(s if mask is None else jnp.where(mask[:24], s, -1e9)), w)


# Each with how a kernel is to get it.
WINDOW, DENSE, ODD = "in a window", "with a dense mask", "and blocks for rows with no key"
OTHERS = {
    "no mask": (with_scores(lambda s, *_: s), []),
    "a window": (masked(lambda _: (distance() >= 0) & (distance() < 7)), ["causal", WINDOW]),
    "a window on both sides": (masked(lambda _: abs(distance()) <= 5), [WINDOW]),
    "JAX's window": (
        lambda w, _: nn.dot_product_attention(
            *map(w.get, "qkv"), is_causal=True, local_window_size=3
        ),
        ["causal", WINDOW],
    ),
    "chunks": (masked(lambda _: packed(jnp.arange(TOKENS)[None] // 9)), ["causal", DENSE]),
    "a prefix": (masked(lambda _: causal() | (jnp.arange(TOKENS) < 19)), [DENSE]),
    "every other key": (masked(lambda _: causal() & (distance() % 2 == 0)), ["causal", DENSE]),
    "only earlier keys": (masked(lambda _: distance() > 0), ["causal", DENSE]),
    "across": (lambda w, _: across(w, None), []),
    "across, masked": (lambda w, _: across(w, causal()), [DENSE]),
    "packed": (masked(packed), ["causal", DENSE]),
    "padded": (masked(padded), ["causal", DENSE]),
    "padded, with groups": (
        functools.partial(groups_merged_round_the_softmax, mask=lambda ids: padded(ids)[:, 0]),
        ["causal", DENSE],
    ),
    "padded, blended": (with_scores(lambda s, _, ids: blended(s, padded(ids))), ["causal", DENSE]),
    "padded queries": (masked(lambda ids: ids[:, None, :, None] > 0), [DENSE]),
    "padded, added": (added(padded, -1e9), ["causal", DENSE]),
    "padded, added twice": (
        with_scores(lambda s, _, ids: s + ~causal() * -1e9 + (ids[:, None, None] == 0) * -1e9),
        [DENSE, ODD],
    ),
    "padded, as in DistilBERT": (
        with_scores(
            lambda s, _, ids: (
                s - 1e30 * (1.0 - jnp.sign(ids[:, None, None] * ids[:, :1, None, None]))
            )
        ),
        [DENSE, ODD],
    ),
    "a mask that is none": (
        with_scores(lambda s, _, ids: s + (ids[:, None, None] - 1) * 1e-4 * -1e4),
        [DENSE, ODD],
    ),
    "padded, softmax with where": (
        lambda w, ids: mixed(nn.softmax(scores(w), where=padded(ids)), w),
        ["causal", DENSE],
    ),
    "padded, masked twice": (masked_twice, ["causal", DENSE]),
    "a learned bias": (
        with_scores(lambda s, w, _: with_a_bias(s, w, causal())),
        ["causal", "with a bias", ODD],
    ),
    "a learned bias, padded": (
        with_scores(lambda s, w, ids: 2 * with_a_bias(s, w, padded(ids))),
        ["causal", DENSE, "with a bias", ODD],
    ),
    "a bias that hides a mask": (
        with_scores(lambda s, w, ids: s + with_a_bias(0, w, padded(ids))),
        ["with a bias", ODD],
    ),
}

# These are attention, but no kernel's arguments say what they do.
ONLY_IN_BLOCKS = {
    "a cap": with_scores(lambda s, *_: jnp.where(causal(), 2 * jnp.tanh(s / 2), -1e9)),
    "a cap after the mask": with_scores(lambda s, *_: jnp.tanh(jnp.where(causal(), s, -1e9))),
    "a clip": with_scores(lambda s, *_: jnp.clip(s, -1, 1)),
    "a fill of -3": masked(lambda _: causal(), -3.0),
    "a factor that undoes the mask": with_scores(lambda s, *_: jnp.where(causal(), s, -1e9) * 1e-9),
    "a traced factor after the mask": with_scores(
        lambda s, _, ids: jnp.where(causal(), s, -1e9) * ids[:, :1, None, None]
    ),
    "blended with another mask": with_scores(lambda s, *_: blended(s, causal(), jnp.transpose)),
    "a factor for each key": with_scores(lambda s, w, _: s * w["table"][0, :TOKENS]),
    "narrower values": lambda w, ids: plain(w | {"v": w["v"][..., :3]}, ids),
}


@jax.custom_vjp
def doubled_backwards(x):
    return x


doubled_backwards.defvjp(lambda x: (x, None), lambda _, cotangent: (2 * cotangent,))


def with_a_sink(s, w):
    sinks = jnp.broadcast_to(w["heads"][:, None, None], (*s.shape[:-1], 1))
    return nn.softmax(jnp.concatenate([s, sinks], -1))[..., :-1]


def with_dropout(s):
    return nn.softmax(s) * jax.random.bernoulli(jax.random.key(0), 0.9, s.shape[-2:]) / 0.9


def over(totals):
    return lambda w, _: mixed(jnp.exp(s := scores(w)) / totals(s), w)


def with_its_probabilities(w, _):
    p = nn.softmax(scores(w))
    return mixed(p, w), (p**2).sum()


def _shared_exps(totals):
    return lambda w, _: mixed((e := jnp.exp(scores(w))) / totals(e), w)


LOOK_ALIKES = {
    "a softmax over the queries": with_softmax(lambda s: nn.softmax(s, -2)),
    "a softmax over the heads": with_softmax(lambda s: nn.softmax(s, 1)),
    "a softmax over two axes": with_softmax(lambda s: nn.softmax(s, (-2, -1))),
    "transposed probabilities": with_softmax(lambda s: nn.softmax(s).mT),
    "scrambled probabilities": with_softmax(
        lambda s: nn.softmax(s.mT.reshape(8, 25, 64)).reshape(s.shape)
    ),
    "totals along the wrong axis": _shared_exps(lambda e: e.sum(-1)[:, :, None]),
    "totals plus one": _shared_exps(lambda e: 1 + e.sum(-1, keepdims=True)),
    "totals with no gradient": _shared_exps(lambda e: lax.stop_gradient(e.sum(-1, keepdims=True))),
    "totals of some keys": _shared_exps(lambda e: e.sum(-1, keepdims=True, where=causal())),
    "totals of other scores": over(lambda s: jnp.exp(2 * s).sum(-1, keepdims=True)),
    "the maximum of each key": with_softmax(lambda s: nn.softmax(s - s.max(-2, keepdims=True))),
    "a logsumexp of columns": with_softmax(
        lambda s: jnp.exp(s - nn.logsumexp(s, -1)[:, :, None].clip(0))
    ),
    "a sigmoid": with_softmax(nn.sigmoid),
    "squared scores": with_scores(lambda s, *_: s * s),
    "scores with no gradient": with_softmax(lambda s: nn.softmax(lax.stop_gradient(s))),
    "a custom rule": with_softmax(lambda s: nn.softmax(doubled_backwards(s))),
    "probabilities in float8": with_softmax(
        lambda s: nn.softmax(s).astype(jnp.float8_e4m3fn).astype(s.dtype)
    ),
    "probabilities under another mask": with_softmax(lambda s: nn.softmax(s) * causal().T),
    "a factor for each probability": with_softmax(lambda s: nn.softmax(s) * W["q"][0, :, 0, 0]),
    "a mask by the scores": with_scores(lambda s, *_: jnp.where(s > -1, s, -1e9)),
    "a second product": with_scores(lambda s, w, _: s + scores(w | {"k": w["v"]})),
    "a sink": lambda w, _: mixed(with_a_sink(scores(w), w), w),
    "dropout": with_softmax(with_dropout),
    "a loss that reads the probabilities": with_its_probabilities,
}
