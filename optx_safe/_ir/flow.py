"""Which inputs each result of a program depends on, through calls, conditionals and scans."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from optx_safe._base.dtypes import is_trainable
from optx_safe._ir.program import CUSTOM_RULES, Op, Program, Var, scan_counts

Label = TypeVar("Label")
Positions = frozenset[int]
_NO_GRADIENT = ("stop_gradient", "sign", "floor", "ceil", "round")


def labels(
    ops: Iterable[Op], sources: Mapping[Var, frozenset[Label]], gradients: bool = False
) -> dict[Var, frozenset[Label]]:
    """For each variable, the labels of the `sources` that it is computed from, if any.

    With `gradients`, only those to which a gradient can flow back.
    """
    found = dict(sources)
    for op in ops:
        if not any(var in found for var in op.inputs):
            continue
        for output, positions in zip(op.outputs, dependencies(op, gradients), strict=True):
            if reaching := gathered(found, [op.inputs[i] for i in positions]):
                found[output] = reaching
        for var in op.inputs:
            if var.is_ref:  # Any other input may have been written into it.
                found[var] = gathered(found, op.inputs)
    return found


def sources(ops: Sequence[Op], results: Iterable[Var], gradients: bool = False) -> set[Var]:
    """The `results`, and all that they are computed from, or to which their `gradients` flow."""
    found = set(results)
    for op in reversed(ops):
        for output, positions in zip(op.outputs, dependencies(op, gradients), strict=True):
            if output in found:
                found.update(op.inputs[i] for i in positions)
        if any(var.is_ref and var in found for var in op.inputs):
            found.update(op.inputs)
    return found


def gathered(found: Mapping[Var, frozenset[Label]], variables: Iterable[Var]) -> frozenset[Label]:
    return frozenset().union(*(found[var] for var in variables if var in found))


def by_position(program: Program, gradients: bool = False) -> dict[Var, Positions]:
    """For each variable, the positions of the inputs that it is computed from."""
    key = "by_position", gradients
    if key not in program.findings:
        sources = {var: frozenset([i]) for i, var in enumerate(program.inputs)}
        program.findings[key] = labels(program.ops, sources, gradients)
    return program.findings[key]


def dependencies(op: Op, gradients: bool = False) -> Sequence[Positions]:
    """For each output of `op`, the positions of the inputs that it depends on."""
    if gradients not in op.dependencies:
        found = _dependencies(op, gradients)
        if gradients:
            for i, output in enumerate(op.outputs):
                if op.name in _NO_GRADIENT or not is_trainable(output.dtype):
                    found[i] = frozenset()
        op.dependencies[gradients] = found
    return op.dependencies[gradients]


def _dependencies(op: Op, gradients: bool) -> list[Positions]:
    if op.name == "optimization_barrier":
        return [frozenset([i]) for i in range(len(op.outputs))]
    # A custom rule may give a gradient to an input on which no value depends.
    is_opaque = op.name == "while" or op.touches_a_ref or (gradients and op.name in CUSTOM_RULES)
    if is_opaque or not op.bodies:
        return [frozenset(range(len(op.inputs)))] * len(op.outputs)

    found = [frozenset(range(op.first_operand))] * len(op.outputs)
    for body in op.bodies:
        positions = by_position(body, gradients)
        for i, output in enumerate(body.outputs):
            found[i] |= {op.first_operand + position for position in positions.get(output, ())}
    if op.name == "scan":
        _follow_carries(found, *scan_counts(op))
    return found


def _follow_carries(found: list[Positions], constants: int, carries: int) -> None:
    """What depends on a carry also depends on all that the previous turn put into it."""
    for carry in range(carries):
        found[carry] |= {constants + carry}
    for carry in range(carries):
        for i, positions in enumerate(found):
            if constants + carry in positions:
                found[i] |= found[carry]
