"""Which parts of a state cannot do with fewer bits, by what they are computed from and for."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optx_safe._base.trees import Tree
from optx_safe._inspection import hidden_windows
from optx_safe._inspection.traced_update import Dataflow, TracedUpdate
from optx_safe._ir.outline import outline
from optx_safe._ir.program import Op, Var
from optx_safe._ir.tracing import trace

# Each checkpoint format added rules. Those of a released one must not change.
FORMATS = {"format_2": 2, "format_3": 3, None: 4}
_KEEP_THE_SCALE = ("add", "sub", "convert_element_type")
_COPIES = (
    "stop_gradient",
    "copy",
    "copy_p",
    "sharding_constraint",
    "reshard",
    "device_put",
    "name",
)
_NEVER_DECAY = (*_KEEP_THE_SCALE, "max")
_POWERS = ("square", "integer_pow", "pow", "sqrt", "rsqrt", "abs")
# What Python and JAX raise for a keyword, or a mapped axis, that only the real call has.
_SOMETHING_IS_MISSING = (
    AssertionError,
    AttributeError,
    LookupError,
    NameError,
    TypeError,
    ValueError,
)


def copied_by_init(tx: optax.GradientTransformation, params: Tree) -> set[int]:
    """Like the other results here, indices among the leaves of the state."""
    program, _ = trace(tx.init, params)
    return _positions(program.outputs, outline(program, "closed").reached(program.inputs))


def by_update(traced: TracedUpdate, among: set[int], copied: set[int], version: int) -> set[int]:
    wide = copied | _weight_copies(traced.dataflow("closed"))
    if version < 3:
        return wide & among
    flow = traced.dataflow("open")
    wide |= _weight_copies(flow)
    keeps_its_leaves = len(flow.old) == len(flow.new)  # Or `update` will refuse the optimizer.
    if keeps_its_leaves:
        wide |= _sums_that_rebuild_weights(flow, among - wide, copies=wide)
    wide |= _positions(flow.old, hidden_windows.cleared_by_a_remainder(flow.graph, flow.old))
    if keeps_its_leaves:
        wide |= _cancelling(flow, among - wide)
    if keeps_its_leaves and version >= 4:
        wide |= _positions(
            flow.old, hidden_windows.cleared_by_a_count(flow.graph, flow.old, flow.new)
        )
        wide |= _cancelling(flow, among - wide, after_other_state=True)
        wide |= _weight_averages(flow, among - wide)
        wide |= _never_read(flow, among - wide)
    return wide & among


def traced_with_guessed_keywords(
    tx: optax.GradientTransformationExtraArgs, params: Tree, state: Tree, version: int
) -> TracedUpdate | None:
    """`None` if no guess will do. The real call then has to be traced, before it may step."""
    for guess in _guesses(version):

        def update(grads: Tree, state: Tree, params: Tree, guess: Any = guess) -> Tree:
            return tx.update(grads, state, params, **guess(grads))

        try:
            return TracedUpdate(update, params, state, params, {})
        except _SOMETHING_IS_MISSING:
            continue
    return None


def _guesses(version: int) -> Iterator[Any]:
    """Optax's keywords: for line searches and adaptive step sizes, none, SAM's, and Sophia's."""

    def loss(tree: Tree) -> jax.Array:
        return sum((jnp.abs(leaf).sum() for leaf in jax.tree.leaves(tree)), jnp.float32(0))

    value_fn = loss if version == 2 else jax.tree_util.Partial(loss)  # This one can enter a `jit`.
    yield lambda grads: {"value": loss(grads), "grad": grads, "value_fn": value_fn}
    if version >= 4:
        yield lambda _: {}
        # The gradient at other weights is a gradient too, and no copy of those weights.
        yield lambda grads: {"grad_fn": lambda params, _: jax.tree.map(jnp.multiply, grads, params)}
        yield lambda grads: {
            "obj_fn": lambda params: loss(jax.tree.map(lambda g, p: g * p * p, grads, params))
        }


def _weight_copies(flow: Dataflow) -> set[int]:
    """An error in a copy of the weights is an error in the weights, however small their steps.

    A copy or an average sees a gradient only as a step that is added to the weights. A moment may
    see the weights too, as under coupled decay, but it also sees the gradient itself.
    """
    graph, weights, grads = flow.graph, flow.weights, flow.grads
    stepped = graph.reached(weights, lambda op: op.name in _KEEP_THE_SCALE)
    from_grads = graph.reached(grads, lambda op: stepped.isdisjoint(op.outputs))
    return _positions(flow.new, graph.reached(weights) - from_grads)


def _weight_averages(flow: Dataflow, among: set[int]) -> set[int]:
    """State that sees the weights, and sees a gradient only as a step, or is compared with them."""
    graph, grads, weights, updates, old, new = flow

    def keeps_the_scale(op: Op) -> bool:
        return op.name in (*_KEEP_THE_SCALE, *_COPIES)

    stepped, steps = graph.reached(weights, keeps_the_scale), set(updates.values())
    from_weights = graph.reached(weights, lambda op: not steps.issuperset(op.outputs))
    from_grads = graph.reached(
        grads, lambda op: stepped.isdisjoint(op.outputs) and steps.isdisjoint(op.inputs)
    )
    compared = set()
    for op in graph.ops:
        if op.name == "sub" and not stepped.isdisjoint(op.inputs):
            compared.update(op.inputs)

    averages = set()
    for i in among:
        if new[i] in from_weights and (new[i] not in from_grads or {old[i], new[i]} & compared):
            averages.add(i)
    return averages


def _never_read(flow: Dataflow, among: set[int]) -> set[int]:
    """State on which no update depends, now or later, is there for the user to read."""
    graph, old, new = flow.graph, flow.old, flow.new
    becomes = dict(zip(old, new, strict=False))
    read = graph.sources(flow.updates)
    while later := {becomes[value] for value in read & becomes.keys()} - read:
        read |= graph.sources(list(later))
    return {i for i in among if old[i] not in read}


def _sums_that_rebuild_weights(flow: Dataflow, among: set[int], copies: set[int]) -> set[int]:
    """State that never decays, in an optimizer that steps from a copy of the weights.

    MADGRAD and COCOB set each weight to its start plus a function of such sums.
    """
    graph, old, new = flow.graph, flow.old, flow.new
    by_weight = graph.reached([old[i] for i in copies], _by_weight)
    if by_weight.isdisjoint(flow.updates.values()):
        return set()
    kept = graph.labels(((old[i], i) for i in among), lambda op: op.name in _NEVER_DECAY)
    return {i for i in among if i in kept.get(new[i], ())}


def _cancelling(flow: Dataflow, among: set[int], after_other_state: bool = False) -> set[int]:
    """State whose difference from the gradient or other state is squared, or put under a root.

    That is a centred variance. Its two sides may be nearly equal, and then rounding errors are all
    that is left of it. With `after_other_state`, both sides may come from an earlier stage's state.
    """
    graph, old, new = flow.graph, flow.old, flow.new
    arrays = graph.labels((old[i], i) for i in among)
    estimates = graph.reached(flow.grads) | set(arrays)
    sides: dict[Var, frozenset[int]] = {}
    for op in graph.ops:
        if op.name == "sub" and op.outputs[0].size != 1 and estimates.issuperset(op.inputs):
            left, right = (arrays.get(value, frozenset()) for value in op.inputs)
            if after_other_state:
                left, right = left - right, right - left
            if left != right and len(left) <= 1 and len(right) <= 1:
                sides[op.outputs[0]] = left | right
    if not sides:
        return set()

    sources = [(value, value) for value in sides]
    alone = graph.labels(sources, lambda op: len({x for x in op.inputs if x in estimates}) == 1)
    reaching, wide = graph.labels(sources), set()
    for op in filter(_is_power, graph.ops):
        if graph.reached(op.outputs, _by_weight).isdisjoint(graph.outputs):
            continue
        for difference in alone.get(op.outputs[0], ()):
            # One that moves its own side, as in `m += rate * (g - m)`, corrects its own errors.
            if not any(difference in reaching.get(new[i], ()) for i in sides[difference]):
                wide |= sides[difference]
    return wide


def _is_power(op: Op) -> bool:
    return op.name in _POWERS or (op.name == "mul" and op.inputs[0] is op.inputs[1])


def _by_weight(op: Op) -> bool:
    return any(value.size != 1 for value in op.outputs)


def _positions(leaves: Sequence[Var], values: set[Var]) -> set[int]:
    return {i for i, value in enumerate(leaves) if value in values}
