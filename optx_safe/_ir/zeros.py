"""Zeros of any type, with its sharding, its memory space and the axes over which it varies."""

from typing import Any

import jax
from jax import lax
from jax.interpreters.ad import zeros_like_aval

from optx_safe._base.dtypes import is_key
from optx_safe._ir import contexts
from optx_safe._ir.program import Var


def zeros_of(aval: Any) -> jax.Array:
    with contexts.entered(None, [Var(aval)]):
        if not is_key(aval.dtype):
            return contexts.moved_to(aval.memory_space, zeros_like_aval(aval))
        (data,) = jax.make_jaxpr(jax.random.key_data)(aval).out_avals
        kind = jax.random.key_impl(lax.full((), 0, aval.dtype))
        return jax.random.wrap_key_data(zeros_like_aval(data), impl=kind)
