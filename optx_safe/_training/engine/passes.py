"""Running one function forward or backward over all micro-batches, and over all replicas.

An activation has a leading axis of micro-batches, and so has its cotangent.
"""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optx_safe._base.trees import Tree
from optx_safe._ir.part import Request
from optx_safe._ir.program import Var
from optx_safe._numerics import devices, norms
from optx_safe._numerics.devices import Axes
from optx_safe._training import micro_batches
from optx_safe._training.engine.pieces import Given, Values

Function = Callable[[Given], Values]


class Tally(NamedTuple):
    """What a backward pass has seen so far."""

    sound: jax.Array  # Whether all was finite, on every replica.
    squares: jax.Array  # Of the finished gradients.


class Pulled(NamedTuple):
    sums: dict[Request, Any]
    cotangents: dict[Request, Any]
    results: Values


@dataclasses.dataclass(frozen=True)
class Passes:
    count: int
    is_weighted: bool
    axes: Axes  # Of the replicas.
    weights: Collection[Var]
    activations: Collection[Var]
    screened: Collection[Var]  # Weights judged by their step alone, and not by their gradient.

    def forward(self, function: Function, given: Given) -> Values:
        shared, each = self._split(given)
        return self._scan(lambda _, own: (None, function(shared | own)), None, each)[1]

    def backward(
        self,
        function: Function,
        given: Given,
        shares: jax.Array,
        sums: dict[Request, Any],
        flowing: Sequence[Request],
        cotangents: Values | Var,
    ) -> Pulled:
        """Adds to the `sums` of some weights' gradients, and finds the cotangents of `flowing`.

        `cotangents` are those of the outputs. If the loss stands in their place, it also returns
        the function's results.
        """
        shared, each = self._split(given)
        loss = cotangents if isinstance(cotangents, Var) else None

        def one(sums: dict[Request, Any], entry: Any) -> tuple[dict[Request, Any], Any]:
            own, seeds, share = entry
            known = shared | own

            def outputs(moving: Given) -> tuple[Values, Values]:
                results = function({**known, **moving})
                return (
                    ({loss: results[loss]}, results)
                    if loss
                    else ({var: results[var] for var in seeds}, {})
                )

            moving = {request: known[request] for request in (*sums, *flowing)}
            primal, pull, results = jax.vjp(outputs, moving, has_aux=True)
            (grads,) = pull(jax.tree.map(jnp.ones_like, primal) if loss else seeds)
            sums = {
                request: _added(total, grads[request], share) for request, total in sums.items()
            }
            return sums, ({request: grads[request] for request in flowing}, results)

        entries = each, None if loss else cotangents, shares if self.is_weighted else None
        sums, (pulled, results) = self._scan(one, sums, entries)
        return Pulled(sums, pulled, results)

    def new_sum(self, weight: jax.Array, has_other_uses: bool) -> jax.Array | None:
        """`None` if there will be one term, which then need not be widened."""
        if self.count == 1 and not (self.is_weighted or has_other_uses):
            return None
        zeros = devices.varying(devices.wide_zeros(weight), self.axes)
        return devices.sharded_like(zeros, weight) if devices.traced_on_mesh(weight) else zeros

    def mean(self, total: jax.Array, weight: Any) -> jax.Array:
        """The gradient, from the sum of all its terms on this replica."""
        terms = self.count * lax.axis_size(self.axes) if self.axes else self.count
        if self.axes:
            total = lax.psum(total.astype(devices.wide_zeros(total).dtype), self.axes)
            total = devices.varying(total, tuple(devices.varying_axes(weight)))
        return total if self.is_weighted or terms == 1 else total / terms

    def everywhere(self, flag: jax.Array) -> jax.Array:
        """Replicas must take the same branches, or a collective in one would wait for ever."""
        return ~devices.on_any(~flag, devices.replica_axes(flag, jnp.asarray(True), self.axes))

    def tallied(self, tally: Tally, gradients: Values) -> Tally:
        sound, squares = tally
        for weight, gradient in gradients.items():
            own = norms.sums_of_squares(gradient)
            squares += own
            if weight not in self.screened:
                sound &= jnp.isfinite(norms.norm_from(own))
        return Tally(self.everywhere(sound), squares) if gradients else tally

    def _split(self, given: Given) -> tuple[dict[Request, Any], dict[Request, Any]]:
        shared, each = {}, {}
        for request, value in given.items():
            if request.var in self.weights:  # Or JAX would add up the replicas' gradients itself.
                value = devices.varying(value, self.axes)
            (each if request.var in self.activations else shared)[request] = value
        return shared, each

    def _scan(self, step: Callable[[Tree, Tree], Any], carry: Tree, entries: Tree) -> Any:
        if self.count > 1:
            return lax.scan(step, carry, entries, length=self.count)
        carry, results = step(carry, jax.tree.map(lambda x: lax.squeeze(x, [0]), entries))
        return carry, jax.tree.map(lambda x: lax.expand_dims(x, [0]), results)


def _added(total: jax.Array | None, grad: jax.Array, share: jax.Array | None) -> jax.Array:
    return grad if total is None else micro_batches.added(total, grad, share)
