"""How every wrapper starts and runs the transformation inside it."""

import dataclasses
from typing import Any

import jax
import optax

from optx_safe._base.by_value import describe, recipe_of
from optx_safe._base.dtypes import dtype_of, strong
from optx_safe._base.errors import MismatchError
from optx_safe._base.trees import Leaves, Tree, abstract_call, flatten, trainable
from optx_safe._contract import checks
from optx_safe._contract.checks import STATE, ErrorWording
from optx_safe._contract.step import LeafStep, Step
from optx_safe._inner.sitting_out import SittingOut
from optx_safe._inspection import ownership
from optx_safe._inspection.traced_update import TracedUpdate
from optx_safe._numerics import devices
from optx_safe._numerics.kernels import idle_update

_FIX_THE_STAGE = "The inputs were sound; the fault is in this stage."
_WIDEN_THE_STAGE = (
    f"{_FIX_THE_STAGE} If it promotes half precision, wrap the optimizer in mixed_precision(tx); "
    "otherwise cast its result back."
)
_RETURNED_UPDATES = ErrorWording(
    "the tree of updates it returned",
    "updates it returned",
    "the parameters",
    "parameter is",
    _FIX_THE_STAGE,
    dtype_remedy=lambda _: _WIDEN_THE_STAGE,
)
_RETURNED_STATE = _RETURNED_UPDATES._replace(
    argument="the state it returned",
    items="state leaves it returned",
    reference="the state it was given",
    label="was",
)
_STATE_FOR_GRADS = STATE._replace(
    reference="what `init` builds for these gradients",
    label="the gradients need",
    remedy="`grads` does not match the parameters that this state was made for. "
    "Pass `params` to `update` to have the gradients compared with them.",
    dtype_remedy=lambda _: STATE.remedy,
)


class Inner:
    """Anyone's transformation, held to the contract."""

    def __init__(self, who: str, tx: Any) -> None:
        if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
            hint = " Call it first, as in optax.adam(1e-3)." if callable(tx) else ""
            raise TypeError(f"{who}: expected an Optax transformation, got {tx!r:.80}.{hint}")
        if isinstance(tx, optax.MultiSteps):
            tx = optax.GradientTransformationExtraArgs(tx.init, tx.update)  # pyright: ignore[reportArgumentType]
        self.who = who
        self.label = f"{who}, around {describe(tx)}"
        self.is_ours = recipe_of(tx) is not None
        self.tx = optax.with_extra_args_support(tx)

    def init(self, params: Tree, *, uncast: bool = False) -> Tree:
        """The inner state. Frozen leaves are hidden from it. Unless `uncast`, no type is weak."""
        params = trainable(params)
        state = self.tx.init(params)
        if not uncast:
            state = jax.tree.map(strong, state)
        if not devices.traced_on_mesh(params):
            return state
        weights = flatten(params)[0]

        def beside_its_weight(i: int, part: Tree) -> Tree:
            return jax.tree.map(lambda leaf: devices.sharded_like(leaf, weights[i]), part)

        return ownership.map_owned(beside_its_weight, params, state)

    def update(self, step: Step, state: Tree, *, uncast: bool = False) -> tuple[Leaves, Tree]:
        """One inner step. With `uncast`, nothing is cast, so update dtypes must match too."""
        if not SittingOut.is_needed(step, self.is_ours):
            return self._run(step, state, uncast)
        sitting_out = SittingOut(step, state, self.is_ours)
        return sitting_out.put_back(*self._run(*sitting_out.shown(), uncast))

    def traced(self, step: Step, state: Tree) -> TracedUpdate:
        """That step, for `_inspection` to read."""

        def update(grads: Tree, state: Tree, params: Tree, **keywords: Any) -> tuple[Tree, Tree]:
            columns = zip(
                step.leaves, *map(step.treedef.flatten_up_to, (grads, params)), strict=True
            )
            leaves = [
                dataclasses.replace(leaf, grad=grad, param=param) for leaf, grad, param in columns
            ]
            updates, new = self.update(step.with_leaves(leaves).with_keywords(**keywords), state)
            return step.tree(updates), new

        params = step.tree([leaf.param for leaf in step.leaves])
        return TracedUpdate(update, step.tree(step.grads), state, params, step.keywords)

    def _run(self, step: Step, state: Tree, uncast: bool) -> tuple[Leaves, Tree]:
        arguments = step.tree(step.grads), state, step.params
        if self.is_ours:  # It checks what goes in, and keeps the contract in what comes out.
            updates, new_state = self.tx.update(*arguments, **step.keywords)
            return step.map(
                lambda _, update: update, step.treedef.flatten_up_to(updates)
            ), new_state
        try:
            updates, new_state = self.tx.update(*arguments, **step.keywords)
        except MismatchError:
            raise
        except Exception as error:
            self._blame_inputs(error, step, state)
            raise
        try:
            leaves = self._checked_updates(step, updates, uncast)
            self.check_state(state, new_state)
        except MismatchError as error:
            self._blame_inputs(error, step, state)
            raise
        return leaves, new_state if uncast else jax.tree.map(strong, new_state)

    def check_state(self, state: Tree, new_state: Tree) -> None:
        checks.require_alike(self.label, _RETURNED_STATE, new_state, state)

    def check_updates(self, updates: Tree, params: Tree) -> None:
        checks.require_alike(self.label, _RETURNED_UPDATES, updates, params)

    def _checked_updates(self, step: Step, updates: Tree, uncast: bool) -> Leaves:
        checks.require_structure(self.label, _RETURNED_UPDATES, updates, step.tree(step.grads))

        def expected(leaf: LeafStep, update: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype if uncast else dtype_of(update))

        leaves = step.map(
            lambda leaf, update: idle_update(leaf.grad) if update is None else update,
            step.treedef.flatten_up_to(updates),
        )
        self.check_updates(step.tree(leaves), step.tree(step.map(expected, leaves)))
        return leaves

    def _blame_inputs(self, failure: Exception, step: Step, state: Tree) -> None:
        """After a failure: raises if the state never fitted, so that the stage is not blamed."""
        like, wording = step.params, STATE
        if not step.has_params:
            like, wording = step.tree(step.grads), _STATE_FOR_GRADS
        try:
            expected = abstract_call(self.init, like)
        except Exception:  # There is nothing to add.
            raise failure from failure.__cause__
        try:
            checks.require_alike(self.who, wording, state, expected)
        except MismatchError as error:
            raise error from None
