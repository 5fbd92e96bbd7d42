"""The work of each piece on one micro-batch, forward and backward.

What crosses a cut is a checkpoint, and is kept. A piece's backward work computes again, from those,
each residual that is not `kept`. A backward operation goes to the piece whose values it reads.
"""

import bisect
import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from optx_safe._engine.forward import Forward
from optx_safe._engine.gradient import gradient_bytes
from optx_safe._ir.fingerprint import Fingerprints
from optx_safe._ir.program import SMALL, Op, Program, Var, closed, free_variables
from optx_safe._ir.pruning import can_run_again, part
from optx_safe._ir.rules import rule_of

Kept = frozenset[Var]  # Residuals.
_SPREAD = 16  # A cotangent that is made from others this many times smaller is made again.


class Stage(NamedTuple):
    """A program, and the variables of the gradient for which its inputs and outputs stand."""

    program: Program  # Like pieces have the very same one.
    reads: Sequence[Var]
    writes: Sequence[Var]
    terms: Sequence[tuple[Var, Var]]  # Weights, each with one of the `writes` that adds to it.
    piece: int
    is_constant: bool = False  # Whether it gives the same for all micro-batches.
    ops: Sequence[Op] = ()  # Those of the gradient for which the program's stand.

    @property
    def stack(self) -> Op | None:
        ops = self.program.ops
        return ops[0] if len(ops) == 1 and ops[0].is_stack else None


class Pieces:
    """A loss that is cut.

    Attributes:
        ops: The forward operations of each piece.
        checkpoints: The activations that are kept, each with the piece that makes it.
    """

    def __init__(self, forward: Forward, cuts: Collection[Var], fingerprints: Fingerprints) -> None:
        self.forward, self.gradient = forward, forward.gradient
        self._program, self._fingerprints = self.gradient.program, fingerprints
        self.ops = [
            forward.ops[start:end] for start, end in itertools.pairwise(forward.positions(cuts))
        ]
        self.last = len(self.ops) - 1
        self._keys = {var for op in forward.keys for var in op.outputs}
        self._made_once = {
            var for op in self._program.ops if not can_run_again(op) for var in op.outputs
        }

        # For each activation and each weight, the pieces that make or read it, in order.
        self._used_in: dict[Var, list[int]] = {}
        self.checkpoints: dict[Var, int] = {}
        for piece, ops in enumerate(self.ops):
            for op in ops:
                for var in (*op.outputs, *op.inputs, *forward.weights_in(op)):
                    self._used_in.setdefault(var, []).append(piece)
        for piece, ops in enumerate(self.ops):
            for op in ops:
                for var in op.outputs:
                    is_fixed = var in self._made_once or var.is_on_the_host
                    is_stacked = op.is_stack or var in self.gradient.kept
                    if self._used_in[var][-1] > piece or is_fixed or is_stacked:
                        self.checkpoints[var] = piece

        self._places: dict[Var, int] = {}  # Of the cotangents that may be kept.
        self._backward: list[list[Op]] = [[] for _ in self.ops]
        self._place_backward_ops()
        self._made_in = [frozenset(var for op in ops for var in op.outputs) for ops in self.ops]
        self._forward_stages = functools.cache(self._new_forward_stages)
        self._backward_stages = functools.cache(self._new_backward_stages)

    def forward_stages(self, piece: int, is_first_run: bool, kept: Kept) -> list[Stage]:
        """Only the first run has effects."""
        return self._forward_stages(piece, is_first_run, kept & self._made_in[piece])

    def backward_stages(self, piece: int, is_first_run: bool, kept: Kept) -> list[Stage]:
        """The first run of the last piece is also its forward run."""
        return self._backward_stages(piece, is_first_run, kept & self._made_in[piece])

    def residuals(self, stage: Stage) -> list[Var]:
        """The values of its piece that a backward stage computes again."""
        return [var for op in stage.ops for var in op.outputs if var in self._made_in[stage.piece]]

    def users(self, weight: Var) -> list[int]:
        return sorted(set(self._used_in.get(weight, ())))

    def in_groups(self, groups: int | None) -> list[range]:
        """So many runs of pieces with about equal gradients, or else one for each piece."""
        starts = range(len(self.ops))
        if groups is not None:
            sizes = [0] * len(self.ops)
            for weight in self.gradient.terms:
                sizes[min(self.users(weight), default=0)] += gradient_bytes(weight)
            before = [0, *itertools.accumulate(sizes)]
            even = {bisect.bisect_left(before, before[-1] * i / groups) for i in range(groups)}
            starts = sorted(even.intersection(starts))
        return [*itertools.starmap(range, itertools.pairwise([*starts, len(self.ops)]))]

    def key_stages(self) -> list[Stage]:
        return self._stages(part(self._program, sorted(self._keys)), 0) if self._keys else []

    def _new_forward_stages(self, piece: int, is_first_run: bool, kept: Kept) -> list[Stage]:
        ops, own = self.ops[piece], self._made_in[piece]
        if not is_first_run:
            own -= self._made_once
        wanted = [var for var in sorted(own) if var in self.checkpoints or self._is_result(var)]
        wanted += sorted(kept.difference(wanted))
        effects = [op for op in ops if op.has_effects and is_first_run]
        is_known = self._known(lambda var: var in self.checkpoints and var not in own)
        return self._stages(part(self._program, wanted, is_known, effects), piece)

    def _new_backward_stages(self, piece: int, is_first_run: bool, kept: Kept) -> list[Stage]:
        ops = list(self._backward[piece])
        if piece == self.last and is_first_run:
            ops += self.ops[piece]
        own = {var for op in ops for var in op.outputs}
        wanted = [var for op in ops for var in op.outputs if self._leaves(var, piece)]
        effects = [op for op in ops if op.has_effects and is_first_run]

        def is_kept(var: Var) -> bool:
            if var in own:
                return var in self._made_once and not is_first_run
            return var in self.checkpoints or var in self._places or var in kept

        return self._stages(part(self._program, wanted, self._known(is_kept), effects), piece)

    def _known(self, is_kept: Callable[[Var], bool]) -> Callable[[Var], bool]:
        return lambda var: var in self._keys or is_kept(var)

    def _is_result(self, var: Var) -> bool:
        return self._program.makers[var].name == "result"

    def _leaves(self, var: Var, piece: int) -> bool:
        """Whether anything needs it after the backward work of its piece."""
        is_final = var in self._weights_of or self._is_result(var) or var in self._made_once
        is_final |= var in self.checkpoints
        return is_final or self._last_read.get(var, piece) < piece

    @functools.cached_property
    def _weights_of(self) -> dict[Var, list[Var]]:
        found: dict[Var, list[Var]] = {}
        for weight, terms in self.gradient.terms.items():
            for term in terms:
                found.setdefault(term, []).append(weight)
        return found

    def _place_backward_ops(self) -> None:
        """Each runs as soon as its cotangents are known, and its other inputs are at hand."""
        # For each value that is computed on demand, the kept or placed ones that it comes from.
        anchors: dict[Var, frozenset[Var]] = {}
        self._last_read: dict[Var, int] = {}
        last_effect = self.last
        for op in self._program.ops:
            if (
                op.outputs
                and op.outputs[0] in self._used_in
                and op.outputs[0] not in self.forward.views
            ):
                continue
            own = frozenset().union(*(anchors.get(var) or self._anchor(var) for var in op.inputs))
            if op not in self.forward.backward or self._only_spreads(op, own):
                anchors.update(dict.fromkeys(op.outputs, own))
                continue
            place = min(
                (self._places[var] for var in own if var in self._places), default=self.last
            )
            if op.has_effects:
                place = min(place, last_effect)
            # A term waits for its weight's piece, or two gradients would be held for one.
            homes = [self._home(var, place) for var in (*own, *self._term_of(op))]
            place = min(homes, default=place)
            if op.has_effects:
                last_effect = place
            self._backward[place].append(op)
            self._places.update(dict.fromkeys(op.outputs, place))
            for var in filter(self._places.__contains__, own):
                self._last_read[var] = min(self._last_read.get(var, place), place)

    def _term_of(self, op: Op) -> Sequence[Var]:
        """The weights to which it gives a term, but for a transpose or a cast."""
        if len(op.outputs) != 1:
            return ()
        (var,) = op.outputs
        while (reader := self._program.only_reader(var)) and rule_of(reader).is_layout:
            (var,) = reader.outputs
        return self._weights_of.get(var, ())[:1]

    def _anchor(self, var: Var) -> frozenset[Var]:
        is_activation = var in self._used_in and var not in self.forward.views
        if is_activation or var in self._places or self.forward.weight_of.get(var) is var:
            return frozenset([var])
        return frozenset()

    def _only_spreads(self, op: Op, anchors: Collection[Var]) -> bool:
        """Whether it only widens a cotangent or spreads smaller ones, and so is never kept."""
        is_a_pick = op.name == "scatter-add" and not self._term_of(op)  # As of a label's logit.
        is_cheap = rule_of(op).fuses or is_a_pick
        if not is_cheap or any(var in self._weights_of for var in op.outputs):
            return False
        if rule_of(op).is_layout and op.outputs[0].nbytes > op.inputs[0].nbytes:
            return True
        size = op.outputs[0].size
        most = max(min(SMALL, size - 1), size // _SPREAD)
        return all(var in self._places and var.size <= most for var in anchors)

    def _home(self, var: Var, latest: int) -> int:
        pieces = [piece for piece in self._used_in.get(var, ()) if piece <= latest]
        return pieces[-1] if pieces else latest

    def _stages(self, program: Program, piece: int) -> list[Stage]:
        """A stack is a stage of its own."""
        stages, ops = [], list(program.ops)
        while ops:
            stack = next((op for op in ops if op.is_stack), None)
            groups = [(ops, False)] if stack is None else self._up_to(stack, ops)
            for group, is_constant in groups:
                taken = set(group)
                ops = [op for op in ops if op not in taken]
                needed = set(free_variables(ops, program.outputs))
                writes = [var for op in group for var in op.outputs if var in needed]
                if group:
                    stages.append(self._stage(group, writes, piece, is_constant))
        # A term that an effect gave in the first run is only added again.
        if again := [var for var in program.outputs if var not in program.makers]:
            stages.append(self._stage([], again, piece, is_constant=False))
        return stages

    def _up_to(self, stack: Op, ops: Sequence[Op]) -> list[tuple[list[Op], bool]]:
        earlier = ops[: ops.index(stack)]
        effects = [var for op in earlier if op.has_effects for var in op.inputs]
        needed = closed(earlier, ()).sources([stack.inputs, effects])
        constants = closed(earlier, ()).sources(
            [x for x in stack.inputs if x in self._constant_views]
        )
        constant, varying = [], []
        for op in earlier:
            if not constants.isdisjoint(op.outputs):
                constant.append(op)
            elif op.has_effects or not needed.isdisjoint(op.outputs):
                varying.append(op)
        return [(constant, True), (varying, False), ([stack], False)]

    @functools.cached_property
    def _constant_views(self) -> set[Var]:
        varying = self._program.reached([self.gradient.number, *self._keys])
        return self.forward.views - varying

    def _stage(self, ops: list[Op], writes: list[Var], piece: int, is_constant: bool) -> Stage:
        program = closed(ops, writes)
        terms = [(weight, var) for var in writes for weight in self._weights_of.get(var, ())]
        shared = self._fingerprints.shared(program)
        return Stage(shared, program.inputs, writes, terms, piece, is_constant, ops)
