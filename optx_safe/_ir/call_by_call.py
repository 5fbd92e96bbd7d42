"""Running a traced function one operation at a time, each compiled on its own.

Equal operations share one compiled program, so a model of many like layers compiles few. A value
is freed after its last use, or gives its buffer to a result of that operation.
"""

import collections
import dataclasses
import functools
import warnings
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from optx_safe._base.dtypes import is_traced
from optx_safe._ir.evaluation import one_by_one, read, run
from optx_safe._ir.fingerprint import Fingerprints
from optx_safe._ir.program import Op, Program, Var, last_uses
from optx_safe._ir.tracing import with_its_bodies


@dataclasses.dataclass
class _Kind:
    """Stands for all operations that are equal. The traces of the others can then be freed."""

    op: Op
    jitted: dict[Hashable, Callable[..., Sequence[Any]]] = dataclasses.field(default_factory=dict)

    def compiled(self, donate: Sequence[int], shardings: Sequence[Any]) -> Callable[..., Any]:
        def task(*inputs: Any) -> tuple[Any, ...]:
            if inputs and not any(
                map(is_traced, inputs)
            ):  # JAX is looking for the source of a NaN.
                return tuple(one_by_one(with_its_bodies(self.op), *inputs))
            return tuple(run(self.op, *inputs))

        if (donate, shardings) not in self.jitted:
            layout: dict[str, Any] = {"out_shardings": shardings} if any(shardings) else {}
            self.jitted[donate, shardings] = jax.jit(task, donate_argnums=donate, **layout)
        return self.jitted[donate, shardings]


class Call(NamedTuple):
    kind: _Kind
    inputs: Sequence[Var]
    outputs: Sequence[Var]
    last_used: set[Var]

    def reusable(self, dead: Collection[Var], successors: Mapping[Var, Var]) -> tuple[int, ...]:
        """The positions of dead inputs that fit an output.

        One that has a successor is given up only for that, so that one of the two always exists.
        """
        room = collections.Counter((var.shape, var.dtype) for var in self.outputs)
        positions = []
        for i, var in sorted(enumerate(self.inputs), key=lambda pair: pair[1] not in successors):
            is_free = var in dead and not var.is_ref and self.inputs.count(var) == 1
            is_free &= var not in successors or successors[var] in self.outputs
            if is_free and var.shape and room[var.shape, var.dtype]:
                room[var.shape, var.dtype] -= 1
                positions.append(i)
        return tuple(sorted(positions))


class Kinds:
    """The distinct operations, which the programs for several shapes of a batch may share."""

    def __init__(self) -> None:
        self._fingerprints = Fingerprints()
        self._known: dict[Hashable, _Kind] = {}

    @property
    def constants(self) -> Collection[Any]:
        """The arrays that any of them has closed over."""
        return self._fingerprints.arrays

    def of(self, op: Op) -> _Kind:
        return self._known.setdefault(self._fingerprints.of_op(op), _Kind(op))


class CallByCall:
    def __init__(self, program: Program, kinds: Kinds) -> None:
        self.inputs, self.outputs = program.inputs, program.outputs
        self._computed = set(program.makers)
        ops = program.live(program.outputs, program.effects)
        self.calls = [Call(kinds.of(op), op.inputs, op.outputs, set()) for op in ops]
        last = last_uses([*((*op.inputs, *op.outputs) for op in ops), program.outputs])
        for var, position in last.items():
            if position < len(ops):
                self.calls[position].last_used.add(var)
        self._constants = [var for var in last if var.value is not None]

    @functools.cached_property
    def constants(self) -> dict[Var, Any]:
        """On the device, so that no step has to move them."""
        found = {}
        for var in self._constants:
            is_there = var.is_ref or isinstance(var.value, jax.Array)
            found[var] = var.value if is_there else jax.device_put(var.value)
        return found

    def run(
        self, values: dict[Var, Any], successors: Mapping[Var, Var], shardings: Mapping[Var, Any]
    ) -> None:
        """Adds the outputs to `values`, which has the inputs. `shardings` are for some outputs.

        An input may be used up if it has one of the `successors`: the output that takes its place.
        """
        values |= self.constants
        ours = self._computed.union(successors)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Some donated buffers")  # Those sharded otherwise.
            for call in self.calls:
                donate = call.reusable(call.last_used & ours, successors)
                task = call.kind.compiled(donate, tuple(map(shardings.get, call.outputs)))
                values.update(zip(call.outputs, task(*read(call.inputs, values)), strict=True))
                if jax.default_backend() == "cpu":  # Calls that wait in its queue take memory.
                    jax.block_until_ready(read(call.outputs, values))
                for var in call.last_used:
                    values.pop(var, None)
