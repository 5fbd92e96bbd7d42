"""The gradient of a whole batch, computed in parts inside one call."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optx_safe._base.trees import Leaves, Tree
from optx_safe._numerics import devices
from optx_safe._training import loss_call, micro_batches, partial_grads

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

    Each micro-batch draws its own random numbers. If a key comes from a further argument, or from
    a traced value that the loss closes over, the number of the micro-batch is folded into it. A
    key from the batch, from the parameters or from a constant is used as it is.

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
        ValueError: If the loss changes an NNX model's state, or draws from one of its random
            streams, and does not return the new state in `aux`.

    Examples:
        >>> f = optx_safe.microbatched_grad(lambda w, x: jnp.mean(w * x), count=2)
        >>> print(*f(jnp.bfloat16(2.0), jnp.arange(4.0)))
        3.0 1.5
    """
    micro_batches.check_arguments(_WHO, count, weight, loss_fn=loss_fn)

    def value_and_grad(params: Tree, batch: Tree, *args: Any, **kwargs: Any) -> tuple[Any, Tree]:
        with_paths, treedef = jax.tree.flatten_with_path(params)
        trained = {
            i: jnp.asarray(leaf)
            for i, (path, leaf) in enumerate(with_paths)
            if micro_batches.is_trained(path, leaf)
        }

        part = micro_batches.split(_WHO, batch, count)

        def loss_of(trained: dict[int, jax.Array], index: jax.Array) -> tuple[jax.Array, Tree]:
            whole = treedef.unflatten(
                trained.get(i, leaf) for i, (_, leaf) in enumerate(with_paths)
            )
            arguments = loss_call.Arguments(whole, part(index), args, kwargs)
            return loss_call.call(_WHO, loss_fn, has_aux, arguments, index if count > 1 else None)

        plan = partial_grads.plan(loss_of, trained, batch)
        shares = micro_batches.shares(_WHO, weight, part, count)

        def add(sums: Leaves, i: jax.Array) -> tuple[Leaves, Tree]:
            loss, aux, grads = plan.run(i)
            share = None if weight is None else shares[i]
            pairs = zip(sums, grads, strict=True)
            return [micro_batches.added(*pair, share) for pair in pairs], (loss, aux)

        zeros = [*map(devices.wide_zeros, plan.like)]
        sums, (losses, aux) = lax.scan(add, zeros, jnp.arange(count))
        if weight is None:
            sums = [total / count for total in sums]
        loss = micro_batches.weighted(shares, losses).sum()
        grads = dict(zip(trained, map(plan.finish, sums), strict=True))
        tree = treedef.unflatten(
            grads[i] if i in grads else micro_batches.no_gradient(*pair)
            for i, pair in enumerate(with_paths)
        )
        return ((loss, aux) if has_aux else loss), tree

    return value_and_grad
