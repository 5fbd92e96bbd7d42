import jax.numpy as jnp
import numpy as np
import pytest

import optx_safe as ox
from tests.helpers import assert_same_bits


def test_adds_and_keeps_dtypes(variant):
    params = {"h": jnp.float16(1), "numpy": np.ones(2), "python": 1.0, "frozen": jnp.int32(3)}
    updates = {"h": jnp.float16(0.5), "numpy": np.ones(2), "python": 2.0, "frozen": None}
    expected = {
        "h": jnp.float16(1.5),
        "numpy": jnp.full(2, 2, jnp.float32),
        "python": jnp.float32(3),
        "frozen": jnp.int32(3),
    }
    assert_same_bits(variant(ox.apply_updates)(params, updates), expected)


@pytest.mark.parametrize(
    ("updates", "error", "text"),
    [
        ({"w": jnp.ones(3, jnp.float16)}, ox.DtypeError, r"w +float16, parameter is float32"),
        ({"w": jnp.ones((3, 1))}, ox.ShapeError, r"w +\(3, 1\), parameter is \(3,\)"),
        ({"v": jnp.ones(3)}, ox.StructureError, r"w +missing"),
        (({"w": jnp.ones(3)}, ()), ox.StructureError, r"first of the two results"),
    ],
)
def test_refuses(updates, error, text, variant):
    with pytest.raises(error, match=text):
        variant(ox.apply_updates)({"w": jnp.ones(3)}, updates)


def test_a_parameter_that_is_none_stays_none():
    assert ox.apply_updates({"a": None, "b": 1.0}, {"a": 1.0, "b": 1.0}) == {"a": None, "b": 2}
