"""Reading and writing some rows of a table, in place."""

import functools

import jax
import jax.numpy as jnp

from optx_safe._base.dtypes import INT32, widened
from optx_safe._base.rows import Rows
from optx_safe._numerics import devices


@functools.partial(jax.jit, static_argnames="length")
def merged(rows: Rows, length: int) -> Rows:
    """Each index once, with its values summed. Padding is `length`, and holds zeros."""
    indices, values = devices.replicated(jnp.asarray(rows.indices)), jnp.asarray(rows.values)
    values = devices.replicated(values).reshape(indices.size, *values.shape[indices.ndim :])
    indices = indices.ravel()
    valid = (indices >= 0) & (indices <= min(length - 1, jnp.iinfo(indices.dtype).max))
    indices = jnp.where(valid, indices.astype(INT32), length)
    if not indices.size:
        return Rows(indices, values)
    unique, places = jnp.unique(indices, return_inverse=True, size=indices.size, fill_value=length)
    places = jnp.where(valid, places, indices.size)
    sums = jnp.zeros_like(values, widened(values.dtype))
    return Rows(unique, sums.at[places].add(values.astype(sums.dtype), mode="drop"))


def gather(table: jax.Array, indices: jax.Array) -> jax.Array:
    """Rows of `table`, and zeros for padding."""
    layout = devices.explicit_sharding(table, replicate=True)
    return jnp.asarray(table).at[indices].get(mode="fill", fill_value=0, out_sharding=layout)


def scatter(table: jax.Array, indices: jax.Array, values: jax.Array) -> jax.Array:
    """`table` with `values` in its rows. Only padding may be among `indices` twice."""
    layout = devices.explicit_sharding(table)
    return jnp.asarray(table).at[indices].set(values, mode="drop", out_sharding=layout)


def add(table: jax.Array, rows: Rows) -> jax.Array:
    indices, values = merged(rows, len(table))
    return scatter(
        table, indices, (gather(table, indices).astype(values.dtype) + values).astype(table.dtype)
    )
