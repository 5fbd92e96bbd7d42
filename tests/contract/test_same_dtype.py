import jax.numpy as jnp
import numpy as np
import pytest

import optx_safe as ox

HALF, SINGLE = jnp.ones(2, jnp.float16), jnp.ones(2)


@pytest.mark.parametrize(
    ("tree", "dtype", "expected"),
    [
        ([], None, "float32"),
        (None, None, "float32"),
        ([None], "bfloat16", "bfloat16"),
        ({"a": HALF, "b": [None, HALF]}, None, "float16"),
        (HALF, np.float16, "float16"),
        ([1.0, np.ones(2), SINGLE], None, "float32"),
        ({"a": HALF}.values(), None, "float16"),
        ([jnp.ones(1, jnp.float8_e4m3fn)], None, "float8_e4m3fn"),
    ],
)
def test_returns_the_common_dtype(tree, dtype, expected):
    assert ox.assert_same_float_dtype(tree, dtype) == jnp.dtype(expected)


@pytest.mark.parametrize(
    ("tree", "dtype", "text"),
    [
        ((x for x in [None, SINGLE, HALF]), None, r"2 +float16, but item 1 is float32"),
        ({"w": HALF}, jnp.float32, r"w +float16, but `dtype` is float32"),
        ([jnp.int32(1)], None, r"0 +int32, not a real float"),
        ([SINGLE, 1j], None, r"1 +complex64, but item 0 is float32"),
        ("text", None, r"str, not a real float"),
    ],
)
def test_names_the_offender(tree, dtype, text):
    with pytest.raises(ox.DtypeError, match=text):
        ox.assert_same_float_dtype(tree, dtype)


def test_dtype_must_be_a_float():
    with pytest.raises(ValueError, match="`dtype`"):
        ox.assert_same_float_dtype([], jnp.int32)
