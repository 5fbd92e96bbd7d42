"""Which arrays of a state are narrowed."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax

from optx_safe._base.boxes import unboxed
from optx_safe._base.coded import is_codes
from optx_safe._base.dtypes import FLOAT32, dtype_of, is_trainable, shape_of, widened
from optx_safe._base.errors import WideStateWarning, message
from optx_safe._base.trees import Tree, flatten, path_name
from optx_safe._contract.step import Step
from optx_safe._numerics import codes
from optx_safe._stages import ownership, walk
from optx_safe._transforms.quantize_state import must_stay_wide


class StatePath(tuple[Any, ...]):
    """A JAX key path that also answers `"nu" in path`, and prints as `0/nu/dense/kernel`."""

    def __contains__(self, item: object) -> bool:
        return any(item in (key, path_name((key,))) for key in self)

    def __str__(self) -> str:
        return path_name(self)


@dataclasses.dataclass(frozen=True, eq=False)
class Choice:
    tx: Any
    min_size: int
    keep: Callable[[StatePath], bool] | None
    as_format_2: bool

    def narrowable(self, params: Tree, state: Tree) -> set[int]:
        """The indices, among the leaves of `state`, of those that can do with fewer bits."""
        chosen = self.candidates(params, state)
        if chosen:
            chosen -= must_stay_wide.indices(self.tx, params, state, chosen, self.as_format_2)
        return chosen

    def warn_of_wide_state(self, step: Step, stored: Tree) -> None:
        """Such state works, but silently takes the memory that was to be saved."""
        params = []
        for leaf in step.leaves:
            known = is_trainable(leaf.dtype) and leaf.shape is not None
            params.append(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if known else None)
        leaves, treedef = jax.tree.flatten(stored, is_leaf=is_codes)
        wide = {i for i, leaf in enumerate(leaves) if not is_codes(leaf)}
        decoded = [*map(codes.abstract, leaves)]
        wide &= self.candidates(step.tree(params), treedef.unflatten(decoded))
        if wide:  # Only now is it worth a trace.
            wide &= _narrowable(self, step.treedef, tuple(params), treedef, tuple(decoded))
        if wide:
            paths = jax.tree.leaves_with_path(stored, is_leaf=is_codes)
            rows = [(path_name(paths[i][0]), str(decoded[i].dtype)) for i in sorted(wide)]
            headline = (
                f"{step.who}: `init` makes codes of these arrays, but this state has them wide"
            )
            remedy = "Narrow them with from_plain_state(state, tx.init(params)), or pass keep=."
            warnings.warn(message(headline, rows, remedy), WideStateWarning, stacklevel=5)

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


@functools.lru_cache(maxsize=16)  # An eager loop asks on every step.
def _narrowable(
    choice: Choice, params_def: Any, params: Any, state_def: Any, state: Any
) -> frozenset[int]:
    return frozenset(choice.narrowable(params_def.unflatten(params), state_def.unflatten(state)))
