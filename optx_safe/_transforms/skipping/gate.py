"""Dropping a step, whatever lies inside."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optx_safe._base import keywords
from optx_safe._base.dtypes import cast, is_traced, scalar_dtype
from optx_safe._base.trees import Leaves, Tree
from optx_safe._contract.step import LeafStep, Step
from optx_safe._inner import flushing
from optx_safe._inner.inner import Inner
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

    With no window inside, the whole inner state is kept or dropped. A window has to hear of a
    dropped call, which may still flush it, and it can ignore a gradient in place, where a
    conditional around it would need temporaries. So then the inner stage always runs, with
    `discard=`, and everything outside the windows is put back.
    """

    def __init__(self, inner: Inner, step: Step, inner_state: Tree, axis_name: Any) -> None:
        self._inner, self._step, self._state = inner, step, inner_state
        self.windows, self._axes = self._roll_call()
        if axis_name is not None:
            self._axes += Replicas(step.who, axis_name).bound_axes()
        weight = step.keywords.get("weight", 1.0) if self.windows else 1.0
        self.weight = keywords.checked_weight(step.who, weight, scalar_dtype(step.dtypes))

    def replica_axes(self, value: jax.Array, shared: jax.Array) -> Axes:
        """The axes along which `value` may differ, although `shared` has one copy."""
        return devices.replica_axes(value, shared, self._axes)

    def anywhere(self, flag: jax.Array, shared: jax.Array) -> jax.Array:
        """Whether `flag` holds on any replica that shares `shared`."""
        return devices.on_any(flag, self.replica_axes(flag, shared))

    def run(self, bad: jax.Array, shared: jax.Array) -> Outcome:
        """Runs the inner stage, unless any replica that shares `shared` finds its call `bad`."""
        anywhere = functools.partial(self.anywhere, shared=shared)
        step, counts = self._step, ~self._flag("discard")
        if not self.windows:
            bad = anywhere(bad)
            updates, new = self._run_if(counts & ~bad)
            return Outcome(updates, new, counts & ~bad, counts & bad, counts & ~bad)

        spoiled = skipped = hidden = anywhere(bad)
        real = jnp.asarray(True)
        if "weight" in step.keywords:
            padding = self.weight == 0
            skipped, real = anywhere(bad & ~padding), anywhere(~padding)
            hidden = skipped | (spoiled & padding)
        discard, sound = skipped | ~counts, counts & ~spoiled
        clean = step.with_grads(step.map(lambda leaf: _zeros_if(hidden, leaf)))
        updates, new = self._inner.update(clean.with_keywords(discard=discard), self._state)

        ran, heard = sound | flushing.any_window_ran(new), ~discard | self._flag("flush")
        updates, new = flushing.windows_only_unless(sound, step, updates, new, self._state, heard)
        return Outcome(updates, new, ran, counts & skipped, real & ~discard)

    def _flag(self, name: str) -> jax.Array:
        return keywords.checked_flag(self._step.who, name, self._step.keywords.get(name, False))

    def _run_if(self, sound: jax.Array) -> tuple[Leaves, Tree]:
        if not any(stage.view == "decoded" for _, stage in walk.nodes(self._state)):
            return run_if(sound, self._run_inner, self._state)
        # A conditional stores all that enters or leaves it, here in float32: 12 bytes a weight.
        # A select fuses into the step, and a skip is too rare for the wasted work to matter.
        updates, new = self._run_inner(self._state)
        updates = self._step.map(lambda _, update: idle_unless(sound, update), updates)
        return updates, flushing.select(sound, new, self._state)

    def _run_inner(self, state: Tree) -> tuple[Leaves, Tree]:
        updates, new = self._inner.update(self._step, state)
        return self._step.map(lambda leaf, update: cast(update, leaf.dtype), updates), new

    def _roll_call(self) -> tuple[list[walk.Node], Axes]:
        """The windows inside, if keywords reach them all, and the names of their replicas.

        A state shows neither: a foreign wrapper may drop keywords, and axis names are not stored.
        """
        windows, answers = walk.windows(self._state), []
        if not windows:
            return [], ()
        step = self._step.with_keywords(**{keywords.ROLL_CALL: keywords.Listener(answers.append)})
        try:
            jax.eval_shape(lambda: self._inner.update(step, self._state))
        except TypeError as error:
            if keywords.ROLL_CALL not in str(error):  # Otherwise some stage lists its keywords.
                raise
        axes = tuple(axis for answer in answers for axis in answer)
        if len(answers) >= len(windows):
            return windows, axes
        flush = self._step.keywords.get("flush", False)
        if is_traced(flush) or flush:
            raise ValueError(
                f"{step.who}: a stage inside it does not pass every keyword on to its window, so "
                "`flush=True` would be lost on a skipped step.\nHave it pass on **extra_args."
            )
        return [], axes


def _zeros_if(condition: jax.Array, leaf: LeafStep) -> jax.Array:
    # JAX cannot select these. They go to a window, which can.
    if devices.unreduced_axes(leaf.grad):
        return leaf.grad
    return jnp.where(condition, 0, leaf.grad)
