"""Deciding whether a step is written, before any of it is.

One verdict holds for all that the step writes. So its result is the ordinary step's, or nothing.
"""

import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from optx_safe._base.trees import Tree
from optx_safe._ir.outline import is_a_call_of
from optx_safe._ir.program import Var
from optx_safe._numerics import codes, devices, norms
from optx_safe._numerics.devices import Axes
from optx_safe._training import finite
from optx_safe._training.leaf_inliner import LeafInliner
from optx_safe._training.optimizer import Optimizer
from optx_safe._training.trials import Trials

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
        self._builder, self._optimizer, self._old = builder, optimizer, old
        self._shared = changes[None]
        self._leaves = {leaf: own for leaf, own in changes.items() if leaf is not None}
        self._new = {array: new for own in changes.values() for array, new in own.items()}
        self._counts = {var for skip in optimizer.skips for var in skip.counts}
        # All of these must hold, except for leaves that a wrapper has skipped.
        self._general_flags: list[Var] = []
        self._flags: dict[Skips, list[Var]] = {self._skips_round(i): [] for i in self._leaves}
        self._is_checking = False

    def for_finite_gradients(self, loss: Var, squares: Mapping[int, Var], clips: bool) -> None:
        builder, self._is_checking = self._builder, True
        # An optimizer that removes NaNs is judged by its result, unless our own clip comes first.
        judged = squares.keys() - (() if clips else self._optimizer.leaves.without_nans)
        if judged or not squares:
            self._general_flags.append(builder.apply(jnp.isfinite, loss))
        for leaf in sorted(judged.intersection(self._leaves)):
            flag = builder.apply(_has_a_finite_norm, squares[leaf])
            self._flags[self._skips_round(leaf)].append(flag)

    def for_finite_results(self, grads: Mapping[int, Var], trials: Trials | None) -> None:
        """Without `trials`, it waits for new values that the first pass cannot know."""
        pass_of = self._builder.ownership.pass_of
        tried: dict[tuple[Skips, tuple[Var, ...]], list[Var]] = {}
        for leaf, own in self._leaves.items():
            skips, weight = self._skips_round(leaf), self._old[self._optimizer.ends.weights[leaf]]
            if trials is None or not any(map(pass_of, own.values())):
                self._flags[skips].append(self._stay_finite(own))
            elif trial := trials.of(weight, grads.get(leaf), list(own.values())):
                flag = self._stay_finite(dict(zip(own, trial.values, strict=True)))
                tried.setdefault((skips, trial.guessed), []).append(flag)
        for (skips, guessed), flags in tried.items():
            assert trials is not None
            self._flags[skips].append(trials.passed(flags, guessed))

        # A statistic of the step itself, such as a logged norm, is known too late.
        writing = max([1, *(pass_of(new) for own in self._leaves.values() for new in own.values())])
        shared = {array: new for array, new in self._shared.items() if array not in self._counts}
        early = {array: new for array, new in shared.items() if pass_of(new) <= writing}
        self._general_flags.append(self._stay_finite(early))

    def written(self, has_weight: Var | None, axes: Axes) -> tuple[Changes, Var]:
        """What the step writes, and whether it is skipped."""
        builder, old, new = self._builder, self._old, self._new
        has_skipped = []
        for skip in self._optimizer.skips:
            totals = map(builder.on_device, (new[skip.total], old[skip.total]))
            has_skipped.append(builder.apply(lax.gt, *totals))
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
            flag = keeps_counts if array in self._counts else commits
            written[array] = builder.select(flag, old[array], new[array])
        return written, skipped

    def _skips_round(self, leaf: int) -> Skips:
        return tuple(i for i, skip in enumerate(self._optimizer.skips) if leaf in skip.leaves)

    def _stay_finite(self, new: Changes) -> Var:
        pairs = jax.tree.map(self._builder.on_device, [self._pair(array, new) for array in new])
        return self._builder.apply(finite.all_stay_finite, pairs)

    def _pair(self, array: Var, new: Changes) -> Tree:
        """Its old and its new value, each with its header if it holds codes."""
        old = self._old
        if (header := self._optimizer.headers.get(array)) is None:
            return (old[array], None), (new[array], None)
        stored = old[array], old[header]
        # Codes are finite where their values are, so the check need not encode those.
        maker = self._builder.makers.get(new[array])
        if maker and is_a_call_of(maker, codes.encode):
            return stored, (maker.inputs[0], None)
        return stored, (new[array], new.get(header, old[header]))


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
