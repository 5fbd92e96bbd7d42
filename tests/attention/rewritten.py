"""An attention's result and gradients, as JAX gives them and once it has been replaced."""

import jax
import jax.numpy as jnp
import numpy as np

from optx_safe._attention.rewriting import Rewriter
from optx_safe._ir.evaluation import evaluate
from optx_safe._ir.tracing import trace
from tests.helpers import random_like


def stand_in(q, k, v, bias=None, mask=None, *, is_causal=False, **settings):
    """A kernel that gives NaN for a row with no key, in its result and in every gradient."""
    assert settings.get("scale", 1) > 0
    has_keys = jnp.ones((1, 1, q.shape[1], k.shape[1]), bool)
    has_keys = jnp.tril(has_keys) if is_causal else has_keys
    has_keys &= True if mask is None else mask
    has_keys &= True if bias is None else bias > -1e4
    poison = jnp.where(has_keys.any(-1, keepdims=True), 1, jnp.nan).swapaxes(1, 2)
    wide = (array.astype("float32") for array in (q, k, v))
    result = jax.nn.dot_product_attention(*wide, bias, mask, is_causal=is_causal, **settings)
    return (result * poison).astype(q.dtype)


def rewritten(function, rewriter):
    def run(*arguments):
        program, result = trace(function, *arguments)
        outputs = evaluate(rewriter.rewritten(program), *jax.tree.leaves(arguments))
        return jax.tree.structure(result).unflatten(outputs)

    return run


def summaries(function, *arguments, kernel=None):
    rewriter = Rewriter(kernel)
    jax.eval_shape(rewritten(function, rewriter), *arguments)
    return rewriter.summaries


def with_gradients(function, floats, *others):
    def run(floats, *others):
        result, pull = jax.vjp(lambda floats: function(floats, *others), floats)
        return result, pull(random_like(result, 7))

    return jax.jit(run)(floats, *others)


def assert_as_in_jax(function, *arguments, kernel=None, tolerance=2e-5, expected=None):
    """Returns how each attention has run. A NaN must stand where JAX has one."""
    rewriter = Rewriter(kernel)
    found = with_gradients(rewritten(function, rewriter), *arguments)
    expected = expected or with_gradients(function, *arguments)
    for own, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert own.dtype == other.dtype
        own, other = np.asarray(own, float), np.asarray(other, float)
        size = np.abs(np.nan_to_num(other)).max()
        np.testing.assert_allclose(own, other, rtol=0, atol=tolerance * max(size, 1))
    return rewriter.summaries
