import chex
import jax
import jax.numpy as jnp
import optax
import pytest

import optx_safe as ox
from optx_safe.testing import check_transformation
from tests.helpers import TRANSFORMATIONS, assert_close, enable_x64, in_turn, train

# Each has a half, a wide and a complex dtype. The second needs `jax_enable_x64`.
DTYPES = [["float16", "float32", "complex64"], ["bfloat16", "float64", "complex128"]]
# Optax's Adam itself breaks strict promotion, and has no slope at a gradient of zero.
STRICT = TRANSFORMATIONS | {
    "8-bit-stack": ox.mixed_precision(
        ox.quantize_state(ox.adadelta(), min_size=1), residual_dtype=jnp.int8
    )
}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtypes"), in_turn(TRANSFORMATIONS, DTYPES), ids=str)
def test_invariants_under_strict_promotion(name, dtypes):
    tx = STRICT[name]
    assert isinstance(tx, optax.GradientTransformationExtraArgs)
    with enable_x64("float64" in dtypes), jax.numpy_dtype_promotion("strict"):
        params = {dtype: jnp.linspace(-1, 1, 6).reshape(2, 3).astype(dtype) for dtype in dtypes}
        check_transformation(tx, params, unused_argument=1)
        assert name in ("int8-residual", "quantized", "8-bit-stack") or all(
            leaf.itemsize >= 4 or leaf.dtype == bool for leaf in jax.tree.leaves(tx.init(params))
        )


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_differentiable(name):
    tx, params = STRICT[name], jnp.ones(2, jnp.bfloat16)

    def first_update(grad):
        return tx.update(grad, tx.init(params), params, flush=True)[0].sum()

    slope = jax.jit(jax.grad(first_update))(jnp.array([0.0, 1e-3], jnp.bfloat16))
    assert jnp.isfinite(slope).all() and (slope != 0).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mode"), in_turn(TRANSFORMATIONS, [jax.disable_jit, chex.fake_jit, jax.debug_nans])
)
def test_debugging_modes_change_nothing(name, mode):
    tx, params = TRANSFORMATIONS[name], [jnp.ones(2), jnp.ones(2, jnp.bfloat16)]
    expected = train(tx, params, [params] * 3)[0]
    with mode(True):
        assert_close(train(tx, params, [params] * 3, jax.jit)[0], expected)
