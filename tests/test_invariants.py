import chex
import jax
import jax.numpy as jnp
import optax
import pytest

import optx_safe as ox
from optx_safe.testing import check_transformation
from tests.helpers import TRANSFORMATIONS, assert_close, enable_x64, train

DTYPES = ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]


@pytest.mark.parametrize("name", TRANSFORMATIONS)
@pytest.mark.parametrize("dtypes", [["float16"], ["bfloat16"], ["float32"], DTYPES], ids="+".join)
def test_invariants_under_strict_promotion(name, dtypes):
    tx = TRANSFORMATIONS[name]
    assert isinstance(tx, optax.GradientTransformationExtraArgs)
    with enable_x64("float64" in dtypes), jax.numpy_dtype_promotion("strict"):
        params = {dtype: jnp.linspace(-1, 1, 6).reshape(2, 3).astype(dtype) for dtype in dtypes}
        check_transformation(tx, params, unused_argument=1)
        assert name in ("int8-residual", "quantized") or all(
            leaf.itemsize >= 4 or leaf.dtype == bool for leaf in jax.tree.leaves(tx.init(params))
        )


@pytest.mark.parametrize(
    "tx",
    [
        ox.accumulate(optax.adam(0.1), 2, accumulator_dtype=jnp.bfloat16),
        ox.accumulate(ox.accumulate(ox.sgd(0.1), 2), 2, axis_name="data"),
        ox.loss_scaling(optax.adam(0.1), growth_interval=2),
        ox.skip_nonfinite(ox.mixed_precision(optax.adam(0.1), grad_dtype=jnp.float16)),
        optax.inject_hyperparams(ox.accumulate)(ox.sgd(0.1), every_k=2),
    ],
)
def test_other_arrangements(tx):
    check_transformation(tx, {"w": jnp.ones(3), "steps": jnp.int32(0)})


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_differentiable(name):
    tx, params = TRANSFORMATIONS[name], jnp.ones(2, jnp.bfloat16)

    def first_update(grad):
        return tx.update(grad, tx.init(params), params, flush=True)[0].sum()

    slope = jax.jit(jax.grad(first_update))(jnp.array([0.0, 1e-3], jnp.bfloat16))
    assert jnp.isfinite(slope).all() and (slope != 0).all()


@pytest.mark.parametrize("mode", [jax.disable_jit, chex.fake_jit, jax.debug_nans])
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_debugging_modes_change_nothing(name, mode):
    tx, params = TRANSFORMATIONS[name], [jnp.ones(2), jnp.ones(2, jnp.bfloat16)]
    expected = train(tx, params, [params] * 3)[0]
    with mode(True):
        assert_close(train(tx, params, [params] * 3, jax.jit)[0], expected)
