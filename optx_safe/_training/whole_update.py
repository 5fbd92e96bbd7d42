"""One program from the sums of the gradients to the new weights and state, and to `info`.

Round the optimizer's own operations it puts the mean, the norm, the clip and the check. Each is
written as for an ordinary step: `_engine.update` finds out in which pass each part can run.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optx_safe._base.dtypes import FLOAT32, widened
from optx_safe._engine.gradient import Gradient
from optx_safe._engine.update import Ownership, Update
from optx_safe._ir.fingerprint import Fingerprints
from optx_safe._ir.program import Var, closed
from optx_safe._numerics import devices, norms
from optx_safe._numerics.devices import Axes
from optx_safe._training import replicas
from optx_safe._training.check import Changes, Check
from optx_safe._training.leaf_inliner import LeafInliner
from optx_safe._training.micro_batches import Shares, mean_loss
from optx_safe._training.optimizer import Optimizer


class Policy(NamedTuple):
    max_norm: Any
    skip_nonfinite: bool
    axes: Axes  # Of the replicas.
    terms: int  # What a sum over all micro-batches and replicas is divided by.


class Inputs(NamedTuple):
    weights: Mapping[int, Var]
    state: Sequence[Var]
    losses: Var  # Of the micro-batches.
    shares: Shares


class WholeUpdate:
    """The outputs of its `update` are the weights, the state, the loss, the norm and the skip."""

    def __init__(
        self,
        optimizer: Optimizer,
        gradient: Gradient,
        inputs: Inputs,
        policy: Policy,
        fingerprints: Fingerprints,
    ) -> None:
        self._optimizer, self._inputs, self._policy = optimizer, inputs, policy
        ends, weights = optimizer.ends, inputs.weights
        sums = {var: var.with_dtype(widened(var.dtype)) for var in gradient.terms}
        for weight, (term, *_) in gradient.terms.items():
            sums[weight] = term.with_dtype(widened(weight.dtype))
        owners = {var: var for var in weights.values()} | {x: var for var, x in sums.items()}
        for var, leaf in zip(inputs.state, optimizer.leaves.owners, strict=True):
            if leaf is not None and leaf in weights:
                owners[var] = weights[leaf]
        self._builder = builder = LeafInliner(Ownership(owners))
        # From the optimizer's variables for the weights and the state to those of this program.
        self._old = {ends.weights[i]: var for i, var in weights.items()}
        self._old |= dict(zip(ends.old, inputs.state, strict=True))

        mean = functools.partial(mean_loss, axes=policy.axes)
        loss = builder.apply(mean, inputs.losses, inputs.shares)
        grads, squares = self._means(gradient, sums)
        norm = builder.join(_norm, list(squares.values()), inputs.shares.scale)
        changes = self._changes(self._clipped(grads, norm), loss)
        optimizer.refuse(
            [i for i, var in weights.items() if var in builder.ownership.joined],
            "it joins whole leaves, and here no two large gradients ever exist together",
            "Leaves may meet through norms and flags. Apply it to each leaf alone, or use the "
            "ordinary step, with microbatched_grad.",
        )
        check = Check(builder, optimizer, self._old, changes)
        if policy.skip_nonfinite:
            check.for_finiteness(loss, squares, clips=policy.max_norm is not None)
        new, skipped = check.written(inputs.shares.has_weight, policy.axes)

        arrays = [new.get(var, old) for var, old in self._old.items()]
        overwrites = {var: self._old[old] for old, var in new.items()}
        program = closed(builder.ops, [*arrays, loss, norm, skipped])
        self.update = Update(program, builder.ownership, sums, overwrites, fingerprints)

    def _means(
        self, gradient: Gradient, sums: Mapping[Var, Var]
    ) -> tuple[dict[int, Var], dict[int, Var]]:
        """The gradients, and their sums of squares."""
        axes, grads, squares = self._policy.axes, {}, {}
        owners = {var: var for var in sums}
        gathered = replicas.gathered_axes(gradient.program, owners) if axes else {}
        for i, weight in self._inputs.weights.items():
            if weight in sums:
                sharded = devices.varying_axes_of(weight.aval).union(gathered.get(weight, ()))
                copies = tuple(axis for axis in axes if axis not in sharded)
                mean = _mean(self._policy.terms, copies, tuple(sharded))
                grads[i], squares[i] = self._builder.apply(mean, sums[weight])
        return grads, squares

    def _clipped(self, grads: dict[int, Var], norm: Var) -> dict[int, Var]:
        if (limit := self._policy.max_norm) is None:
            return grads
        factor = self._builder.apply(
            lambda x: jnp.where(x < limit, 1, limit / x).astype(FLOAT32), norm
        )
        return {i: self._builder.apply(_scaled, grad, factor) for i, grad in grads.items()}

    def _changes(self, grads: Mapping[int, Var], loss: Var) -> dict[int | None, Changes]:
        """Runs the optimizer. Returns what changes, by leaf, and under `None` what no leaf owns."""
        optimizer, builder, ends = self._optimizer, self._builder, self._optimizer.ends
        given = self._old | {optimizer.program.inputs[-1]: builder.cast(loss, FLOAT32)}
        for i, var in ends.grads.items():
            given[var] = builder.cast(grads[i], var.dtype) if i in grads else builder.zeros(var)
        outputs = builder.inline(optimizer.program, [given[x] for x in optimizer.program.inputs])
        results = dict(zip(optimizer.program.outputs, outputs, strict=True))

        changes: dict[int | None, Changes] = {None: {}}
        for i, weight in self._inputs.weights.items():
            if i not in optimizer.frozen:
                moved = builder.apply(_moved, weight, results[ends.updates[i]])
                changes[i] = {ends.weights[i]: moved}
        owners = builder.ownership.owners
        leaf_of = {var: i for i, var in self._inputs.weights.items()}
        for old, new in zip(ends.old, map(results.get, ends.new), strict=True):
            if new is not None and new is not self._old[old]:
                owner = owners.get(new) or owners.get(self._old[old])
                if new.aval.sharding != old.aval.sharding:
                    new = builder.apply(devices.resharded_like, new, self._old[old])
                changes.setdefault(owner and leaf_of[owner], {})[old] = new
        return changes


@functools.lru_cache
def _mean(terms: int, copies: Axes, shards: Axes) -> Callable[..., tuple[jax.Array, jax.Array]]:
    @jax.jit
    def mean(total: jax.Array) -> tuple[jax.Array, jax.Array]:
        grad = lax.psum(total, copies) if copies else total
        grad = grad if terms == 1 else grad / terms
        squares = norms.sums_of_squares(grad)
        return grad, lax.psum(squares, shards) if shards else squares

    return mean


def _norm(squares: Sequence[jax.Array], scale: jax.Array) -> jax.Array:
    return norms.norm_from(sum(squares, jnp.zeros(2, FLOAT32))) / scale


def _scaled(grad: jax.Array, factor: jax.Array) -> jax.Array:
    return grad * factor.astype(grad.dtype)


@jax.jit
def _moved(weight: jax.Array, update: jax.Array) -> jax.Array:
    wide = weight.astype(jnp.promote_types(weight.dtype, update.dtype))
    return (wide + devices.resharded_like(update, weight)).astype(weight.dtype)
