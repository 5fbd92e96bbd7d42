"""Running a function one operation at a time, each compiled on its own.

Equal operations share one compiled program, so a model of many like layers compiles few. A value
is freed after its last use, or gives its buffer to a result of that operation.
"""

import collections
import dataclasses
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from optx_safe._ir.fingerprint import Fingerprints
from optx_safe._ir.program import Op, Program, Var, read


@dataclasses.dataclass
class _Kind:
    """Stands for all operations that are equal. The traces of the others can then be freed."""

    run: Callable[..., Sequence[Any]]
    jitted: dict[Hashable, Callable[..., Sequence[Any]]] = dataclasses.field(default_factory=dict)

    def compiled(self, donate: Sequence[int], shardings: Sequence[Any]) -> Callable[..., Any]:
        def piece(*inputs: Any) -> tuple[Any, ...]:
            return tuple(self.run(*inputs))

        if (donate, shardings) not in self.jitted:
            layout: dict[str, Any] = {"out_shardings": shardings} if any(shardings) else {}
            self.jitted[donate, shardings] = jax.jit(piece, donate_argnums=donate, **layout)
        return self.jitted[donate, shardings]


class _Call(NamedTuple):
    kind: _Kind
    inputs: Sequence[Var]
    outputs: Sequence[Var]
    last_used: set[Var]

    def reusable(self, dead: set[Var]) -> tuple[int, ...]:
        """The positions of dead inputs that fit an output. What is changed in place comes last."""
        room = collections.Counter((var.shape, var.dtype) for var in self.outputs)
        positions = []
        for i, var in reversed(list(enumerate(self.inputs))):
            is_free = var in dead and not var.is_ref and self.inputs.count(var) == 1
            if is_free and var.shape and room[var.shape, var.dtype]:
                room[var.shape, var.dtype] -= 1
                positions.append(i)
        return tuple(positions)


class Kinds:
    """The distinct operations, which the programs for several shapes of a batch may share."""

    def __init__(self) -> None:
        self._fingerprints = Fingerprints()
        self._known: dict[Hashable, _Kind] = {}

    def of(self, op: Op) -> _Kind:
        assert op.equation is not None
        return self._known.setdefault(self._fingerprints.of(op.equation), _Kind(op.run))


class CallByCall:
    def __init__(self, program: Program, kinds: Kinds) -> None:
        self._inputs, self._outputs = program.inputs, program.outputs
        self._constants, self._computed = read(program.constants, {}), set(program.makers)
        self.calls: list[_Call] = []
        used_later = set(program.outputs)
        for op in reversed(program.ops):
            if (op.equation and op.equation.effects) or not used_later.isdisjoint(op.outputs):
                last_used = {*op.inputs, *op.outputs} - used_later
                self.calls.append(_Call(kinds.of(op), op.inputs, op.outputs, last_used))
                used_later.update(op.inputs)
        self.calls.reverse()

    def __call__(
        self, arguments: Sequence[Any], donated: Sequence[int], shardings: Mapping[Var, Any]
    ) -> list[Any]:
        """`donated` are positions among the `arguments`. `shardings` are for some results."""
        values = dict(zip(self._inputs, arguments, strict=True))
        # An array that is passed twice, or that the program closed over too, is still in use.
        uses = collections.Counter(map(id, [*arguments, *self._constants]))
        ours = self._computed.union(self._inputs[i] for i in donated if uses[id(arguments[i])] == 1)

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Some donated buffers")  # Those sharded otherwise.
            for call in self.calls:
                donate = call.reusable(call.last_used & ours)
                piece = call.kind.compiled(donate, tuple(map(shardings.get, call.outputs)))
                values.update(zip(call.outputs, piece(*read(call.inputs, values)), strict=True))
                if jax.default_backend() == "cpu":  # Calls that wait in its queue take memory.
                    jax.block_until_ready(read(call.outputs, values))
                for var in call.last_used:
                    values.pop(var, None)
        return read(self._outputs, values)
