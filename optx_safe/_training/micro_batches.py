"""Splitting a batch, and checking what a loss makes of its parts."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx_safe._base import hyperparams as hyper
from optx_safe._base.dtypes import (
    dtype_of,
    is_array,
    is_real_float,
    is_trainable,
    shape_of,
    widened,
)
from optx_safe._base.errors import ShapeError, message
from optx_safe._base.trees import Path, Tree, path_name
from optx_safe._contract import checks
from optx_safe._numerics import devices
from optx_safe._numerics.devices import Axes
from optx_safe._training import partial_grads

Weight = Callable[[Any], jax.typing.ArrayLike]
Part = Callable[[Any], Tree]  # From an index to that micro-batch.


def check_arguments(who: str, count: Any, weight: Any, **functions: Any) -> None:
    hyper.check_static_integer(who, "count", count, 1)
    if weight is not None:
        functions["weight"] = weight
    for name, function in functions.items():
        if not callable(function):
            raise TypeError(f"{who}: `{name}` must be a function, got {function!r:.80}.")


def shares(who: str, weight: Weight | None, part: Part, count: int, axes: Axes = ()) -> jax.Array:
    """Each micro-batch's share of the whole batch's weight, over the replicas along `axes`."""

    def checked(i: jax.Array) -> jax.Array:
        value = 1.0 if weight is None else weight(part(i))
        _require_scalar(who, "the weight", value, "Return one number, as in mask.sum().")
        return jnp.asarray(value, jax.dtypes.canonicalize_dtype(float))

    weights = lax.map(checked, jnp.arange(count))
    total = lax.psum(devices.varying(weights.sum(), axes), axes) if axes else weights.sum()
    return weights / jnp.where(total == 0, 1, total)


def weighted(share: jax.Array, value: jax.Array) -> jax.Array:
    """`share * value` in at least float32. A share of 0 drops even a NaN."""
    value = value.astype(widened(value.dtype))
    return jnp.where(share == 0, 0, share.astype(value.dtype) * value)


def added(total: jax.Array, grad: jax.Array, share: jax.Array | None) -> jax.Array:
    """Without a share, the CPU adds half precision much faster. The sum is then divided."""
    return total + (grad.astype(total.dtype) if share is None else weighted(share, grad))


def is_setting(path: Path, leaf: Any) -> bool:
    """Such as the rate of an Equinox dropout layer."""
    in_module = bool(path) and isinstance(path[-1], jax.tree_util.GetAttrKey)
    return not is_array(leaf) or (in_module and type(leaf) in (bool, int, float))


def is_trained(path: Path, leaf: Any) -> bool:
    return is_trainable(dtype_of(leaf)) and not is_setting(path, leaf)


def no_gradient(path: Path, leaf: Any) -> Any:
    return None if is_setting(path, leaf) else np.zeros(shape_of(leaf), jax.dtypes.float0)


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
    (length,), devices_per_part = lengths[0], partial_grads.data_shards(batch)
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
