"""Finding schedules that count the calls of a window, where they should count its steps."""

from typing import Any

import jax
import optax

from optx_safe._base.dtypes import INT32, dtype_of, shape_of
from optx_safe._base.keywords import Keywords
from optx_safe._base.trees import Path, Tree, by_path, key_paths
from optx_safe._inspection.traced_update import TracedUpdate
from optx_safe._stages import walk
from optx_safe._stages.buffers import buffers

_SCHEDULES = (optax.ScaleByScheduleState, optax.InjectStatefulHyperparamsState)


def too_fast(
    tx: optax.GradientTransformation, grads: Tree, state: Tree, params: Tree, keywords: Keywords
) -> set[Path]:
    """The parameters that have a window, and whose updates depend on a count outside it."""
    if not (counts := _counts_of_calls(state)):
        return set()
    flow = TracedUpdate(tx.update, grads, state, params, keywords).dataflow("down to kernels")
    reached, paths = flow.graph.reached([flow.old[j] for j in counts]), key_paths(params)
    windowed = {path for buffer in buffers(state) for path in by_path(buffer.sums)}
    return {paths[i] for i, update in flow.updates.items() if update in reached} & windowed


def _counts_of_calls(state: Tree) -> list[int]:
    """Any count after a window. Before one, a stage such as noise may rightly count each call."""
    leaves, treedef = jax.tree.flatten(state)
    indices = treedef.unflatten(range(len(leaves)))
    sums = jax.tree.leaves([buffer.sums for buffer in buffers(indices)])
    if not sums:
        return []
    counts = set(range(min(sums), len(leaves)))
    for part in _schedules(indices):
        counts.update(jax.tree.leaves(getattr(part, "hyperparams_states", part)))
    counts -= {buffer.filled for buffer in buffers(indices)}
    for own, stage in walk.nodes(indices):
        if stage.window:
            counts -= set(jax.tree.leaves(own))
        elif stage.is_our_wrapper or stage.skipping:
            counts -= set(jax.tree.leaves(own._replace(**{str(stage.inner): ()})))
    return [j for j in counts if dtype_of(leaves[j]) == INT32 and not shape_of(leaves[j])]


def _schedules(state: Tree) -> list[Any]:
    found = []
    for part in jax.tree.leaves(state, is_leaf=lambda part: isinstance(part, _SCHEDULES)):
        if isinstance(part, _SCHEDULES):
            found += [part, *_schedules(getattr(part, "inner_state", ()))]
    return found
