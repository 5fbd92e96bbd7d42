"""The pieces of a loss: what each one reads, computes and hands on."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from optx_safe._ir.part import Part, Request
from optx_safe._ir.program import Op, Program, Var, scan_counts
from optx_safe._ir.slicing import Span
from optx_safe._training.engine import cutting, ordering, stacks
from optx_safe._training.engine.roles import Loss, Roles, kept

Given = Mapping[Request, Any]
Values = dict[Var, Any]


@dataclasses.dataclass(eq=False)
class Block:
    """Operations that are differentiated together."""

    ops: Sequence[Op]
    weights: set[Var]  # Those that get a gradient from it.
    forward: Part
    again: Part  # For the backward pass: only what has a gradient, and no prints.

    @property
    def needs(self) -> list[Request]:
        return self.forward.needs

    @property
    def outputs(self) -> list[Var]:
        return [request.var for request in self.forward.wanted]


@dataclasses.dataclass(eq=False)
class Stack:
    """A scan that is differentiated one layer at a time."""

    ops: Sequence[Op]  # The scan, and the sums over its weights that it has taken over.
    weights: set[Var]
    reads: Part  # For one layer: the scan's constants, what it scans over, and the terms of sums.
    forward: Part  # Of the body.
    again: Part
    starts: Sequence[Var]  # The first carries.
    carries: Sequence[Var]  # In place of those that each layer gets.
    ends: Sequence[Var]
    stacked: Sequence[Var]  # The outputs to which each layer gives a row.
    totals: Sequence[Var]

    @property
    def length(self) -> int:
        return self.ops[0].params["length"]

    @property
    def reverse(self) -> bool:
        return self.ops[0].params["reverse"]

    @property
    def needs(self) -> list[Request]:
        return [*self.reads.needs, *map(Request, self.starts)]

    @property
    def outputs(self) -> list[Var]:
        return [*self.ends, *self.stacked, *self.totals]

    def layer(self, body: Part, span: Span, given: Given) -> Values:
        """This layer's part in each output."""
        scan, read = self.ops[0], self.reads(given, span)
        constants, carries = scan_counts(scan)
        rows, terms = (
            read[constants : len(scan.inputs) - carries],
            read[len(scan.inputs) - carries :],
        )
        operands = [*read[:constants], *(given[Request(var)] for var in self.carries)]
        operands += [row[0] for row in rows]
        results = body(dict(zip(map(Request, scan.bodies[0].inputs), operands, strict=True)))
        results += [term.sum(dtype=term.dtype) for term in terms]
        return dict(zip(self.outputs, results, strict=True))


Piece = Block | Stack


@dataclasses.dataclass(eq=False)
class Pieces:
    """A whole loss. Its last piece is a block, which computes the first of the `outputs`."""

    pieces: Sequence[Piece]
    preamble: Part
    outputs: Sequence[Var]
    roles: Roles
    has_side_effects: bool

    @classmethod
    def of(cls, loss: Loss, count: int) -> "Pieces":
        program, found = _with_kept_outputs(loss.program, Roles(loss)), []
        # What changes the world outside may run only once, so nothing can be computed again.
        has_side_effects = _has_side_effects(program)
        if not has_side_effects:
            program, found = stacks.with_stacks(program, Roles(loss._replace(program=program)))
        roles = Roles(loss._replace(program=program))

        ops = ordering.ordered(program, roles)
        tied, sums = cutting.tied_by_refs(ops), {}
        for stack in [op for op in found if op in ops and ops.index(op) not in tied]:
            later = set(ops[ops.index(stack) + 1 :])
            over = stacks.sums_over(stack, later, program, roles)
            sums[stack] = {op: term for op, term in over.items() if op in ops}
            ops = [op for op in ops if op not in sums[stack]]
        groups = [ops] if has_side_effects else cutting.cut(ops, sums, roles, count)

        builder = _Builder(program, roles)
        pieces: list[Piece] = []
        for group in reversed(groups):
            is_stack = group[0] in sums
            pieces.append(
                builder.stack(group[0], sums[group[0]]) if is_stack else builder.block(group)
            )
            builder.needed.update(request.var for request in pieces[-1].needs)
        preamble = Part(program, map(Request, sorted(builder.needed & roles.preamble)))
        return cls(pieces[::-1], preamble, program.outputs, roles, has_side_effects)


class _Builder:
    """It goes from the last piece to the first, since each hands on what later ones need."""

    def __init__(self, program: Program, roles: Roles) -> None:
        self._program, self._roles = program, roles
        self._positions = {op: i for i, op in enumerate(program.ops)}
        self.needed = set(program.outputs)

    def block(self, ops: Sequence[Op]) -> Block:
        own = [var for op in ops for var in op.outputs]
        outputs = [var for var in own if var in self.needed]
        forward = self._part(map(Request, outputs), own, [op for op in ops if op.has_effects])
        moving = [Request(var) for var in outputs if var in self._roles.differentiable]
        again = self._part(moving, own, [op for op in ops if op.touches_a_ref and moving])
        return Block(ops, self._weights(ops, again), forward, again)

    def stack(self, scan: Op, sums: Mapping[Op, Request]) -> Stack:
        (body,), (constants, carries) = scan.bodies, scan_counts(scan)
        rows = [Request(var, 0) for var in stacks.scanned(scan)]
        reads = self._part([*map(Request, scan.inputs[:constants]), *rows, *sums.values()], (), ())
        places = [i for i, var in enumerate(scan.outputs) if i < carries or var in self.needed]
        wanted = [Request(body.outputs[i]) for i in places]
        effects = [i for i, op in enumerate(body.ops) if op.has_effects]
        starts = scan.inputs[constants : constants + carries]
        return Stack(
            ops=[scan, *sums],
            weights=self._weights([scan, *sums], reads),
            reads=reads,
            forward=Part(body, wanted, effects=effects),
            again=Part(body, wanted, effects=[i for i in effects if body.ops[i].touches_a_ref]),
            starts=starts,
            carries=[Var(var.aval) for var in starts],
            ends=scan.outputs[:carries],
            stacked=[scan.outputs[i] for i in places[carries:]],
            totals=[op.outputs[0] for op in sums],
        )

    def _part(self, wanted: Any, own: Collection[Var], effects: Collection[Op]) -> Part:
        roles, own = self._roles, set(own)

        def is_known(var: Var) -> bool:
            return var in roles.preamble or (var in roles.activations and var not in own)

        return Part(
            self._program, wanted, is_known, effects=map(self._positions.__getitem__, effects)
        )

    def _weights(self, ops: Sequence[Op], part: Part) -> set[Var]:
        differentiated = set().union(*map(self._roles.differentiated_in, ops))
        return differentiated.intersection(request.var for request in part.needs)


def _with_kept_outputs(program: Program, roles: Roles) -> Program:
    """Makes each output an activation, and the loss the last of all."""
    loss, *aux = program.outputs
    ops = list(program.ops)
    for i, var in enumerate(aux):
        if var not in roles.activations or var not in program.makers:
            ops.append(kept(var))
            aux[i] = ops[-1].outputs[0]
    ops.append(kept(loss))
    return Program(program.inputs, ops, [*ops[-1].outputs, *aux])


def _has_side_effects(program: Program) -> bool:
    def calls_out(op: Op) -> bool:
        inside = (inner for body in op.bodies if body.has_effects for inner in body.ops)
        return op.name == "io_callback" or any(map(calls_out, inside))

    return any(var.is_ref for var in program.constants) or any(map(calls_out, program.ops))
