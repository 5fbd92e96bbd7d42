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
from optx_safe._base.trees import Tree
from optx_safe._engine.gradient import Gradient
from optx_safe._engine.update import Ownership, Update
from optx_safe._ir.fingerprint import Fingerprints
from optx_safe._ir.program import SMALL, Op, Var, closed
from optx_safe._ir.tracing import trace
from optx_safe._numerics import devices, norms
from optx_safe._numerics.devices import Axes
from optx_safe._training import finite, replicas
from optx_safe._training.leaf_inliner import LeafInliner
from optx_safe._training.micro_batches import Shares, mean_loss
from optx_safe._training.optimizer import Optimizer

Changes = dict[Var, Var]  # From the optimizer's variable for an old array to its new value.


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
            if leaf in weights:
                owners[var] = weights[leaf]
        self._builder = builder = LeafInliner(Ownership(owners))
        # From the optimizer's variables for the weights and the state to those of this program.
        self._old = {ends.weights[i]: var for i, var in weights.items()}
        self._old |= dict(zip(ends.old, inputs.state, strict=True))

        mean = functools.partial(mean_loss, axes=policy.axes)
        loss = builder.apply(mean, inputs.losses, inputs.shares)
        grads, squares = self._means(gradient, sums)
        norm = self._join(_norm, list(squares.values()), inputs.shares.scale)
        changes = self._changes(self._clipped(grads, norm), loss)
        optimizer.refuse(
            [i for i, var in weights.items() if var in builder.ownership.joined],
            "it joins whole leaves, and here no two large gradients ever exist together",
            "Leaves may meet through norms and flags. Apply it to each leaf alone, or use the "
            "ordinary step, with microbatched_grad.",
        )
        new, skipped = self._written(changes, squares, loss)

        arrays = [new.get(var, old) for var, old in self._old.items()]
        overwrites = {var: self._old[old] for old, var in new.items()}
        program = closed(builder.ops, [*arrays, loss, norm, skipped])
        self.update = Update(program, builder.ownership, sums, overwrites, fingerprints)

    def _join(self, function: Callable[..., Tree], *arguments: Tree) -> Tree:
        """Shared values, even if they come from one leaf."""
        program, result = trace(function, *arguments)
        outputs = [var.fresh() for var in program.outputs]
        self._builder.add(
            Op("call", jax.tree.leaves(arguments), outputs, {"is_join": True}, [program])
        )
        return jax.tree.structure(result).unflatten(outputs)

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
        leaf_of = {var: i for i, var in self._inputs.weights.items()}
        for old, new in zip(ends.old, map(results.get, ends.new), strict=True):
            if new is not None and new is not self._old[old]:
                owner = builder.ownership.owners.get(new) or builder.ownership.owners.get(
                    self._old[old]
                )
                if new.aval.sharding != old.aval.sharding:
                    new = builder.apply(devices.resharded_like, new, self._old[old])
                changes.setdefault(owner and leaf_of[owner], {})[old] = new
        return changes

    def _written(
        self, changes: Mapping[int | None, Changes], squares: Mapping[int, Var], loss: Var
    ) -> tuple[Changes, Var]:
        """What the step writes, and whether it is skipped."""
        policy, builder, skips = self._policy, self._builder, self._optimizer.skips
        new = {old: var for own in changes.values() for old, var in own.items()}
        counts = {var for skip in skips for var in skip.counts}
        has_skipped = [builder.apply(lax.gt, new[x.total], self._old[x.total]) for x in skips]

        # Each leaf's flags, with the skips that it lies inside.
        flags: dict[tuple[int, ...], list[Var]] = {}
        checked: set[Var] = set()
        for leaf, own in changes.items():
            inside = tuple(j for j, skip in enumerate(skips) if leaf in skip.leaves)
            if leaf is not None:
                flags.setdefault(inside, [])
            if policy.skip_nonfinite and leaf is not None:
                flags[inside] += self._flags(leaf, own, new, squares.get(leaf), checked)
        general = []
        if policy.skip_nonfinite:
            # A statistic of the step itself, such as a logged norm, is known too late for this.
            early = [x for x, var in changes[None].items() if builder.ownership.pass_of(var) <= 1]
            general.append(self._stay_finite([x for x in early if x not in counts], new))
            if not all(map(self._removes_nans, squares)) or not squares:
                general.append(builder.apply(jnp.isfinite, loss))

        def verdict(flags: list[Tree], general: Tree, has_skipped: Tree, has_weight: Any) -> Tree:
            return _verdict(
                list(zip(keys, flags, strict=True)), general, has_skipped, has_weight, policy.axes
            )

        keys, has_weight = list(flags), self._inputs.shares.has_weight
        commits, keeps_counts = self._join(
            verdict, [*flags.values()], general, has_skipped, has_weight
        )
        skipped = builder.apply(jnp.logical_not, commits)
        if not policy.skip_nonfinite:
            commits = keeps_counts = has_weight

        written = {}
        for old, var in new.items():
            if commits is None:
                written[old] = var
            elif old in counts:
                written[old] = builder.apply(finite.written, keeps_counts, self._old[old], var)
            elif old in checked or not policy.skip_nonfinite:
                written[old] = builder.apply(finite.written, commits, self._old[old], var)
            else:
                written[old] = builder.apply(
                    finite.written_where_finite, commits, *self._pair(old, new)
                )
        return written, skipped

    def _flags(
        self, leaf: int, own: Changes, new: Changes, squares: Var | None, checked: set[Var]
    ) -> list[Var]:
        """Whether the gradient is finite, and the new values too if that needs no further pass."""
        flags = []
        if squares is not None and not self._removes_nans(leaf):
            flags.append(self._builder.apply(_has_a_finite_norm, squares))
        waits = any(map(self._builder.ownership.pass_of, own.values()))
        if not waits or self._inputs.weights[leaf].size <= SMALL:
            flags.append(self._stay_finite(list(own), new))
            checked.update(own)
        return flags

    def _removes_nans(self, leaf: int) -> bool:
        return leaf in self._optimizer.leaves.without_nans and self._policy.max_norm is None

    def _stay_finite(self, arrays: Sequence[Var], new: Changes) -> Var:
        return self._builder.apply(finite.all_stay_finite, [self._pair(old, new) for old in arrays])

    def _pair(self, old: Var, new: Changes) -> Tree:
        if (header := self._optimizer.headers.get(old)) is None:
            return (self._old[old], None), (new[old], None)
        return (self._old[old], self._old[header]), (new[old], new.get(header, self._old[header]))


def _verdict(
    leaves: Sequence[tuple[Sequence[int], Sequence[jax.Array]]],
    general: Sequence[jax.Array],
    has_skipped: Sequence[jax.Array],
    has_weight: jax.Array | None,
    axes: Axes,
) -> tuple[jax.Array, jax.Array]:
    """Whether the step is written, and whether the counts of the optimizer's own skips are."""

    def every(flags: Sequence[Any]) -> jax.Array:
        return jnp.all(jnp.stack([True, *flags]))

    fine, idle = list(general), []
    for inside, flags in leaves:
        idle.append(~every([~has_skipped[j] for j in inside]))
        fine.append(every(flags) | idle[-1])
    is_skipped = every(idle) & bool(idle)
    is_spoiled = ~every(fine) | is_skipped
    is_spoiled = devices.on_any(
        is_spoiled, devices.replica_axes(is_spoiled, jnp.asarray(True), axes)
    )
    is_real = True if has_weight is None else has_weight
    return is_real & ~is_spoiled, is_real & (is_skipped | ~is_spoiled)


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


@jax.jit
def _has_a_finite_norm(squares: jax.Array) -> jax.Array:
    return jnp.isfinite(norms.norm_from(squares))


def _scaled(grad: jax.Array, factor: jax.Array) -> jax.Array:
    return grad * factor.astype(grad.dtype)


@jax.jit
def _moved(weight: jax.Array, update: jax.Array) -> jax.Array:
    wide = weight.astype(jnp.promote_types(weight.dtype, update.dtype))
    return (wide + devices.resharded_like(update, weight)).astype(weight.dtype)
