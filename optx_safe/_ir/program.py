"""A jaxpr in a form that is easy to rearrange, and the same on every supported JAX."""

import dataclasses
import functools
import heapq
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import jax
from jax.extend.core import JaxprEqn
from jax.ref import AbstractRef

from optx_safe._base.dtypes import Dtype
from optx_safe._base.trees import Shape, Tree

Label = TypeVar("Label")
MemorySpace = Any  # A member of `jax.memory.Space`.
Reduction = Literal["sum", "max", "min", "and", "or"]
SMALL = 4096  # Elements. So few are not worth slicing, or computing twice.
# JAX lists these among an equation's effects, but nothing outside the program can see them.
_HARMLESS_EFFECTS = ("NamedAxisEffect", "InternalMutableArrayEffect")


@dataclasses.dataclass(eq=False)
class Var:
    aval: Any  # JAX's type for it.
    value: Any = None  # Of a literal, or of an array that the function closed over.
    is_literal: bool = False
    _serial: int = dataclasses.field(default_factory=itertools.count().__next__, init=False)

    def __lt__(self, other: "Var") -> bool:
        return self._serial < other._serial

    @property
    def literal(self) -> Any:
        return self.value if self.is_literal else None

    @property
    def shape(self) -> Shape:
        return getattr(self.aval, "shape", ())

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> Dtype:
        return getattr(self.aval, "dtype", None)

    @property
    def nbytes(self) -> int:
        return self.size * getattr(self.dtype, "itemsize", 0)

    @property
    def is_ref(self) -> bool:
        return isinstance(self.aval, AbstractRef)

    @property
    def memory_space(self) -> MemorySpace:
        return getattr(self.aval, "memory_space", jax.memory.Space.Device)

    @property
    def is_on_the_host(self) -> bool:
        return self.memory_space == jax.memory.Space.Host

    @property
    def devices(self) -> int:
        """Over how many XLA may split it. A shard in a `shard_map` is on one."""
        mesh = self.aval.sharding.mesh
        return math.prod(mesh.shape[axis] for axis in (*mesh.auto_axes, *mesh.explicit_axes))

    def is_sharded(self, axis: int) -> bool:
        """On an explicit mesh. The types of an automatic mesh do not say."""
        spec = self.aval.sharding.spec
        return axis < len(spec) and _partitions(spec)[axis] is not None

    def fresh(self) -> "Var":
        return Var(self.aval)

    def with_dtype(self, dtype: Dtype) -> "Var":
        return Var(self.aval.update(dtype=dtype, weak_type=False))

    def with_length(self, axis: int, length: int) -> "Var":
        return Var(self.aval.update(shape=(*self.shape[:axis], length, *self.shape[axis + 1 :])))

    def stacked(self, length: int) -> "Var":
        """With a new leading axis, which is not sharded."""
        sharding = self.aval.sharding
        spec = sharding.spec.update(partitions=(None, *_partitions(sharding.spec)))
        shape = (length, *self.shape)
        return Var(self.aval.update(shape=shape, sharding=sharding.update(spec=spec)))


def _partitions(spec: jax.sharding.PartitionSpec) -> tuple[Hashable, ...]:
    return tuple(spec.update(unreduced=frozenset(), reduced=frozenset()))


class Rows(NamedTuple):
    """The part of an array that belongs to one turn of a loop."""

    axis: int
    step: int = 1  # From the first row of one turn to that of the next.
    drops_axis: bool = False  # As a scan does, with its one row.
    # The axis may be several flattened into one. Each of `outer` runs then gives its own rows.
    outer: int = 1
    only_in: int | None = None  # The one part of the loop for whose turns the array has rows.


SCANNED = Rows(0, drops_axis=True)


def takes_part(how: "Rows | Reduction | None", part: int) -> bool:
    """Whether this part of a loop reads or writes an array."""
    return not isinstance(how, Rows) or how.only_in in (None, part)


class Loop(NamedTuple):
    """How an operation repeats its body. Layers, micro-batches and tiles are all loops.

    An output may overwrite an input (`Op.overwrites`), and is then carried from turn to turn.
    If the operation has a second body, that one runs a second part: the last and shorter tile, or
    layers that keep other residuals. A body ignores its ports for the other part's arrays.
    """

    turns: int  # Of both parts.
    reads: tuple[Rows | None, ...]  # For each input. `None` is the whole of it.
    writes: tuple[Rows | Reduction | None, ...]  # For each output. `None` is a carry.
    reverse: bool = False
    unroll: int = 1  # The turns that are compiled as one. 0 stands for all.
    is_stack: bool = False  # Whether each turn has its own rows of the weights, as a layer has.
    split: int | None = None  # The first turn of the second part.

    @property
    def parts(self) -> list[range]:
        """The numbers of each body's turns."""
        if self.split is None:
            return [range(self.turns)]
        return [range(self.split), range(self.split, self.turns)]


class Task(NamedTuple):
    """What an operation of a schedule is for. It is compiled as a unit, and waits for its turn."""

    piece: int | None = None  # Of the loss.
    is_group: bool = False  # Whether it runs several pieces, each as a task of its own.
    is_update: bool = False  # Whether it belongs to the optimizer.


@dataclasses.dataclass(eq=False)
class Op:
    """It is run by its `equation` or its `function`, or else `evaluation` runs its bodies."""

    name: str
    inputs: Sequence[Var]
    outputs: Sequence[Var]
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Only JAX's own.
    bodies: Sequence["Program"] = ()  # Of a call, a loop or a conditional.
    loop: Loop | None = None
    task: Task | None = None
    # From the position of an output to that of the input whose buffer it takes over.
    overwrites: Mapping[int, int] = dataclasses.field(default_factory=dict)
    equation: JaxprEqn | None = None
    function: Callable[..., Sequence[Any]] | None = None  # Of this operation and its inputs.
    scope: Any = None  # JAX's name stack, for profiles.
    context: Any = None  # JAX's settings for an equation, such as its mesh and its compute type.
    is_replay: bool = False  # Whether it stood in the backward half of a `jax.checkpoint`.

    def replace(self, **changes: Any) -> "Op":
        new = object.__new__(Op)  # Several times faster than `dataclasses.replace`.
        vars(new).update(vars(self), **changes)
        return new

    @property
    def new_buffers(self) -> list[Var]:
        """The outputs that overwrite no input."""
        return [var for i, var in enumerate(self.outputs) if i not in self.overwrites]

    @property
    def is_stack(self) -> bool:
        return self.loop is not None and self.loop.is_stack

    @property
    def touches_a_ref(self) -> bool:
        return any(var.is_ref for var in (*self.inputs, *self.outputs))

    @property
    def has_effects(self) -> bool:
        """Whether it does more than compute its outputs, as a print or a callback does."""
        if self.name == "with_refs" and not self.touches_a_ref:
            return any(op.has_effects and not op.touches_a_ref for op in self.bodies[0].ops)
        if self.equation is None:
            return any(body.has_effects for body in self.bodies)
        effects = self.equation.effects
        return bool(effects) and any(type(x).__name__ not in _HARMLESS_EFFECTS for x in effects)

    @property
    def calls_back(self) -> bool:
        """Whether it has a `pure_callback`. That may be costly, or draw noise, for all we know."""
        return self.name == "pure_callback" or any(body.calls_back for body in self.bodies)

    @property
    def runs_once(self) -> bool:
        return self.has_effects or self.calls_back


def _always(_: Op) -> bool:
    return True


def _whole(op: Op, _: Collection[Var]) -> Op:
    return op


@dataclasses.dataclass(eq=False)
class Program:
    """Its queries take each output of an operation to depend on every input."""

    inputs: Sequence[Var]
    ops: Sequence[Op]
    outputs: Sequence[Var]
    # What analyses have found. One body often serves hundreds of calls.
    findings: dict[Hashable, Any] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def effects(self) -> list[Op]:
        return [op for op in self.ops if op.has_effects]

    @property
    def has_effects(self) -> bool:
        return bool(self.effects)

    @functools.cached_property
    def calls_back(self) -> bool:
        return any(op.calls_back for op in self.ops)

    @functools.cached_property
    def makers(self) -> dict[Var, Op]:
        return {var: op for op in self.ops for var in op.outputs}

    @functools.cached_property
    def readers(self) -> dict[Var, list[Op]]:
        found: dict[Var, list[Op]] = {}
        for op in self.ops:
            for var in op.inputs:
                found.setdefault(var, []).append(op)
        return found

    @functools.cached_property
    def order(self) -> dict[Op, int]:
        return {op: i for i, op in enumerate(self.ops)}

    @functools.cached_property
    def constants(self) -> list[Var]:
        """The arrays that it closed over."""
        inputs = set(self.inputs)
        return [var for var in free_variables(self.ops, self.outputs) if var not in inputs]

    def maker_of_any(self, outputs: Sequence[Var]) -> Op:
        """Finds an operation again after pruning, which may have dropped some of its `outputs`."""
        return next(self.makers[var] for var in outputs if var in self.makers)

    def only_reader(self, var: Var) -> Op | None:
        readers = self.readers.get(var, ())
        return readers[0] if len(readers) == 1 and var not in self._results else None

    @functools.cached_property
    def _results(self) -> frozenset[Var]:
        return frozenset(self.outputs)

    def reached(self, sources: Tree, through: Callable[[Op], bool] = _always) -> set[Var]:
        """The leaves of `sources`, and all that is computed from them `through` such operations."""
        reached = set(jax.tree.leaves(sources))
        for op in self.ops:
            if not reached.isdisjoint(op.inputs) and through(op):
                reached.update(op.outputs)
        return reached

    def live(
        self,
        wanted: Iterable[Var],
        effects: Iterable[Op] = (),
        is_known: Callable[[Var], bool] = lambda _: False,
        narrowed: Callable[[Op, Collection[Var]], Op | None] = _whole,
    ) -> list[Op]:
        """The operations that the `wanted` values and the `effects` need, in their order.

        It works back as far as what `is_known`, and looks at no other operation.
        `narrowed` is shown each one with all its outputs that are needed, the latest first.
        It returns what is run in its place, or `None` to go no further.
        """
        needed: dict[Op, set[Var]] = {op: set() for op in effects}
        waiting = sorted(-self.order[op] for op in needed)

        def need(variables: Iterable[Var]) -> None:
            for var in variables:
                op = self.makers.get(var)
                if op is not None and not is_known(var):
                    if op in needed:
                        needed[op].add(var)
                    else:
                        needed[op] = {var}
                        heapq.heappush(waiting, -self.order[op])

        need(wanted)
        found = []
        while waiting:
            op = self.ops[-heapq.heappop(waiting)]
            if own := narrowed(op, needed[op]):
                found.append(own)
                need(own.inputs)
        return found[::-1]

    def sources(self, results: Tree) -> set[Var]:
        """The leaves of `results`, and all that they are computed from."""
        wanted = jax.tree.leaves(results)
        return set(wanted).union(*(op.inputs for op in self.live(wanted)))

    def labels(
        self, sources: Iterable[tuple[Var, Label]], through: Callable[[Op], bool] = _always
    ) -> dict[Var, frozenset[Label]]:
        """For each variable, the labels of the sources that it is computed from."""
        found = {var: frozenset([label]) for var, label in sources}
        for op in self.ops:
            reaching = [found[var] for var in op.inputs if var in found]
            if reaching and through(op):
                found.update(dict.fromkeys(op.outputs, reaching[0].union(*reaching[1:])))
        return found


def free_variables(ops: Sequence[Op], outputs: Iterable[Var] = ()) -> list[Var]:
    """What is read and not computed, in the order of first use. Literals are left out."""
    made = {var for op in ops for var in op.outputs}
    read = dict.fromkeys(itertools.chain(*(op.inputs for op in ops), outputs))
    return [var for var in read if var not in made and not var.is_literal]


def last_uses(uses: Iterable[Iterable[Var]]) -> dict[Var, int]:
    """The position after which each variable is dead, given those that each position uses."""
    return {var: position for position, own in enumerate(uses) for var in own}


def closed(ops: Sequence[Op], outputs: Sequence[Var]) -> Program:
    """The program whose inputs are all that `ops` read."""
    return Program(free_variables(ops, outputs), ops, outputs)


def all_ops(program: Program) -> Iterable[Op]:
    """At any depth."""
    for op in program.ops:
        yield op
        for body in op.bodies:
            yield from all_ops(body)


Result = TypeVar("Result")


def once_for_each_program(analysis: Callable[..., Result]) -> Callable[..., Result]:
    """Caches `analysis(program, *settings)` in the program, so that it is freed with it."""

    @functools.wraps(analysis)
    def cached(program: Program, *settings: Hashable) -> Result:
        key = analysis, settings
        if key not in program.findings:
            program.findings[key] = analysis(program, *settings)
        return program.findings[key]

    return cached
