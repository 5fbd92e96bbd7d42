"""What an optimizer joins: weights within a leaf, leaves, or steps.

Wrappers say so in their state. For the rest it is read from the traced `update`, so it holds for
any gradient, and nothing is run.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from optx_safe._base.trees import Tree, flatten, key_paths, split_arrays
from optx_safe._contract.step import Step
from optx_safe._inner.inner import Inner
from optx_safe._inspection import ownership
from optx_safe._programs.graph import Graph, Node, Trace
from optx_safe._programs.program import Var

# To learn whether rows are joined, give a leaf this many. It is a prime that no model's sizes
# have, so a value still has those rows if it divides its size.
MARKED_ROWS = 10_007
_LOOPS = ("scan", "while")
_ALONG_AN_AXIS = ("cum", "sort", "top_k", "svd", "qr", "eig", "fft")
_FINITENESS_TESTS = ("reduce_and", "reduce_or")
_GLOBAL = -1  # In place of a leaf, for a statistic of the whole gradient.


class Joins(NamedTuple):
    """Each set holds indices of leaves of the parameters."""

    leaves: frozenset[int]  # They affect another leaf, a sum over the tree, or shared state.
    steps: frozenset[int]  # Their gradients are gathered over several calls.
    ignored: frozenset[int]  # Their gradients affect nothing, as in a group that only decays.
    still: frozenset[int]  # They have no state and zero updates, as under `optax.set_to_zero`.
    owners: Sequence[int | None]  # For each leaf of the state, its parameter, if it has one.


def traced(inner: Inner, step: Step, state: Tree) -> Trace:
    """This very call, whose arrays may be abstract. Its arguments: gradients, state, weights."""
    arrays, rebuild = split_arrays(dict(step.keywords))

    def update(grads: Tree, state: Tree, params: Tree, arrays: Tree) -> Tree:
        leaves = []
        for leaf, grad, param in zip(step.leaves, grads, params, strict=True):
            leaves.append(dataclasses.replace(leaf, grad=grad, param=param))
        return inner.update(
            dataclasses.replace(step, leaves=leaves, keywords=rebuild(arrays)), state
        )

    return Trace.of(update, step.grads, state, [leaf.param for leaf in step.leaves], arrays)


def find(trace: Trace, step: Step, state: Tree) -> Joins:
    graph, grads = trace.outline, step.tree(step.grads)
    owners = ownership.owners(grads, state)
    old_state, new_state = jax.tree.leaves(graph.arguments[1]), jax.tree.leaves(graph.result[1])
    inputs = [
        *zip(old_state, owners, strict=True),
        *_numbered(graph.arguments[0]),
        *_numbered(graph.arguments[2]),
    ]
    inputs = [(value, owner) for value, owner in inputs if owner is not None]
    updates = _numbered(graph.result[0])

    sources, leaves = graph.labels(inputs), set()
    # State of another form than the parameters belongs to the one leaf that it is computed from.
    known = len(inputs)
    for j, (old, new) in enumerate(zip(old_state, new_state, strict=True)):
        if owners[j] is None and len(sources.get(new, ())) == 1:
            (owners[j],) = sources[new]
            inputs.append((old, owners[j]))
    if len(inputs) > known:
        sources = graph.labels(inputs)
    for value, owner in [*updates, *zip(new_state, owners, strict=True)]:
        leaves |= sources.get(value, frozenset()) - {owner}
    for op in _tree_sums(graph):
        leaves |= sources.get(op.outputs[0], frozenset())

    sums = gathered_over_steps(graph, old_state) | cleared_by_a_count(graph, old_state, new_state)
    steps = {owner for value, owner in inputs if value in sums}
    index = {path: i for i, path in enumerate(key_paths(grads))}
    for node, seen in ownership.params_seen(state, grads):
        if node.stage.skipping:
            leaves.update(index[path] for path in seen)
        if node.stage.window:
            steps.update(index[path] for path in seen)
    results = [*(value for value, _ in updates), *new_state]
    gradients = graph.labels(_numbered(graph.arguments[0]))
    used = frozenset().union(*(gradients.get(value, ()) for value in results))
    ignored = frozenset(i for _, i in updates) - used
    zeros = {op.outputs[0] for op in graph.ops if _is_zeros(op)}
    constant = {i for value, i in updates if value in zeros} - set(owners)
    return Joins(
        leaves=frozenset(leaves),
        steps=frozenset(steps),
        ignored=ignored,
        still=ignored & constant,
        owners=owners,
    )


def gathered_over_steps(graph: Graph, state: list[Var]) -> set[Var]:
    """The arrays of `state` that a test on a counter's remainder clears, as `apply_every` does."""
    remainders = [op.outputs for op in graph.ops if op.name == "rem"]
    periodic = graph.reached(remainders, _on_scalars)
    tests = [
        op.outputs for op in graph.ops if op.name in ("eq", "ne") and op.outputs[0] in periodic
    ]
    gates = graph.reached(tests, _on_scalars)
    gated = set()
    for op in graph.ops:
        if op.name in ("mul", "select_n") and not gates.isdisjoint(op.inputs):
            gated.update(op.inputs)
    return gated & set(state) - gates


def cleared_by_a_count(graph: Graph, old: list[Var], new: list[Var]) -> set[Var]:
    """The arrays of the `old` state that are set to zero whenever some count starts again."""
    made_by = {output: op for op in graph.ops for output in op.outputs}

    def is_zero(value: Var) -> bool:
        op = made_by.get(value)
        if op and op.name in ("broadcast_in_dim", "convert_element_type"):
            return is_zero(op.inputs[0])
        return np.array_equal(value.literal, 0)

    def restarts(value: Var) -> list[Var]:
        """The tests on which `value` is zero."""
        op = made_by.get(value)
        if op and op.name == "convert_element_type":
            return restarts(op.inputs[0])
        if not op or op.name != "select_n":
            return []
        tests = [op.inputs[0]] if any(map(is_zero, op.inputs[1:])) else []
        return tests + [test for option in op.inputs[1:] for test in restarts(option)]

    def spreads_a_scalar(op: Node) -> bool:
        return _on_scalars(op) and op.name != "select_n"

    gates: set[Var] = set()
    for before, after in zip(old, new, strict=False):
        if before.size == 1 and (tests := restarts(after)):
            from_count = graph.reached(before, spreads_a_scalar)
            if not from_count.isdisjoint(tests):
                gates |= from_count

    cleared = set()
    for before, after in zip(old, new, strict=False):
        if not gates.isdisjoint(restarts(after)):
            cleared.add(before)
    for op in graph.ops:
        if op.outputs and not gates.isdisjoint(restarts(op.outputs[0])):
            cleared.update(op.inputs)
    return cleared & set(old) - gates


def _is_zeros(op: Node) -> bool:
    return op.name == "broadcast_in_dim" and np.array_equal(op.inputs[0].literal, 0)


def _on_scalars(op: Node) -> bool:
    return all(value.size == 1 for value in op.inputs)


def _numbered(tree: Tree) -> list[tuple[Var, int]]:
    return [(value, i) for i, value in enumerate(flatten(tree)[0]) if value is not None]


def _tree_sums(graph: Graph) -> list[Node]:
    """A sum over a tree starts from zero, which gives it away even if the tree has one leaf."""
    sums = {op.outputs[0] for op in graph.ops if op.name == "reduce_sum"}

    def starts_one(op: Node) -> bool:
        if op.name != "add" or sums.isdisjoint(op.inputs):
            return False
        return any(np.array_equal(value.literal, 0) for value in op.inputs)

    return [*filter(starts_one, graph.ops)]


def _mixes_rows(op: Node, array: Var) -> bool:
    """Whether one result of `op` is computed from several rows of its input `array`."""
    size = op.outputs[0].size
    if op.name.startswith(_ALONG_AN_AXIS):
        return True
    if array.size % MARKED_ROWS == 0:
        lost = size % MARKED_ROWS != 0 or size % MARKED_ROWS**2 == 0 or op.name in _LOOPS
    else:
        lost = size < array.size or op.name.startswith("reduce_sum")
    return lost and op.name not in _FINITENESS_TESTS


def joined_rows(trace: Trace, owners: Sequence[int | None]) -> frozenset[int]:
    """The leaves whose update depends on a statistic of that leaf alone, or of weights alone."""
    graph = trace.graph
    grads, state, weights, _ = graph.arguments
    updates = _numbered(graph.result[0])
    home = dict(_numbered(grads) + _numbered(weights))  # The leaf with whose rows a value lines up.
    for var, owner in zip(jax.tree.leaves(state), owners, strict=True):
        if owner is not None:
            home[var] = owner
    statistics: dict[Var, frozenset[int]] = {}
    from_grads = graph.reached(graph.arguments[0])
    tree_sums = {op.outputs[0] for op in _tree_sums(graph)}
    for op in graph.ops:
        if not op.outputs:
            continue
        found = frozenset().union(*(statistics.get(value, ()) for value in op.inputs))
        arrays = [value for value in op.inputs if value in home]
        mixed = {home[array] for array in arrays if _mixes_rows(op, array)}
        lined_up = [home[array] for array in arrays if not _mixes_rows(op, array)]
        found |= mixed
        if lined_up:
            home.update(dict.fromkeys(op.outputs, lined_up[0]))
            found -= {_GLOBAL}
        elif op.outputs[0] in from_grads and (len(found) > 1 or op.outputs[0] in tree_sums):
            found = frozenset([_GLOBAL])
        statistics.update(dict.fromkeys(op.outputs, found))
    return frozenset(i for value, i in updates if i in statistics.get(value, ()))
