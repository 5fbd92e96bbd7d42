"""The gradient of a whole batch, computed in parts inside one call."""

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
from optx_safe._base.trees import Leaves, Path, Tree, path_name
from optx_safe._contract import checks
from optx_safe._numerics import devices
from optx_safe._transforms.gradients import partial_grads

_WHO = "microbatched_grad"


def microbatched_grad(
    loss_fn: Callable[..., Any],
    count: int,
    *,
    weight: Callable[[Any], jax.typing.ArrayLike] | None = None,
    has_aux: bool = False,
) -> Callable[..., tuple[Any, Any]]:
    """Like `jax.value_and_grad(loss_fn)`, with the activations of one micro-batch at a time.

    The result is called as `f(params, batch, *args)`. It splits the leading axis of every leaf of
    `batch`, and passes the other arguments whole. Micro-batch `i` is `leaf[i::count]`, so that each
    device of a data-parallel mesh has a part of it.

    Loss and gradients are the weighted mean over the micro-batches, in at least float32: for
    half-precision parameters, declare `mixed_precision(tx, grad_dtype=jnp.float32)`. An integer
    array gets a float0 gradient. Other leaves, and numbers that are a module's fields, get `None`.

    Args:
        loss_fn: `loss_fn(params, micro_batch, *args)` returns the mean loss of its examples.
        count: The number of micro-batches.
        weight: `weight(micro_batch)` returns the number of things that `loss_fn` averages over,
            such as tokens. A micro-batch of weight 0 adds nothing, not even a NaN. By default all
            weigh the same.
        has_aux: Whether `loss_fn` returns `(loss, aux)`. Each leaf of `aux` comes back with a
            leading axis of size `count`.

    Raises:
        ShapeError: If the leaves of `batch` differ in length, if `count` does not divide it, or if
            the loss or the weight is not a scalar.

    Examples:
        >>> f = optx_safe.microbatched_grad(lambda w, x: jnp.mean(w * x), count=2)
        >>> print(*f(jnp.bfloat16(2.0), jnp.arange(4.0)))
        3.0 1.5
    """
    hyper.check_static_integer(_WHO, "count", count, 1)
    for name, function in (("loss_fn", loss_fn), ("weight", loss_fn if weight is None else weight)):
        if not callable(function):
            raise TypeError(f"{_WHO}: `{name}` must be a function, got {function!r:.80}.")

    def value_and_grad(params: Tree, batch: Tree, *args: Any, **kwargs: Any) -> tuple[Any, Tree]:
        with_paths, treedef = jax.tree.flatten_with_path(params)
        trained = {
            i: jnp.asarray(leaf)
            for i, (path, leaf) in enumerate(with_paths)
            if _is_trained(path, leaf)
        }

        def loss_of(trained: dict[int, jax.Array], part: Tree) -> tuple[jax.Array, Tree]:
            whole = treedef.unflatten(
                trained.get(i, leaf) for i, (_, leaf) in enumerate(with_paths)
            )
            result = loss_fn(whole, part, *args, **kwargs)
            return _checked_loss(result, has_aux)

        parts = _split(batch, count)
        plan = partial_grads.plan(loss_of, _checked_weight(weight), trained, _part(parts, 0))
        weights = lax.map(lambda i: plan.weight(_part(parts, i)), jnp.arange(count))
        shares = weights / jnp.where(weights.sum() == 0, 1, weights.sum())

        def add(sums: Leaves, entry: tuple[jax.Array, jax.Array]) -> tuple[Leaves, Tree]:
            i, share = entry
            loss, aux, grads = plan.run(_part(parts, i))
            if weight is None:  # For half precision, the CPU adds much faster with no factor.
                pairs = zip(sums, grads, strict=True)
                return [total + grad.astype(total.dtype) for total, grad in pairs], (loss, aux)
            return (jax.vmap(_added) if share.ndim else _added)(sums, grads, share), (loss, aux)

        zeros = [devices.full_of_type(like, 0).astype(widened(like.dtype)) for like in plan.like]
        sums, (losses, aux) = lax.scan(add, zeros, (jnp.arange(count), shares))
        if weight is None:
            sums = [total / shares.size for total in sums]
        loss = jnp.where(shares == 0, 0, shares.astype(losses.dtype) * losses).sum()
        grads = dict(zip(trained, map(plan.finish, sums), strict=True))
        tree = treedef.unflatten(
            grads[i] if i in grads else _no_gradient(*pair) for i, pair in enumerate(with_paths)
        )
        return ((loss, aux) if has_aux else loss), tree

    return value_and_grad


def _added(sums: Leaves, grads: Leaves, share: jax.Array) -> Leaves:
    pairs = zip(sums, grads, strict=True)
    return [
        total + jnp.where(share == 0, 0, share * grad.astype(total.dtype)) for total, grad in pairs
    ]


def _is_setting(path: Path, leaf: Any) -> bool:
    """Such as the rate of an Equinox dropout layer."""
    in_module = bool(path) and isinstance(path[-1], jax.tree_util.GetAttrKey)
    return not is_array(leaf) or (in_module and type(leaf) in (bool, int, float))


def _is_trained(path: Path, leaf: Any) -> bool:
    return is_trainable(dtype_of(leaf)) and not _is_setting(path, leaf)


def _no_gradient(path: Path, leaf: Any) -> Any:
    return None if _is_setting(path, leaf) else np.zeros(shape_of(leaf), jax.dtypes.float0)


def _checked_loss(result: Any, has_aux: bool) -> tuple[jax.Array, Tree]:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(f"{_WHO}: with has_aux=True, `loss_fn` must return a pair (loss, aux).")
    loss, aux = result if has_aux else (result, None)
    if isinstance(loss, tuple | list | dict):
        raise TypeError(
            f"{_WHO}: `loss_fn` returned a {type(loss).__name__}, and the loss must be a scalar.\n"
            "To return more than the loss, return (loss, aux) and pass has_aux=True."
        )
    _require_scalar("the loss", loss, "Return the mean over the micro-batch, as in loss.mean().")
    if not is_real_float(dtype_of(loss)):
        raise TypeError(f"{_WHO}: the loss must be a real float, got {dtype_of(loss)}.")
    return jnp.asarray(loss, widened(dtype_of(loss))), aux


def _checked_weight(weight: Callable[[Any], Any] | None) -> Callable[[Tree], jax.Array]:
    def checked(part: Tree) -> jax.Array:
        value = 1.0 if weight is None else weight(part)
        _require_scalar("the weight", value, "Return one number, as in mask.sum().")
        return jnp.asarray(value, jax.dtypes.canonicalize_dtype(float))

    return checked


def _require_scalar(name: str, value: Any, remedy: str) -> None:
    if checks.refused([(shape_of(value), ())], always=True):
        raise ShapeError(
            f"{_WHO}: {name} has shape {shape_of(value)}, and must be a scalar.\n{remedy}"
        )


def _split(batch: Tree, count: int) -> Tree:
    """Adds an axis of micro-batches after the first, which keeps its sharding."""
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
        raise ShapeError(message(f"{_WHO}: the leaves of `batch` need one length", rows, remedy))
    (length,), devices_per_part = lengths[0], partial_grads.data_shards(batch)
    if not length or length % (count * devices_per_part):
        on_each = f" on each of {devices_per_part} devices" if devices_per_part > 1 else ""
        headline = f"{_WHO}: a `count` of {count}{on_each} does not divide a batch of {length}"
        raise ShapeError(
            message(headline, rows, "Change `count`, or pad the batch and pass `weight`.")
        )
    return jax.tree.map(
        lambda x: jnp.asarray(x).reshape(length // count, count, *x.shape[1:]), batch
    )


def _part(parts: Tree, i: jax.Array | int) -> Tree:
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, i, 1, keepdims=False), parts)
