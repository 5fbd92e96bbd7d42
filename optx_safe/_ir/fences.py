"""Keeping XLA to an order of tasks.

Left alone, XLA merges a value with its recomputation, and starts whatever is ready. So each task
waits for a token from the one before. In general the task is a conditional on that token.

On a GPU a conditional makes the host wait, and a barrier lasts through the scheduler, unlike on a
CPU. But a barrier holds back only what depends on the inputs: a buffer of zeros would be filled
long before it is needed. So a GPU has barriers round each task that starts no such buffer.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ref import AbstractRef

from optx_safe._ir import contexts
from optx_safe._ir.zeros import zeros_of

Arrays = Sequence[Any]


def first_token() -> jax.Array:
    """True, but XLA cannot see that."""
    return lax.optimization_barrier(jnp.asarray(True))


def fenced(
    task: Callable[..., Arrays], overwrites: Mapping[int, int], starts_buffers: bool
) -> Callable[..., Any]:
    """From a token and the inputs of a jitted `task` to the next token and its results."""

    def in_a_conditional(token: jax.Array, *inputs: Any) -> tuple[jax.Array, Arrays]:
        def idle(*inputs: Any) -> tuple[jax.Array, Arrays]:
            # It never runs. But XLA writes in place only if both branches do.
            results = [*map(zeros_of, jax.make_jaxpr(task)(*inputs).out_avals)]
            for output, position in overwrites.items():
                results[output] = inputs[position]
            return jnp.asarray(False), results

        return lax.cond(token, lambda *inputs: (jnp.asarray(True), task(*inputs)), idle, *inputs)

    def between_barriers(token: jax.Array, *inputs: Any) -> tuple[jax.Array, Arrays]:
        token, *ready = behind_a_barrier([token, *inputs])
        token, *results = behind_a_barrier([token, *task(*ready)])
        return token, results

    @jax.jit
    def fence(token: jax.Array, *inputs: Any) -> tuple[jax.Array, Arrays]:
        if starts_buffers or _tracks_what_varies():
            return in_a_conditional(token, *inputs)
        return lax.platform_dependent(
            token, *inputs, cuda=between_barriers, rocm=between_barriers, default=in_a_conditional
        )

    return fence


def behind_a_barrier(values: Arrays) -> Arrays:
    if _tracks_what_varies():
        return [*map(lax.optimization_barrier, values)]
    arrays = {i: x for i, x in enumerate(values) if not isinstance(jax.typeof(x), AbstractRef)}
    arrays = lax.optimization_barrier(arrays)
    return [arrays.get(i, value) for i, value in enumerate(values)]


def _tracks_what_varies() -> bool:
    """A barrier then makes each value vary over all the axes over which any does."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    return bool(manual and contexts.varying_axes_of(jax.typeof(lax.axis_index(manual))))
