"""What each value of a traced loss is, which decides where it is computed and whether it is kept.

```text
view         comes from at most one weight and constants, as a cast or a transpose does;
             it is computed again in each piece that uses it
preamble     is small, and comes from further arguments alone, as a layer's key does;
             it is computed once, so that like layers remain like programs
activation   anything else that is computed; there is one for each micro-batch
```
"""

from collections.abc import Collection
from typing import NamedTuple

from optx_safe._base.dtypes import is_traced
from optx_safe._ir import flow
from optx_safe._ir.graph import LOOPS
from optx_safe._ir.inlining import inlined
from optx_safe._ir.part import SMALL
from optx_safe._ir.program import CALLS, Op, Program, Var

_KEEP = "keep"


class Loss(NamedTuple):
    """The first output of the program is the loss of one micro-batch, and the rest is `aux`."""

    program: Program
    weights: Collection[Var]  # Frozen ones too.
    differentiated: Collection[Var]
    batch: Collection[Var]
    number: Var  # Of the micro-batch.


class Roles:
    def __init__(self, loss: Loss) -> None:
        program = loss.program
        self.weight_of = {weight: weight for weight in loss.weights}  # For them and their views.
        self.preamble: set[Var] = set()
        self.activations = {loss.number}
        self.from_batch = {*loss.batch, loss.number}
        from_arguments = {var for var in program.constants if is_traced(var.value)}
        for op in program.ops:
            if not self.from_batch.isdisjoint(op.inputs):
                self.from_batch.update(op.outputs)
            weights = self.weights_in(op)
            if not self._is_view(op, weights):
                self.activations.update(op.outputs)
            elif weights:
                self.weight_of.update(dict.fromkeys(op.outputs, weights[0]))
            elif not from_arguments.isdisjoint(op.inputs):
                from_arguments.update(op.outputs)
                self.preamble.update(var for var in op.outputs if var.size <= SMALL)

        moving = dict.fromkeys(loss.differentiated, frozenset([0]))
        reached = flow.labels(program.ops, moving, gradients=True)
        useful = flow.sources(program.ops, program.outputs[:1], gradients=True)
        self.differentiable = useful.intersection(reached)

    def weights_in(self, op: Op) -> list[Var]:
        return list(
            dict.fromkeys(self.weight_of[var] for var in op.inputs if var in self.weight_of)
        )

    def differentiated_in(self, op: Op) -> set[Var]:
        """The weights that get a gradient from `op`."""
        if self.differentiable.isdisjoint(op.outputs) and not op.touches_a_ref:
            return set()
        moving = self.differentiable.intersection(op.inputs)
        return {self.weight_of[var] for var in moving if var in self.weight_of}

    def _is_view(self, op: Op, weights: list[Var]) -> bool:
        if op.name in (*LOOPS, _KEEP) or op.has_effects or len(weights) > 1:
            return False
        if not (self.from_batch.isdisjoint(op.inputs) and self.activations.isdisjoint(op.inputs)):
            return False
        # A weight's share of an L2 term. As a view it would go to the piece that adds them all.
        return not (weights and is_scalar(op.outputs) and not is_scalar(op.inputs))


def is_scalar(variables: Collection[Var]) -> bool:
    return all(var.size == 1 for var in variables)


def kept(var: Var) -> Op:
    """An operation that makes an activation of any value."""
    return Op(_KEEP, [var], [Var(var.aval)], lambda value: [value])


def opened(program: Program, inputs: list[Var], weights: Collection[Var]) -> Program:
    """`program` on these `inputs`, with each `jit` and `remat` opened that is given weights."""
    like_weights, from_batch = set(weights), set(inputs) - set(weights)

    def opens(op: Op) -> bool:
        if op.name in CALLS and (given := like_weights.intersection(op.inputs)):
            # A `remat` round one matrix, as in a loss by chunks, has nothing in it to cut.
            sizes = [var.size for var in given]
            if op.name != "remat2" or max(sizes) < 0.9 * sum(sizes) or _has_a_scan(op):
                return True
        if not from_batch.isdisjoint(op.inputs):
            from_batch.update(op.outputs)
        elif not like_weights.isdisjoint(op.inputs):
            like_weights.update(op.outputs)
        return False

    return inlined(program, opens, inputs)


def _has_a_scan(op: Op) -> bool:
    return op.name == "scan" or any(_has_a_scan(inner) for body in op.bodies for inner in body.ops)
