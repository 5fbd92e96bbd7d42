"""The two ways in which a window takes a gradient and, if it closes, runs its inner stage."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optx_safe._base.dtypes import cast
from optx_safe._base.trees import Leaves, Shape, Tree
from optx_safe._contract.step import Step
from optx_safe._inner import flushing
from optx_safe._inner.inner import Inner
from optx_safe._numerics import devices
from optx_safe._numerics.kernels import apply_if, idle_unless, run_if
from optx_safe._numerics.replicas import Replicas
from optx_safe._stages import walk
from optx_safe._transforms.accumulation.window import Entry, Reduction, WeightedSum, divisor


class Result(NamedTuple):
    updates: Leaves
    window: WeightedSum
    inner_state: Tree
    ran: jax.Array
    weighs: jax.Array  # Whether the window that closed had any weight.


@dataclasses.dataclass(frozen=True)
class MicroStep:
    """One call of a window, with its counters already read."""

    inner: Inner
    step: Step
    reduction: Reduction
    entry: Entry
    restart: jax.Array
    closes: jax.Array
    flush: jax.Array

    def on_one_sum(self, window: WeightedSum, inner_state: Tree) -> Result:
        step, total = self.step, window.weight + self.entry.weight
        runs = self._runs(total, inner_state)
        # Dividing in the pass that adds saves a pass, and leaves the mean in the window's buffers.
        divide_by = jnp.where(runs, divisor(self.reduction, total), 1)
        grads = step.map(lambda leaf: devices.reduced(leaf.grad))
        window = window.add(grads, self.entry, self.restart, divide_by)
        if False in step.map(lambda leaf, buffer: _holds(buffer.dtype, leaf.dtype), window.sums):
            updates, new = run_if(runs, lambda s: self._run(window.sums, total, s), inner_state)
            return Result(updates, window, new, runs, total != 0)

        # The same buffers carry the updates out of the `cond`: zeros made on the idle branch would
        # be a temporary as large as the model. The next window's first gradient overwrites them.
        def run(operand: tuple[Leaves, Tree]) -> tuple[Leaves, Tree]:
            means, state = operand
            updates, new = self._run(means, total, state)
            return step.map(lambda _, update, mean: _like(update, mean), updates, means), new

        carriers = step.map(lambda _, buffer: buffer, window.sums)
        carriers, new = apply_if(runs, run, (carriers, inner_state))
        updates = step.map(lambda _, carrier: idle_unless(runs, carrier), carriers)
        pairs = zip(window.sums, carriers, strict=True)
        sums = [buffer if carrier is None else carrier for buffer, carrier in pairs]
        return Result(updates, window._replace(sums=sums), new, runs, total != 0)

    def on_replicas(
        self, window: WeightedSum, inner_state: Tree, replicas: Replicas, leading: Shape
    ) -> Result:
        total = window.weight + replicas.share_of(self.entry.weight, leading)
        terms = self.step.map(lambda leaf, sums: replicas.terms(leaf.grad, sums), window.sums)
        window = window.add(terms, self.entry, self.restart)._replace(weight=total)

        def reduce_and_run(state: Tree) -> tuple[Tree, Tree]:
            own = WeightedSum(self.step.map(lambda _, sums: sums, window.sums), total)
            whole: WeightedSum = replicas.sum(own)
            means, runs = whole.reduced(self.reduction), self._runs(whole.weight, state)
            updates, new = run_if(runs, lambda s: self._run(means, whole.weight, s), state)
            return (updates, runs, whole.weight != 0), new

        (updates, ran, weighs), new = run_if(self.closes, reduce_and_run, inner_state)
        return Result(updates, window, new, ran, weighs)

    def _runs(self, total: jax.Array, inner_state: Tree) -> jax.Array:
        # A flush must reach an inner window even when this one is empty.
        return self.closes & ((total != 0) | (self.flush & bool(walk.windows(inner_state))))

    def _run(self, grads: Leaves, total: jax.Array, inner_state: Tree) -> tuple[Leaves, Tree]:
        step = self.step.with_grads(self.step.map(lambda leaf, g: cast(g, leaf.dtype), grads))
        has_windows = bool(walk.windows(inner_state))
        if has_windows:
            # A sum already holds its weights, so it enters an inner window as one micro-batch.
            weight = total if self.reduction == "mean" else total != 0
            step = step.with_keywords(weight=weight, flush=self.flush)
        updates, new = self.inner.update(step, inner_state)
        updates = step.map(lambda leaf, update: cast(update, leaf.dtype), updates)
        if has_windows:
            return flushing.windows_only_unless(total != 0, step, updates, new, inner_state)
        return updates, new


def _holds(buffer: jnp.dtype, update: jnp.dtype) -> bool:
    return buffer == update or buffer.itemsize > update.itemsize


def _like(update: jax.Array, buffer: jax.Array) -> jax.Array:
    return devices.resharded_like(cast(update, buffer.dtype), buffer)
