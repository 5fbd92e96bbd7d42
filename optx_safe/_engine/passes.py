"""The order of the engine's rewrites. None changes a result, but for sums that become more exact.

```text
prepared      once, on the gradient that JAX has made. On a mesh, `on_a_mesh` then partitions it
for_a_device  once, on what one device runs of that
in_stacks     once, for the plans that take a scan one layer at a time
in_form       for each `Form` that is tried. `pieces` now cuts it, and `schedule` writes its tasks
finished      on each distinct task, for each size of tiles that is tried
runnable      on the schedule that is chosen
```

With the environment variable `OPTX_SAFE_VERIFY=1`, the result of each rewrite is verified.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from optx_safe._engine import fresh_noise, tables
from optx_safe._engine.decisions import Form
from optx_safe._engine.gradient import Gradient
from optx_safe._engine.ragged import with_ragged_products_in_loops
from optx_safe._engine.stacks.inputs import with_totals_inside, with_views_inside
from optx_safe._engine.stacks.layering import with_layers_in_groups, with_stacks_found
from optx_safe._engine.stacks.pairs import Pairing, with_callbacks_kept, with_carries_only
from optx_safe._engine.stacks.terms import with_terms_by_rows
from optx_safe._engine.sums import with_terms_added_in_place
from optx_safe._engine.wide_sums import with_wide_sums
from optx_safe._ir import tiling
from optx_safe._ir.conditionals import without_large_residuals
from optx_safe._ir.operands import with_the_smaller_operand_left
from optx_safe._ir.picks import with_picks_as_selects
from optx_safe._ir.program import Op, Program, once_for_each_program
from optx_safe._ir.pruning import without_dead_code
from optx_safe._ir.reductions import with_reductions_apart
from optx_safe._ir.replays import without_replayed_prints, without_replays
from optx_safe._ir.rewriting import (
    flattened,
    mapped_bodies,
    with_bodies,
    with_jits_opened,
    with_local_refs_hidden,
)
from optx_safe._ir.rules import rule_of
from optx_safe._ir.verify import InvalidProgramError, verify
from optx_safe._ir.windows import with_slices_first

Subject = TypeVar("Subject", Gradient, Program)
Finished = tuple[Program, list[tiling.Whole]]


def prepared(
    gradient: Gradient, who: str, stale: fresh_noise.Sources, has_one_term: bool
) -> Gradient:
    program = _run(
        gradient.program,
        flattened,
        without_replays,
        without_replayed_prints,
        with_local_refs_hidden,
        partial(with_slices_first, large=tiling.SMALLEST),
        with_picks_as_selects,
    )
    return _run(
        gradient.with_program(program),
        partial(fresh_noise.refreshed, who=who, stale=stale),
        with_wide_sums,
        partial(Gradient.in_terms, keeps_rounding=has_one_term),
    )


def for_a_device(gradient: Gradient) -> Gradient:
    program = _run(gradient.program, with_ragged_products_in_loops, with_the_smaller_operand_left)
    return _run(gradient.with_program(program), with_callbacks_kept, Gradient.with_marked_ends)


def for_a_plain_loop(gradient: Gradient, who: str, stale: fresh_noise.Sources) -> Gradient:
    """For `microbatched_grad`, which keeps the checkpoints and the custom rules."""
    gradient = _run(
        gradient.with_program(_run(gradient.program, with_jits_opened)),
        partial(fresh_noise.refreshed, who=who, stale=stale),
        with_wide_sums,
        partial(Gradient.in_terms, keeps_rounding=False),
    )
    return gradient.with_program(runnable(gradient.program))


def in_stacks(gradient: Gradient) -> Pairing:
    if any(op.loop for op in gradient.program.ops):
        gradient = _run(
            gradient, with_stacks_found, with_views_inside, with_totals_inside, with_terms_by_rows
        )
    return Pairing(gradient)


def in_form(pairing: Pairing, form: Form, count: int) -> Gradient:
    gradient = _verified(pairing.keeping(form.keepings), "keeping")
    if form.layer_groups:  # Only the carries between groups are kept.
        in_groups = partial(with_layers_in_groups, groups=form.layer_groups)
        gradient = _run(gradient, in_groups, with_carries_only)
    return _run(gradient, *(partial(tables.in_blocks, which=x, count=count) for x in form.tables))


def pruned(schedule: Program) -> Program:
    return _run(_verified(schedule, "schedule"), without_dead_code)


def finished(task: Op, tiles: tiling.Sizes | None) -> Finished:
    """Its body, and the large values that could not be tiled."""
    if task.task and task.task.is_update:
        return _run(task.bodies[0], flattened), []
    return _finished_body(task.bodies[0], tiles)


def runnable(program: Program) -> Program:
    return _run(program, with_reductions_apart)


@once_for_each_program
def _finished_body(body: Program, tiles: tiling.Sizes | None) -> Finished:
    """Calls are opened first, so that a term and its sum are seen together."""
    body = _run(body, flattened, with_terms_added_in_place)
    if tiles is None:
        return _with_finished_bodies(body, tiles)
    body = _run(body, partial(without_large_residuals, large=tiles.large))
    body, inside = _with_finished_bodies(body, tiles)
    checkpoints = {var for op in body.ops if op.is_stack for var in op.outputs}
    body, whole = tiling.tiled(body, tiles)
    return _verified(body, "tiled"), [x for x in whole if x.var not in checkpoints] + inside


def _with_finished_bodies(program: Program, tiles: tiling.Sizes | None) -> Finished:
    ops: list[Op] = []
    whole: dict[tiling.Whole, None] = {}
    for op in program.ops:
        if op.task and op.task.is_update:
            op = mapped_bodies(op, lambda body: _run(body, flattened))
        elif rule_of(op).control in ("task", "loop", "cond"):
            each = [_finished_body(body, tiles) for body in op.bodies]
            op = with_bodies(op, [body for body, _ in each])
            whole |= dict.fromkeys(one for _, own in each for one in own)
        ops.append(op)
    return Program(program.inputs, ops, program.outputs), list(whole)


def _run(subject: Subject, *passes: Callable[[Subject], Subject]) -> Subject:
    for rewrite in passes:
        subject = _verified(rewrite(subject), getattr(rewrite, "func", rewrite).__name__)
    return subject


def _verified(subject: Subject, name: str) -> Subject:
    if os.environ.get("OPTX_SAFE_VERIFY") == "1":
        try:
            verify(subject if isinstance(subject, Program) else subject.program)
        except InvalidProgramError as error:
            error.add_note(f"after the pass `{name}`")
            raise
    return subject
