import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx_safe as ox
from tests.helpers import TRANSFORMATIONS

PARAMS = {"b": jnp.ones(2), "w": jnp.ones((2, 3), jnp.bfloat16), "act": jnp.tanh}


@pytest.mark.slow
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


def test_missing_leaves_of_a_stateless_optimizer_are_counted():
    params = [jax.ShapeDtypeStruct((), dtype) for dtype in ["float32", "bfloat16"] * 5000]
    state = jax.eval_shape(ox.sgd(0.1).init, params)
    with pytest.raises(ox.StructureError, match="made for 10000 leaves, and there are 9998"):
        ox.check_state(ox.sgd(0.1), state, params[:-2])


def test_names_the_leaf_of_another_dtype_inside_a_partition():
    tx = optax.partition({"x": ox.sgd(0.1, 0.9), "y": ox.sgd(0.1)}, {"a": "x", "b": "y"})
    state = tx.init({"a": 1.0, "b": 1.0})
    with pytest.raises(ox.DtypeError, match=r"b +float16, was float32"):
        ox.check_state(tx, state, {"a": 1.0, "b": jnp.float16(1)})


def test_names_another_grad_dtype():
    state = ox.mixed_precision(ox.sgd(0.1)).init({"w": 1.0})
    with pytest.raises(ox.DtypeError, match=r"(?s)gradients of other.*w +float16, was float32"):
        ox.check_state(ox.mixed_precision(ox.sgd(0.1), grad_dtype="float16"), state, {"w": 1.0})
