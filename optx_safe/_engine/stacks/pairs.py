"""Having a backward loop compute the residuals again, but for those that its forward loop keeps.

```text
x, residuals = scan(layer) x                x, xs, kept = scan(layer) x
dx = scan(layer's gradient) residuals  ->   dx = scan(layer, and then its gradient) xs kept
```
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

from optx_safe._engine.gradient import Gradient
from optx_safe._ir.building import Builder
from optx_safe._ir.loops import Body, In, Out, body_of, carries, in_two_parts, with_body
from optx_safe._ir.program import SCANNED, SMALL, Op, Program, Rows, Var, closed
from optx_safe._ir.pruning import part, pruned_op
from optx_safe._ir.replays import without_replays
from optx_safe._ir.rules import rule_of

Choose = Callable[[Op, Op], bool]  # Of a forward and a backward loop.
_MOVES = "all_gather", "all_to_all", "axis_index", "layout_constraint"


class Keeping(NamedTuple):
    """The residuals that a forward loop stacks besides its carries."""

    values: frozenset[Var] = frozenset()
    last_turns: int = 0  # So many turns keep the `last_values` instead.
    last_values: frozenset[Var] = frozenset()


class Pair:
    """A forward loop, and a backward one that reads what that has stacked.

    Attributes:
        turn: One turn of the backward loop, if only the carries are kept.
        residuals: Its values that a `Keeping` may name.
    """

    def __init__(self, forward: Op, backward: Op, program: Program) -> None:
        assert forward.loop
        self.forward, self.backward, self.turns = forward, backward, forward.loop.turns
        self._first, self._second = first, second = body_of(forward), body_of(backward)
        self._ins: list[In] = []
        self._given: dict[tuple[Var, Rows | None], Var] = {}
        self._array = functools.cache(lambda var, turns, _: var.stacked(turns))

        copies = {port.inner: port.inner.fresh() for port in carries(first)}
        builder, self._always_kept = Builder(), [*copies.values()]
        arguments = [copies.get(port.inner) or self._read(port) for port in first.ins]
        results = builder.inline(forward.bodies[0], arguments)
        again = [op.replace(is_replay=False) for op in builder.ops]
        for original, op in zip(first.ops, again, strict=True):
            copies.update(zip(original.outputs, op.outputs, strict=True))
            self._always_kept += op.outputs if op.calls_back else ()
        self._originals = {copy: original for original, copy in copies.items()}
        for out, result in zip(first.outs, results, strict=True):
            if isinstance(out.how, Rows) and not out.outer.is_on_the_host:
                self._given[out.outer, out.how] = result

        self._ins += carries(second)
        arguments = [x.inner if x in carries(second) else self._read(x) for x in second.ins]
        builder = Builder()
        results = builder.inline(backward.bodies[0], arguments)
        own = [op.replace(is_replay=op.is_replay or _may_be_in_both(op)) for op in builder.ops]
        hoisted = _hoisted([*first.ins, *second.ins], program)
        both = without_replays(closed([*hoisted, *again, *own], results))
        outside = {var for op in hoisted for var in op.outputs}
        inside = [op.replace(is_replay=False) for op in both.ops if outside.isdisjoint(op.outputs)]
        self._both = closed(inside, both.outputs)
        # The forward body has printed already.
        self._effects = [op for op in self._both.ops[len(again) :] if op.has_effects]

        self.turn = self._turn(())
        changing = self.turn.reached([self._always_kept, [x.inner for x in self._ins if x.rows]])
        self.residuals = [x for x in self.turn.makers if x in self._originals and x in changing]

    def loops(self, keeping: Keeping) -> tuple[Op, Op]:
        if not keeping.last_turns:
            first, second = self._bodies(keeping.values, self.turns, None)
            return with_body(self.forward, first), with_body(self.backward, second)
        split = self.turns - keeping.last_turns
        firsts, seconds = zip(
            self._bodies(keeping.values, split, 0),
            self._bodies(keeping.last_values, keeping.last_turns, 1),
            strict=True,
        )
        forward, backward = in_two_parts(self.forward, split), in_two_parts(self.backward, split)
        return with_body(forward, *firsts), with_body(backward, *seconds)

    def _read(self, port: In) -> Var:
        if port.rows is None:
            return port.outer
        if (port.outer, port.rows) not in self._given:
            self._ins.append(port._replace(inner=port.inner.fresh()))
            self._given[port.outer, port.rows] = self._ins[-1].inner
        return self._given[port.outer, port.rows]

    def _turn(self, kept: Collection[Var]) -> Program:
        known = {*self._always_kept, *kept}
        return part(self._both, self._both.outputs, known.__contains__, self._effects)

    def _bodies(self, kept: Collection[Var], turns: int, only_in: int | None) -> tuple[Body, Body]:
        rows, turn = SCANNED._replace(only_in=only_in), self._turn(kept)
        written, read = list(self._first.outs), list(self._ins)
        for var in (*self._always_kept, *sorted(kept)):
            written.append(Out(self._array(var, turns, only_in), self._originals[var], rows))
            read.append(In(written[-1].outer, var, rows))
        results = zip(self._second.outs, turn.outputs, strict=True)
        outs = [out._replace(inner=var) for out, var in results]
        return self._first._replace(outs=written), Body(read, list(turn.ops), outs)


def _may_be_in_both(op: Op) -> bool:
    """Both bodies may cast or gather one weight, or compute one mask."""
    return rule_of(op).fuses or op.name in _MOVES


def _hoisted(ports: Sequence[In], program: Program) -> list[Op]:
    """What JAX has taken out of a forward loop, a checkpoint's backward loop computes again."""
    large = max([SMALL, *(port.inner.size for port in ports)])

    def is_given(var: Var) -> bool:
        op = program.makers[var]
        return var.size > large or op.runs_once or bool(op.bodies or rule_of(op).flops(op))

    ops = program.live([port.outer for port in ports if port.rows is None], is_known=is_given)
    return [op.replace(is_replay=True) for op in ops]


def are_a_pair(forward: Op, backward: Op) -> bool:
    """For a stack, or a loop with a `jax.checkpoint` round its body."""
    first, second = body_of(forward), body_of(backward)
    has_a_checkpoint = any(op.is_replay for op in second.ops)
    shared = {(out.outer, out.how) for out in first.outs if isinstance(out.how, Rows)}
    if has_a_checkpoint and not forward.is_stack:  # It may stack nothing, as in `lax.map`.
        shared |= {(port.outer, port.rows) for port in first.ins if port.rows}
    reads_it = any((port.outer, port.rows) in shared for port in second.ins)
    return reads_it and (forward.is_stack or has_a_checkpoint) and _can_be_merged(forward, backward)


class Pairing:
    """The `pairs` of a gradient. Of those that share a loop, all but the last keep only carries."""

    def __init__(self, gradient: Gradient, are_chosen: Choose = are_a_pair) -> None:
        self._gradient, self._ops = gradient, list(gradient.program.ops)
        self.pairs: list[Pair] = []
        ops = self._ops
        loops = [i for i, op in enumerate(ops) if op.loop]
        forward = [i for i in loops if gradient.cotangents.isdisjoint(ops[i].inputs)]
        backward = sorted(set(loops).difference(forward))
        waiting = [(i, j) for j in backward for i in forward if are_chosen(ops[i], ops[j])]
        while waiting:
            (i, j), *waiting = waiting
            pair = Pair(ops[i], ops[j], gradient.program)
            if any(i in later or j in later for later in waiting):
                ops[i], ops[j] = pair.loops(Keeping())
            else:
                self.pairs.append(pair)

    def keeping(self, keepings: Sequence[Keeping] = ()) -> Gradient:
        """By default, each pair keeps only its carries."""
        if not self.pairs:
            return self._gradient
        loops, kept = {}, set()
        for pair, own in zip(self.pairs, keepings or [Keeping()] * len(self.pairs), strict=True):
            loops[pair.forward], loops[pair.backward] = pair.loops(own)
            kept.update(loops[pair.forward].outputs if any(own) else ())
        gradient = dataclasses.replace(self._gradient, kept=self._gradient.kept | kept)
        return gradient.with_terms([loops.get(op, op) for op in self._ops], gradient.terms)


def with_carries_only(gradient: Gradient) -> Gradient:
    return Pairing(gradient).keeping()


def with_callbacks_kept(gradient: Gradient) -> Gradient:
    """A loop with a checkpoint round its body would call back again in the backward half."""

    def share_a_callback(*pair: Op) -> bool:
        return bool(_callbacks(pair[0]) & _callbacks(pair[1])) and _can_be_merged(*pair)

    return (
        Pairing(gradient, share_a_callback).keeping() if gradient.program.calls_back else gradient
    )


def _callbacks(loop: Op) -> set[Hashable]:
    return {op.params["callback"] for op in loop.bodies[0].ops if op.name == "pure_callback"}


def _can_be_merged(forward: Op, backward: Op) -> bool:
    assert forward.loop and backward.loop
    has_effects = pruned_op(forward, forward.outputs, with_effects=False).has_effects
    return forward.loop.turns == backward.loop.turns and not has_effects
