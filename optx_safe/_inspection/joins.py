"""What an optimizer joins: steps, or the rows of one leaf.

An optimizer can be run on a part of the model only if no other part affects that one. Wrappers say
in their state what they join. For the rest, each input of the traced `update` is labelled with its
leaf, and the labels are followed to the results. A loop counts as joining all that it is given.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from optx_safe._base.trees import key_paths
from optx_safe._inspection import hidden_windows, ownership
from optx_safe._inspection.traced_update import Dataflow, TracedUpdate
from optx_safe._ir.outline import LOOPS
from optx_safe._ir.program import Op, Program, Var

# To learn whether rows are joined, give a leaf this many. It is a prime that no model's sizes
# have, so a value still has those rows if it divides its size.
MARKED_ROWS = 10_007
_ALONG_AN_AXIS = ("cum", "sort", "top_k", "svd", "qr", "eig", "fft")
_FINITENESS_TESTS = ("reduce_and", "reduce_or")
_GLOBAL = -1  # In place of a leaf, for a statistic of the whole gradient.

Owners = Sequence[int | None]  # For each leaf of the state, its parameter, if it has one.


class Leaves(NamedTuple):
    """Each set holds indices of leaves of the parameters."""

    windowed: set[int]  # Their gradients are gathered over several calls.
    without_nans: set[int]  # Their gradients are tested for NaN, as by `optax.zero_nans`.
    owners: Owners


def of_leaves(traced: TracedUpdate) -> Leaves:
    flow = traced.dataflow("down to kernels")
    owners = _owners(flow, ownership.owners(traced.grads, traced.state))

    sums = hidden_windows.cleared_by_a_remainder(flow.graph, flow.old, or_replaced=False)
    sums |= hidden_windows.cleared_by_a_count(flow.graph, flow.old, flow.new)
    windowed = {owner for var, owner in _owned_inputs(flow, owners) if var in sums}
    index = {path: i for i, path in enumerate(key_paths(traced.grads))}
    for node, seen in ownership.params_seen(traced.state, traced.grads):
        if node.stage.window:
            windowed.update(index[path] for path in seen)

    tested = flow.graph.sources([op.inputs for op in flow.graph.ops if _tests_for_nan(op)])
    return Leaves(windowed, {i for i, grad in flow.grads.items() if grad in tested}, owners)


def between_rows(traced: TracedUpdate) -> set[int]:
    """The leaves whose update depends on a statistic of that leaf alone, or of weights alone.

    A global norm is not among them: it is the same whichever rows of zeros are left out.
    """
    flow = traced.dataflow("open")
    # The leaf with whose rows a value lines up, and the leaves of which it holds a statistic.
    home = dict(_owned_inputs(flow, ownership.owners(traced.grads, traced.state)))
    statistics: dict[Var, set[int]] = {}
    from_grads, tree_sums = flow.graph.reached(flow.grads), _tree_sums(flow.graph)
    for op in flow.graph.ops:
        found, lined_up = set(), []
        for var in op.inputs if op.outputs else ():
            found.update(statistics.get(var, ()))
            if var in home and _mixes_rows(op, var):
                found.add(home[var])
            elif var in home:
                lined_up.append(home[var])
        if lined_up:
            home.update((output, lined_up[0]) for output in op.outputs)
            found.discard(_GLOBAL)
        elif not from_grads.isdisjoint(op.outputs) and (
            len(found) > 1 or op.outputs[0] in tree_sums
        ):
            found = {_GLOBAL}
        statistics.update(dict.fromkeys(op.outputs, found))
    return {i for i, update in flow.updates.items() if i in statistics.get(update, ())}


def _owned_inputs(flow: Dataflow, owners: Owners) -> list[tuple[Var, int]]:
    pairs = [*flow.grads.items(), *flow.weights.items(), *zip(owners, flow.old, strict=True)]
    return [(var, owner) for owner, var in pairs if owner is not None]


def _owners(flow: Dataflow, by_place: Owners) -> Owners:
    """State of another form than the parameters belongs to the one leaf that it comes from."""
    labels = flow.graph.labels(_owned_inputs(flow, by_place))
    owners = list(by_place)
    for j, new in enumerate(flow.new):
        if owners[j] is None and len(labels.get(new, ())) == 1:
            (owners[j],) = labels[new]
    return owners


def _is_zero(var: Var) -> bool:
    return np.array_equal(var.literal, 0)


def _tests_for_nan(op: Op) -> bool:
    return op.name == "ne" and op.inputs[0] is op.inputs[1]


def _tree_sums(graph: Program) -> set[Var]:
    """A sum over a tree starts from zero, which gives it away even if the tree has one leaf."""
    leaf_sums, found = set(), set()
    for op in graph.ops:
        if op.name == "reduce_sum":
            leaf_sums.update(op.outputs)
        elif (
            op.name == "add"
            and not leaf_sums.isdisjoint(op.inputs)
            and any(map(_is_zero, op.inputs))
        ):
            found.update(op.outputs)
    return found


def _mixes_rows(op: Op, array: Var) -> bool:
    """Whether one result of `op` is computed from several rows of its input `array`."""
    size = op.outputs[0].size
    if op.name.startswith(_ALONG_AN_AXIS):
        return True
    if op.name in _FINITENESS_TESTS:
        return False
    if array.size % MARKED_ROWS != 0:  # It is no table, so only its size can tell.
        return size < array.size or op.name.startswith("reduce_sum")
    loses_the_rows, pairs_the_rows = size % MARKED_ROWS != 0, size % MARKED_ROWS**2 == 0
    return loses_the_rows or pairs_the_rows or op.name in LOOPS
