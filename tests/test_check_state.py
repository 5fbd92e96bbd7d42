import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx_safe as ox
from tests.helpers import TRANSFORMATIONS

PARAMS = {"b": jnp.ones(2), "w": jnp.ones((2, 3), jnp.bfloat16), "act": jnp.tanh}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_numpy_state_passes_until_the_parameters_change_dtype(name):
    tx = TRANSFORMATIONS[name]
    state = jax.tree.map(np.asarray, tx.init(PARAMS))
    ox.check_state(tx, state, PARAMS)
    with pytest.raises(ox.DtypeError, match=r"w +float16, was bfloat16"):
        ox.check_state(tx, state, PARAMS | {"w": jnp.ones((2, 3), jnp.float16)})


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"b": np.ones(2, np.float16)}, ox.DtypeError, r"e_x/b +float16, init builds float32"),
        ({"b": np.ones(3)}, ox.ShapeError, r"e_x/b +\(3,\), init builds \(2,\)"),
        ({"c": np.ones(2)}, ox.StructureError, r"e_x/c +unexpected"),
    ],
)
def test_names_what_differs(change, error, text):
    state = ox.adadelta().init(PARAMS)
    with pytest.raises(error, match=text):
        ox.check_state(ox.adadelta(), state._replace(e_x=state.e_x | change), PARAMS)


def test_allocates_nothing():
    params = jax.ShapeDtypeStruct((10**6, 10**6), jnp.float32)
    state = jax.eval_shape(optax.adam(0.1).init, params)
    ox.check_state(optax.adam(0.1), state, params)
    with pytest.raises(ox.StructureError, match=r"trace +missing"):
        ox.check_state(optax.sgd(0.1, 0.9), state, params)
