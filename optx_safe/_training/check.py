"""Deciding whether a step is written, before any of it is."""

import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from optx_safe._base.trees import Tree
from optx_safe._ir.program import SMALL, Var
from optx_safe._numerics import devices, norms
from optx_safe._numerics.devices import Axes
from optx_safe._training import finite
from optx_safe._training.leaf_inliner import LeafInliner
from optx_safe._training.optimizer import Optimizer

Changes = dict[Var, Var]  # From the optimizer's variable for an old array to its new value.
Skips = tuple[int, ...]  # The numbers of the skipping wrappers that a leaf lies inside.


class Check:
    """`changes` are by leaf, and under `None` those that no leaf owns."""

    def __init__(
        self,
        builder: LeafInliner,
        optimizer: Optimizer,
        old: Mapping[Var, Var],
        changes: Mapping[int | None, Changes],
    ) -> None:
        self._builder, self._optimizer, self._old, self._changes = builder, optimizer, old, changes
        self._new = {array: new for own in changes.values() for array, new in own.items()}
        self._counts = {var for skip in optimizer.skips for var in skip.counts}
        # All of these must hold, except for leaves that a wrapper has skipped.
        self._general_flags: list[Var] = []
        self._flags: dict[Skips, list[Var]] = {}
        for leaf in changes:
            if leaf is not None:
                self._flags[self._skips_round(leaf)] = []
        self._is_checking = False
        self._checked: set[Var] = set()

    def for_finiteness(self, loss: Var, squares: Mapping[int, Var], clips: bool) -> None:
        """Checks the loss, the gradients, and each new value that takes no further pass to know."""
        builder, self._is_checking = self._builder, True
        # An optimizer that removes NaNs is judged by its result, unless our own clip comes first.
        judged = squares.keys() - (() if clips else self._optimizer.leaves.without_nans)
        if judged or not squares:
            self._general_flags.append(builder.apply(jnp.isfinite, loss))

        for leaf, own in self._changes.items():
            if leaf is None:
                # A statistic of the step itself, such as a logged norm, is known too late.
                early = [x for x, new in own.items() if builder.ownership.pass_of(new) <= 1]
                self._general_flags.append(self._stay_finite(sorted(set(early) - self._counts)))
                continue
            flags = self._flags[self._skips_round(leaf)]
            if leaf in judged:
                flags.append(builder.apply(_has_a_finite_norm, squares[leaf]))
            # The gradient of a small leaf is held from the first pass on.
            is_small = self._optimizer.ends.weights[leaf].size <= SMALL
            if is_small or not any(map(builder.ownership.pass_of, own.values())):
                flags.append(self._stay_finite(list(own)))

    def written(self, has_weight: Var | None, axes: Axes) -> tuple[Changes, Var]:
        """What the step writes, and whether it is skipped."""
        builder, old, new = self._builder, self._old, self._new
        totals = [skip.total for skip in self._optimizer.skips]
        has_skipped = [builder.apply(lax.gt, new[total], old[total]) for total in totals]
        verdict = functools.partial(_verdict, axes)
        commits, keeps_counts = builder.join(
            verdict, self._flags, self._general_flags, has_skipped, has_weight
        )
        skipped = builder.apply(jnp.logical_not, commits)
        if not self._is_checking:
            if has_weight is None:
                return new, skipped
            commits = keeps_counts = has_weight

        written = {}
        for array in new:
            if array in self._counts:
                written[array] = builder.apply(finite.written, keeps_counts, old[array], new[array])
            elif array in self._checked or not self._is_checking:
                written[array] = builder.apply(finite.written, commits, old[array], new[array])
            else:
                pair = self._pair(array)
                written[array] = builder.apply(finite.written_where_finite, commits, *pair)
        return written, skipped

    def _skips_round(self, leaf: int) -> Skips:
        return tuple(i for i, skip in enumerate(self._optimizer.skips) if leaf in skip.leaves)

    def _stay_finite(self, arrays: Sequence[Var]) -> Var:
        self._checked.update(arrays)
        return self._builder.apply(finite.all_stay_finite, [*map(self._pair, arrays)])

    def _pair(self, array: Var) -> Tree:
        """Its old and its new value, each with its header if it holds codes."""
        old, new = self._old, self._new
        if (header := self._optimizer.headers.get(array)) is None:
            return (old[array], None), (new[array], None)
        return (old[array], old[header]), (new[array], new.get(header, old[header]))


@jax.jit
def _has_a_finite_norm(squares: jax.Array) -> jax.Array:
    return jnp.isfinite(norms.norm_from(squares))


def _verdict(
    axes: Axes,
    flags: Mapping[Skips, Sequence[jax.Array]],
    general_flags: Sequence[jax.Array],
    has_skipped: Sequence[jax.Array],
    has_weight: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    """Whether the step is written, and whether the counts of the optimizer's own skips are."""
    fine, idle = list(general_flags), []
    for skips, own in flags.items():
        idle.append(~_all([~has_skipped[i] for i in skips]))
        fine.append(_all(own) | idle[-1])
    all_skipped = _all(idle) & bool(idle)

    is_spoiled = ~_all(fine) | all_skipped
    is_spoiled = devices.on_any(
        is_spoiled, devices.replica_axes(is_spoiled, jnp.asarray(True), axes)
    )
    is_real = True if has_weight is None else has_weight
    return is_real & ~is_spoiled, is_real & (all_skipped | ~is_spoiled)


def _all(flags: Sequence[jax.Array]) -> jax.Array:
    return jnp.all(jnp.stack([jnp.asarray(True), *flags]))
