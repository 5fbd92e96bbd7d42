"""The way to cuDNN, with a stand-in that refuses what it refuses and is NaN where it may be."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from optx_safe._attention import cudnn
from optx_safe._ir import platforms
from tests.attention import spellings
from tests.attention.rewritten import assert_as_in_jax, stand_in, summaries
from tests.attention.spellings import causal, distance, mixed, packed, padded, scores
from tests.helpers import quick, random_like

pytestmark = pytest.mark.usefixtures("small_blocks")


def like_cudnn(q, k, v, bias, mask, *, is_causal, local_window_size, **settings):
    assert q.dtype == k.dtype == v.dtype and q.dtype.itemsize == 2
    assert q.shape[3] == v.shape[3] and q.shape[3] % 8 == 0
    dense = [array for array in (bias, mask) if array is not None]
    assert all(array.shape[2:] == (q.shape[1], k.shape[1]) for array in dense)
    assert local_window_size is None or (is_causal and local_window_size[1] == 0 and not dense)
    if bias is not None:
        assert bias.dtype == q.dtype
        if bias.shape[:2] != (1, q.shape[2]) or max(len(array) for array in dense) > 1:
            bias = jax.lax.stop_gradient(bias)
    settings |= {"is_causal": is_causal, "local_window_size": local_window_size}
    result = stand_in(q, k, v, bias, mask, **settings)
    return result * jnp.nan if dense and (q.shape[1] % 128 or k.shape[1] % 128) else result


@pytest.fixture(autouse=True)
def _on_a_gpu():
    cudnn._problem.cache_clear()
    with platforms.assumed("cuda"):
        yield
    cudnn._problem.cache_clear()


@pytest.fixture
def with_cudnn(monkeypatch):
    monkeypatch.setattr(cudnn, "_kernel", like_cudnn)


def arguments(tokens=65, width=12, dtype="bfloat16"):
    shapes = dict.fromkeys("qkv", (2, tokens, 2, width)) | {"table": (2, 2 * tokens)}
    ids = np.int32([np.arange(tokens) // 9, 1 + np.arange(tokens) // 40])
    return random_like({name: jnp.zeros(shape, dtype) for name, shape in shapes.items()}, 0), ids


def attention(mask, bias=lambda w, tokens: 0):
    def attend(w, ids):
        s = (scores(w) + bias(w, ids.shape[1])).astype("float32")
        s = s if mask is None else jnp.where(mask(ids), s, -1e30)
        return mixed(jax.nn.softmax(s).astype(w["v"].dtype), w)

    return attend


def learned(w, tokens):
    return w["table"][:, distance(tokens) + tokens]


CAUSAL = attention(lambda ids: causal(ids.shape[1]))
TAKEN = {
    "causal": CAUSAL,
    "a window": attention(lambda _: (distance(65) >= 0) & (distance(65) < 9)),
    "a window on both sides": attention(lambda _: abs(distance(65)) < 9),
    "packed": attention(packed),
    "padded": attention(padded),
    "padded keys": attention(lambda ids: ids[:, None, None] > 0),
    "a bias": attention(None, learned),
    "a mask that is added": attention(None, lambda w, n: ~causal(n) * jnp.bfloat16(-1e9)),
    "a bias in a window": attention(lambda _: (distance(65) >= 0) & (distance(65) < 9), learned),
    "narrower values": lambda w, ids: CAUSAL(w | {"v": w["v"][..., :5]}, ids),
    "widened queries and keys": lambda w, ids: CAUSAL(
        w | optax.tree.cast({"q": w["q"], "k": w["k"]}, "float32"), ids
    ),
}


@pytest.mark.parametrize("name", quick(TAKEN, "padded"))
def test_it_gives_jaxs_result_at_sizes_that_have_to_be_padded(name, with_cudnn):
    # Both round several times to 8 bits, in different places.
    (found,) = assert_as_in_jax(TAKEN[name], *arguments(), tolerance=0.03)
    assert found.how.startswith("cuDNN") and not found.why


def with_a_wide_result(w, _):
    weights = jax.nn.softmax(scores(w))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, w["v"], preferred_element_type="float32")


@pytest.mark.parametrize(
    ("function", "settings", "reason"),
    [
        (CAUSAL, {"dtype": "float32"}, "float32"),
        (lambda w, _: mixed(jax.nn.softmax(scores(w).astype("float32")), w), {}, "float32"),
        (with_a_wide_result, {}, "float32"),
        (attention(None, lambda w, n: learned(w, n).astype("float32") / 3), {}, "bias in"),
        (attention(packed, learned), {}, "the same for all rows"),
        (CAUSAL, {"tokens": 32}, "too short"),
        (spellings.with_scores(lambda s, *_: jnp.tanh(s)), {}, "capped"),
    ],
)
def test_it_is_not_given_what_it_would_narrow_or_cannot_take(
    function, settings, reason, with_cudnn
):
    (found,) = summaries(function, *arguments(**settings))
    assert not found.how.startswith("cuDNN") and reason in found.why


@pytest.mark.parametrize(("mask", "how"), [(packed, "blocks"), (lambda _: causal(2**16), "cuDNN")])
def test_only_a_mask_that_is_a_setting_may_be_huge(mask, how, with_cudnn):
    w = dict.fromkeys("qkv", jax.ShapeDtypeStruct((1, 2**16, 2, 8), "bfloat16"))
    (found,) = summaries(attention(mask), w, jax.ShapeDtypeStruct((1, 2**16), "int32"))
    assert found.how.startswith(how)


def test_a_wide_result_that_is_narrowed_at_once_is_no_obstacle(with_cudnn):
    (found,) = summaries(lambda *own: with_a_wide_result(*own).astype("bfloat16"), *arguments())
    assert found.how == "cuDNN"


@pytest.mark.slow
@pytest.mark.parametrize("fill", [-1e30, -jnp.inf])
def test_a_gpu_skips_by_the_constant_part_of_a_mask_and_never_branches(fill):
    function = spellings.masked(padded if fill > -jnp.inf else packed, fill)
    (found,) = assert_as_in_jax(function, spellings.W, spellings.IDS)
    assert found.how == "blocks of 16 x 16, 6 of 9 pairs"


def test_a_gpu_keeps_to_tiles_where_no_constant_mask_spares_blocks():
    (found,) = summaries(spellings.added(padded, -1e9), spellings.W, spellings.IDS)
    assert found.how == "as written" and "no constant mask" in found.why


def test_blocks_stand_in_where_it_is_missing():
    if jax.default_backend() == "gpu":
        pytest.skip("It is not missing here.")
    (found,) = summaries(CAUSAL, *arguments())
    assert found.how.startswith("blocks") and "cuDNN" in found.why


FAULTS = {
    "none": like_cudnn,
    "it ignores the mask": lambda *own, **settings: like_cudnn(*own[:4], None, **settings),
    "a wrong gradient": lambda q, *own, **settings: like_cudnn(
        spellings.doubled_backwards(q), *own, **settings
    ),
    "NaN": lambda *own, **settings: like_cudnn(*own, **settings) * jnp.nan,
}


@pytest.mark.parametrize("fault", quick(FAULTS, "a wrong gradient"))
def test_a_device_tries_it_once_and_uses_it_only_if_it_is_right(fault, monkeypatch):
    lengths = []

    def kernel(q, *own, **settings):
        lengths.append(q.shape[1])
        return FAULTS[fault](q, *own, **settings)

    monkeypatch.setattr(cudnn, "_kernel", kernel)
    monkeypatch.setattr(cudnn, "_gpu", lambda: jax.devices()[0])
    for _ in range(2):
        (found,) = summaries(TAKEN["packed"], *arguments())
        assert found.how.startswith("cuDNN" if fault == "none" else "blocks")
        assert ("trial" in found.why) == (fault != "none")
    assert lengths.count(cudnn._TRIAL_LENGTH) == 1
