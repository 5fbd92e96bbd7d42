"""Attention is found however it is written, and gives JAX's own result and gradients."""

import jax.numpy as jnp
import numpy as np
import pytest

from optx_safe._attention.rewriting import Rewriter
from tests.attention import spellings
from tests.attention.rewritten import (
    assert_as_in_jax,
    rewritten,
    stand_in,
    summaries,
    with_gradients,
)
from tests.attention.spellings import CAUSAL, IDS, LOOK_ALIKES, ONLY_IN_BLOCKS, OTHERS, W
from tests.helpers import quick

pytestmark = pytest.mark.usefixtures("small_blocks")
ALL = {name: (function, ["causal"]) for name, function in CAUSAL.items()} | OTHERS


@pytest.mark.parametrize("name", ALL)
def test_a_kernel_gets_what_is_constant_as_a_setting(name):
    function, features = ALL[name]
    (found,) = summaries(function, W, IDS, kernel=stand_in)
    assert (found.how, found.why) == (", ".join(["your kernel", *features]), "")


@pytest.mark.parametrize("name", quick(ALL, "padded, added"))
def test_a_kernel_and_blocks_both_give_jaxs_result(name):
    function, _ = ALL[name]
    expected = with_gradients(function, W, IDS)
    assert_as_in_jax(function, W, IDS, kernel=stand_in, expected=expected)
    (found,) = assert_as_in_jax(function, W, IDS, expected=expected)
    assert found.how.startswith("blocks") and "CPU" in found.why
    assert name not in CAUSAL or found.how.endswith(", 6 of 9 pairs")


@pytest.mark.parametrize("name", quick(ONLY_IN_BLOCKS, "a cap"))
def test_blocks_take_what_a_kernel_cannot_express(name):
    (found,) = assert_as_in_jax(ONLY_IN_BLOCKS[name], W, IDS, kernel=stand_in)
    assert found.how.startswith("blocks") and found.why


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_is_left_as_it_is(name):
    found = summaries(LOOK_ALIKES[name], W, IDS, kernel=stand_in)
    assert all(one.how == "as written" and one.why for one in found)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [None, stand_in])
@pytest.mark.parametrize("spelling", [spellings.masked, spellings.added])
def test_a_row_with_no_key_under_an_infinite_fill_is_nan_as_in_jax(spelling, kernel):
    function = spelling(spellings.padded, -jnp.inf)
    found, (gradients,) = with_gradients(rewritten(function, Rewriter(kernel)), W, IDS)
    np.testing.assert_allclose(found, function(W, IDS), atol=1e-5)
    assert np.isnan(found[0, :3]).all() and np.isnan(gradients["v"][0]).any()
    assert_as_in_jax(function, W, IDS + 1, kernel=kernel)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [None, stand_in])
def test_a_row_with_no_key_under_a_small_added_fill_keeps_its_scores(kernel):
    # Float32 has a step of 1e-3 at 10,000.
    assert_as_in_jax(spellings.added(spellings.padded, -1e4), W, IDS, kernel=kernel, tolerance=2e-3)
