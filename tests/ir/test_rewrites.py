"""Rewrites for speed give the values of the program that they were given."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from optx_safe._ir import platforms
from optx_safe._ir.evaluation import evaluate
from optx_safe._ir.operands import with_the_smaller_operand_left
from optx_safe._ir.picks import with_picks_as_selects
from optx_safe._ir.rewriting import flattened
from optx_safe._ir.tracing import trace
from optx_safe._ir.verify import verify
from optx_safe._ir.windows import with_slices_first
from tests.helpers import assert_close, random_like


def rewritten(rewrite, function, *arguments):
    program = rewrite(flattened(trace(function, *arguments)[0]))
    verify(program)
    found, expected = jax.jit(
        lambda *own: (evaluate(program, *own), jax.tree.leaves(function(*own)))
    )(*arguments)
    assert_close(found, expected, rtol=1e-5, atol=1e-5)
    return program


def shapes_of(name, program):
    return [op.outputs[0].shape for op in program.ops if op.name == name]


@pytest.mark.parametrize(
    ("shape", "axis", "mode"),
    [((3, 5, 300), 2, "fill"), ((1, 15, 300), 2, "clip"), ((3, 300, 5), 1, "fill")],
)
def test_a_pick_is_a_select_also_for_labels_out_of_range(shape, axis, mode):
    labels = np.array([0, -1, 299, 300, 10**6, -300, -301, 7, 7, 7, 1, 2, 3, 4, 5], np.int32)
    labels = labels.reshape([1 if i == axis else size for i, size in enumerate(shape)])

    def picked(z, labels):
        own = jnp.take_along_axis(z, labels, axis, mode=mode, fill_value=0)
        return jnp.vdot(own.ravel(), jnp.arange(1.0, 16.0))

    program = rewritten(with_picks_as_selects, jax.grad(picked), jnp.ones(shape), labels)
    assert not shapes_of("scatter-add", program)


def test_two_picks_from_a_row_stay_a_scatter():
    def picked(z, labels):
        return jnp.take_along_axis(z, labels, 1).sum()

    program = rewritten(
        with_picks_as_selects, jax.grad(picked), jnp.ones((9, 600)), np.ones((9, 2), np.int32)
    )
    assert shapes_of("scatter-add", program)


X, W = random_like((jnp.zeros((2, 9, 4)), jnp.zeros((4, 30))), 0)


@pytest.mark.parametrize(
    ("head", "length"),
    [
        (lambda z: jnp.sin(z[:, :-1]).sum(), 8),
        (lambda z: jnp.sin(jnp.tanh(z)[:, 2:-1]).sum(), 6),
        (lambda z: jnp.sin(z[:, 1:]).sum() + jnp.cos(z).sum(), 9),
        (lambda z: jnp.sum(z[:, 1:] * z[:, :-1]), 9),
        (lambda z: jnp.sin(z[:, ::2]).sum(), 9),
    ],
    ids=["shifted", "capped", "read whole too", "two shifts", "strided"],
)
def test_a_slice_comes_first_only_if_the_whole_is_then_not_needed(head, length):
    function = jax.value_and_grad(lambda x, w: head(x @ w), (0, 1))
    program = rewritten(lambda own: with_slices_first(own, large=0), function, X, W)
    assert {shape for shape in shapes_of("dot_general", program) if shape[::2] == (2, 30)} == {
        (2, length, 30)
    }


@pytest.mark.parametrize(("platform", "expected"), [("cpu", (4, 30)), ("cuda", (30, 4))])
def test_only_a_cpu_has_the_smaller_operand_on_the_left(platform, expected):
    gradient = jax.grad(lambda w, x: jnp.sin(jnp.dot(x, w, precision="highest")).sum())
    with platforms.assumed(platform):
        program = rewritten(with_the_smaller_operand_left, gradient, W, X)
    assert shapes_of("dot_general", program)[-1] == expected
