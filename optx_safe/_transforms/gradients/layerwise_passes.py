"""The forward and backward passes over a stack of layers, each a loop of our own.

The backward pass of a `scan` returns all layers' gradients at once, so nothing could free them.
"""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from optx_safe._base.dataflow import Trace
from optx_safe._base.dtypes import dtype_of, is_trainable
from optx_safe._base.trees import Tree
from optx_safe._contract import checks
from optx_safe._contract.checks import ErrorWording
from optx_safe._numerics import devices
from optx_safe._transforms.gradients import micro_batches
from optx_safe._transforms.gradients.stacked_params import Arrays

Output = TypeVar("Output")
_CARRY = ErrorWording(
    "the carry that `layer` returns",
    "leaves of the carry that `layer` returns",
    "the carry that it was given",
    "was",
    "Every layer must hand on what it got. Cast its result, or what `before` returns.",
    always=True,
)


@dataclasses.dataclass(frozen=True)
class Passes:
    """Carries and their cotangents have a leading axis of micro-batches."""

    who: str
    before: Callable[[Arrays, Tree], Tree]
    layer: Callable[[Arrays, Tree, Tree], Tree]
    after: Callable[[Arrays, Tree, Tree], tuple[jax.Array, Tree]]
    part: micro_batches.Part
    shares: jax.Array
    weighs: bool

    def first_carries(self, rest: Arrays) -> Tree:
        return lax.map(lambda m: _strong(self.before(rest, self.part(m))), self._indices)

    def through_layer(self, weights: Arrays, carries: Tree) -> Tree:
        return lax.map(lambda x: self._checked_layer(weights, *x), (carries, self._indices))

    def back_through_after(self, rest: Arrays, carries: Tree) -> tuple[Arrays, Tree]:
        """The gradient of `rest`; the losses, `aux`, and the cotangents of the last carries."""

        first = jax.tree.map(lambda x: x[0], carries)
        graph = Trace(lambda rest: self.after(rest, first, self.part(0))[0], rest).graph()
        used = graph.labels((value, i) for i, value in graph.arguments[0].items())
        # The embedding's sum can wait for the other end of the backward pass.
        moving = {i: rest[i] for i in used.get(graph.result, ())}

        def one(m: jax.Array, carry: Tree) -> tuple[Arrays, Tree]:
            def loss(moving: Arrays, floats: Arrays) -> tuple[jax.Array, Tree]:
                return self.after(rest | moving, _with_floats(carry, floats), self.part(m))

            outputs, grads = jax.value_and_grad(loss, (0, 1), has_aux=True)(moving, _floats(carry))
            return grads[0], (*outputs, grads[1])

        return self._summed(one, jax.tree.map(devices.wide_zeros, moving), carries)

    def back_through_layer(
        self, weights: Arrays, wanted: set[int], carries: Tree, cotangents: Arrays
    ) -> tuple[Arrays, Arrays]:
        """Computes the layer again. Returns its mean gradient, and its inputs' cotangents."""
        moving = {i: weight for i, weight in weights.items() if i in wanted}

        def one(m: jax.Array, entry: tuple[Tree, Arrays]) -> tuple[Arrays, Arrays]:
            carry, cotangent = entry

            def outputs(moving: Arrays, floats: Arrays) -> Arrays:
                return _floats(
                    self._checked_layer(weights | moving, _with_floats(carry, floats), m)
                )

            return jax.vjp(outputs, moving, _floats(carry))[1](cotangent)

        sums, cotangents = self._summed(
            one, jax.tree.map(devices.wide_zeros, moving), (carries, cotangents)
        )
        return self._mean(sums), cotangents

    def back_through_before(self, rest: Arrays, sums: Arrays, cotangents: Arrays) -> Arrays:
        """Adds to `sums`, since tied weights have a gradient from `after`, and takes the mean."""

        def one(m: jax.Array, cotangent: Arrays) -> tuple[Arrays, None]:
            pull = jax.vjp(lambda rest: _floats(_strong(self.before(rest, self.part(m)))), rest)[1]
            return pull(cotangent)[0], None

        sums = jax.tree.map(devices.wide_zeros, rest) | sums
        return self._mean(self._summed(one, sums, cotangents)[0])

    @property
    def _indices(self) -> jax.Array:
        return jnp.arange(len(self.shares))

    def _checked_layer(self, weights: Arrays, carry: Tree, m: jax.Array) -> Tree:
        new = self.layer(weights, carry, self.part(m))
        checks.require_alike(self.who, _CARRY, new, carry)
        return jax.tree.map(devices.resharded_like, _strong(new), carry)

    def _summed(
        self, one: Callable[[jax.Array, Tree], tuple[Arrays, Output]], sums: Arrays, entries: Tree
    ) -> tuple[Arrays, Output]:
        def add(sums: Arrays, entry: tuple[jax.Array, Tree]) -> tuple[Arrays, Output]:
            grads, output = one(*entry)
            share = self.shares[entry[0]] if self.weighs else None
            return {i: micro_batches.added(sums[i], grads[i], share) for i in sums}, output

        return lax.scan(add, sums, (self._indices, entries))

    def _mean(self, sums: Arrays) -> Arrays:
        return sums if self.weighs else {i: x / len(self.shares) for i, x in sums.items()}


def _strong(carry: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype_of(leaf)), carry)


def _floats(carry: Tree) -> Arrays:
    return {i: x for i, x in enumerate(jax.tree.leaves(carry)) if is_trainable(dtype_of(x))}


def _with_floats(carry: Tree, floats: Arrays) -> Tree:
    leaves, treedef = jax.tree.flatten(carry)
    return treedef.unflatten(floats.get(i, leaf) for i, leaf in enumerate(leaves))
