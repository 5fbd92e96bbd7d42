"""Which tables could have their gradients computed in blocks, and in how many."""

from collections.abc import Callable, Iterator

from optx_safe._engine import rows
from optx_safe._engine.decisions import Form
from optx_safe._engine.lowering import Lowering
from optx_safe._engine.tables import Table
from optx_safe._ir import tiling
from optx_safe._planning.drafts import Draft

_FEWEST_BLOCKS = 16
_TABLE_SHARE = 1 / 20  # Of all weights. A smaller leaf's gradient does not set the peak.
_WORTH_MORE_BLOCKS = 0.999  # Of the peak.


def with_tables_in_blocks(lowering: Lowering, draft: Callable[[Form], Draft]) -> Form | None:
    """They get twice as many blocks for as long as their tasks set the peak, and that lowers it."""
    form = Form(tables=tuple(_tables(lowering)))
    old, new = (lowering.forward(own).gradient.terms for own in (Form(), form))
    weights = {table.weight for table in form.tables}
    if all(old[weight] == new[weight] for weight in weights):
        return None
    while (task := draft(form).largest_task) and not weights.isdisjoint(task.inputs):
        more = Form(tables=tuple(table._replace(blocks=2 * table.blocks) for table in form.tables))
        if draft(more).fewest_bytes >= _WORTH_MORE_BLOCKS * draft(form).fewest_bytes:
            break
        form = more
    return form


def _tables(lowering: Lowering) -> Iterator[Table]:
    """The large leaves whose rows the optimizer treats alone."""
    gradient, update = lowering.forward(Form()).gradient, lowering.step.update(False)
    large = max(tiling.SMALLEST, _TABLE_SHARE * sum(weight.size for weight in gradient.weights))
    for table, terms in gradient.terms.items():
        # Where XLA splits it, a block of rows could be on other devices.
        is_worth_it = table.size >= large and table.devices == 1
        if not is_worth_it or any(gradient.program.makers[term].loop for term in terms):
            continue
        job, axis = update.job(table, update.passes - 1), table.shape.index(max(table.shape))
        if job is None or update.sums[table] not in job.reads:
            continue
        if rows.by_rows(job.program, rows.Access.of(job, update.sums[table]), axis):
            yield Table(table, axis, _FEWEST_BLOCKS)
