"""Computing some of a program a few rows at a time.

A `Slicing` follows one axis forward through the operations, by their rules. What it can follow
goes inside a loop. What that reads is sliced, or if it is large, is computed by rows as well.
An operation that needs more than one turn's rows comes after the loop.
"""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from optx_safe._base.dtypes import INT32
from optx_safe._ir import indices
from optx_safe._ir.building import Builder, constant, is_zeros
from optx_safe._ir.program import Op, Program, Reduction, Rows, Var
from optx_safe._ir.rewriting import with_bodies
from optx_safe._ir.rules import reduction_of, rule_of
from optx_safe._ir.turns import rows_of


class Axis(NamedTuple):
    """Where the sliced axis is. A reshape may have merged it with an `outer` and an `inner` one."""

    position: int
    outer: int = 1
    inner: int = 1

    def rows(self, size: int) -> Rows:
        return Rows(self.position, size * self.inner, outer=self.outer)

    def tile(self, var: Var, size: int) -> Var:
        return var.with_length(self.position, self.outer * size * self.inner)


class Way(NamedTuple):
    """How one operation is run on a tile. `None` stands for a whole array."""

    inputs: Sequence[Axis | None]
    outputs: Sequence[Axis | Reduction | None]
    branches: Sequence["Slicing"] = ()  # Of a conditional.
    shifts_indices: bool = False


def first_row() -> Var:
    return Var(jax.typeof(np.int32(0)))


class Slicing:
    """Which operations of a program go inside a loop over an axis of this `length`.

    Attributes:
        axes: Of each value that is known turn by turn.
        followed: The operations inside the loop.
        blocked: Those that read such a value, but have no rule for its axis.
        reductions: The values to which each turn adds a term.
    """

    def __init__(self, program: Program, length: int, is_large: Callable[[Var], bool]) -> None:
        self.program, self.length, self.is_large = program, length, is_large
        self.axes: dict[Var, Axis] = {}
        self.followed: dict[Op, Way] = {}
        self.blocked: list[Op] = []
        self.reductions: dict[Var, Reduction] = {}
        self._late: set[Op] = set()
        self._first_rows: dict[int, Var] = {}

    def first_rows(self, step: int) -> Var:
        """The number of each turn's first row."""
        if step not in self._first_rows:
            self._first_rows[step] = constant(np.arange(0, self.length, step, dtype=INT32))
        return self._first_rows[step]

    def how(self, var: Var) -> Axis | Reduction:
        """In which way the turns make a followed value."""
        return self.axes.get(var) or self.reductions[var]

    def follow(
        self,
        start: Mapping[Var, Axis],
        takes: Callable[[Op], bool] = lambda _: True,
        is_given: bool = False,
    ) -> "Slicing":
        """The operation that makes the `start` is followed too, unless that `is_given`."""
        self.axes.update(start)
        late: set[Var] = set()  # Known only when the loop has ended.
        for op in self.program.ops:
            given = {i: self.axes[var] for i, var in enumerate(op.inputs) if var in self.axes}
            wanted = {i: start[var] for i, var in enumerate(op.outputs) if var in start}
            if wanted and is_given:
                continue
            # An effect that the loop had to wait for could overtake an earlier one.
            must_wait = not late.isdisjoint(op.inputs) or (op.has_effects and bool(self.followed))
            if not (given or wanted or must_wait):
                continue
            way = None
            if not must_wait and (wanted or takes(op)):
                way = self.way(op, given, wanted)
                if way is None:
                    self.blocked.append(op)
            if way is None:
                self._late.add(op)
                late.update(op.outputs)
                continue
            self.followed[op] = way
            for var, how in zip(op.outputs, way.outputs, strict=True):
                if isinstance(how, Axis):
                    self.axes[var] = how
                elif how is not None:
                    self.reductions[var] = how
                    late.add(var)
        return self

    def way(self, op: Op, given: Mapping[int, Axis], wanted: Mapping[int, Axis]) -> Way | None:
        """The one in which some inputs are `given` along these axes, and some outputs `wanted`."""
        if op.runs_once:
            return None
        if rule_of(op).control == "cond":
            way = self._through_branches(op, given, wanted)
        elif op.name == "reshape":
            way = self._through_a_reshape(op, given.get(0), wanted.get(0))
        else:
            way = (
                _by_signature(op, given, wanted, self._reduction_of(op))
                or _along_the_indices(op, given, wanted)
                or _across_devices(op, given.get(0), wanted.get(0))
            )
        if way is None or any(way.inputs[i] != axis for i, axis in given.items()):
            return None
        for var, axis in zip((*op.inputs, *op.outputs), (*way.inputs, *way.outputs), strict=True):
            if isinstance(axis, Axis) and var.is_sharded(axis.position):
                return None
        return way

    def split(self, wanted: Collection[Var]) -> tuple[list[Var], list[Op]]:
        """What the loop hands out, and the operations after it.

        A large value is handed out only if it is `wanted`. For any other reader after the loop,
        it is computed again.
        """
        results: list[Var] = []

        def after_the_loop(op: Op, needed: Collection[Var]) -> Op | None:
            if op in self.followed and all(self._is_handed_out(var, wanted) for var in needed):
                results.extend(var for var in op.outputs if var in needed)
                return None
            return op if op in self.followed or op in self._late else None

        after = self.program.live(wanted, self.program.effects, narrowed=after_the_loop)
        return results[::-1], after

    def before(self, needed: Collection[Var]) -> list[Op]:
        """The operations outside the loop, and not after it, for `needed` and for the effects."""

        def outside(op: Op, _: Collection[Var]) -> Op | None:
            return None if op in self.followed or op in self._late else op

        return self.program.live(needed, self.program.effects, narrowed=outside)

    def _reduction_of(self, op: Op) -> Reduction | None:
        """The gradient of a lookup into a small table is a sum over its indices."""
        if op.name == "scatter-add" and is_zeros(op.inputs[0], self.program):
            table, _, rows = op.inputs
            return "sum" if self.is_large(rows) and not self.is_large(table) else None
        return reduction_of(op)

    def _is_handed_out(self, var: Var, wanted: Collection[Var]) -> bool:
        if var in self.reductions:
            return True
        return var in self.axes and (var in wanted or not self.is_large(var))

    def _through_a_reshape(self, op: Op, given: Axis | None, wanted: Axis | None) -> Way | None:
        (source,), (result,) = op.inputs, op.outputs
        if op.params.get("dimensions") is not None:
            return None
        if given is not None:
            wanted = after_a_reshape(source, given, result, self.length)
        elif wanted is not None:
            given = after_a_reshape(result, wanted, source, self.length)
        return Way([given], [wanted]) if given and wanted else None

    def _through_branches(
        self, op: Op, given: Mapping[int, Axis], wanted: Mapping[int, Axis]
    ) -> Way | None:
        """Every branch must give the same rows, and need nothing large whole."""
        branches, outputs = [], dict(wanted)
        for body in op.bodies:
            start = {body.inputs[i - 1]: axis for i, axis in given.items()}
            branch = Slicing(body, self.length, self.is_large).follow(start)
            if branch._late or branch.reductions:
                return None
            for i, var in enumerate(body.outputs):
                if (
                    var in branch.axes
                    and outputs.setdefault(i, branch.axes[var]) != branch.axes[var]
                ):
                    return None
            branches.append(branch)

        inputs: dict[int, Axis | None] = {0: None, **given}
        # An output that no rows lead to, such as zeros, is sliced as one of its shape is.
        by_shape = {op.outputs[i].shape: axis for i, axis in outputs.items()}
        hows = [outputs.get(i) or by_shape.get(var.shape) for i, var in enumerate(op.outputs)]
        if None in hows:
            return None
        for branch in branches:
            tile = Tile(branch, 1, first_row())
            tile.whole_program(hows)
            if any(self.is_large(var) for own in tile.outside for var in own.outputs):
                return None
            for i, var in enumerate(branch.program.inputs, 1):
                for axis in tile.reads.get(var, ()):
                    if inputs.setdefault(i, axis) != axis:
                        return None
        return Way([inputs.get(i) for i in range(len(op.inputs))], hows, branches)


def _by_signature(
    op: Op, given: Mapping[int, Axis], wanted: Mapping[int, Axis], reduction: Reduction | None
) -> Way | None:
    signature = rule_of(op).signature(op)
    side, known = (signature.inputs, given) if given else (signature.outputs, wanted)
    position, axis = next(iter(known.items()))
    label = side[position][axis.position]
    if label is None:
        return None

    def find(labels: list[object]) -> Axis | None:
        return axis._replace(position=labels.index(label)) if label in labels else None

    outputs: list[Axis | Reduction | None] = [
        find(list(labels)) or reduction for labels in signature.outputs
    ]
    if None in outputs:
        return None
    return Way([find(list(labels)) for labels in signature.inputs], outputs)


def _along_the_indices(op: Op, given: Mapping[int, Axis], wanted: Mapping[int, Axis]) -> Way | None:
    """A lookup, or its gradient, in which each tile serves the indices that fall into it."""
    axis = given.get(0) or wanted.get(0)
    if axis is None or not indices.is_indexed(op, axis.position):
        return None
    if op.name == "scatter-add":
        return Way([axis, None, None], [axis], shifts_indices=True)
    return Way([axis, None], ["sum"], shifts_indices=True) if given else None


def _across_devices(op: Op, given: Axis | None, wanted: Axis | None) -> Way | None:
    """Along the axis that is gathered or scattered, each device's shard is an outer run."""
    known = given or wanted
    if (
        known is None
        or not op.params.get("tiled")
        or op.name not in ("all_gather", "reduce_scatter")
    ):
        return None
    old, new = (own[0].shape[known.position] for own in (op.inputs, op.outputs))
    outer, rest = divmod(known.outer * new, old) if given else divmod(known.outer * old, new)
    other = known._replace(outer=outer)
    return None if rest else Way([given or other], [other if given else known])


def after_a_reshape(source: Var, axis: Axis, result: Var, length: int) -> Axis | None:
    before = math.prod(source.shape[: axis.position]) * axis.outer
    for position, size in enumerate(result.shape):
        outer, remainder = divmod(before, max(math.prod(result.shape[:position]), 1))
        if outer and not remainder and size % (outer * length) == 0:
            return Axis(position, outer, size // (outer * length))
    return None


class Tile(Builder):
    """The operations of one turn, on `size` rows from row `start`. They are written on demand.

    Attributes:
        reads: For each value from outside, the axes along which it is read, and its tile.
    """

    def __init__(self, slicing: Slicing, size: int, start: Var) -> None:
        super().__init__()
        self.slicing, self._size, self._start = slicing, size, start
        self._tiles: dict[tuple[Var, Axis | Reduction | None], Var] = {}
        self.reads: dict[Var, dict[Axis | None, Var]] = {}
        self.outside: list[Op] = []

    def give(self, var: Var, axis: Axis, tile: Var) -> None:
        self._tiles[var, axis] = tile

    def result(self, var: Var) -> Var:
        """One turn's rows of a followed value, or its term of a reduction."""
        return self.of(var, self.slicing.how(var))

    def of(self, var: Var, how: Axis | Reduction | None) -> Var:
        waiting: list[tuple[Var, Axis | Reduction | None]] = [(var, how)]
        while waiting:  # Not by recursion, since a chain of operations may be long.
            if waiting[-1] in self._tiles:
                waiting.pop()
            elif found := self._maker(*waiting[-1]):
                op, way = found
                missing = [
                    x for x in zip(op.inputs, way.inputs, strict=True) if x not in self._tiles
                ]
                waiting += reversed(missing)
                if not missing:
                    with self.in_place_of(op):
                        self._write(op, way)
            else:
                self._read(*waiting.pop())
        return self._tiles[var, how]

    def whole_program(self, hows: Sequence[Axis | Reduction | None]) -> list[Var]:
        """For a branch, which must also compute what it reads. Returns its outputs."""
        slicing = self.slicing
        outputs = [*map(self.of, slicing.program.outputs, hows)]
        self.outside = slicing.before(self.reads)
        slices = []
        for var, tiles in self.reads.items():
            for axis, tile in tiles.items():
                if axis is not None and var not in slicing.program.inputs:
                    taking = _Taking(axis.rows(1))
                    slices.append(Op("rows", [var, self._start], [tile], function=taking))
        for op in self.outside:
            for var in op.inputs:
                self.reads.setdefault(var, {})[None] = var
        self.ops = [*self.outside, *slices, *self.ops]
        return outputs

    def _maker(self, var: Var, how: Axis | Reduction | None) -> tuple[Op, Way] | None:
        slicing = self.slicing
        op = slicing.program.makers.get(var)
        if op in slicing.followed:
            return op, slicing.followed[op]
        if op is None or not slicing.is_large(var):
            return None
        if not isinstance(how, Axis):  # A product reads a transposed matrix for nothing.
            return (op, Way([None], [None])) if op.name == "transpose" else None
        way = slicing.way(op, {}, {op.outputs.index(var): how})
        return way and (op, way)

    def _read(self, var: Var, how: Axis | Reduction | None) -> None:
        assert not isinstance(how, str)
        self._tiles[var, how] = var if how is None else how.tile(var, self._size)
        if not var.is_literal or how is not None:
            self.reads.setdefault(var, {})[how] = self._tiles[var, how]

    def _write(self, op: Op, way: Way) -> None:
        inputs = [self._tiles[pair] for pair in zip(op.inputs, way.inputs, strict=True)]
        outputs = []
        for var, how in zip(op.outputs, way.outputs, strict=True):
            outputs.append(how.tile(var, self._size) if isinstance(how, Axis) else var.fresh())
        new = op.replace(inputs=inputs, outputs=outputs)
        if way.branches:
            new = with_bodies(new, [self._branch(branch, way, inputs) for branch in way.branches])
            new.inputs = [*inputs, self._start]
        elif op.equation is not None and (resized := rule_of(op).resized(new)):
            new.params = {**op.params, **resized}

        (first, *_), (how, *_) = outputs, way.outputs
        if op.name == "iota" and isinstance(how, Axis) and how.position == op.params["dimension"]:
            new.params, new.outputs = {**new.params, "dtype": INT32}, [first.with_dtype(INT32)]
            places = functools.partial(_places, how, self._size, self.slicing.length)
            shifted = self.apply(places, self.add(new)[0], self._start)
            outputs = [self.cast(shifted, first.dtype)]
        elif way.shifts_indices:
            axis = way.inputs[0]
            assert axis is not None
            shape = axis.outer, self.slicing.length, axis.inner
            outputs = [indices.on_a_tile(self, new, axis.position, self._start, shape)]
        else:
            self.add(new)
        self._tiles.update(zip(zip(op.outputs, way.outputs, strict=True), outputs, strict=True))

    def _branch(self, branch: Slicing, way: Way, inputs: Sequence[Var]) -> Program:
        start = self._start.fresh()
        tile = Tile(branch, self._size, start)
        outputs = tile.whole_program(way.outputs)
        own = []
        for var, axis, outer in zip(branch.program.inputs, way.inputs[1:], inputs[1:], strict=True):
            own.append(tile.reads.get(var, {}).get(axis) or outer.fresh())
        return Program([*own, start], tile.ops, outputs)


def _places(
    axis: Axis, size: int, length: int, in_the_tile: jax.Array, start: jax.Array
) -> jax.Array:
    """Along the whole axis."""
    if axis.outer == axis.inner == 1:
        return in_the_tile + start
    run = lax.div(in_the_tile, np.int32(size * axis.inner))
    return in_the_tile + (run * (length - size) + start) * axis.inner


class _Taking(NamedTuple):
    rows: Rows

    def __call__(self, op: Op, array: jax.Array, start: jax.Array) -> list[jax.Array]:
        return [rows_of(array, start, self.rows, op.outputs[0])]
