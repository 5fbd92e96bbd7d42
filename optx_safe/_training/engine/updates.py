"""An optimizer's update, traced once on the whole tree and then taken apart by leaf.

Each leaf gets the very operations that the ordinary step would run for it. So masks, schedules and
statistics of a leaf mean what they always do.
"""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax

from optx_safe._base.boxes import is_flax, unboxed
from optx_safe._base.coded import is_codes
from optx_safe._base.dtypes import cast
from optx_safe._base.errors import StructureError, message
from optx_safe._base.trees import Tree, TreeDef, abstract_call, path_names, record_of
from optx_safe._contract.check_state import check_state
from optx_safe._contract.step import check_wrapped_step
from optx_safe._inner.inner import Inner
from optx_safe._inspection import joins, ownership
from optx_safe._inspection.expected_grads import grad_dtypes
from optx_safe._inspection.traced_update import Dataflow, TracedUpdate
from optx_safe._ir import flow
from optx_safe._ir.fingerprint import Fingerprints
from optx_safe._ir.inlining import inlined
from optx_safe._ir.part import SMALL, Part, Request
from optx_safe._ir.program import Program, Var
from optx_safe._ir.slicing import WHOLE, is_sharded
from optx_safe._states import GuardState

_ORDINARY = "use the ordinary step, with microbatched_grad."
_JOINS_STEPS = (
    "it gathers gradients over several steps, and no whole gradient ever exists here",
    f"For micro-batches pass count=. Otherwise {_ORDINARY}",
)
_JOINS_LEAVES = (
    "it joins leaves, and here each is stepped before the next one's gradient is known",
    "For clip_by_global_norm or a skip, pass max_norm= instead; info has the norm. "
    f"Otherwise {_ORDINARY}",
)


@dataclasses.dataclass(eq=False)
class LeafUpdate:
    weight: Var
    grad: Var
    update: Var
    changes: Mapping[Var, Var]  # From each old array of its state that changes to the new one.
    headers: Mapping[Var, Var]  # For the codes among them.
    effects: Sequence[int]
    program: Program
    is_common: Callable[[Var], bool]
    parts: dict[int, Part] = dataclasses.field(default_factory=dict)

    @property
    def written(self) -> list[Var]:
        return [self.weight, *self.changes]

    def part(self, axis: int = WHOLE) -> Part:
        """The update, and then the new state."""
        if axis not in self.parts:
            wanted = [Request(var, axis) for var in (self.update, *self.changes.values())]
            self.parts[axis] = Part(
                self.program, wanted, self.is_common, effects=self.effects, keeps_rules=False
            )
        return self.parts[axis]

    def treats_rows_alone(self, axis: int) -> bool:
        """Whether rows along `axis` can be stepped a few at a time, with the same result."""
        for var in self.written:
            if var.shape[axis : axis + 1] != self.weight.shape[axis : axis + 1] or is_sharded(
                var, axis
            ):
                return False
        own, part = {self.grad, *self.written}, self.part(axis)
        mixes = any(need.axis != axis for need in part.needs if need.var in own)
        return not (mixes or part.wastes or self.effects)

    def reads(self) -> list[Var]:
        """What it needs besides its gradient and what it writes."""
        own = {self.grad, *self.written}
        return list(dict.fromkeys(var for var, _ in self.part().needs if var not in own))

    def fingerprint(self, fingerprints: Fingerprints) -> Hashable:
        """It is equal for leaves that do the same with what they read and write."""
        variables = [self.grad, *self.written, *self.reads()]
        types = tuple((var.aval, var in self.headers) for var in variables)
        return types, self.part().fingerprint(fingerprints, variables)


class Updates:
    """`weights` are the trained leaves, by their index in a tree of `treedef` with `None` leaves.

    Attributes:
        weights: A variable for each of them.
        state: A variable for each leaf of the state that the optimizer sees, by its index.
        values: The arrays for all those variables.
        leaves: For each weight that is not frozen.
        differentiated: The weights whose gradients the optimizer looks at.
        screened: Those whose gradients it tests for NaN itself.
        shared: From each old array of state that changes, and that no leaf owns, to the new one.
        common: Those new arrays, and what several leaves may read, such as a schedule's rate.
    """

    def __init__(
        self, inner: Inner, treedef: TreeDef, weights: Mapping[int, Any], state: Tree
    ) -> None:
        params = treedef.unflatten(map(weights.get, range(treedef.num_leaves)))
        self._label, self._names = inner.label, path_names(params)
        params, state, shown = _as_the_optimizer_sees(inner, params, state)
        traced = inner.traced(_abstract_step(inner, params, state), state)
        found = joins.between_leaves(traced)
        self._refuse(found.steps, *_JOINS_STEPS)
        self._refuse(found.leaves, *_JOINS_LEAVES)

        if traced.program.has_effects:  # So that a print goes with the leaf that it reads.
            traced.program = inlined(traced.program, lambda op: op.name == "jit" and op.has_effects)
        ends = traced.dataflow("closed")
        self.weights = ends.weights
        self.state = dict(zip(shown, ends.old, strict=True))
        self.values = {ends.weights[i]: weight for i, weight in weights.items()}
        self.values |= dict(zip(ends.old, jax.tree.leaves(state), strict=True))
        self.values |= {var: var.value for var in traced.program.constants}
        self.differentiated = {var for i, var in ends.weights.items() if i not in found.ignored}
        self.screened = {ends.weights[i] for i in found.screened}
        self.leaves: dict[Var, LeafUpdate] = {}
        self.shared, self.common = self._take_apart(traced, ends, found)

    def _take_apart(
        self, traced: TracedUpdate, ends: Dataflow, found: joins.Joins
    ) -> tuple[dict[Var, Var], Part]:
        """Fills `leaves`, and returns what is left."""
        owner_of = {var: i for i in ends.weights for var in (ends.grads[i], ends.weights[i])}
        changes: dict[int | None, dict[Var, Var]] = {i: {} for i in (None, *ends.weights)}
        for old, new, owner in zip(ends.old, ends.new, found.owners, strict=True):
            if new is not old:
                changes[owner][old] = new
                if owner is not None:
                    owner_of[old] = owner

        def refuse_others(part: Part, own: int | None) -> None:
            """What cannot be opened, such as a `shard_map`, may take several leaves."""
            self._refuse({owner_of.get(var, own) for var, _ in part.needs} - {own}, *_JOINS_LEAVES)

        program, headers = traced.program, _headers(traced.state)
        common, effects = _common(program, owner_of), _effects(program, owner_of)
        read: set[Var] = set()
        for i in sorted(ends.weights.keys() - found.still):
            leaf = self.leaves[ends.weights[i]] = LeafUpdate(
                weight=ends.weights[i],
                grad=ends.grads[i],
                update=ends.updates[i],
                changes=changes[i],
                headers=headers,
                effects=effects.get(i, ()),
                program=program,
                is_common=common.__contains__,
            )
            refuse_others(leaf.part(), i)
            read.update(leaf.reads())
        wanted = map(Request, [*changes[None].values(), *sorted(read & common)])
        rest = Part(program, wanted, effects=effects.get(None, ()), keeps_rules=False)
        refuse_others(rest, None)
        return changes[None], rest

    def _refuse(self, leaves: Any, problem: str, remedy: str) -> None:
        if rows := [(self._names[i], "is concerned") for i in sorted(leaves)]:
            raise ValueError(message(f"{self._label}: {problem}", rows, remedy, limit=3))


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
    hidden = [leaf is None for leaf in jax.tree.leaves(params, is_leaf=lambda x: x is None)]
    if inner.is_ours or not any(hidden):
        return params, state, shown
    # Optax gives even an integer leaf state, and then cannot step it.
    owners = ownership.owners(params, state)
    shown = [j for j, owner in enumerate(owners) if owner is None or not hidden[owner]]
    treedef = jax.tree.structure(abstract_call(inner.tx.init, params))
    if treedef.num_leaves != len(shown):
        check_state(inner.tx, state, params)
    return params, treedef.unflatten(leaves[j] for j in shown), shown


def _abstract_step(inner: Inner, params: Tree, state: Tree) -> Any:
    leaves, treedef = jax.tree.flatten(params, is_leaf=lambda x: x is None)
    dtypes = grad_dtypes(state, params)
    grads = jax.eval_shape(lambda leaves: [*map(cast, leaves, dtypes)], leaves)
    guarded = GuardState(state, record_of(params))
    return check_wrapped_step(inner.who, treedef.unflatten(grads), guarded, params, {})


def _common(program: Program, owner_of: Mapping[Var, int]) -> set[Var]:
    """The small values that come from shared state alone."""
    from_leaves, from_shared = set(owner_of), set(program.inputs) - owner_of.keys()
    for op in program.ops:
        if not from_leaves.isdisjoint(op.inputs):
            from_leaves.update(op.outputs)
        elif not from_shared.isdisjoint(op.inputs):
            from_shared.update(op.outputs)
    return {var for var in from_shared if var.size <= SMALL and var in program.makers}


def _effects(program: Program, owner_of: Mapping[Var, int]) -> dict[int | None, list[int]]:
    found: dict[int | None, list[int]] = {}
    if program.has_effects:
        labels = flow.labels(program.ops, {var: frozenset([i]) for var, i in owner_of.items()})
        for position, op in enumerate(program.ops):
            if op.has_effects:
                owner = min(flow.gathered(labels, op.inputs), default=None)
                found.setdefault(owner, []).append(position)
    return found


def _headers(state: Tree) -> dict[Var, Var]:
    coded = filter(is_codes, jax.tree.leaves(state, is_leaf=is_codes))
    return {jax.tree.leaves(node)[0]: jax.tree.leaves(node)[1] for node in coded}
