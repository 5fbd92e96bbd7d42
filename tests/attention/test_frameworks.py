"""The attention of other projects' layers."""

import equinox as eqx
import jax
import pytest

from tests.attention.rewritten import assert_as_in_jax, stand_in, summaries
from tests.attention.spellings import IDS, W, causal, mixed, scores

pytestmark = pytest.mark.usefixtures("small_blocks", "lenient")
X = W["q"].reshape(*IDS.shape, -1)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [None, stand_in])
def test_flaxs_masks_are_floats_and_its_padding_leaves_rows_with_no_key(nnx, kernel):
    graph, params = nnx.split(nnx.MultiHeadAttention(4, 32, decode=False, rngs=nnx.Rngs(0)))

    def attend(params, ids):
        padding = nnx.make_attention_mask(ids > 0, ids > 0)
        return nnx.merge(graph, params)(
            X, mask=nnx.combine_masks(padding, nnx.make_causal_mask(ids))
        )

    (found,) = assert_as_in_jax(attend, params, IDS, kernel=kernel)
    assert found.how.startswith("your kernel, causal" if kernel else "blocks")


def test_equinox_maps_one_head_of_one_row():
    layer = eqx.nn.MultiheadAttention(4, 32, key=jax.random.key(0))
    (found,) = summaries(jax.vmap(lambda x: layer(x, x, x, causal())), X, kernel=stand_in)
    assert found == ("8 x 40 queries x 40 keys", "your kernel, causal", "")


@pytest.mark.parametrize(
    "wrap",
    [
        jax.checkpoint,
        lambda f: lambda w: jax.lax.scan(lambda q, _: f(w | {"q": q}), w["q"], length=2),
    ],
)
def test_probabilities_that_a_layer_returns_and_nobody_reads_are_no_obstacle(wrap):
    def layer(w):
        probabilities = jax.nn.softmax(scores(w))
        return mixed(probabilities, w), probabilities

    (unread,) = summaries(lambda w: wrap(layer)(w)[0], W, kernel=stand_in)
    (read,) = summaries(wrap(layer), W, kernel=stand_in)
    assert (unread.how, read.how) == ("your kernel", "as written") and "reads" in read.why
