"""Which residuals are worth keeping, at each price of a byte.

A backward program needs some forward values. Each is either kept, which costs its bytes, or is
computed again, which costs its seconds and needs its operands in turn. At one price in seconds for
a byte, the cheapest choice is a minimum cut. As the price falls, ever more is kept.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array, csgraph

from optx_safe._ir import cost
from optx_safe._ir.program import Program, Var, once_for_each_program

_SOURCE, _SINK = 0, 1
_WHOLE = 2**28  # The capacity of all seconds together. SciPy counts in 32-bit integers.
_UNCUT = 2 * _WHOLE


class Level(NamedTuple):
    kept: frozenset[Var]
    size: int  # In bytes.
    seconds: float  # To keep those, and to compute the other residuals again.


@once_for_each_program
def levels(program: Program, residuals: tuple[Var, ...], by_rows: bool) -> Sequence[Level]:
    """From nothing kept to the fastest. Each saves fewer seconds for a byte than the one before."""
    network = _Network(program, residuals, by_rows)

    def between(lean: Level, fast: Level) -> list[Level]:
        if fast.size <= lean.size or fast.seconds >= lean.seconds:
            return []
        price = (lean.seconds - fast.seconds) / (fast.size - lean.size)
        middle = network.cheapest(price)
        if not (lean.size < middle.size < fast.size and fast.seconds < middle.seconds):
            return [fast]
        return [*between(lean, middle), *between(middle, fast)]

    nothing = Level(frozenset(), 0, network.all_seconds)
    return [nothing, *between(nothing, network.cheapest(0))] if nothing.seconds else [nothing]


class _Network:
    """On the source's side are the values that are needed, and the operations that run again."""

    def __init__(self, program: Program, residuals: Sequence[Var], by_rows: bool) -> None:
        ops = dict.fromkeys(program.makers[var] for var in residuals)
        self._seconds = {op: cost.seconds_by_op(program)[op] for op in ops}
        self._to_keep = {var: cost.seconds_to_keep(var, program, by_rows) for var in residuals}
        self._makers = {var: program.makers[var] for var in residuals}
        self._nodes = nodes = {x: i for i, x in enumerate([*ops, *residuals], _SINK + 1)}
        self.all_seconds = sum(self._seconds.values())

        self._needs = {(_SOURCE, nodes[var]) for var in program.outputs if var in nodes}
        for op in program.ops:
            self._needs |= {(nodes.get(op, _SOURCE), nodes[x]) for x in op.inputs if x in nodes}

    def cheapest(self, price: float) -> Level:
        nodes, scale = self._nodes, _WHOLE / self.all_seconds
        edges = dict.fromkeys(self._needs, _UNCUT)
        edges |= {(nodes[op], _SINK): round(scale * own) for op, own in self._seconds.items()}
        for var, op in self._makers.items():
            # What saves no time is not kept.
            own = 1 + round(scale * (self._to_keep[var] + price * cost.device_bytes(var)))
            edges[nodes[var], nodes[op]] = min(own, _UNCUT) if _can_be_kept(var) else _UNCUT

        shape = (len(nodes) + _SINK + 1,) * 2
        starts, ends = np.array(list(edges), np.int32).T
        graph = coo_array((np.array([*edges.values()], np.int32), (starts, ends)), shape).tocsr()
        room = graph - csgraph.maximum_flow(graph, _SOURCE, _SINK).flow
        side = set(csgraph.breadth_first_order(room > 0, _SOURCE, return_predecessors=False))

        kept = [x for x, op in self._makers.items() if nodes[x] in side and nodes[op] not in side]
        seconds = sum(own for op, own in self._seconds.items() if nodes[op] in side)
        seconds += sum(self._to_keep[var] for var in kept)
        return Level(frozenset(kept), sum(map(cost.device_bytes, kept)), seconds)


def _can_be_kept(var: Var) -> bool:
    return not var.is_ref and isinstance(var.dtype, np.dtype) and var.dtype.itemsize > 0
