"""How every wrapper starts and runs the transformation inside it."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optx_safe._base.by_value import Transformation, describe
from optx_safe._base.dtypes import dtype_of, is_array
from optx_safe._base.errors import MismatchError
from optx_safe._base.trees import (
    Leaves,
    Tree,
    abstract_call,
    flatten,
    trainable,
)
from optx_safe._contract import checks
from optx_safe._contract.checks import ErrorWording
from optx_safe._contract.step import LeafStep, Step
from optx_safe._contract.wordings import STATE
from optx_safe._inner.sitting_out import SittingOut
from optx_safe._inspection import ownership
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
        self.is_ours = isinstance(tx, Transformation)
        self.tx = optax.with_extra_args_support(tx)

    def init(self, params: Tree, *, uncast: bool = False) -> Tree:
        """The inner state. Frozen leaves are hidden from it. Unless `uncast`, no type is weak."""
        params = trainable(params)
        state = self.tx.init(params)
        if not uncast:
            state = jax.tree.map(_strong, state)
        if not devices.traced_on_mesh(params):
            return state
        weights = flatten(params)[0]

        def beside_its_weight(i: int, part: Tree) -> Tree:
            return jax.tree.map(lambda leaf: devices.sharded_like(leaf, weights[i]), part)

        return ownership.map_owned(beside_its_weight, params, state)

    def update(self, step: Step, state: Tree, *, uncast: bool = False) -> tuple[Leaves, Tree]:
        """One inner step. With `uncast`, nothing is cast, so update dtypes must match too."""
        out = (
            SittingOut(step, state, self.is_ours)
            if SittingOut.is_needed(step, self.is_ours)
            else None
        )
        shown, shown_state = out.shown() if out else (step, state)
        try:
            updates, new_state = self.tx.update(
                shown.tree(shown.grads), shown_state, shown.params, **shown.keywords
            )
        except MismatchError:
            raise
        except Exception as error:
            self._blame_inputs(error, shown, state)
            raise
        try:
            leaves = self._checked_updates(step, updates, uncast)
            self.check_state(state, new_state)
        except MismatchError as error:
            self._blame_inputs(error, shown, state)
            raise
        if out:
            leaves, new_state = out.put_back(leaves, new_state)
        return leaves, new_state if uncast else jax.tree.map(_strong, new_state)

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


def _strong(leaf: Any) -> Any:
    weak = (
        is_array(leaf) and not isinstance(leaf, jax.ShapeDtypeStruct) and jax.typeof(leaf).weak_type
    )
    return jnp.asarray(leaf, dtype_of(leaf)) if weak else leaf
