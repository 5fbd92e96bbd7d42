"""One operation on the shards of its operands."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p

from optx_safe._base.dtypes import BOOL, INT32
from optx_safe._base.trees import Shape
from optx_safe._ir import contexts, indices
from optx_safe._ir.building import Builder, reshaping
from optx_safe._ir.program import Op, Var
from optx_safe._ir.rules import rule_of
from optx_safe._ir.tracing import trace
from optx_safe._spmd import moves
from optx_safe._spmd.choosing import CONSTRAINTS, Choice
from optx_safe._spmd.splits import MeshAxes, Split, shard_of

_EXTREMES = {
    "reduce_max": lax.pmax,
    "reduce_or": lax.pmax,
    "reduce_min": lax.pmin,
    "reduce_and": lax.pmin,
}


def on_shards(builder: Builder, op: Op, choice: Choice, inputs: Sequence[Var]) -> Sequence[Var]:
    """Adds it, and returns the shards of its results."""
    if op.name in (*CONSTRAINTS, "pvary"):
        return inputs
    if op.name in _UNTYPED:
        return builder.apply(functools.partial(_UNTYPED[op.name], op.params), inputs)

    new = op.replace(inputs=inputs, outputs=[*map(shard_of, op.outputs, choice.outputs)])
    new.params = _without_shardings(op.params)
    if op.equation is not None and new.outputs:
        new.params |= _resized(new)
    if op.name == "random_bits" and new.params["shape"] != op.params["shape"]:
        shapes = op.params["shape"], new.params["shape"]
        bits = functools.partial(_bits, *shapes, choice.outputs[0], new.outputs[0].dtype)
        return [builder.apply(bits, *inputs)]
    if op.name == "iota" and (axes := choice.outputs[0].axes[op.params["dimension"]]):
        (result,) = new.outputs
        places = functools.partial(_places, result.shape, op.params["dimension"], axes)
        return [builder.cast(builder.apply(places), result.dtype)]
    for axis, axes in enumerate(choice.inputs[0].axes if inputs else ()):
        if axes and indices.is_indexed(op, axis):
            start = builder.apply(functools.partial(_start, axes, inputs[0].shape[axis]))
            return [indices.on_a_tile(builder, new, axis, start, (1, op.inputs[0].shape[axis], 1))]
    builder.add(new)
    return (
        _reduced_again(builder, new, choice.reduces_again) if choice.reduces_again else new.outputs
    )


def in_this_mesh(context: Any) -> Any:
    """An equation's context, with the current mesh in the place of its own."""
    return context and _with_mesh(context, jax.sharding.get_abstract_mesh())


@functools.lru_cache
def _with_mesh(context: Any, mesh: jax.sharding.AbstractMesh) -> Any:
    with contexts.entered(context, ()), jax.sharding.use_abstract_mesh(mesh):
        program, _ = trace(lambda: lax.iota(INT32, 2))
    return program.ops[0].context


def _without_shardings(params: Any) -> dict[str, Any]:
    return {name: None if name.endswith("sharding") else own for name, own in params.items()}


def _resized(op: Op) -> dict[str, Any]:
    if op.name in ("random_bits", "empty"):
        keys = len(op.inputs[0].shape) if op.inputs else 0
        return {"shape": op.outputs[0].shape[keys:]}
    return dict(rule_of(op).resized(op))


def _reduced_again(builder: Builder, op: Op, axes: MeshAxes) -> Sequence[Var]:
    """Where no collective does it, each device's result is gathered."""
    is_bitwise = op.name in ("reduce_and", "reduce_or") and op.outputs[0].dtype != BOOL
    if (collective := _EXTREMES.get(op.name)) and not is_bitwise:
        return [builder.apply(functools.partial(_extreme, collective, axes), *op.outputs)]
    gathered = []
    for result in op.outputs:
        (row,) = builder.add(reshaping(result, result.stacked(1)))
        whole = Split.whole(row)
        gathered.append(moves.moved(builder, row, whole.with_axis(0, axes), whole))
    name = "dimensions" if op.name == "reduce" else "axes"
    again = op.replace(
        inputs=[*gathered, *op.inputs[len(gathered) :]],
        outputs=[var.fresh() for var in op.outputs],
        params={**op.params, name: (0,)},
    )
    return builder.add(again)


def _extreme(collective: Callable[..., jax.Array], axes: MeshAxes, own: jax.Array) -> jax.Array:
    is_a_flag = own.dtype == BOOL
    return collective(own.astype(INT32), axes) > 0 if is_a_flag else collective(own, axes)


def _start(axes: MeshAxes, size: int) -> jax.Array:
    return lax.axis_index(axes) * np.int32(size)


def _places(shape: Shape, axis: int, axes: MeshAxes) -> jax.Array:
    """Of a shard's elements along one axis of the whole."""
    places = lax.broadcasted_iota(INT32, shape, axis)
    return places + _start(axes, shape[axis]) if axes else places


def _bits(whole: Shape, shard: Shape, split: Split, dtype: Any, keys: jax.Array) -> jax.Array:
    """Those that `jax.random.bits` has in this shard: each is a hash of its position."""
    shape = *keys.shape, *shard
    positions = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(whole, keys.ndim):
        own = _places(shape, axis, split.axes[axis]).astype(jnp.uint32)
        positions = positions * np.uint32(size) + own
    words = jnp.unstack(jax.random.key_data(keys), axis=-1)
    words = [lax.broadcast_in_dim(word, shape, range(keys.ndim)) for word in words]
    high, low = threefry2x32_p.bind(*words, jnp.zeros_like(positions), positions)
    if dtype.itemsize == 8:
        return high.astype(dtype) << 32 | low.astype(dtype)
    return (high ^ low).astype(dtype)


def _psum(params: Any, arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
    return lax.psum(arrays, params["axes"])


def _all_gather(params: Any, arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
    axis = params["all_gather_dimension"]
    return lax.all_gather(arrays, params["axis_name"], axis=axis, tiled=params["tiled"])


# A user's `shard_map` tracks in its types what varies between devices. Ours does not.
_UNTYPED = {"psum_invariant": _psum, "all_gather_invariant": _all_gather}
