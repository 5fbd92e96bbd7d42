"""Telling which loops are stacks, and how many layers each of their turns takes."""

from optx_safe._engine.gradient import Gradient
from optx_safe._engine.stacks.pairs import are_a_pair
from optx_safe._ir.loops import as_a_stack, body_of, in_chunks, with_body
from optx_safe._ir.pruning import can_run_again


def with_stacks_found(gradient: Gradient) -> Gradient:
    program = gradient.program
    from_weights = program.reached(gradient.weights) - program.reached(gradient.batch)
    ops, forward = [], []
    for op in program.ops:
        scanned = [port.outer for port in body_of(op).ins if port.rows] if op.loop else []
        has_layers = any(var in from_weights and var.size for var in scanned)
        if op.loop and not gradient.cotangents.isdisjoint(op.inputs):
            # It will read the weights too, to compute the residuals.
            has_layers |= any(are_a_pair(stack, op) for stack in forward)
        if has_layers and can_run_again(op) and not any(var.is_ref for var in scanned):
            op = as_a_stack(with_body(op, body_of(op)))
            forward += [op] if gradient.cotangents.isdisjoint(op.inputs) else []
        ops.append(op)
    return gradient.with_terms(ops, gradient.terms)


def with_layers_in_groups(gradient: Gradient, groups: int) -> Gradient:
    """Each stack gets about so many turns, of several layers each."""
    ops = []
    for op in gradient.program.ops:
        if op.loop and op.is_stack:
            layers = op.loop.turns
            size = min(_divisors(layers), key=lambda size: abs(layers / size - groups))
            op = in_chunks(op, size) if size > 1 else op
        ops.append(op)
    return gradient.with_ops(ops)


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]
