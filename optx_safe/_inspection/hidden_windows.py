"""Sums over several steps in a state that does not describe itself, found by what clears them."""

import numpy as np

from optx_safe._ir.building import is_zeros
from optx_safe._ir.program import Op, Program, Var


def cleared_by_a_remainder(graph: Program, old: list[Var], or_replaced: bool = True) -> set[Var]:
    """The arrays of the `old` state that a test such as `count % k == 0` multiplies or selects.

    Without `or_replaced`, a select counts only if it may choose zeros. GaLore's picks a basis.
    """
    remainders = [op.outputs for op in graph.ops if op.name == "rem"]
    periodic = graph.reached(remainders, _on_scalars)
    tests = [op.outputs[0] for op in graph.ops if op.name in ("eq", "ne")]
    gates = graph.reached(list(periodic.intersection(tests)), _on_scalars)
    gated = set()
    for op in graph.ops:
        if op.name not in ("mul", "select_n") or gates.isdisjoint(op.inputs):
            continue
        if or_replaced or op.name == "mul" or any(is_zeros(var, graph) for var in op.inputs[1:]):
            gated.update(op.inputs)
    return gated & set(old) - gates


def cleared_by_a_count(graph: Program, old: list[Var], new: list[Var]) -> set[Var]:
    """The arrays of the `old` state that are set to zero whenever some count starts again."""
    made_by = {output: op for op in graph.ops for output in op.outputs}

    def is_zero(value: Var) -> bool:
        op = made_by.get(value)
        if op and op.name in ("broadcast_in_dim", "convert_element_type"):
            return is_zero(op.inputs[0])
        return np.array_equal(value.literal, 0)

    def restarts(value: Var) -> list[Var]:
        """The tests on which `value` is zero."""
        op = made_by.get(value)
        if op and op.name == "convert_element_type":
            return restarts(op.inputs[0])
        if not op or op.name != "select_n":
            return []
        tests = [op.inputs[0]] if any(map(is_zero, op.inputs[1:])) else []
        return tests + [test for option in op.inputs[1:] for test in restarts(option)]

    def spreads_a_scalar(op: Op) -> bool:
        return _on_scalars(op) and op.name != "select_n"

    gates: set[Var] = set()
    for before, after in zip(old, new, strict=False):
        if before.size == 1 and (tests := restarts(after)):
            from_count = graph.reached(before, spreads_a_scalar)
            if not from_count.isdisjoint(tests):
                gates |= from_count

    cleared = set()
    for before, after in zip(old, new, strict=False):
        if not gates.isdisjoint(restarts(after)):
            cleared.add(before)
    for op in graph.ops:
        if op.outputs and not gates.isdisjoint(restarts(op.outputs[0])):
            cleared.update(op.inputs)
    return cleared & set(old) - gates


def _on_scalars(op: Op) -> bool:
    return all(value.size == 1 for value in op.inputs)
