"""Each rule for axes: a function gives in tiles what it gives whole."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from optx_safe._ir.evaluation import evaluate
from optx_safe._ir.rewriting import flattened
from optx_safe._ir.row_loops import with_a_loop
from optx_safe._ir.slicing import Axis, Slicing
from optx_safe._ir.tracing import trace
from optx_safe._ir.verify import verify
from tests.helpers import assert_close, random_like

X = random_like(jnp.zeros((5, 7, 4)), 0)
IDS = np.array([[6, 0, -1], [3, 3, 9]])  # Out of range too.
# Each with the axes of `X` along which all of it goes into the loop.
FUNCTIONS = {
    "broadcast and iota": (lambda x: x * jnp.arange(7.0)[:, None] + x[:, :1], {0, 2}),
    "sum and max": (lambda x: (x.sum(0), x.max((0, 1)), (x > 0).any(1), (x > -2).all()), {0, 1, 2}),
    "argmax": (lambda x: x.argmax(1), {0, 2}),
    "product": (lambda x: jnp.einsum("abc,abd->adc", x, jnp.cos(x)), {0, 1}),
    "merged axes": (lambda x: jnp.sin(x.reshape(35, 4)).T.reshape(2, 2, 35), {0, 1}),
    "cumsum": (lambda x: lax.cumsum(x, 1), {0, 2}),
    "sort and reverse": (lambda x: lax.sort(x, 2)[:, ::-1], {0}),
    "pad and split": (lambda x: jnp.split(jnp.pad(x, ((0, 0), (1, 0), (0, 0))), 2, 2), {0}),
    "concatenate and stack": (lambda x: jnp.stack([jnp.concatenate([x, -x], 2)] * 2, 1), {0, 1}),
    "lookup": (lambda x: x.at[:, IDS].get(mode="fill", fill_value=9), {0, 1, 2}),
    "clipped lookup": (lambda x: x.at[:, IDS].get(mode="clip"), {0, 1, 2}),
    "take_along_axis": (lambda x: jnp.take_along_axis(x, np.ones((5, 7, 1), int), 2), {0, 1, 2}),
    "scatter": (lambda x: x.at[:, IDS].add(np.arange(6.0).reshape(2, 3, 1)), {0, 1, 2}),
    "roll and barrier": (lambda x: lax.optimization_barrier((jnp.roll(x, 1, 1), x[0]))[0], {0, 2}),
    "tile": (lambda x: lax.cummax(jnp.tile(x, (1, 2, 1)), 1), {0, 2}),
    "pooling": (lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 3, 1), (1, 2, 1), "SAME"), {0, 2}),
    "scatter of maxima": (lambda x: x.at[:, IDS].max(0.5), {0, 2}),
    "special functions": (
        lambda x: lax.bessel_i0e(x) * lax.erfc(x),
        {0, 1, 2},
    ),
    "cond": (lambda x: lax.cond(jnp.zeros(()) < 1, lambda x: x * x[:, :, :1], jnp.sin, x), {0, 1}),
}


@pytest.mark.usefixtures("broadcasting")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_tiles_of_any_size_give_the_whole(name):
    function, expected = FUNCTIONS[name]
    program, found = flattened(trace(function, X)[0]), set()
    for axis, length in enumerate(X.shape):
        slicing = Slicing(program, length, lambda var: var.size >= X.size)
        if not slicing.follow({program.inputs[0]: Axis(axis)}).split(program.outputs)[1]:
            found.add(axis)
            tiled = with_a_loop(slicing, 2, {}, lambda body: body)
            verify(tiled)
            results = jax.jit(lambda x, tiled=tiled: evaluate(tiled, x))(X)
            assert_close(results, jax.tree.leaves(jax.jit(function)(X)), atol=1e-5)
    assert found == expected
