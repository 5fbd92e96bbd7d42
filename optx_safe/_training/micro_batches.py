"""Splitting a batch, and checking what a loss makes of its parts."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optx_safe._base import hyperparams as hyper
from optx_safe._base.dtypes import (
    dtype_of,
    is_real_float,
    shape_of,
    widened,
)
from optx_safe._base.errors import ShapeError, message
from optx_safe._base.trees import Tree, path_name, split_arrays
from optx_safe._contract import checks
from optx_safe._ir.program import Var
from optx_safe._numerics import devices
from optx_safe._numerics.devices import Axes

Weight = Callable[[Any], jax.typing.ArrayLike]
Part = Callable[[Any], Tree]  # From an index to that micro-batch.


def check_arguments(who: str, count: Any, weight: Any, **functions: Any) -> None:
    hyper.check_static_integer(who, "count", count, 1)
    if weight is not None:
        functions["weight"] = weight
    for name, function in functions.items():
        if not callable(function):
            raise TypeError(f"{who}: `{name}` must be a function, got {function!r:.80}.")


class Shares(NamedTuple):
    """How much each micro-batch counts. If there is only one, no array has an axis for them."""

    numbers: Any
    fractions: Any  # Of the weight of the whole batch, on all replicas together.
    # This replica's weight in each micro-batch, over the replicas' mean, times the loss scale.
    # It is 0 for padding.
    seeds: Any
    scale: Any
    has_weight: Any  # Whether the batch weighs anything. `None` if it has no weights.

    def scalar_like(self, array: jax.Array) -> Var:
        """One micro-batch's entry of `array`, with the mapped axes over which that varies."""
        return Var(jax.typeof(array).update(shape=(), sharding=jax.typeof(self.scale).sharding))


def shares(
    who: str,
    weight: Weight | None,
    batch: Tree,
    count: int,
    axes: Axes = (),
    scale: jax.Array | None = None,
) -> Shares:
    arrays, rebuild = split_arrays(batch)

    def weight_of(arrays: list[Any], number: jax.Array) -> jax.Array:
        assert weight is not None
        batch = rebuild(arrays)
        value = weight(batch if count == 1 else split(who, batch, count)(number))
        _require_scalar(who, "the weight", value, "Return one number, as in mask.sum().")
        return jnp.asarray(value, jax.dtypes.canonicalize_dtype(float))

    @jax.jit
    def computed(arrays: list[Any], scale: jax.Array | None) -> Shares:
        numbers = jnp.arange(count, dtype=jnp.int32)
        own = means = jnp.ones(count)
        if weight is not None:
            own = means = lax.map(functools.partial(weight_of, arrays), numbers)
            if axes:
                means = lax.pmean(devices.varying(own, axes), axes)
        scale = jnp.asarray(1 if scale is None else scale, own.dtype)
        total = means.sum()
        each = (
            numbers,
            means / jnp.where(total == 0, 1, total),
            own / jnp.where(means == 0, 1, means) * scale,
        )
        each = each if count > 1 else [array[0] for array in each]
        return Shares(*each, scale, None if weight is None else total != 0)

    return computed(arrays, scale)


def mean_loss(losses: jax.Array, shares: Shares, axes: Axes = ()) -> jax.Array:
    """Over the micro-batches and the replicas. Padding adds nothing, not even a NaN."""
    factors = (shares.fractions * shares.seeds / shares.scale).astype(losses.dtype)
    total = jnp.where(factors == 0, 0, factors * losses).sum()
    return lax.pmean(devices.varying(total, axes), axes) if axes else total


def checked_loss(who: str, result: Any, has_aux: bool) -> tuple[jax.Array, Tree]:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(
            f"{who}: with has_aux=True, the loss function must return a pair (loss, aux)."
        )
    loss, aux = result if has_aux else (result, None)
    if isinstance(loss, tuple | list | dict):
        raise TypeError(
            f"{who}: the loss is a {type(loss).__name__}, and must be a scalar.\n"
            "To return more than the loss, return (loss, aux) and pass has_aux=True."
        )
    _require_scalar(
        who, "the loss", loss, "Return the mean over the micro-batch, as in loss.mean()."
    )
    if not is_real_float(dtype_of(loss)):
        raise TypeError(f"{who}: the loss must be a real float, got {dtype_of(loss)}.")
    return jnp.asarray(loss, widened(dtype_of(loss))), aux


def _require_scalar(who: str, name: str, value: Any, remedy: str) -> None:
    if checks.refused([(shape_of(value), ())], always=True):
        raise ShapeError(
            f"{who}: {name} has shape {shape_of(value)}, and must be a scalar.\n{remedy}"
        )


def split(who: str, batch: Tree, count: int) -> Part:
    shapes = {path_name(path): shape_of(leaf) for path, leaf in jax.tree.leaves_with_path(batch)}
    rows = [(path, str(shape)) for path, shape in shapes.items()]
    lengths = [shape[:1] for shape in shapes.values()]
    if (
        not lengths
        or () in lengths
        or checks.refused([(n, lengths[0]) for n in lengths], always=True)
    ):
        rows.sort(key=lambda row: lengths.count(shapes[row[0]][:1]))  # The odd ones out come first.
        remedy = "Pass what is the same for all examples as a further argument, after `batch`."
        raise ShapeError(message(f"{who}: the leaves of `batch` need one length", rows, remedy))
    (length,), devices_per_part = lengths[0], _data_shards(batch)
    if not length or length % (count * devices_per_part):
        on_each = f" on each of {devices_per_part} devices" if devices_per_part > 1 else ""
        headline = f"{who}: a `count` of {count}{on_each} does not divide a batch of {length}"
        raise ShapeError(
            message(headline, rows, "Change `count`, or pad the batch and pass `weight`.")
        )
    # The axis of micro-batches comes after the first, which keeps its sharding.
    parts = jax.tree.map(
        lambda x: jnp.asarray(x).reshape(length // count, count, *x.shape[1:]), batch
    )
    return lambda i: jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, i, 1, False), parts)


def data_axes(batch: Tree) -> Axes:
    """The explicit mesh axes over which the examples are spread."""
    each = [devices.sharded_axes(leaf, 1) for leaf in jax.tree.leaves(batch)]
    return max(each, key=len, default=())


def _data_shards(batch: Tree) -> int:
    mesh = devices.mesh_of(batch)
    return math.prod(mesh.shape[axis] for axis in data_axes(batch))
