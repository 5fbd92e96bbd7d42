"""How the arithmetic on one leaf is traced, and how a step is made conditional."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optx_safe._base.dtypes import is_traced, is_trainable, widened
from optx_safe._base.trees import Tree
from optx_safe._ir import platforms
from optx_safe._numerics.devices import full_of_type


def leaf_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates `function(scalars, *arrays)`, written for real arrays of at least float32.

    Arrays and float scalars arrive in the wide dtype of the first array, and the two parts of a
    complex leaf arrive one after the other. `jit` traces it once for all leaves of one shape.
    """

    @jax.jit
    @functools.wraps(function)
    def kernel(scalars: Tree, *arrays: Tree) -> Tree:
        scalars, arrays = jax.tree.map(jnp.asarray, (scalars, arrays))  # For `jax.disable_jit`.
        wide = widened(jax.tree.leaves(arrays)[0].dtype)
        real = jnp.finfo(wide).dtype
        scalars = jax.tree.map(lambda x: x.astype(real) if is_trainable(x.dtype) else x, scalars)
        arrays = jax.tree.map(lambda x: x.astype(wide), arrays)
        if wide == real:
            return function(scalars, *arrays)
        parts = (function(scalars, *jax.tree.map(part, arrays)) for part in (jnp.real, jnp.imag))
        return jax.tree.map(lax.complex, *parts)

    return kernel


def apart_on_gpu(values: Tree) -> Tree:
    """Keeps the making of small `values` out of the large kernels that read them.

    Otherwise the GPU compiler fuses each leaf's own constants into its kernels, and can reuse none.
    On the CPU a barrier would cost temporaries.
    """
    barrier = lax.optimization_barrier
    return platforms.tuned(values, cuda=barrier, rocm=barrier, default=lambda same: same)


def count_if(condition: jax.Array, count: jax.Array) -> jax.Array:
    return jnp.where(condition, optax.safe_increment(count), count)


def idle_update(like: Any) -> jax.Array:
    """Minus zero, the one number whose addition leaves every weight bit for bit as it was."""
    zero = complex(-0.0, -0.0) if getattr(like.dtype, "kind", None) == "c" else -0.0
    return full_of_type(like, zero)


@jax.jit
def idle_unless(condition: jax.Array, update: jax.Array) -> jax.Array:
    return jnp.where(condition, update, idle_update(update))


def apply_if(condition: jax.Array, function: Callable[[Tree], Tree], operand: Tree) -> Tree:
    """`function(operand)` if `condition`, else `operand`, in the same buffers."""
    if not is_traced(condition):
        return function(operand) if condition else operand  # An eager `cond` compiles every time.
    return _cond(condition, jax.jit(function), lambda same: same, operand)


def run_if(
    condition: jax.Array, function: Callable[[Tree], tuple[Tree, Tree]], state: Tree
) -> tuple[Tree, Tree]:
    """`function(state)` if `condition`, else idle outputs and `state`."""
    if not is_traced(condition) and condition:
        return function(state)
    compiled = jax.jit(function)
    outputs = jax.eval_shape(compiled, state)[0]

    def idle(state: Tree) -> tuple[Tree, Tree]:
        return jax.tree.map(idle_update, outputs), state

    return _cond(condition, compiled, idle, state) if is_traced(condition) else idle(state)


def _cond(condition: jax.Array, busy: Any, idle: Callable[[Tree], Tree], operand: Tree) -> Tree:
    """`lax.cond`, for a jitted `busy` so that it is traced only once.

    The idle branch returns its operand. A compiler lets the result share the operand's buffers
    only if it meets the branches in one order, and otherwise copies them on every idle step. The
    GPU compiler's order is the opposite of the others'.
    """

    def on_gpu(operand: Tree) -> Tree:
        return lax.cond(~condition, idle, busy, operand)

    return platforms.tuned(
        operand, cuda=on_gpu, rocm=on_gpu, default=lambda x: lax.cond(condition, busy, idle, x)
    )
