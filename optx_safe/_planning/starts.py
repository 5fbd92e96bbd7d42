"""The lean decisions from which ladders start: the orders in which a step can do its work.

```text
piece by piece    each piece takes all micro-batches, and its gradient is computed for each pass
in groups         each run of pieces, or of a stack's layers, takes one micro-batch at a time
all held          one micro-batch at a time, and no later pass
```

Where each piece is a task of its own, they come with and without the large tables in blocks.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from optx_safe._base.dtypes import widened
from optx_safe._engine.decisions import Cuts, Decisions, Form
from optx_safe._engine.lowering import Lowering
from optx_safe._ir import cost
from optx_safe._ir.pruning import can_run_again
from optx_safe._planning.blocks import with_tables_in_blocks
from optx_safe._planning.cuts import Cutter
from optx_safe._planning.drafts import Draft

_GROUPS = 16, 8, 4, 2
_UNCUT: Cuts = frozenset()
ORDINARY = Decisions(Form(has_stacks=False), _UNCUT, groups=1, first_held=0)  # JAX's own gradient.
_ONE_GROUP = Decisions(Form(), _UNCUT, groups=1, first_held=0)


class Start(NamedTuple):
    floor: float  # The bytes of the gradients that it holds at once.
    uncut: Decisions  # It takes time to find cuts, so a start gets them only if it is tried.


class Starts:
    def __init__(
        self, lowering: Lowering, draft: Callable[[Decisions], Draft], arguments: int
    ) -> None:
        self._lowering, self._draft, self._arguments = lowering, draft, arguments
        self._count = lowering.step.batching.count
        self._cutter = Cutter(lowering.forward(Form()))
        held = list(lowering.gradient.terms)
        if self._count > 1:  # Only one term is held in the dtype of its weight.
            held = [weight.with_dtype(widened(weight.dtype)) for weight in held]
        self._gradient_bytes = sum(map(cost.device_bytes, held))

    def __iter__(self) -> Iterator[Start]:
        """The slowest come first."""
        if self.can_interleave:
            yield from (Start(0, Decisions(form, _UNCUT)) for form in self.forms)
        if self._count == 1:
            for form in self.forms:
                yield Start(self._gradient_bytes, Decisions(form, _UNCUT, first_held=0))
            return
        if self.can_interleave:
            yield from self._in_groups()
        yield Start(self._gradient_bytes, _ONE_GROUP)

    def draft(self, start: Start) -> Draft:
        cuts = self._cuts_in_a_group if start.uncut.groups else self._cuts
        return self._draft(start.uncut._replace(cuts=cuts))

    @functools.cached_property
    def can_interleave(self) -> bool:
        """One micro-batch must see what an earlier one did to a `Ref`, and so wait for its end."""
        ops = self._lowering.gradient.program.ops
        return self._count == 1 or all(can_run_again(op) and not op.touches_a_ref for op in ops)

    @functools.cached_property
    def forms(self) -> list[Form]:
        in_blocks = with_tables_in_blocks(self._lowering, self._with_narrow_cuts)
        return [in_blocks, Form()] if in_blocks else [Form()]

    def _with_narrow_cuts(self, form: Form, first_held: int | None = None) -> Draft:
        return self._draft(Decisions(form, self._cutter.narrow_cuts, first_held=first_held))

    def _in_groups(self) -> Iterator[Start]:
        """Only where the checkpoints are large beside the gradients that a group would hold."""
        pieces = self._lowering.pieces(Form(), self._cuts)
        checkpoints = self._count * sum(map(cost.device_bytes, pieces.checkpoints))
        has_stacks = any(op.is_stack for op in pieces.forward.ops)
        for groups in _GROUPS:
            floor = self._gradient_bytes / groups
            if 2 * checkpoints > floor and has_stacks:
                for form in self.forms:
                    yield Start(floor, Decisions(form._replace(layer_groups=groups), _UNCUT))
            elif 2 * checkpoints > floor:
                yield Start(floor, Decisions(Form(), _UNCUT, groups))

    @functools.cached_property
    def _cuts(self) -> Cuts:
        """Those that suit the start which is leanest with the narrow cuts."""
        best = min(map(self._with_narrow_cuts, self.forms), key=lambda own: own.fewest_bytes)
        if self._count == 1 and self._arguments + self._gradient_bytes < best.fewest_bytes:
            all_held = self._with_narrow_cuts(best.schedule.decisions.form, first_held=0)
            best = min(best, all_held, key=lambda own: own.fewest_bytes)
        return self._leanest_cuts(best.schedule.decisions, self._count)

    @functools.cached_property
    def _cuts_in_a_group(self) -> Cuts:
        return self._leanest_cuts(_ONE_GROUP, 1)

    def _leanest_cuts(self, decisions: Decisions, count: int) -> Cuts:
        def draft(cuts: Cuts) -> Draft:
            return self._draft(decisions._replace(cuts=cuts))

        return self._cutter.leanest(draft, count, self._arguments)
