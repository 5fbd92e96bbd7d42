"""How every wrapper starts and runs the transformation inside it."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optx_safe._base.by_value import describe
from optx_safe._base.dtypes import Dtype, dtype_of, from_record, is_array, is_half
from optx_safe._base.errors import MismatchError
from optx_safe._base.trees import Tree, abstract_call, find, flatten, key_paths, owners
from optx_safe._contract import checks
from optx_safe._contract.checks import Subject
from optx_safe._contract.step import Leaves, Step, trainable_leaves
from optx_safe._contract.subjects import STATE
from optx_safe._numerics.kernels import idle_update
from optx_safe._states import MixedPrecisionState

_FIX_THE_STAGE = "The inputs were sound; the fault is in this stage."
_WIDEN_THE_STAGE = (
    f"{_FIX_THE_STAGE} If it promotes half precision, wrap the optimizer in mixed_precision(tx); "
    "otherwise cast its result back."
)
_RETURNED_UPDATES = Subject(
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
        self.stage = f"{who}, around {describe(tx)}"
        self.tx = optax.with_extra_args_support(tx)

    def init(self, params: Tree) -> Tree:
        """The inner state. Frozen leaves are hidden from it, and it has no weak types."""
        return jax.tree.map(_strong, self.tx.init(trainable(params)))

    def update(
        self,
        step: Step,
        grads: Leaves,
        state: Tree,
        extra_args: dict[str, Any],
        *,
        exact: bool = False,
    ) -> tuple[Leaves, Tree]:
        """One inner step. With `exact`, nothing is cast, so update dtypes must match too."""
        params = None if step.params is None else step.tree(step.params)
        some_sit_out = any(map(step.sits_out, range(len(grads))))
        filled = _with_zeros(step, grads, state) if some_sit_out else grads
        try:
            updates, new_state = self.tx.update(step.tree(filled), state, params, **extra_args)
        except MismatchError:
            raise
        except Exception:
            self._blame_inputs(step, filled, state)
            raise
        if some_sit_out:
            new_state = _keep_frozen(step, state, new_state)
        try:
            leaves = self._check_updates(step, grads, updates, exact)
            self.check_state(state, new_state)
        except MismatchError:
            self._blame_inputs(step, filled, state)
            raise
        return leaves, new_state if exact else jax.tree.map(_strong, new_state)

    def check_state(self, state: Tree, new_state: Tree) -> None:
        checks.require_alike(self.stage, _RETURNED_STATE, new_state, state)

    def check_updates(self, updates: Tree, params: Tree) -> None:
        checks.require_alike(self.stage, _RETURNED_UPDATES, updates, params)

    def _check_updates(self, step: Step, grads: Leaves, updates: Tree, exact: bool) -> Leaves:
        checks.require_structure(self.stage, _RETURNED_UPDATES, updates, step.tree(grads))
        leaves = [
            None if grad is None else idle_update(grad) if update is None else update
            for grad, update in zip(grads, step.treedef.flatten_up_to(updates), strict=True)
        ]
        expected = [
            None
            if leaf is None
            else jax.ShapeDtypeStruct(shape, dtype if exact else dtype_of(leaf))
            for leaf, shape, dtype in zip(leaves, step.shapes, step.dtypes, strict=True)
        ]
        self.check_updates(step.tree(leaves), step.tree(expected))
        return leaves

    def _blame_inputs(self, step: Step, grads: Leaves, state: Tree) -> None:
        """After a failure: raises if the state never fitted, so that the stage is not blamed."""
        like, subject = (grads, _STATE_FOR_GRADS) if step.params is None else (step.params, STATE)
        try:
            expected = abstract_call(self.init, step.tree(like))
        except Exception:
            return
        try:
            checks.require_alike(self.who, subject, state, expected)
        except MismatchError as error:
            raise error from None


def trainable(params: Tree) -> Tree:
    leaves, treedef = flatten(params)
    return treedef.unflatten(trainable_leaves(leaves, [*map(dtype_of, leaves)]))


def _strong(leaf: Any) -> Any:
    weak = is_array(leaf) and jax.typeof(leaf).weak_type
    return jnp.asarray(leaf, dtype_of(leaf)) if weak else leaf


def _with_zeros(step: Step, grads: Leaves, state: Tree) -> Leaves:
    """Few of Optax's transformations take `None`, so a leaf that sits out gets zeros."""
    likes = step.params
    if likes is None:
        owned = zip(owners(state, step.tree(grads)), flatten(state)[0], strict=True)
        by_owner = dict(owned)
        likes = [by_owner.get(i) for i in range(len(grads))]
    return [
        jnp.zeros_like(like, step.grad_dtypes[i]) if step.sits_out(i) and like is not None else grad
        for i, (grad, like) in enumerate(zip(grads, likes, strict=True))
    ]


def _keep_frozen(step: Step, state: Tree, new_state: Tree) -> Tree:
    """Gives back its old state to each leaf that sits this step out."""
    old_leaves, treedef = flatten(state)
    new = dict(zip(key_paths(new_state), flatten(new_state)[0], strict=True))
    columns = zip(key_paths(state), old_leaves, owners(state, step.tree(step.grads)), strict=True)
    return treedef.unflatten(
        old if owner is not None and step.sits_out(owner) else new.get(path)
        for path, old, owner in columns
    )


def refuse_rounding_inside(who: str, inner_state: Tree) -> None:
    """For wrappers whose float32 result would be rounded on its way into `mixed_precision`."""
    for found in find(inner_state, MixedPrecisionState):
        dtypes: Sequence[Dtype] = from_record(found.dtypes) + from_record(found.grad_dtypes)
        if any(map(is_half, dtypes)):
            raise ValueError(
                f"{who}: mixed_precision is inside it, so gradients would be rounded to half "
                f"precision on the way there.\nSwap the two: mixed_precision({who}(tx, ...))."
            )
