"""How every wrapper starts and runs the transformation inside it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optx_safe._base.boxes import unboxed
from optx_safe._base.by_value import Transformation, describe
from optx_safe._base.dtypes import dtype_of, is_array
from optx_safe._base.errors import MismatchError
from optx_safe._base.trees import (
    Leaves,
    Tree,
    abstract_call,
    flatten,
    key_paths,
    map_leaves,
    trainable,
)
from optx_safe._contract import checks, keywords
from optx_safe._contract.checks import ErrorWording
from optx_safe._contract.step import LeafStep, Step
from optx_safe._contract.wordings import STATE
from optx_safe._numerics import devices
from optx_safe._numerics.kernels import idle_update
from optx_safe._stages import ownership, walk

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


_SUM = object()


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
        stands_in = not self.is_ours and any(leaf.left_out for leaf in step.leaves)
        shown, shown_state = _with_zeros(step, state) if stands_in else (step, state)
        try:
            updates, new_state = self.tx.update(
                shown.tree(shown.grads), shown_state, shown.params, **shown.keywords
            )
        except MismatchError:
            raise
        except Exception:
            self._blame_inputs(shown, state)
            raise
        try:
            leaves = self._checked_updates(step, updates, uncast)
            self.check_state(state, new_state)
        except MismatchError:
            self._blame_inputs(shown, state)
            raise
        if stands_in:
            new_state = _map_left_out(lambda new, old: old, step, new_state, state)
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

    def _blame_inputs(self, step: Step, state: Tree) -> None:
        """After a failure: raises if the state never fitted, so that the stage is not blamed."""
        like, wording = step.params, STATE
        if not step.has_params:
            like, wording = step.tree(step.grads), _STATE_FOR_GRADS
        try:
            expected = abstract_call(self.init, like)
        except Exception:  # There is nothing to add, and the caller raises the first error.
            return
        try:
            checks.require_alike(self.who, wording, state, expected)
        except MismatchError as error:
            raise error from None


def _with_zeros(step: Step, state: Tree) -> tuple[Step, Tree]:
    """Many of Optax's stages fail on a `None` gradient, so a foreign stage never gets one.

    It sees zeros as that leaf's gradient, state and weight, which therefore enter no norm. Our
    stages inside it are told which leaves these are.
    """
    grads = step.tree(step.grads)
    owned = ownership.owned_leaves(grads, state)
    # A function among the keywords, as for a line search, may evaluate the weights.
    keeps_weights = any(map(callable, step.keywords.values()))

    def stand_in(leaf: LeafStep, own: Leaves) -> LeafStep:
        like = max(own, key=jnp.size, default=None) if leaf.param is None else leaf.param
        if not leaf.left_out or like is None:
            return leaf
        param = leaf.param if keeps_weights else optax.tree.zeros_like(leaf.param)
        return dataclasses.replace(leaf, grad=jnp.zeros_like(like, leaf.grad_dtype), param=param)

    shown = step.with_leaves(map(stand_in, step.leaves, owned))
    if any(stage.dtypes is not None for _, stage in walk.nodes(state)):
        pairs = zip(key_paths(grads), step.leaves, strict=True)
        left_out = keywords.LeftOut(frozenset(path for path, leaf in pairs if leaf.left_out))
        shown = shown.with_keywords(**{keywords.LEFT_OUT: left_out})
    return shown, _map_left_out(lambda part, _: optax.tree.zeros_like(part), step, state, state)


def _map_left_out(
    function: Callable[[Tree, Tree], Tree], step: Step, state: Tree, old: Tree
) -> Tree:
    """Maps the state of each leaf that has no gradient, but for its sum in a window.

    A sum may hold a closed window, and it is its own stage that knows when to clear it.
    """

    def with_marked_sums(node: walk.Node) -> Any:
        if not node.stage.window:
            return node.state
        marked = map_leaves(lambda _: _SUM, node.sums)
        return node.state._replace(**{node.stage.window.sums: marked})

    def visit(i: int, part: Tree, was: Tree) -> Tree:
        changes = step.leaves[i].left_out and unboxed(was) is not _SUM
        return function(part, was) if changes else part

    marked = walk.map_nodes(with_marked_sums, old)
    return ownership.map_owned(visit, step.tree(step.grads), state, marked)


def _strong(leaf: Any) -> Any:
    weak = (
        is_array(leaf) and not isinstance(leaf, jax.ShapeDtypeStruct) and jax.typeof(leaf).weak_type
    )
    return jnp.asarray(leaf, dtype_of(leaf)) if weak else leaf
