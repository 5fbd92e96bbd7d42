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
from optx_safe._engine.sums import over_devices
from optx_safe._engine.update import Ownership, Update
from optx_safe._ir.contexts import varying_axes_of
from optx_safe._ir.fingerprint import Fingerprints
from optx_safe._ir.program import Var, closed
from optx_safe._numerics import devices, norms
from optx_safe._numerics.devices import Axes
from optx_safe._training import replicas
from optx_safe._training.check import Changes, Check
from optx_safe._training.leaf_inliner import LeafInliner
from optx_safe._training.micro_batches import Shares, mean_loss
from optx_safe._training.optimizer import Optimizer
from optx_safe._training.trials import Clip, Trials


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
    """The outputs of an update are the weights, the state, the loss, the norm and the skip.

    Attributes:
        copies: For some weights, the replicas whose sums must be added up before it reads them.
    """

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
        sharded = _sharded_axes(gradient, policy.axes)
        self.copies, sums = {}, {}
        for weight, (term, *_) in gradient.terms.items():
            if copies := tuple(axis for axis in policy.axes if axis not in sharded[weight]):
                self.copies[weight] = copies
                (term,) = over_devices(term.aval, copies).outputs
            sums[weight] = term.with_dtype(widened(weight.dtype))
        self._sums, self._fingerprints = sums, fingerprints
        owners = {var: var for var in weights.values()} | {x: var for var, x in sums.items()}
        for var, leaf in zip(inputs.state, optimizer.leaves.owners, strict=True):
            if leaf is not None and leaf in weights:
                owners[var] = weights[leaf]
        self._builder = builder = LeafInliner(Ownership(owners))
        # From the optimizer's variables for the weights and the state to those of this program.
        self._old = {ends.weights[i]: var for i, var in weights.items()}
        self._old |= dict(zip(ends.old, inputs.state, strict=True))

        mean = functools.partial(mean_loss, axes=policy.axes)
        self._loss = builder.apply(mean, inputs.losses, inputs.shares)
        self._grads, self._squares = self._means(sharded)
        self._norm = builder.join(_norm, list(self._squares.values()), inputs.shares.scale)
        self._clip = None if policy.max_norm is None else self._own_clip(policy.max_norm)
        self._changes = self._optimized(self._clipped())
        optimizer.refuse(
            [i for i, var in weights.items() if var in builder.ownership.joined],
            "it joins whole leaves, and here each large gradient is stepped by itself",
            "Leaves may meet through norms and flags. Apply it to each leaf alone, or use the "
            "ordinary step, with microbatched_grad.",
        )
        self._checked = functools.cache(self._with_a_check)

    def update(self, holds_gradients: bool) -> Update:
        """If all gradients are held, a further pass is cheap, and the check needs no trials."""
        new = (var for own in self._changes.values() for var in own.values())
        may_try = self._policy.skip_nonfinite and any(map(self._builder.ownership.pass_of, new))
        return self._checked(may_try and not holds_gradients)

    def _with_a_check(self, tries: bool) -> Update:
        builder, shares = self._builder, self._inputs.shares
        check = Check(builder, self._optimizer, self._old, self._changes)
        if self._policy.skip_nonfinite:
            check.for_finite_gradients(self._loss, self._squares, clips=self._clip is not None)
            trials = Trials(builder, shares.scale, self._clip) if tries else None
            check.for_finite_results(self._grads, trials)
        new, skipped = check.written(shares.has_weight, self._policy.axes)

        arrays = [new.get(var, old) for var, old in self._old.items()]
        overwrites = {var: self._old[old] for old, var in new.items()}
        both = closed(list(builder.ops), [*arrays, self._loss, self._norm, skipped])
        program = closed(both.live(both.outputs, both.effects), both.outputs)
        return Update(program, builder.ownership, self._sums, overwrites, self._fingerprints)

    def _means(self, sharded: Mapping[Var, Axes]) -> tuple[dict[int, Var], dict[int, Var]]:
        """The gradients, and their sums of squares."""
        grads, squares = {}, {}
        for i, weight in self._inputs.weights.items():
            if weight in self._sums:
                mean = _mean(self._policy.terms, sharded[weight])
                grads[i], squares[i] = self._builder.apply(mean, self._sums[weight])
        return grads, squares

    def _own_clip(self, limit: Any) -> Clip:
        def factor(norm: jax.Array) -> jax.Array:
            return jnp.where(norm < limit, 1, limit / norm).astype(FLOAT32)

        return Clip(self._builder.apply(factor, self._norm), limit)

    def _clipped(self) -> dict[int, Var]:
        if (clip := self._clip) is None:
            return self._grads
        return {i: self._builder.apply(_scaled, x, clip.factor) for i, x in self._grads.items()}

    def _optimized(self, grads: Mapping[int, Var]) -> dict[int | None, Changes]:
        """Runs the optimizer. Returns what changes, by leaf, and under `None` what no leaf owns."""
        optimizer, builder, ends = self._optimizer, self._builder, self._optimizer.ends
        given = self._old | {optimizer.program.inputs[-1]: builder.cast(self._loss, FLOAT32)}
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


def _sharded_axes(gradient: Gradient, replicas_axes: Axes) -> dict[Var, Axes]:
    """For each weight, the mapped axes along which each device has only a part of it."""
    owners = {var: var for var in gradient.terms}
    gathered = replicas.gathered_axes(gradient.program, owners) if replicas_axes else {}
    return {
        var: tuple(sorted(varying_axes_of(var.aval).union(gathered.get(var, ())), key=str))
        for var in owners
    }


@functools.lru_cache
def _mean(terms: int, shards: Axes) -> Callable[..., tuple[jax.Array, jax.Array]]:
    @jax.jit
    def mean(total: jax.Array) -> tuple[jax.Array, jax.Array]:
        grad = total if terms == 1 else total / terms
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
