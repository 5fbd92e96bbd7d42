"""Every primitive of `jax.lax` has a rule, or a reason to have none."""

import importlib
import pkgutil

import jax
import jax._src.lax
import jax.numpy as jnp
import pytest
from jax.extend.core import Primitive

from optx_safe._ir.program import all_ops
from optx_safe._ir.rewriting import flattened
from optx_safe._ir.rules import has_a_rule
from optx_safe._ir.tracing import trace

WITHOUT_A_RULE = {
    "It takes each matrix or signal whole, and rarely has a batch worth tiles": """
        cholesky cholesky_update custom_linear_solve eig eigh eigh_jacobi fft geqp3 geqrf hessenberg
        householder_product lu lu_pivots_to_permutation ormqr qr schur svd symmetric_product
        triangular_solve tridiagonal tridiagonal_solve
        """,
    "It is a collective that no partition of ours has, and that few losses do": """
        all_gather_reduced pbroadcast pbroadcast_dynamic pgather pmax_scatter pmin_scatter precv
        psend pxor ragged_all_to_all unreduced_pmax unreduced_pmin
        """,
    "It changes a type that says over which devices a sum is pending": """
        preduced reduced_vary_cast reduced_vary_cast_p vary_unreduced_cast vary_unreduced_cast_p
        """,
    "Its bits depend on its whole shape, so tiles would draw other numbers": """
        rng_bit_generator rng_uniform
        """,
    "It only orders operations, or gives a scalar": """
        after_all axis_index create_token dce_sink platform_index tie
        """,
    "It has no values to compute": "empty empty2",
    "It turns keys into their bits or back, which adds or drops axes": "from_edtype to_edtype",
    "Its scales come in blocks, which a tile would have to keep whole": """
        dot_general_ext scaled_dot
        """,
    "It runs a function of the user's on windows, or is a second derivative of pooling": """
        reduce_window select_and_gather_add select_and_scatter
        """,
}
EXCUSED = {name for names in WITHOUT_A_RULE.values() for name in names.split()}


def is_half_of_an_asynchronous_pair(name):
    """Nothing may come between a start and its end but what JAX put there."""
    return name.endswith(("_start", "_done"))


def primitives_of_lax():
    modules = pkgutil.walk_packages(jax._src.lax.__path__, "jax._src.lax.")
    spaces = [jax.lax, *(importlib.import_module(module.name) for module in modules)]
    return {x.name for space in spaces for x in vars(space).values() if isinstance(x, Primitive)}


def test_each_has_a_rule_or_a_reason():
    names = primitives_of_lax()
    assert len(names) > 150
    left = {
        name for name in names if not (has_a_rule(name) or is_half_of_an_asynchronous_pair(name))
    }
    assert sorted(left - EXCUSED) == []


def test_no_reason_is_out_of_date():
    assert sorted(filter(has_a_rule, EXCUSED)) == []


def with_a_rule_for_its_transpose(x):
    return jax.custom_derivatives.linear_call(lambda _, x: jnp.cumsum(x), lambda _, x: x, (), x)


@pytest.mark.parametrize(
    "call",
    [
        jax.jit(jnp.cumsum),
        jax.checkpoint(jnp.cumsum),
        jax.custom_batching.sequential_vmap(jnp.cumsum),
        with_a_rule_for_its_transpose,
    ],
    ids=["jit", "checkpoint", "custom_vmap", "linear_call"],
)
def test_what_is_only_a_call_is_opened(call):
    assert [op.name for op in all_ops(flattened(trace(call, jnp.ones(3))[0]))] == ["cumsum"]
