"""Dropping a step, whatever lies inside."""

from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optx_safe._base import keywords
from optx_safe._base.dtypes import cast, is_traced, scalar_dtype
from optx_safe._base.trees import Leaves, Tree
from optx_safe._contract.step import LeafStep, Step
from optx_safe._inner import flushing
from optx_safe._inner.inner import Inner
from optx_safe._inspection import roll_call
from optx_safe._numerics import devices
from optx_safe._numerics.devices import Axes
from optx_safe._numerics.kernels import idle_unless, run_if
from optx_safe._numerics.replicas import Replicas
from optx_safe._stages import walk


class Outcome(NamedTuple):
    """Padding and a discarded call are neither `skipped` nor `passed`."""

    updates: Leaves
    inner_state: Tree
    ran: jax.Array
    skipped: jax.Array
    passed: jax.Array


class Gate:
    """One call of a wrapper that may drop it.

    Attributes:
        windows: Those inside, if keywords reach them all. Otherwise the stage counts as plain.
        weight: Of this micro-batch, where there is a window to weigh it.
    """

    def __init__(self, inner: Inner, step: Step, state: Tree, axis_name: Hashable | None) -> None:
        self._inner, self._step, self._state = inner, step, state
        all_reached, self._axes = roll_call.windows_reached(
            lambda **more: inner.update(step.with_keywords(**more), state), state
        )
        if not all_reached:
            _refuse_a_flush(step)
        if axis_name is not None:
            self._axes += Replicas(step.who, axis_name).bound_axes()
        self.windows = walk.windows(state) if all_reached else []
        weight = step.keywords.get("weight", 1.0) if self.windows else 1.0
        self.weight = keywords.checked_weight(step.who, weight, scalar_dtype(step.dtypes))

    def run(self, bad: jax.Array, shared: jax.Array) -> Outcome:
        """Runs the inner stage, unless any replica that shares `shared` finds its call `bad`."""
        if self.windows:
            return self._around_windows(bad, shared)
        return self._around_a_plain_stage(self.anywhere(bad, shared))

    def replica_axes(self, value: jax.Array, shared: jax.Array) -> Axes:
        """The axes along which `value` may differ, although `shared` has one copy."""
        return devices.replica_axes(value, shared, self._axes)

    def anywhere(self, flag: jax.Array, shared: jax.Array) -> jax.Array:
        """Whether `flag` holds on any replica that shares `shared`."""
        return devices.on_any(flag, self.replica_axes(flag, shared))

    def _around_a_plain_stage(self, bad: jax.Array) -> Outcome:
        """The whole new state is kept, or none of it."""
        step, counts = self._step, ~self._flag("discard")
        passed = counts & ~bad

        def run_inner(state: Tree) -> tuple[Leaves, Tree]:
            updates, new = self._inner.update(step, state)
            return step.map(lambda leaf, update: cast(update, leaf.dtype), updates), new

        if any(stage.view == "decoded" for _, stage in walk.nodes(self._state)):
            # A conditional stores all that enters or leaves it, here in float32: 12 bytes a weight.
            # A select fuses into the step, and a skip is too rare for the wasted work to matter.
            updates, new = run_inner(self._state)
            updates = step.map(lambda _, update: idle_unless(passed, update), updates)
            new = flushing.select(passed, new, self._state)
        else:
            updates, new = run_if(passed, run_inner, self._state)
        return Outcome(updates, new, ran=passed, skipped=counts & bad, passed=passed)

    def _around_windows(self, bad: jax.Array, shared: jax.Array) -> Outcome:
        """A dropped call may still flush a window, so the inner stage always runs.

        The windows are told to discard the gradient, and everything outside them is put back.
        """
        step, counts = self._step, ~self._flag("discard")
        spoiled = self.anywhere(bad, shared)
        skipped, hidden, is_real = spoiled, spoiled, jnp.asarray(True)
        if "weight" in step.keywords:
            # Padding weighs 0, and its gradient is often 0 / 0. It is hidden, but it is no skip.
            is_padding = self.weight == 0
            skipped = self.anywhere(bad & ~is_padding, shared)
            is_real = self.anywhere(~is_padding, shared)
            hidden = skipped | (spoiled & is_padding)

        discard = skipped | ~counts
        clean = step.with_grads(step.map(lambda leaf: _zeros_if(hidden, leaf)))
        updates, new = self._inner.update(clean.with_keywords(discard=discard), self._state)

        sound = counts & ~spoiled
        ran = sound | flushing.any_window_ran(new)
        heard = ~discard | self._flag("flush")
        updates, new = flushing.windows_only_unless(sound, step, updates, new, self._state, heard)
        return Outcome(updates, new, ran, skipped=counts & skipped, passed=is_real & ~discard)

    def _flag(self, name: str) -> jax.Array:
        return keywords.checked_flag(self._step.who, name, self._step.keywords.get(name, False))


def _refuse_a_flush(step: Step) -> None:
    flush = step.keywords.get("flush", False)
    if is_traced(flush) or flush:
        raise ValueError(
            f"{step.who}: a stage inside it does not pass every keyword on to its window, so "
            "`flush=True` would be lost on a skipped step.\nHave it pass on **extra_args."
        )


def _zeros_if(condition: jax.Array, leaf: LeafStep) -> jax.Array:
    # JAX cannot select unreduced gradients. They go to a window, which can.
    if devices.unreduced_axes(leaf.grad):
        return leaf.grad
    return jnp.where(condition, 0, leaf.grad)
