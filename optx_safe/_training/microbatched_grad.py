"""The gradient of a whole batch, computed in parts inside one call."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx_safe._base.by_value import public_path
from optx_safe._base.dtypes import shape_of, widened
from optx_safe._base.trees import Tree, flatten
from optx_safe._engine import passes
from optx_safe._engine.sums import weighed
from optx_safe._ir.evaluation import evaluate, read
from optx_safe._ir.program import Var
from optx_safe._ir.zeros import zeros_of
from optx_safe._training import leaves, loss, micro_batches, partial_grads

_WHO = "microbatched_grad"


@public_path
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

    own = loss.Loss(_WHO, loss_fn, has_aux, count, refreshes_closures=True)

    def value_and_grad(params: Tree, batch: Tree, *args: Any, **kwargs: Any) -> tuple[Any, Tree]:
        weights = leaves.weights_of(params)
        arguments = loss.Arguments(params, batch, args, kwargs)
        micro_batches.split(_WHO, batch, count)  # Even one micro-batch must have rows.
        shares = micro_batches.shares(_WHO, weight, batch, count)

        def summed(layouts: loss.Layouts) -> tuple[Tree, Tree, dict[int, jax.Array]]:
            seed = shares.scalar_like(shares.seeds)
            traced = loss.differentiated(own, arguments, weights, weights, seed, layouts)
            return _summed(traced, shares)

        losses, aux, sums = partial_grads.with_sums_on_each_device(summed, weights, batch)
        given, treedef = flatten(params)
        grads: list[Any] = [None] * len(given)
        for i in leaves.arrays_in(params):
            if i in sums:
                grads[i] = sums[i] / count if weight is None else sums[i]
            else:
                grads[i] = np.zeros(shape_of(given[i]), jax.dtypes.float0)
        value = micro_batches.mean_loss(losses, shares)
        return ((value, aux) if has_aux else value), treedef.unflatten(grads)

    return value_and_grad


def _summed(
    traced: loss.Traced, shares: micro_batches.Shares
) -> tuple[Tree, Tree, dict[int, jax.Array]]:
    """Each micro-batch's loss and `aux`, and the weighted sums of their gradients."""
    gradient = passes.for_a_plain_loop(traced.gradient, _WHO, traced.fresh_sources)
    inputs = gradient.program.inputs

    def add(sums: dict[Var, jax.Array], own: Sequence[jax.Array]) -> Tree:
        number, share, seed = own
        values = {**traced.values, gradient.number: number, gradient.seed: seed}
        outputs = evaluate(gradient.program, *read(inputs, values))
        results, terms = outputs[: len(gradient.results)], outputs[len(gradient.results) :]
        weighing = () if shares.has_weight is None else (share, seed)
        for weight, term in zip(gradient.owners, terms, strict=True):
            total = sums[weight]
            sums = sums | {weight: total + weighed(jnp.asarray(term), weighing).astype(total.dtype)}
        return sums, results

    zeros = {}
    for weight, (var,) in traced.gradient.terms.items():
        zeros[weight] = zeros_of(var.with_dtype(widened(var.dtype)).aval)
    each = [jnp.atleast_1d(x) for x in (shares.numbers, shares.fractions, shares.seeds)]
    sums, (losses, *aux) = lax.scan(add, zeros, each)
    return losses, traced.aux.unflatten(aux), {i: sums[x] for i, x in traced.weights.items()}
