"""Putting a region of a program in a loop that takes a few rows in each turn.

A `Slicing` says what the region is, and a `Turn` writes it for one turn's rows.
`loop_by_rows` makes a new loop of such a turn. To add it to a loop that exists, join the bodies.

```text
y = exp x             s = scan(4 turns) x
s = reduce_sum y  ->    of x[2 rows]: gives the sum of reduce_sum(exp x)
```
"""

from collections.abc import Callable, Mapping, Sequence

from optx_safe._base.dtypes import is_half, widened
from optx_safe._ir.building import conversion
from optx_safe._ir.loops import Body, In, Out, loop_op
from optx_safe._ir.program import SCANNED, Op, Program, Reduction, Var, free_variables
from optx_safe._ir.rewriting import in_order
from optx_safe._ir.rules import rule_of
from optx_safe._ir.slicing import Axis, Slicing, Tile, first_row


class Turn(Tile):
    """It starts `step` rows after the turn before. It has as many, unless it has a `size`."""

    def __init__(self, slicing: Slicing, step: int = 1, size: int | None = None) -> None:
        self._starts = In(slicing.first_rows(step), first_row(), SCANNED)
        super().__init__(slicing, size or step, self._starts.inner)
        self._step = step
        self._overwritten: list[In] = []
        self._outs: list[Out] = []

    @property
    def rows_read(self) -> list[In]:
        found = []
        for var, tiles in self.reads.items():
            found += [In(var, tile, axis.rows(self._step)) for axis, tile in tiles.items() if axis]
        return found

    @property
    def body(self) -> Body:
        ins = dict.fromkeys([*self.rows_read, *self._overwritten, self._starts])
        return Body(list(ins), self.ops, self._outs)

    def hand_out(self, outer: Var, inner: Var, how: Axis | Reduction) -> None:
        """`inner` is this turn's rows of the loop's result `outer`, or its term of that."""
        self._outs.append(Out(outer, inner, how.rows(self._step) if isinstance(how, Axis) else how))

    def hand_out_results(self, results: Sequence[Var], overwrites: Mapping[Var, Var]) -> None:
        """For followed values. One that `overwrites` another does so by rows."""
        for var in results:
            how, old = self.slicing.how(var), None
            if var in overwrites and isinstance(how, Axis):
                old = In(overwrites[var], self.of(overwrites[var], how), how.rows(self._step))
                self._overwritten.append(old)
            self.hand_out(var, self.result(var), how)
            self._outs[-1] = self._outs[-1]._replace(overwrites=old)

    def carry(self, first: Var, last: Var, old: Var, new: Var) -> None:
        """Each turn makes `new` of `old`. The loop starts with `first`, and ends with `last`."""
        self._overwritten.append(In(first, old))
        self._outs.append(Out(last, new, None, self._overwritten[-1]))


def loop_by_rows(slicing: Slicing, step: int, write: Callable[[Turn], Body]) -> Op:
    """`write` is called a second time if rows are left over, for a last and shorter turn."""
    turns, rest = divmod(slicing.length, step)
    bodies = [write(Turn(slicing, step))]
    if rest:
        bodies.append(write(Turn(slicing, step, rest)))
    return loop_op(turns + bool(rest), *bodies)


def step_for(length: int, most: int) -> int:
    """One that divides the length if any is near, so that no second body need be compiled."""
    most = max(1, min(most, length // 2))
    for step in range(most, most // 2, -1):
        if length % step == 0:
            return step
    return 1 << most.bit_length() - 1


def with_a_loop(
    slicing: Slicing,
    step: int,
    overwrites: Mapping[Var, Var],
    finished: Callable[[Body], Body],
) -> Program:
    """The program, with all the followed operations in a loop."""
    program = slicing.program
    results, after = slicing.split(program.outputs)
    chains = _sums_taken_over(slicing, results)
    taken = {op for chain in chains.values() for op in chain}
    results = [var for var in results if var not in chains]
    # Each turn's term is rounded once, as JAX rounds the whole. Their sum is in float32.
    unrounded = {var: var.with_dtype(widened(var.dtype)) for var in _half_sums(slicing, results)}
    after = [*map(conversion, unrounded.values(), unrounded), *(x for x in after if x not in taken)]

    def write(turn: Turn) -> Body:
        for var in results:
            if var in unrounded:
                turn.hand_out(unrounded[var], turn.result(var), "sum")
            else:
                turn.hand_out_results([var], overwrites)
        for var, chain in chains.items():
            _add_in_each_turn(turn, turn.result(var), chain)
        return finished(turn.body)

    op = loop_by_rows(slicing, step, write)
    before = slicing.before(free_variables([op, *after], program.outputs))

    # All keep their places, and the loop takes that of its first operation.
    place = min(map(program.order.__getitem__, slicing.followed))
    ops = sorted([op, *after, *before], key=lambda own: program.order.get(own, place))
    return Program(program.inputs, in_order(ops), program.outputs)


def layouts_after(var: Var, program: Program) -> list[Op]:
    """The casts, transposes and reshapes that alone read it, one after another."""
    chain = []
    while (op := program.only_reader(var)) and rule_of(op).is_layout:
        chain.append(op)
        var = op.outputs[0]
    return chain


def _half_sums(slicing: Slicing, results: Sequence[Var]) -> list[Var]:
    return [var for var in results if slicing.reductions.get(var) == "sum" and is_half(var.dtype)]


def _sums_taken_over(slicing: Slicing, results: Sequence[Var]) -> dict[Var, list[Op]]:
    """The sums over tiles that are only added to a total. The turns add to that total instead."""
    program, found = slicing.program, {}
    from_the_loop = program.reached(list(slicing.axes))
    for var in results:
        if slicing.reductions.get(var) == "sum":
            chain = layouts_after(var, program)
            last = program.only_reader(chain[-1].outputs[0] if chain else var)
            if last and last.name == "accumulate":
                total, _, *scalars = last.inputs
                if from_the_loop.isdisjoint([total, *scalars]):
                    found[var] = [*chain, last]
    return found


def _add_in_each_turn(turn: Turn, term: Var, chain: Sequence[Op]) -> None:
    *layouts, addition = chain
    for op in layouts:
        if op.name != "convert_element_type":
            moved = op.outputs[0].with_dtype(term.dtype)
            (term,) = turn.add(op.replace(inputs=[term], outputs=[moved]))
    total, _, *scalars = addition.inputs
    old, new = total.fresh(), total.fresh()
    turn.add(addition.replace(inputs=[old, term, *scalars], outputs=[new]))
    turn.carry(total, addition.outputs[0], old, new)
