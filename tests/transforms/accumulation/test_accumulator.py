import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optx_safe as ox
from tests.helpers import assert_same_bits


def test_taking_from_an_empty_one_changes_nothing(variant):
    acc = ox.accumulator()
    state = acc.init({"w": jnp.ones(2, jnp.float16)})
    assert_same_bits(variant(acc.take)(state), ({"w": jnp.zeros(2, jnp.float16)}, state))


def test_weighted_float16_mean_does_not_overflow():
    acc, big = ox.accumulator(), jnp.float16(60000)
    state = acc.add(acc.add(acc.init(big), big, weight=3), big * 0, weight=1)
    assert_same_bits(acc.take(state)[0], jnp.float16(45000))


def test_stale_gradients_are_counted_and_a_nan_leaves_with_take():
    acc = ox.accumulator("sum")
    _, state = acc.take(acc.add(acc.init(0.0), np.nan))

    def add(state, call):
        return acc.add(state, call[0], local_step=call[1]), None

    state, _ = jax.lax.scan(add, state, (jnp.array([np.nan, 2, 3]), jnp.array([0, 1, 1])))
    assert (state.count, state.dropped, acc.take(state)[0]) == (2, 1, 5)


@pytest.mark.parametrize(
    ("leaf", "error", "text"),
    [
        (jnp.ones((4, 2), jnp.float16), ox.DtypeError, "float16"),
        (jnp.ones((4, 3)), ox.ShapeError, r"\(4, 3\)"),
        (jnp.ones(2), ox.ShapeError, r"\(2,\)"),
    ],
)
def test_the_declaration_is_enforced_by_name(leaf, error, text):
    acc = ox.accumulator(dtype=jnp.float32, shape=(None, 2), name="encoder")
    with pytest.raises(error, match=f"(?s)accumulator 'encoder'.*{text}, declared"):
        acc.init(leaf)
    with pytest.raises(error, match=f"(?s)accumulator 'encoder'.*{text}"):
        acc.add(acc.init(jnp.ones((4, 2))), leaf)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_exports(platform):
    acc = ox.accumulator()
    mean = jax.jit(lambda g: acc.take(acc.add(acc.init(g), g))[0])
    assert jax.export.export(mean, platforms=[platform])(jnp.ones(2)).out_avals[0].shape == (2,)
