"""What is known of a constant mask, against the mask itself."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.attention.rewritten import summaries
from tests.attention.spellings import mixed, scores

TOKENS = 300


def given_to_a_kernel(mask, tokens=TOKENS):
    found = {}

    def kernel(q, k, v, **settings):
        found.update(settings)
        return q

    def attention(w):
        return mixed(jax.nn.softmax(jnp.where(mask(tokens), scores(w), -1e9)), w)

    w = dict.fromkeys("qkv", jax.ShapeDtypeStruct((2, tokens, 2, 8), "float32"))
    summaries(attention, w, kernel=kernel)
    return found


def positions(tokens, dtype="int32"):
    return jnp.arange(tokens, dtype=dtype)[:, None], jnp.arange(tokens, dtype=dtype)


def by(rule, dtype="int32"):
    return lambda tokens: rule(*positions(tokens, dtype))


def with_one_hole(tokens):
    mask = np.tril(np.ones((tokens, tokens), bool))
    mask[200, 100] = False
    return mask


BANDS = {
    "tril": lambda n: jnp.tril(jnp.ones((n, n))),
    "not triu": lambda n: ~jnp.triu(jnp.ones((n, n), bool), 1),
    "NumPy's": lambda n: np.tri(n, dtype=bool),
    "NumPy's positions": lambda n: jnp.asarray(np.arange(n)[:, None] * 2) >= np.arange(n) * 2,
    "transposed": lambda n: jnp.triu(jnp.ones((n, n), bool)).T,
    "a slice off the diagonal": lambda n: jnp.tri(n + 9, dtype=bool)[9:, :n],
    "a window": by(lambda q, k: (k <= q) & (k > q - 128)),
    "a window in floats": by(lambda q, k: jnp.abs(q - k) < 4.5, "float32"),
    "a product of masks": by(lambda q, k: (k <= q) * 1.0 * (q - k < 5)),
    "only itself": lambda n: jnp.eye(n),
    "all": lambda n: jnp.ones((n, n), bool),
}
OTHERS = {
    "a hole": with_one_hole,
    "positions that round": by(lambda q, k: q >= k, "bfloat16"),
    "positions that wrap": by(lambda q, k: q - k < 7, "uint8"),
    "different rates": by(lambda q, k: 2 * q >= k),
    "two bands": by(lambda q, k: (q == k) | (q == k + 5)),
    "a sum of positions": by(lambda q, k: q + k < 400),
    "reversed": lambda n: jnp.tri(n, dtype=bool)[::-1],
    "every other row": lambda n: jnp.tri(2 * n, n, dtype=bool)[::2],
    "a window for each head": by(lambda q, k: abs(q - k) <= jnp.arange(2)[:, None, None]),
    "a stored one for each head": lambda n: np.stack([np.tri(n), np.tri(n).T]),
}


@pytest.mark.parametrize("name", BANDS)
def test_a_band_becomes_settings_that_say_the_same(name):
    settings = given_to_a_kernel(BANDS[name])
    left, right = settings.get("local_window_size", (TOKENS, TOKENS))
    right = 0 if settings.get("is_causal") else right
    said = np.triu(np.tril(np.ones((TOKENS, TOKENS), bool), right), -left)
    assert "mask" not in settings and np.array_equal(said, BANDS[name](TOKENS) != 0)


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_mask_is_passed_whole(name):
    settings = given_to_a_kernel(OTHERS[name])
    assert "mask" in settings and "local_window_size" not in settings
    assert not (settings.get("is_causal") and np.triu(OTHERS[name](TOKENS), 1).any())


def test_a_mask_is_not_repeated_for_the_rows_and_heads():
    def spread(tokens):
        return jnp.ones((2, 2, tokens, tokens), bool) & OTHERS["two bands"](tokens)

    assert given_to_a_kernel(spread)["mask"].shape == (1, 1, TOKENS, TOKENS)


def test_memory_is_linear_in_the_tokens():
    tokens = 2**18
    tracemalloc.start()
    settings = given_to_a_kernel(BANDS["a window"], tokens)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert settings["local_window_size"] == (127, 0) and peak < 1000 * tokens
