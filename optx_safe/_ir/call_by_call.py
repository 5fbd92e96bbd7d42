"""Running a traced function one operation at a time, each compiled on its own.

Equal operations share one compiled program, so a model of many like layers compiles few. A value
is freed after its last use, or gives its buffer to a result of that operation.
"""

import collections
import contextlib
import dataclasses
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
    may_raise: bool  # Whether it runs the user's Python.
    jitted: dict[Hashable, Callable[..., Sequence[Any]]] = dataclasses.field(default_factory=dict)

    def compiled(self, donate: Sequence[int], shardings: Sequence[Any]) -> Callable[..., Any]:
        def task(*inputs: Any) -> tuple[Any, ...]:
            seeks_a_nan = inputs and not any(map(is_traced, inputs))  # For `jax.debug_nans`.
            if seeks_a_nan:
                return tuple(one_by_one(with_its_bodies(self.op), *inputs))
            return tuple(run(self.op, *inputs))

        if (donate, shardings) not in self.jitted:
            layout: dict[str, Any] = {"out_shardings": shardings} if any(shardings) else {}
            # Even an argument that it does not read says on which devices it runs.
            jitted = jax.jit(task, donate_argnums=donate, keep_unused=True, **layout)
            self.jitted[donate, shardings] = jitted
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
        room = collections.Counter(map(_buffer_type, self.outputs))
        uses, outputs, positions = collections.Counter(self.inputs), set(self.outputs), []
        for i, var in sorted(enumerate(self.inputs), key=lambda pair: pair[1] not in successors):
            is_free = var in dead and not var.is_ref and uses[var] == 1
            is_free &= var not in successors or successors[var] in outputs
            if is_free and var.shape and room[_buffer_type(var)]:
                room[_buffer_type(var)] -= 1
                positions.append(i)
        return tuple(sorted(positions))


def _buffer_type(var: Var) -> Hashable:
    return var.shape, var.dtype, var.memory_space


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
        fingerprint = self._fingerprints.of_op(op)
        if fingerprint not in self._known:
            self._known[fingerprint] = _Kind(op, may_raise=with_its_bodies(op).runs_once)
        return self._known[fingerprint]


class Setting(NamedTuple):
    """How the arguments of one run are placed, and which of them it may use up."""

    platform: str
    shardings: tuple[tuple[Var, jax.NamedSharding], ...]  # Of those that are on a mesh.
    donated: frozenset[Var]


class _Ready(NamedTuple):
    call: Call
    function: Callable[..., Sequence[Any]]
    replaced: Sequence[Var]  # The inputs that are used up only once the call has succeeded.


class CallByCall:
    """`successors` leads from some inputs to the outputs that take their place and layout."""

    def __init__(self, program: Program, successors: Mapping[Var, Var], kinds: Kinds) -> None:
        self.inputs, self.outputs, self.successors = program.inputs, program.outputs, successors
        self._computed = set(program.makers)
        ops = program.live(program.outputs, program.effects)
        self.calls = [Call(kinds.of(op), op.inputs, op.outputs, set()) for op in ops]
        last = last_uses([*((*op.inputs, *op.outputs) for op in ops), program.outputs])
        for var, position in last.items():
            if position < len(ops):
                self.calls[position].last_used.add(var)
        self.constants = {var: var.value for var in last if var.value is not None}
        self._runs: dict[Setting, tuple[dict[Var, Any], list[_Ready]]] = {}

    def run(self, values: dict[Var, Any], setting: Setting) -> None:
        """Adds the outputs to `values`, which has the inputs."""
        ready = self._runs.get(setting)
        with contextlib.ExitStack() as stack:
            if ready is None and setting.shardings:
                # Only while it compiles: each change of the filters makes old warnings show again.
                stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", "Some donated buffers")  # Sharded otherwise.
            constants, calls = ready or (self._placed_constants(setting), self._ready(setting))
            values |= constants
            for call, function, replaced in calls:
                results = function(*read(call.inputs, values))
                # On a CPU, calls that wait in the queue take memory.
                if call.kind.may_raise or (
                    setting.platform == "cpu" and call is not self.calls[-1]
                ):
                    jax.block_until_ready(results)
                values.update(zip(call.outputs, results, strict=True))
                for var in replaced:
                    values[var].delete()
                for var in call.last_used:
                    values.pop(var, None)
        self._runs[setting] = constants, calls

    def _placed_constants(self, setting: Setting) -> dict[Var, Any]:
        """On the devices, so that no step has to move them."""
        placed = {}
        for var, value in self.constants.items():
            is_there = var.is_ref or (isinstance(value, jax.Array) and value.committed)
            placed[var] = value if is_there else jax.device_put(value, _everywhere(setting, var))
        return placed

    def _ready(self, setting: Setting) -> list[_Ready]:
        successors = {old: self.successors[old] for old in setting.donated}
        shardings = {self.successors.get(old): sharding for old, sharding in setting.shardings}
        ours, found = self._computed.union(successors), []
        for call in self.calls:
            donate, replaced = call.reusable(call.last_used & ours, successors), []
            if call.kind.may_raise:  # A call that fails loses what it was donated.
                replaced = [call.inputs[i] for i in donate if call.inputs[i] in successors]
                donate = tuple(i for i in donate if call.inputs[i] not in successors)
            layouts = [shardings.get(var) for var in call.outputs]
            if not call.inputs:  # It would run on the default device.
                layouts = [_everywhere(setting, var) for var in call.outputs]
            found.append(_Ready(call, call.kind.compiled(donate, tuple(layouts)), replaced))
        return found


def _everywhere(setting: Setting, var: Var) -> jax.NamedSharding | None:
    """A copy on each device of the arguments' mesh, unless the type of `var` has a sharding."""
    if not setting.shardings:
        return None
    mesh, own = setting.shardings[0][1].mesh, var.aval.sharding
    return jax.NamedSharding(mesh, jax.P() if own.mesh.empty else own.spec)
