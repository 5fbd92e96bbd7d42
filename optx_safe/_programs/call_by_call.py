"""Running a program one operation at a time, each compiled on its own.

Equal operations share one compiled program, so a model of many like layers compiles few. A value
is freed after its last use, or gives its buffer to a result of that operation.
"""

import collections
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn

from optx_safe._programs.fingerprint import Fingerprints
from optx_safe._programs.program import Op, Program, Var, read


class _Call(NamedTuple):
    op: Op
    kind: int  # The same for equal operations.
    last_used: Sequence[Var]


class Compiled:
    """The compiled operations, which several programs may share."""

    def __init__(self) -> None:
        self._fingerprints = Fingerprints()
        self._kinds: dict[Hashable, int] = {}
        self._functions: dict[Hashable, Callable[..., Sequence[Any]]] = {}

    def kind(self, equation: JaxprEqn) -> int:
        return self._kinds.setdefault(self._fingerprints.of(equation), len(self._kinds))

    def function(
        self, call: _Call, donate: Sequence[int], shardings: Sequence[Any]
    ) -> Callable[..., Sequence[Any]]:
        def piece(*inputs: Any) -> tuple[Any, ...]:
            return tuple(call.op.run(*inputs))

        if (key := (call.kind, donate, shardings)) not in self._functions:
            layout = {"out_shardings": shardings} if any(shardings) else {}
            self._functions[key] = jax.jit(piece, donate_argnums=donate, **layout)
        return self._functions[key]


class CallByCall:
    def __init__(self, program: Program, compiled: Compiled) -> None:
        self._program, self._compiled = program, compiled
        self._calls: list[_Call] = []
        used_later = set(program.outputs)
        for op in reversed(program.ops):
            assert op.equation is not None
            if op.equation.effects or not used_later.isdisjoint(op.outputs):
                last_used = {*op.inputs, *op.outputs} - used_later
                self._calls.append(_Call(op, compiled.kind(op.equation), list(last_used)))
                used_later.update(op.inputs)
        self._calls.reverse()

    def __call__(
        self, arguments: Sequence[Any], donated: Sequence[int], shardings: Mapping[Var, Any]
    ) -> list[Any]:
        """`donated` are positions among the `arguments`. `shardings` are for some results."""
        program = self._program
        values = dict(zip(program.inputs, arguments, strict=True))
        # An array that is passed twice, or that the program closed over too, is still in use.
        uses = collections.Counter(map(id, [*arguments, *read(program.constants, {})]))
        ours = {
            *program.makers,
            *(program.inputs[i] for i in donated if uses[id(arguments[i])] == 1),
        }

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Some donated buffers")  # Those sharded otherwise.
            for call in self._calls:
                op = call.op
                donate = _reusable(op, ours.intersection(call.last_used))
                piece = self._compiled.function(call, donate, tuple(map(shardings.get, op.outputs)))
                results = piece(*read(op.inputs, values))
                values.update(zip(op.outputs, results, strict=True))
                for var in call.last_used:
                    values.pop(var, None)
        return read(program.outputs, values)


def _reusable(op: Op, dead: set[Var]) -> tuple[int, ...]:
    """The positions of dead inputs that fit an output. What is changed in place comes last."""
    room = collections.Counter((var.shape, var.dtype) for var in op.outputs)
    positions = []
    for i, var in reversed(list(enumerate(op.inputs))):
        is_free = var in dead and not var.is_ref and op.inputs.count(var) == 1
        if is_free and var.shape and room[var.shape, var.dtype]:
            room[var.shape, var.dtype] -= 1
            positions.append(i)
    return tuple(positions)
