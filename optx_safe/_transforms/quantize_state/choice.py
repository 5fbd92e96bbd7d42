"""Which arrays of a state are narrowed."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import optax

from optx_safe._base.boxes import unboxed
from optx_safe._base.coded import is_codes
from optx_safe._base.dtypes import FLOAT32, dtype_of, is_trainable, shape_of, widened
from optx_safe._base.errors import WideStateWarning, message
from optx_safe._base.trees import Path, Tree, flatten, path_name
from optx_safe._contract.step import Step
from optx_safe._inspection import must_stay_wide, ownership
from optx_safe._inspection.traced_update import TracedUpdate
from optx_safe._numerics import codes
from optx_safe._stages import walk


class StatePath(tuple[Any, ...]):
    """A JAX key path that also answers `"nu" in path`, and prints as `0/nu/dense/kernel`."""

    def __contains__(self, item: object) -> bool:
        return any(item in (key, path_name((key,))) for key in self)

    def __str__(self) -> str:
        return path_name(self)


@dataclasses.dataclass(frozen=True, eq=False)
class Choice:
    tx: optax.GradientTransformationExtraArgs
    min_size: int
    keep: Callable[[StatePath], bool] | None
    version: int  # Of the checkpoint format.

    def narrowable(self, params: Tree, state: Tree) -> set[int]:
        """The indices, among the leaves of `state`, of those that can do with fewer bits."""
        if not (chosen := self.candidates(params, state)):
            return chosen
        wide = must_stay_wide.copied_by_init(self.tx, params)
        if trace := must_stay_wide.traced_with_guessed_keywords(
            self.tx, params, state, self.version
        ):
            wide = must_stay_wide.by_update(trace, chosen, wide, self.version)
        return chosen - wide

    def check(self, step: Step, stored: Tree) -> None:
        """Refuses codes where `init` could not see that none will do, and warns of wide state."""
        with_paths, treedef = jax.tree.flatten_with_path(stored, is_leaf=is_codes)
        decoded = [codes.abstract(leaf) for _, leaf in with_paths]
        coded = {i for i, (_, leaf) in enumerate(with_paths) if is_codes(leaf)}
        state = treedef.unflatten(decoded)
        params = _abstract_params(step, state)
        weights = step.tree(params)
        call = self, step.treedef, tuple(params), treedef, tuple(decoded)

        def rows(indices: set[int]) -> list[tuple[str, str]]:
            return [(path_name(with_paths[i][0]), str(decoded[i].dtype)) for i in sorted(indices)]

        if coded and not _is_judged_by_init(*call):
            trace = TracedUpdate(self.tx.update, weights, state, weights, step.keywords)
            copied = must_stay_wide.copied_by_init(self.tx, weights)
            if wrong := must_stay_wide.by_update(trace, coded, copied, self.version):
                headline = (
                    f"{step.who}: these arrays must stay wide, which `init` could not see without "
                    "the keywords of this call"
                )
                raise ValueError(
                    message(headline, rows(wrong), _keep_them(with_paths[min(wrong)][0]))
                )

        # Wide state gives right results, but takes the memory that was to be saved.
        wide = self.candidates(weights, state) - coded
        if wide and (wide := wide & _narrowable(*call)):
            headline = (
                f"{step.who}: `init` makes codes of these arrays, but this state has them wide"
            )
            remedy = "Narrow them with from_plain_state(state, tx.init(params)), or pass keep=."
            warnings.warn(message(headline, rows(wide), remedy), WideStateWarning, stacklevel=5)

    def candidates(self, params: Tree, state: Tree) -> set[int]:
        """The large real arrays that are like their parameter, and that nothing has claimed."""
        leaves, treedef = jax.tree.flatten(state)
        weights, chosen = flatten(params)[0], set()
        for i, owner in enumerate(ownership.owners(params, state)):
            shape = shape_of(leaves[i])
            if owner is None or shape != shape_of(weights[owner]):
                continue
            size = math.prod(shape)
            large = shape and isinstance(size, int) and size >= max(self.min_size, 1)
            if large and widened(dtype_of(leaves[i])) == FLOAT32:
                chosen.add(i)
        indices = treedef.unflatten(range(len(leaves)))
        for node in walk.nodes(indices):
            chosen -= set(jax.tree.leaves((node.sums, node.residuals)))
        if self.keep:
            # Without boxes, since NNX shows them to `init` and not to `update`.
            for path, i in jax.tree.leaves_with_path(unboxed(indices)):
                if i in chosen and self.keep(StatePath(path)):
                    chosen.remove(i)
        return chosen


def _abstract_params(step: Step, state: Tree) -> list[jax.ShapeDtypeStruct | None]:
    """As `init` saw them. Only the state shows a leaf that this call hides, as Equinox may."""
    shapes = [leaf.shape for leaf in step.leaves]
    if any(leaf.left_out and leaf.shape is None for leaf in step.leaves):
        for i, own in enumerate(ownership.owned_leaves(step.tree(step.grads), state)):
            if shapes[i] is None:
                shapes[i] = max(map(shape_of, own), key=math.prod, default=None)
    params = []
    for leaf, shape in zip(step.leaves, shapes, strict=True):
        is_known = is_trainable(leaf.dtype) and shape is not None
        params.append(jax.ShapeDtypeStruct(shape, leaf.dtype) if is_known else None)
    return params


@functools.lru_cache(maxsize=16)  # An eager loop asks on every step.
def _narrowable(
    choice: Choice, params_def: Any, params: Any, state_def: Any, state: Any
) -> frozenset[int]:
    return frozenset(choice.narrowable(params_def.unflatten(params), state_def.unflatten(state)))


@functools.lru_cache(maxsize=16)
def _is_judged_by_init(
    choice: Choice, params_def: Any, params: Any, state_def: Any, state: Any
) -> bool:
    arguments = params_def.unflatten(params), state_def.unflatten(state), choice.version
    return must_stay_wide.traced_with_guessed_keywords(choice.tx, *arguments) is not None


def _keep_them(path: Path) -> str:
    names = [key.name for key in path if isinstance(key, jax.tree_util.GetAttrKey)]
    example = f"{names[0]!r} in path" if names else "True"
    return (
        f"Select them with `keep`, as in keep=lambda path: {example}. "
        "To carry a run over, call from_plain_state(state, new_tx.init(params))."
    )
