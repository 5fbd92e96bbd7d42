"""Rewriting each scan over stacked layers, so that it can be run one layer at a time.

JAX turns such a scan into a pair. The forward one stacks every layer's residuals, and the backward
one reads them and stacks every layer's gradient. Here the forward one keeps only its carries, from
which the backward one computes the residuals again. Both read their weights by rows, on whichever
axis holds the layers, and the backward one hands out its gradients in the same way.
"""

from optx_safe._engine.gradient import Gradient
from optx_safe._engine.stacks.carries import with_carries_only
from optx_safe._engine.stacks.inputs import with_totals_inside, with_views_inside
from optx_safe._engine.stacks.terms import with_terms_by_rows
from optx_safe._ir.loops import as_a_stack, body_of, in_chunks, with_body
from optx_safe._ir.program import Program
from optx_safe._ir.pruning import can_run_again


def with_stacks(gradient: Gradient) -> Gradient:
    program = gradient.program
    if not any(op.loop for op in program.ops):
        return gradient
    from_weights = program.reached(gradient.weights) - program.reached(gradient.batch)
    ops = []
    for op in program.ops:
        scanned = [port.outer for port in body_of(op).ins if port.rows] if op.loop else []
        if any(var in from_weights and var.size for var in scanned) and can_run_again(op):
            op = as_a_stack(with_body(op, body_of(op)))
        ops.append(op)
    gradient = with_carries_only(gradient.with_terms(ops, gradient.terms))
    gradient = with_views_inside(gradient)
    for op in [op for op in gradient.program.ops if op.is_stack]:
        is_forward = gradient.cotangents.isdisjoint(op.inputs)
        gradient = (with_totals_inside if is_forward else with_terms_by_rows)(gradient, op.outputs)
    return gradient


def in_groups(gradient: Gradient, groups: int) -> Gradient:
    """Each turn of a stack takes several layers, and only the carries between turns are kept."""
    program, ops = gradient.program, []
    for op in program.ops:
        if op.is_stack and op.loop:
            layers = op.loop.turns
            size = min(_divisors(layers), key=lambda size: abs(layers / size - groups))
            op = in_chunks(op, size) if size > 1 else op
        ops.append(op)
    return with_carries_only(gradient.with_program(Program(program.inputs, ops, program.outputs)))


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]
