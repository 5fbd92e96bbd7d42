"""`ragged_dot` in loops, against a float64 model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import optx_safe as ox
from benchmarks.plain_llama import Llama
from examples.llama import Config
from optx_safe._engine.ragged import with_ragged_products_in_loops
from optx_safe._ir.evaluation import evaluate
from optx_safe._ir.program import all_ops
from optx_safe._ir.rewriting import flattened
from optx_safe._ir.tracing import trace
from tests.helpers import random_like
from tests.training.steps import TX, assert_ordinary, compiled_peak, error, shape

ROWS, GROUPS = 301, 6
SIZES = {
    "uneven": [1, 130, 32, 64, 7, 67],
    "empty groups": [0, 0, 200, 0, 101, 0],
    "all in the last": [0, 0, 0, 0, 0, 301],
    "rows left over": [33, 0, 33, 1, 1, 90],
    "no rows": [0] * 6,
    "one more than full tiles": [33, 33, 33, 33, 65, 97],
}


def with_gradients(x, w, sizes, cotangent):
    result, pull = jax.vjp(lambda x, w: lax.ragged_dot(x, w, sizes), x, w)
    return result, *pull(cotangent)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 2**-8)])
def test_the_product_and_both_gradients(dtype, tolerance):
    rng = np.random.default_rng(0)
    shapes = (ROWS, 5), (GROUPS, 5, 7), (ROWS, 7)
    x, w, cotangent = (jnp.asarray(rng.normal(size=own), dtype) for own in shapes)
    program = trace(with_gradients, x, w, shape(GROUPS, dtype="int32"), cotangent)[0]
    program = with_ragged_products_in_loops(flattened(program))
    assert not any("ragged" in op.name for op in all_ops(program))
    compiled = jax.jit(lambda *arguments: evaluate(program, *arguments))

    wide_x, wide_w, wide_cotangent = (np.asarray(own, np.float64) for own in (x, w, cotangent))
    for name, sizes in SIZES.items():
        groups = np.searchsorted(np.cumsum(sizes), np.arange(ROWS), "right")
        is_in = groups[:, None] == np.arange(GROUPS)
        expected = (
            np.einsum("mg,mk,gkn->mn", is_in, wide_x, wide_w),
            np.einsum("mg,mn,gkn->mk", is_in, wide_cotangent, wide_w),
            np.einsum("mg,mk,mn->gkn", is_in, wide_x, wide_cotangent),
        )
        for found, own in zip(compiled(x, w, jnp.array(sizes), cotangent), expected, strict=True):
            assert found.dtype == dtype
            np.testing.assert_allclose(np.float64(found), own, tolerance, 1e-5, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize(("is_stacked", "count"), [(True, 1), (False, 2)])
def test_a_mixture_of_experts_gives_the_ordinary_step(is_stacked, count, broadcasting):
    model = Llama(Config(64, 16, 24, 2, 2), "float32", is_stacked, is_checkpointed=True, experts=8)
    params = random_like(jax.tree.map(jnp.zeros_like, model.shapes()), 0, 0.5)
    rows = np.random.default_rng(0).integers(0, 64, (4, 65))
    assert_ordinary(TX, model.loss, params, rows, count=count, max_norm=0.5)


def test_the_temporaries_have_no_copy_of_the_rows_for_each_expert(broadcasting):
    def loss(params, x):
        sizes = jnp.bincount(x[:, :32].argmax(1), length=32)
        return error(
            lax.ragged_dot(jnp.tanh(lax.ragged_dot(x, params[0], sizes)), params[1], sizes)
        )

    params, x = [shape(32, 64, 64)] * 2, shape(16_384, 64)
    step, arguments = ox.train_step(TX, loss), (params, jax.eval_shape(TX.init, params), x)
    assert compiled_peak(step, *arguments) <= step.plan(*arguments).peak_bytes < 16 * 4 * x.size
