"""The whole step, as one jitted call after another: forward through the pieces, and then back.

A weight is stepped as soon as the first piece that uses it is done. To clip, a first backward
pass only measures the norm.

Each call does its work inside a conditional or a loop. Under one `jit`, that keeps XLA from
merging a piece with its recomputation, or starting all pieces at once. It also ends the step as
soon as something is not finite.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optx_safe._base.dtypes import FLOAT32
from optx_safe._ir.part import Part, Request
from optx_safe._ir.program import Var
from optx_safe._numerics import devices, norms
from optx_safe._numerics.kernels import run_if
from optx_safe._training import micro_batches
from optx_safe._training.engine.layers import Backward, Layers
from optx_safe._training.engine.layout import Layout
from optx_safe._training.engine.passes import Passes, Tally
from optx_safe._training.engine.pieces import Block, Given, Piece, Stack, Values
from optx_safe._training.engine.stepping import LeafSteps, Stepper, stays_finite


class Outcome(NamedTuple):
    changed: Values  # The weights and the state.
    aux: list[Any]
    info: dict[str, Any]


class _Flow(NamedTuple):
    """A backward pass, between two pieces."""

    tally: Tally
    cotangents: Values
    sums: Values  # Of weights that an earlier piece uses too.
    finished: Values  # Gradients that wait to be stepped.


class Schedule:
    def __init__(self, layout: Layout, passes: Passes, values: Values, shares: jax.Array) -> None:
        self.layout, self.passes, self.shares = layout, passes, shares
        self.values = values  # It only grows: every piece reads the weights as they were.
        self.changed: Values = {}
        self.factor: jax.Array | None = None
        self._leaf_steps = LeafSteps(passes)

    def run(self, max_norm: Any) -> Outcome:
        tally, shared = self._begin()
        *earlier, last = self.layout.loss.pieces
        for piece in earlier:
            self.values |= self._forward(piece, tally.sound)
        assert isinstance(last, Block)
        flow, loss = self._through_last(last, tally)

        if max_norm is None:
            sound, squares = self._step_all(flow, self.layout.differentiated_pieces)
        else:
            sound, squares = self._measure_and_step_all(flow, max_norm)
        shared, norm, skipped = _end(sound, squares, shared, self._read(shared))
        aux = [self.values[var] for var in self.layout.loss.outputs[1:]]
        return Outcome(self.changed | shared, aux, {"loss": loss, "norm": norm, "skipped": skipped})

    def _step_all(self, flow: _Flow, pieces: Sequence[Piece]) -> Tally:
        flow = self._stepped(flow)
        for piece in reversed(pieces):
            flow = self._stepped(self._back(piece, flow, steps=True))
        # A weight that the loss does not use may still decay.
        unused = dict.fromkeys(self.layout.updates.leaves.keys() - self.changed.keys())
        return self._stepped(flow._replace(finished=unused)).tally

    def _measure_and_step_all(self, start: _Flow, max_norm: Any) -> Tally:
        measured, pieces = start, self.layout.differentiated_pieces
        for piece in reversed(pieces):
            measured = self._back(piece, measured._replace(finished={}), steps=False)
        self.factor = _clipping(measured.tally.squares, max_norm)
        # The last piece's gradients have been kept, and the first one's are still there.
        if pieces and isinstance(pieces[0], Block):
            start = start._replace(finished=start.finished | measured.finished)
            pieces = pieces[1:]
        start = start._replace(tally=Tally(measured.tally.sound, start.tally.squares))
        return Tally(self._step_all(start, pieces).sound, measured.tally.squares)

    def _begin(self) -> tuple[Tally, Values]:
        """Computes what all pieces and all leaves share. Returns the new shared state."""
        updates, preamble = self.layout.updates, self.layout.loss.preamble
        weights = self._read(updates.differentiated).values()
        axes = frozenset().union(*map(devices.varying_axes, weights))

        @jax.jit
        def begin(given: Given, old: Values) -> tuple[Values, Values, Tally]:
            values = _run(preamble, given) | _run(updates.common, given)
            values = jax.tree.map(jnp.asarray, values)
            new, read = {}, {}
            for var, value in old.items():
                new[var] = devices.resharded_like(values[updates.shared[var]], value)
            for var in values.keys() - self.values.keys():
                if not var.is_literal:
                    read[var] = values[var]
            # The barrier keeps XLA from folding the flag, and with it the conditionals.
            sound = lax.optimization_barrier(self.passes.everywhere(stays_finite(old, new, {})))
            return read, new, Tally(sound, devices.varying(norms.sums_of_squares(()), tuple(axes)))

        given = self._given(preamble.needs + updates.common.needs)
        read, new, tally = begin(given, self._read(updates.shared))
        self.values |= read
        return tally, new

    def _forward(self, piece: Piece, sound: jax.Array) -> Values:
        @jax.jit
        def forward(values: Values, sound: jax.Array) -> Values:
            if isinstance(piece, Stack):
                return Layers(piece, self.passes, values).forward()
            given = {need: values[need.var] for need in piece.needs}
            run = functools.partial(_run, piece.forward)
            return run_if(sound, lambda _: (self.passes.forward(run, given), ()), ())[0]

        return forward(self._read(need.var for need in piece.needs), sound)

    def _through_last(self, last: Block, tally: Tally) -> tuple[_Flow, jax.Array]:
        """The last piece is not computed twice."""
        loss = self.layout.loss.outputs[0]
        flow, results = self._back_through_block(last, last.forward, _Flow(tally, {}, {}, {}), loss)
        self.values |= results

        @jax.jit
        def mean(losses: jax.Array, shares: jax.Array, tally: Tally) -> tuple[jax.Array, Tally]:
            total = micro_batches.weighted(shares, losses).sum()
            total = lax.psum(total, self.passes.axes) if self.passes.axes else total
            sound = tally.sound & self.passes.everywhere(jnp.isfinite(total))
            return total, Tally(sound, tally.squares)

        value, tally = mean(results[loss], self.shares, flow.tally)
        return flow._replace(tally=tally), value

    def _back(self, piece: Piece, flow: _Flow, steps: bool) -> _Flow:
        seeds = {var: flow.cotangents[var] for var in piece.outputs if var in flow.cotangents}
        if isinstance(piece, Stack):
            return self._back_through_stack(piece, flow, seeds, steps)
        return self._back_through_block(piece, piece.again, flow, seeds)[0]

    def _back_through_block(
        self, block: Block, part: Part, flow: _Flow, seeds: Values | Var
    ) -> tuple[_Flow, Values]:
        passes, layout = self.passes, self.layout
        flowing = [need for need in part.needs if layout.has_a_cotangent(need.var)]
        loss = seeds if isinstance(seeds, Var) else None

        @jax.jit
        def backward(given: Given, seeds: Any, shares: Any, before: _Flow) -> tuple[_Flow, Values]:
            def busy(open_sums: Values) -> tuple[Any, Values]:
                sums = {Request(var): total for var, total in open_sums.items()}
                for var in sorted(block.weights - open_sums.keys()):
                    sums[Request(var)] = passes.new_sum(given[Request(var)], layout.is_shared(var))
                run = functools.partial(_run, part)
                pulled = passes.backward(run, given, shares, sums, flowing, loss or seeds)
                return pulled, {var: pulled.sums.pop(Request(var)) for var in open_sums}

            pulled, sums = run_if(before.tally.sound, busy, before.sums)
            sums |= {need.var: total for need, total in pulled.sums.items()}
            cotangents = {need.var: value for need, value in pulled.cotangents.items()}
            for var, earlier in before.cotangents.items():
                cotangents[var] += earlier
            weights = {var: given[Request(var)] for var in sums}
            after = _Flow(before.tally, cotangents, sums, {})
            return self._finished(block, after, weights), pulled.results

        given = self._given(part.needs)
        before = _narrowed(flow, block.weights, (need.var for need in flowing))
        after, results = backward(given, None if loss else seeds, self.shares, before)
        return _merged(flow, after), results

    def _back_through_stack(self, stack: Stack, flow: _Flow, seeds: Values, steps: bool) -> _Flow:
        layout = self.layout
        # A pass that only measures needs no whole gradient, even if the optimizer does.
        candidates = layout.stepped_by_layer if steps else layout.layered
        by_layer = sorted(stack.weights.intersection(candidates))
        leaves = [layout.updates.leaves[var] for var in by_layer] if steps else []
        differentiable = layout.differentiable_in(stack)

        @jax.jit
        def backward(
            values: Values, seeds: Values, shares: Any, factor: Any, held: Values, before: _Flow
        ) -> tuple[Values, _Flow]:
            values, steppers = values | held, {}
            for leaf in leaves:
                read = {var: values[var] for var in leaf.reads()}
                steppers[leaf.weight] = Stepper(leaf, self.passes, read, factor)
            sums = dict(before.sums)
            for var in sorted(stack.weights.difference(by_layer, sums)):
                sums[var] = self.passes.new_sum(values[var], has_other_uses=True)
            start = Backward(held, sums, before.cotangents, before.tally)
            layers = Layers(stack, self.passes, values)
            end = layers.backward(start, seeds, shares, differentiable, steppers)
            after = _Flow(end.tally, end.cotangents, end.sums, {})
            return end.held, self._finished(stack, after, values)

        held = self._read(var for leaf in leaves for var in leaf.written)
        read = {*(need.var for need in stack.needs), *stack.carries}
        read.update(var for leaf in leaves for var in leaf.reads())
        before = _narrowed(flow, stack.weights, differentiable.intersection(read))
        values = self._read(read - held.keys())
        held, after = backward(values, seeds, self.shares, self.factor, held, before)
        self.changed |= held
        return _merged(flow, after)

    def _finished(self, piece: Piece, flow: _Flow, weights: Values) -> _Flow:
        """Turns the sums to which no earlier piece adds into gradients."""
        sums, finished = {}, {}
        for var, total in flow.sums.items():
            if self.layout.users[var][0] is piece:
                finished[var] = self.passes.mean(total, weights[var])
            else:
                sums[var] = total
        return _Flow(self.passes.tallied(flow.tally, finished), flow.cotangents, sums, finished)

    def _stepped(self, flow: _Flow) -> _Flow:
        sound = flow.tally.sound
        for weight in sorted(flow.finished):
            sound = self._step_leaf(weight, flow.finished[weight], sound)
        return flow._replace(tally=flow.tally._replace(sound=sound), finished={})

    def _step_leaf(self, weight: Var, grad: Any, sound: jax.Array) -> jax.Array:
        leaf = self.layout.updates.leaves[weight]
        read, held = ([self.values[var] for var in x] for x in (leaf.reads(), leaf.written))
        step = self._leaf_steps.get(leaf, self.layout.is_stepped_in_blocks(weight))
        sound, held = step(read, self.factor, grad, sound, held)
        self.changed.update(zip(leaf.written, held, strict=True))
        return sound

    def _read(self, variables: Iterable[Var]) -> Values:
        return {var: self.values[var] for var in variables}

    def _given(self, needs: Iterable[Request]) -> Given:
        return {need: self.values[need.var] for need in needs}


def _run(part: Part, given: Given) -> Values:
    return {request.var: value for request, value in zip(part.wanted, part(given), strict=True)}


def _narrowed(flow: _Flow, weights: Iterable[Var], activations: Iterable[Var]) -> _Flow:
    """What one piece adds to."""
    cotangents = {var: flow.cotangents[var] for var in activations if var in flow.cotangents}
    sums = {var: flow.sums[var] for var in weights if var in flow.sums}
    return _Flow(flow.tally, cotangents, sums, {})


def _merged(flow: _Flow, change: _Flow) -> _Flow:
    cotangents, sums = flow.cotangents | change.cotangents, flow.sums | change.sums
    return _Flow(change.tally, cotangents, sums, change.finished)


@jax.jit
def _clipping(squares: jax.Array, max_norm: Any) -> jax.Array:
    norm = norms.norm_from(squares)
    return jnp.where(norm < max_norm, 1, max_norm / norm).astype(FLOAT32)


@jax.jit
def _end(sound: jax.Array, squares: jax.Array, new: Values, old: Values) -> Any:
    norm = norms.norm_from(squares)
    # After a skip, the sum may lack the pieces that did not run.
    norm = jnp.where(sound | jnp.isinf(norm), norm, jnp.nan)
    return {var: jnp.where(sound, new[var], old[var]) for var in new}, norm, ~sound
