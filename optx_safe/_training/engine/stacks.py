"""Finding the scans that run over stacked layers, so that each layer can be a piece of its own.

Such a scan takes weights, or views of them that can be computed one layer at a time.
"""

import dataclasses
from collections.abc import Collection, Sequence

from optx_safe._ir.part import Part, Request
from optx_safe._ir.program import Op, Program, Var, scan_counts
from optx_safe._ir.slicing import WHOLE, is_sharded
from optx_safe._training.engine.roles import Roles, kept


def with_stacks(program: Program, roles: Roles) -> tuple[Program, list[Op]]:
    """The stacks, in a program that hands each of them as an activation what it cannot slice."""
    ops, stacks = [], []
    for op in program.ops:
        if op.name == "scan" and _is_stack(op, program, roles):
            constants, carries = scan_counts(op)
            inputs = list(op.inputs)
            for i in range(constants, len(inputs)):
                is_sliced = i >= constants + carries and _has_layers(inputs[i], 0, program, roles)
                if inputs[i] not in roles.activations and not is_sliced:
                    ops.append(kept(inputs[i]))
                    inputs[i] = ops[-1].outputs[0]
            op = dataclasses.replace(op, inputs=inputs)
            stacks.append(op)
        ops.append(op)
    return Program(program.inputs, ops, program.outputs), stacks


def scanned(scan: Op) -> Sequence[Var]:
    return scan.inputs[sum(scan_counts(scan)) :]


def sums_over(
    stack: Op, later: Collection[Op], program: Program, roles: Roles
) -> dict[Op, Request]:
    """The sums over a stack's weights, as in an L2 term, that only `later` operations read.

    The stack takes them over. Otherwise its whole gradient would have to wait for theirs.
    """
    layered = _layered(scanned(stack), 0, program, roles)
    read_sooner = {var for op in program.ops if op not in later for var in op.inputs}
    found = {}
    for op in program.ops:
        if op.name == "reduce_sum" and not op.outputs[0].shape and op.outputs[0] not in read_sooner:
            (view,) = op.inputs
            for axis in range(len(view.shape)) if view in roles.weight_of else ():
                if _layered([view], axis, program, roles) <= layered:
                    found[op] = Request(view, axis)
    return found


def _is_stack(scan: Op, program: Program, roles: Roles) -> bool:
    if scan.touches_a_ref or not scan.params["length"]:
        return False
    weights = [var for var in scanned(scan) if var in roles.differentiable - roles.from_batch]
    return bool(weights) and all(
        var in roles.weight_of and _has_layers(var, 0, program, roles) for var in weights
    )


def _by_layer(views: Sequence[Var], axis: int, program: Program, roles: Roles) -> Part:
    def is_known(var: Var) -> bool:
        return var in roles.activations or var in roles.preamble

    return Part(program, [Request(var, axis) for var in views], is_known)


def _layered(views: Sequence[Var], axis: int, program: Program, roles: Roles) -> set[Request]:
    """How the rows of `views` read the weights."""
    needs = _by_layer(views, axis, program, roles).needs
    return {request for request in needs if request.var in roles.weight_of}


def _has_layers(var: Var, axis: int, program: Program, roles: Roles) -> bool:
    part = _by_layer([var], axis, program, roles)
    for need, own_axis in part.needs:
        if is_sharded(need, own_axis) if own_axis != WHOLE else need in roles.differentiable:
            return False
    return not part.wastes
