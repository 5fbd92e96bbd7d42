"""The passes over a stack, each a loop of our own.

The backward pass of a `scan` returns all layers' gradients at once, so nothing could free them.
"""

import functools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optx_safe._ir.part import Request
from optx_safe._ir.program import Var
from optx_safe._ir.slicing import WHOLE, Span
from optx_safe._numerics import devices
from optx_safe._training.engine.passes import Passes, Tally
from optx_safe._training.engine.pieces import Stack, Values
from optx_safe._training.engine.stepping import Stepper, restored, sliceable


class Backward(NamedTuple):
    """What the backward loop changes."""

    held: Values  # The weights that are stepped by layer, and their state.
    sums: Values
    cotangents: Values  # Of the activations that the stack reads.
    tally: Tally


class Layers:
    """`values` has all that the stack needs. The backward pass also needs each layer's carries."""

    def __init__(self, stack: Stack, passes: Passes, values: Values) -> None:
        self._stack, self._passes, self._values = stack, passes, values
        self._sliced = {
            var: sliceable(values[var])
            for var, axis in stack.reads.needs
            if axis != WHOLE and var in values
        }

    def forward(self) -> Values:
        """The outputs, and the carries that each layer got."""
        stack = self._stack

        def one_layer(carries: list[Any], index: jax.Array) -> tuple[list[Any], Any]:
            span = Span(index, 1)
            layer = functools.partial(stack.layer, stack.forward, span)
            results = self._passes.forward(layer, self._given(self._sliced, span, carries))
            new = [results.pop(var) for var in stack.ends]
            return new, ([*map(sliceable, carries)], results)

        starts = [self._values[var] for var in stack.starts]
        indices = jnp.arange(stack.length)
        ends, (carries, rows) = lax.scan(one_layer, starts, indices, reverse=stack.reverse)
        found = dict(zip([*stack.ends, *stack.carries], ends + carries, strict=True))
        found |= {var: jnp.moveaxis(rows[var], 0, 1) for var in stack.stacked}
        return found | {var: rows[var].sum(0, var.dtype) for var in stack.totals}

    def backward(
        self,
        start: Backward,
        seeds: Values,
        shares: jax.Array,
        differentiable: Collection[Var],
        steppers: Mapping[Var, Stepper],
    ) -> Backward:
        """`seeds` are the outputs' cotangents. A weight with no sum is finished layer by layer."""
        stack, passes = self._stack, self._passes
        weights = [need for need in stack.reads.needs if need.var in stack.weights]
        activations = [
            need
            for need in stack.reads.needs
            if need.var in passes.activations and need.var in differentiable
        ]
        moving = [i for i, var in enumerate(stack.carries) if var in differentiable]
        flowing = [*activations, *(Request(stack.carries[i]) for i in moving)]

        def one_layer(loop: tuple[jax.Array, list[Any], Backward]) -> Any:
            done, flows, (held, sums, cotangents, tally) = loop
            span = Span(done if stack.reverse else stack.length - 1 - done, 1)
            carries = [
                restored(span.of(self._values[var], 0)[0], var.dtype) for var in stack.carries
            ]
            given = self._given(self._sliced | held, span, carries)
            own_seeds = {var: seeds[var] for var in stack.totals if var in seeds}
            own_seeds |= {
                var: span.of(seeds[var], 1)[:, 0] for var in stack.stacked if var in seeds
            }
            own_seeds |= {stack.ends[i]: flow for i, flow in zip(moving, flows, strict=True)}
            starts = {need: passes.new_sum(given[need], False) for need in weights}
            layer = functools.partial(stack.layer, stack.again, span)
            pulled = passes.backward(layer, given, shares, starts, flowing, own_seeds)

            sums, cotangents, finished = dict(sums), dict(cotangents), {}
            for need in activations:
                axis = self._axis(need)
                cotangents[need.var] = _added(
                    cotangents[need.var], pulled.cotangents[need], span, axis
                )
            for need in weights:
                if need.var in sums:
                    sums[need.var] = _added(sums[need.var], pulled.sums[need], span, need.axis)
                else:
                    finished[need.var] = passes.mean(pulled.sums[need], given[need])
            sound, squares = passes.tallied(tally, finished)
            for weight, axis in weights:
                if stepper := steppers.get(weight):
                    own = {var: held[var] for var in stepper.leaf.written}
                    sound, own = stepper.rows(sound, own, finished[weight], axis, span)
                    held = held | own
            flows = [pulled.cotangents[Request(stack.carries[i])] for i in moving]
            return done + 1, flows, Backward(held, sums, cotangents, Tally(sound, squares))

        def goes_on(loop: tuple[jax.Array, list[Any], Backward]) -> jax.Array:
            return loop[2].tally.sound & (loop[0] < stack.length)

        def zeros(var: Var) -> jax.Array:
            return devices.full_of_type(self._values[var], 0)

        flows = [
            seeds[stack.ends[i]] if stack.ends[i] in seeds else zeros(stack.starts[i])
            for i in moving
        ]
        start = start._replace(
            held=jax.tree.map(sliceable, start.held),
            cotangents={var: zeros(var) for var, _ in activations} | start.cotangents,
        )
        _, flows, end = lax.while_loop(goes_on, one_layer, (jnp.int32(0), flows, start))

        cotangents = dict(end.cotangents)
        for i, flow in zip(moving, flows, strict=True):
            var = stack.starts[i]
            if var in differentiable:
                cotangents[var] = cotangents[var] + flow if var in cotangents else flow
        held = {var: restored(x, var.dtype) for var, x in end.held.items()}
        return end._replace(held=held, cotangents=cotangents)

    def _given(self, sliced: Values, span: Span, carries: list[Any]) -> dict[Request, Any]:
        given = dict(zip(map(Request, self._stack.carries), carries, strict=True))
        for need in self._stack.reads.needs:
            if need.axis == WHOLE:
                given[need] = self._values[need.var]
            else:
                given[need] = restored(span.of(sliced[need.var], self._axis(need)), need.var.dtype)
        return given

    def _axis(self, need: Request) -> int:
        """An activation has the axis of micro-batches before its own."""
        return need.axis + (need.axis != WHOLE and need.var in self._passes.activations)


def _added(total: jax.Array, term: jax.Array, span: Span, axis: int) -> jax.Array:
    term = span.of(total, axis) + term.astype(total.dtype)
    return term if axis == WHOLE else span.written(total, term, axis)
