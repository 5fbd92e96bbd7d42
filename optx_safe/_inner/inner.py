"""How every wrapper starts and runs the transformation inside it."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optx_safe._base.by_value import describe
from optx_safe._base.dtypes import dtype_of, from_record, is_array, is_half, shape_of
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
from optx_safe._contract.expected_grads import rounding_stages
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


_SCRATCH = object()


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

    def init(self, params: Tree, *, exact: bool = False) -> Tree:
        """The inner state. Frozen leaves are hidden from it. Unless `exact`, no type is weak."""
        params = trainable(params)
        state = self.tx.init(params)
        if not exact:
            state = jax.tree.map(_strong, state)
        if not devices.traced_on_mesh(params):
            return state
        weights = flatten(params)[0]

        def beside_its_weight(i: int, part: Tree) -> Tree:
            return jax.tree.map(lambda leaf: devices.sharded_like(leaf, weights[i]), part)

        return self.map_owned(beside_its_weight, params, state)

    def map_owned(self, function: Callable[..., Any], params: Tree, *states: Tree) -> Tree:
        """Replaces each per-parameter part of a state by `function(leaf index, *parts)`."""
        return ownership.map_owned(function, self.tx.init, params, *states)

    def owned_leaves(self, params: Tree, state: Tree) -> list[Leaves]:
        """For each parameter, the leaves of `state` that belong to it."""
        owned: list[Leaves] = [[] for _ in flatten(params)[0]]
        self.map_owned(lambda i, part: owned[i].extend(jax.tree.leaves(part)), params, state)
        return owned

    def update(self, step: Step, state: Tree, *, exact: bool = False) -> tuple[Leaves, Tree]:
        """One inner step. With `exact`, nothing is cast, so update dtypes must match too."""
        run = functools.partial(self._run, step, state, exact)
        if not any(leaf.left_out for leaf in step.leaves):
            return run(step.grads, step.keywords)
        with contextlib.suppress(Exception):
            return run(step.grads, step.keywords)
        # Many of Optax's stages fail on `None`. They get zeros, and ours among them are told.
        paths = zip(key_paths(step.tree(step.grads)), step.leaves, strict=True)
        left_out = keywords.LeftOut(frozenset(path for path, leaf in paths if leaf.left_out))
        told = {keywords.LEFT_OUT: left_out} if walk.outermost(state) else {}
        return run(self._with_zeros(step, state), {**step.keywords, **told})

    def check_state(self, state: Tree, new_state: Tree) -> None:
        checks.require_alike(self.stage, _RETURNED_STATE, new_state, state)

    def check_updates(self, updates: Tree, params: Tree) -> None:
        checks.require_alike(self.stage, _RETURNED_UPDATES, updates, params)

    def _run(
        self, step: Step, state: Tree, exact: bool, grads: Leaves, extra_args: keywords.Keywords
    ) -> tuple[Leaves, Tree]:
        try:
            updates, new_state = self.tx.update(step.tree(grads), state, step.params, **extra_args)
        except MismatchError:
            raise
        except Exception:
            self._blame_inputs(step, grads, state)
            raise
        if any(leaf.left_out for leaf in step.leaves):
            new_state = self._restore_left_out(step, state, new_state)
        try:
            leaves = self._checked_updates(step, updates, exact)
            self.check_state(state, new_state)
        except MismatchError:
            self._blame_inputs(step, grads, state)
            raise
        return leaves, new_state if exact else jax.tree.map(_strong, new_state)

    def _checked_updates(self, step: Step, updates: Tree, exact: bool) -> Leaves:
        checks.require_structure(self.stage, _RETURNED_UPDATES, updates, step.tree(step.grads))

        def expected(leaf: LeafStep, update: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype if exact else dtype_of(update))

        leaves = step.map(
            lambda leaf, update: idle_update(leaf.grad) if update is None else update,
            step.treedef.flatten_up_to(updates),
        )
        self.check_updates(step.tree(leaves), step.tree(step.map(expected, leaves)))
        return leaves

    def _blame_inputs(self, step: Step, grads: Leaves, state: Tree) -> None:
        """After a failure: raises if the state never fitted, so that the stage is not blamed."""
        like, wording = (
            (step.params, STATE) if step.has_params else (step.tree(grads), _STATE_FOR_GRADS)
        )
        try:
            expected = abstract_call(self.init, like)
        except Exception:
            return
        try:
            checks.require_alike(self.who, wording, state, expected)
        except MismatchError as error:
            raise error from None

    def _with_zeros(self, step: Step, state: Tree) -> Leaves:
        likes = [leaf.param for leaf in step.leaves]
        if not step.has_params:
            owned = self.owned_leaves(step.tree(step.grads), state)
            likes = [max(own, key=lambda x: len(shape_of(x)), default=None) for own in owned]
        return [
            jnp.zeros_like(like, leaf.grad_dtype)
            if leaf.left_out and like is not None
            else leaf.grad
            for leaf, like in zip(step.leaves, likes, strict=True)
        ]

    def _restore_left_out(self, step: Step, state: Tree, new_state: Tree) -> Tree:
        """Gives each leaf that has no gradient its old state back, but not its old sum.

        A sum may hold a closed window, and it is its own stage that knows when to clear it.
        """

        def without_sums(node: walk.Node) -> Any:
            if not (field := node.stage.sums):
                return node.state
            marked = map_leaves(lambda _: _SCRATCH, getattr(node.state, field))
            return node.state._replace(**{field: marked})

        def choose(i: int, new: Tree, old: Tree) -> Tree:
            return old if step.leaves[i].left_out and old is not _SCRATCH else new

        old_state = walk.map_nodes(without_sums, state)
        return self.map_owned(choose, step.tree(step.grads), new_state, old_state)


def _strong(leaf: Any) -> Any:
    weak = (
        is_array(leaf) and not isinstance(leaf, jax.ShapeDtypeStruct) and jax.typeof(leaf).weak_type
    )
    return jnp.asarray(leaf, dtype_of(leaf)) if weak else leaf


def refuse_rounding_inside(who: str, inner_state: Tree) -> None:
    """For wrappers whose float32 result would be rounded on its way into a stage that widens."""
    for _, stage in rounding_stages(inner_state):
        if any(map(is_half, from_record(stage.dtypes) + from_record(stage.grad_dtypes))):
            raise ValueError(
                f"{who}: {stage.name} is inside it, so gradients would be rounded to half "
                f"precision on the way there.\nSwap the two: {stage.name}({who}(tx, ...))."
            )
