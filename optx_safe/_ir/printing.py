"""A program as text, for people who work on the engine."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping

from optx_safe._ir.program import Op, Program, Var


def listing(program: Program, names: Mapping[Var, str], depth: int = 0) -> str:
    """One operation a line, with bodies down to `depth`. Variables with no name get numbers."""
    numbers = itertools.count()
    known = collections.defaultdict(lambda: f"v{next(numbers)}", names)
    return "\n".join(_lines(program, known, depth))


def line_of(op: Op) -> str:
    """With the types of its variables for their names."""
    inputs, outputs = (" ".join(str(var.aval) for var in own) for own in (op.inputs, op.outputs))
    return f"{outputs} = {_title(op)} {inputs}"


def _lines(program: Program, names: dict[Var, str], depth: int) -> Iterator[str]:
    def listed(variables: Iterable[Var]) -> str:
        return " ".join(str(var.value) if var.is_literal else names[var] for var in variables)

    for op in program.ops:
        results = " ".join(f"{names[var]}{list(var.shape) or ''}" for var in op.outputs)
        yield f"{results} = {_title(op)} {listed(op.inputs)}".strip()
        for body in op.bodies if depth else ():
            yield f"  of {listed(body.inputs)}"
            yield from (f"    {line}" for line in _lines(body, names, depth - 1))
            yield f"  gives {listed(body.outputs)}"


def _title(op: Op) -> str:
    if op.loop:
        return f"{op.name}({op.loop.turns} turns)"
    if op.task and op.task.piece is not None:
        return f"{op.name}(piece {op.task.piece + 1})"
    return op.name
