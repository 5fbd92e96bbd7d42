"""Computing masks and biases for one pair of blocks, from the smaller arrays behind them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from optx_safe._ir.evaluation import evaluate
from optx_safe._ir.program import Op, Program, Var, closed
from optx_safe._ir.rewriting import in_order
from optx_safe._ir.rules import rule_of
from optx_safe._ir.slicing import Axis, Slicing, Tile, first_row
from optx_safe._ir.turns import rows_of, with_rows

Starts = tuple[jax.Array, jax.Array]  # The first query and the first key.


class _Source(NamedTuple):
    whole: Var
    cuts: Sequence[tuple[Axis | None, Var]]  # Along the queries and then the keys, with each tile.


class BlockOperands:
    """For `operands` whose last two axes are the queries and the keys, or have size 1."""

    def __init__(
        self,
        operands: Sequence[Var],
        makers: Mapping[Var, Op],
        lengths: tuple[int, int],
        sizes: tuple[int, int],
    ) -> None:
        starts = first_row(), first_row()
        spreading = _spreading(operands, makers, lengths[0] * lengths[1])
        strip = Tile(Slicing(spreading, lengths[0], lambda _: True), sizes[0], starts[0])
        outputs = [*map(strip.of, operands, _along(-2, operands))]
        origins = {
            own: (var, axis) for var in strip.reads for axis, own in strip.reads[var].items()
        }

        slicing = Slicing(closed(strip.ops, outputs), lengths[1], lambda _: True)
        block = Tile(slicing, sizes[1], starts[1])
        outputs = block.whole_program(_along(-1, outputs))
        self._sources = [
            _Source(whole, [(queries, rows), (keys, own)])
            for rows, (whole, queries) in origins.items()
            for keys, own in block.reads.get(rows, {}).items()
        ]
        inputs = [*(source.cuts[1][1] for source in self._sources), *starts]
        self._program = Program(inputs, block.ops, outputs)

    @property
    def sources(self) -> list[Var]:
        return [source.whole for source in self._sources]

    def taken(self, sources: Sequence[Any], starts: Starts) -> list[Any]:
        """The tile of each."""
        tiles = []
        for array, source in zip(sources, self._sources, strict=True):
            for (axis, tile), start in zip(source.cuts, starts, strict=True):
                array = rows_of(array, start, axis.rows(1), tile) if axis else array
            tiles.append(array)
        return tiles

    def computed(self, tiles: Sequence[Any], starts: Starts) -> list[Any]:
        return evaluate(self._program, *tiles, *starts)

    def added(self, position: int, total: jax.Array, term: jax.Array, starts: Starts) -> jax.Array:
        """Adds the cotangent of a tile to that of its source."""

        def add(total: jax.Array, cuts: Sequence[Any]) -> jax.Array:
            if not cuts:
                return total + term.astype(total.dtype)
            ((axis, tile), start), *rest = cuts
            if axis is None:
                return add(total, rest)
            old = rows_of(total, start, axis.rows(1), tile)
            return with_rows(total, add(old, rest), start, axis.rows(1))

        return add(total, [*zip(self._sources[position].cuts, starts, strict=True)])


def _spreading(operands: Sequence[Var], makers: Mapping[Var, Op], large: int) -> Program:
    """The cheap operations by which they become `large`."""
    ops: dict[Op, None] = {}
    waiting = list(operands)
    while waiting:
        op = makers.get(var := waiting.pop())
        if op is None or op in ops or var.size < large:
            continue
        if rule_of(op).fuses or op.name in ("gather", "concatenate"):
            ops[op] = None
            waiting += op.inputs
    return closed(in_order(list(ops)), operands)


def _along(axis: int, operands: Sequence[Var]) -> list[Axis | None]:
    return [Axis(5 + axis) if x.shape and x.shape[axis] > 1 else None for x in operands]
