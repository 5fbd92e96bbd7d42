"""The lean decisions from which ladders start: the orders in which a step can do its work.

```text
piece by piece    each piece takes all micro-batches, and its gradient is computed for each pass
in groups         each run of pieces, or of a stack's layers, takes one micro-batch at a time
all held          one micro-batch at a time, and no later pass
```

The first two come with and without each large table in blocks.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from optx_safe._engine import rows
from optx_safe._engine.decisions import Cuts, Decisions, Form
from optx_safe._engine.gradient import gradient_bytes
from optx_safe._engine.lowering import Lowering
from optx_safe._engine.tables import Table
from optx_safe._ir import tiling
from optx_safe._ir.pruning import can_run_again
from optx_safe._planning.cuts import Cutter
from optx_safe._planning.drafts import Draft

_GROUPS = 2, 4, 8, 16
_FEWEST_BLOCKS = 16
_TABLE_SHARE = 1 / 20  # Of all weights. A smaller leaf's gradient does not set the peak.


class Start(NamedTuple):
    floor: float  # Bytes that it surely holds besides the arguments, and that are quick to tell.
    decisions: Callable[[], Decisions]


class Starts:
    def __init__(
        self, lowering: Lowering, draft: Callable[[Decisions], Draft], arguments: int
    ) -> None:
        self._lowering, self._draft, self._arguments = lowering, draft, arguments
        self._count = lowering.step.batching.count
        self._cutter = Cutter(lowering.forward(Form()))
        gradient = lowering.gradient
        self._gradient_bytes = sum(map(gradient_bytes, gradient.terms))
        if self._count == 1:  # A gradient of one term is held in the dtype of its weight.
            self._gradient_bytes = sum(weight.nbytes for weight in gradient.terms)

    def __iter__(self) -> Iterator[Start]:
        """The slowest come first."""
        if self._count == 1:
            for start in self._of_one_micro_batch():
                yield start._replace(decisions=functools.partial(self._recut, start.decisions()))
            return
        if self.can_interleave:
            for form in self.forms:
                yield Start(0, functools.partial(self._recut, Decisions(form, frozenset())))
            yield from self._in_groups()
        yield Start(self._gradient_bytes, lambda: Decisions(Form(), self._cuts_in_a_group, 1, 0))

    def ordinary(self) -> Decisions:
        """JAX's own gradient, in one piece."""
        return Decisions(Form(has_stacks=False), frozenset(), 1, 0)

    def _of_one_micro_batch(self) -> Iterator[Start]:
        for first_held in (None, 0):
            for form in self.forms:
                own = Decisions(form, self._cutter.narrow_cuts, first_held=first_held)
                yield Start(0 if first_held is None else self._gradient_bytes, lambda own=own: own)

    @property
    def can_interleave(self) -> bool:
        """One micro-batch must see what an earlier one did to a `Ref`, and so wait for its end."""
        ops = self._lowering.gradient.program.ops
        return self._count == 1 or all(can_run_again(op) and not op.touches_a_ref for op in ops)

    def _in_groups(self) -> Iterator[Start]:
        """Only where all checkpoints outweigh the gradients that a group would hold."""
        pieces = self._lowering.pieces(Form(), self._cuts)
        checkpoints = self._count * sum(var.nbytes for var in pieces.checkpoints)
        has_stacks = any(op.is_stack for op in pieces.forward.ops)
        for groups in reversed(_GROUPS):
            if 2 * checkpoints <= (floor := self._gradient_bytes / groups):
                continue
            if not has_stacks:
                yield Start(floor, lambda x=groups: Decisions(Form(), self._cuts_in_a_group, x))
            for form in self.forms if has_stacks else ():
                own = Decisions(form._replace(layer_groups=groups), self._cuts)
                yield Start(floor, lambda own=own: own)

    def _recut(self, decisions: Decisions) -> Decisions:
        return decisions._replace(cuts=self._cuts)

    @functools.cached_property
    def _cuts(self) -> Cuts:
        """Those that suit the order which is leanest with the narrow cuts."""
        best, *others = (Decisions(form, self._cutter.narrow_cuts) for form in self.forms)
        best = min([best, *others], key=lambda own: self._draft(own).fewest_bytes)
        has_room = self._arguments + self._gradient_bytes < self._draft(best).fewest_bytes
        if self._count == 1 and has_room:
            best = min(best, best._replace(first_held=0), key=lambda x: self._draft(x).fewest_bytes)
        return self._leanest_cuts(best, self._count)

    @functools.cached_property
    def _cuts_in_a_group(self) -> Cuts:
        return self._leanest_cuts(Decisions(Form(), frozenset(), 1, 0), 1)

    def _leanest_cuts(self, decisions: Decisions, count: int) -> Cuts:
        def draft(cuts: Cuts) -> Draft:
            return self._draft(decisions._replace(cuts=cuts))

        return self._cutter.leanest(draft, count, self._arguments)

    @functools.cached_property
    def forms(self) -> list[Form]:
        """Tables get more blocks for as long as that lowers the peak."""
        tables, plain = tuple(self._tables()), self._lowering.forward(Form()).gradient

        def draft(tables: Sequence[Table]) -> Draft:
            return self._draft(Decisions(Form(tables=tuple(tables)), self._cutter.narrow_cuts))

        terms = self._lowering.forward(Form(tables=tables)).gradient.terms
        if all(terms[table.weight] == plain.terms[table.weight] for table in tables):
            return [Form()]
        while _is_largest_at_a_table(draft(tables), tables):
            more = tuple(table._replace(blocks=2 * table.blocks) for table in tables)
            if draft(more).fewest_bytes >= draft(tables).fewest_bytes - self._arguments / 1000:
                break
            tables = more
        return [Form(tables=tables), Form()]

    def _tables(self) -> Iterator[Table]:
        """The large leaves whose rows the optimizer treats alone."""
        gradient = self._lowering.forward(Form()).gradient
        update = self._lowering.step.update(False)
        large = max(tiling.SMALLEST, _TABLE_SHARE * sum(weight.size for weight in gradient.weights))
        for table, terms in gradient.terms.items():
            # On a mesh, a block of rows could be on other devices.
            is_worth_it = table.size >= large and table.aval.sharding.mesh.size <= 1
            if not is_worth_it or any(gradient.program.makers[term].loop for term in terms):
                continue
            job, axis = update.job(table, update.passes - 1), table.shape.index(max(table.shape))
            if job is None or update.sums[table] not in job.reads:
                continue
            if rows.by_rows(job.program, rows.Access.of(job, update.sums[table]), axis):
                yield Table(table, axis, _FEWEST_BLOCKS)


def _is_largest_at_a_table(draft: Draft, tables: Sequence[Table]) -> bool:
    task = draft.largest_task
    return task is not None and any(table.weight in task.inputs for table in tables)
