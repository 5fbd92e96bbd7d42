"""An optimizer's `update`, traced once on the whole tree.

Each leaf gets the very operations that the ordinary step would run for it. So masks, schedules and
statistics of a leaf mean what they always do.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax

from optx_safe._base.boxes import is_flax, unboxed
from optx_safe._base.coded import is_codes
from optx_safe._base.dtypes import cast
from optx_safe._base.errors import StructureError, message
from optx_safe._base.trees import (
    Tree,
    TreeDef,
    abstract_call,
    is_none,
    key_paths,
    path_names,
    record_of,
)
from optx_safe._contract.check_state import check_state
from optx_safe._contract.step import Step, check_wrapped_step
from optx_safe._inner.inner import Inner
from optx_safe._inspection import joins, ownership
from optx_safe._inspection.expected_grads import grad_dtypes
from optx_safe._ir.building import is_zeros
from optx_safe._ir.program import Var
from optx_safe._ir.pruning import part
from optx_safe._ir.rewriting import flattened
from optx_safe._states import GuardState


class Skip(NamedTuple):
    """A wrapper that may skip a step, such as `apply_if_finite`."""

    leaves: Collection[int]
    total: Var  # Its count of skips, before the step.
    counts: Collection[Var]  # All of the state that is its own.


class Optimizer:
    """`weights` are the trained leaves, by their index in a tree of `treedef` with `None` leaves.

    Attributes:
        ends: The inputs and the outputs of its `program`. The last input is the loss.
        shown: The indices of the leaves of the state that it sees.
        differentiated: The weights whose gradients it reads.
        frozen: Those that it leaves as they are.
        headers: For each array of codes in its state.
    """

    def __init__(
        self, inner: Inner, treedef: TreeDef, weights: Mapping[int, Any], state: Tree
    ) -> None:
        params = treedef.unflatten(map(weights.get, range(treedef.num_leaves)))
        self._label, self._names = inner.label, path_names(params)
        params, state, self.shown = _as_the_optimizer_sees(inner, params, state)
        self.state_values = jax.tree.leaves(state)
        traced = inner.traced(_abstract_step(inner, params, state), state)
        self.program, self.ends = traced.program, traced.dataflow("closed")
        self.leaves = joins.of_leaves(traced)
        self.refuse(
            self.leaves.windowed,
            "it gathers gradients over several steps, and so needs the whole gradient between them",
            "Take the window out, and pass its micro-batches as one batch, with count=.",
        )

        read = set(part(self.program, self.program.outputs, effects=self.program.effects).inputs)
        self.differentiated = [i for i in weights if self.ends.grads[i] in read]
        unread = weights.keys() - self.differentiated - set(self.leaves.owners)
        self.frozen = set(filter(self._has_no_update, unread))
        coded = filter(is_codes, jax.tree.leaves(traced.state, is_leaf=is_codes))
        self.headers: dict[Var, Var] = dict(tuple(jax.tree.leaves(node)) for node in coded)
        self.skips = _skips(traced.state, traced.grads)

    def refuse(self, leaves: Collection[int], problem: str, remedy: str) -> None:
        if rows := [(self._names[i], "is concerned") for i in sorted(leaves)]:
            raise ValueError(message(f"{self._label}: {problem}", rows, remedy, limit=3))

    def _has_no_update(self, leaf: int) -> bool:
        own = flattened(part(self.program, [self.ends.updates[leaf]]))
        return is_zeros(own.outputs[0], own)


def _skips(state: Tree, grads: Tree) -> list[Skip]:
    index = {path: i for i, path in enumerate(key_paths(grads))}
    found = []
    for node, seen in ownership.params_seen(state, grads):
        if node.stage.skipping:
            counts = set(jax.tree.leaves(node.state)) - set(jax.tree.leaves(node.inner))
            (total,) = jax.tree.leaves(node.stage.metrics()["skipped"])
            found.append(Skip({index[path] for path in seen}, total, counts))
    return found


def _as_the_optimizer_sees(inner: Inner, params: Tree, state: Tree) -> tuple[Tree, Tree, list[int]]:
    """Also returns the indices of the leaves of the state that are left."""

    def is_boxed(node: Any) -> bool:
        return is_flax(node, "OptState")

    if any(map(is_boxed, jax.tree.leaves(state, is_leaf=is_boxed))):  # As `nnx.Optimizer` does.
        if is_flax(params, "Module"):
            raise StructureError(
                f"{inner.who}: the state of an nnx.Optimizer fits the model's parameters, and not "
                "the model.\nPass nnx.state(model, nnx.Param), and nnx.merge it in the loss. "
                "The state may be optimizer.opt_state, or nnx.as_pure of both."
            )
        params, state = unboxed(params), unboxed(state)
    leaves = jax.tree.leaves(state)
    shown = list(range(len(leaves)))
    hidden = [leaf is None for leaf in jax.tree.leaves(params, is_leaf=is_none)]
    if inner.is_ours or not any(hidden):
        return params, state, shown
    # Optax gives even an integer leaf state, and then cannot step it.
    owners = ownership.owners(params, state)
    shown = [j for j, owner in enumerate(owners) if owner is None or not hidden[owner]]
    treedef = jax.tree.structure(abstract_call(inner.tx.init, params))
    if treedef.num_leaves != len(shown):
        check_state(inner.tx, state, params)
    return params, treedef.unflatten(leaves[j] for j in shown), shown


def _abstract_step(inner: Inner, params: Tree, state: Tree) -> Step:
    leaves, treedef = jax.tree.flatten(params, is_leaf=is_none)
    dtypes = grad_dtypes(state, params)
    grads = jax.eval_shape(lambda leaves: [*map(cast, leaves, dtypes)], leaves)
    guarded = GuardState(state, record_of(params))
    value = jax.ShapeDtypeStruct((), "float32")
    return check_wrapped_step(
        inner.who, treedef.unflatten(grads), guarded, params, {"value": value}
    )
