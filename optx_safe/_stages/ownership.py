"""Which parameter each part of a state belongs to. A name never decides it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import optax

from optx_safe._base.dtypes import Dtype, dtype_of, from_record, is_numeric
from optx_safe._base.trees import Path, Tree, by_path, flatten, is_none, key_paths
from optx_safe._stages import walk
from optx_safe._stages.walk import Node


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Slot:
    """Stands for one parameter. It has no leaves, so `init` copies it into the state untouched."""

    index: int


def map_owned(
    function: Callable[..., Any],
    init: Callable[[Tree], Tree],
    params: Tree,
    state: Tree,
    *rest: Tree,
) -> Tree:
    """Replaces each per-parameter part of `state` by `function(leaf index, part, *rest)`.

    This is the probe of `optax.tree.map_params`, but with one placeholder for each leaf: functions
    that label or mask a tree then still find its containers, and each part shows its owner.
    """

    def visit(slot: Any, part: Any, *others: Any) -> Any:
        owned = isinstance(slot, _Slot) and not _is_masked(part)
        return function(slot.index, part, *others) if owned else part

    def is_slot(node: Any) -> bool:
        return isinstance(node, _Slot) or node is None

    leaves, treedef = flatten(params)
    try:
        probe = init(treedef.unflatten(map(_Slot, range(len(leaves)))))
        flatten_up_to = jax.tree.structure(probe, is_leaf=is_slot).flatten_up_to
        flatten_up_to(state)
    except Exception:  # This `init` computes with its leaves, or labels them one by one.
        probe = _slots_by_structure(state, params)
    return jax.tree.map(visit, probe, state, *rest, is_leaf=is_slot)


def _slots_by_structure(state: Tree, params: Tree) -> Tree:
    """`state` with slots in each subtree that has the very structure of `params`."""
    index = {path: i for i, path in enumerate(key_paths(params))}

    def with_slots(part: Any) -> Any:
        if _mirrored(part, index) is None:
            return part
        return jax.tree.map_with_path(lambda path, _: _Slot(index[path]), part, is_leaf=is_none)

    return jax.tree.map(with_slots, state, is_leaf=lambda part: _mirrored(part, index) is not None)


def _is_masked(part: Any) -> bool:
    return isinstance(part, optax.MaskedNode)


def _mirrored(part: Any, paths: dict[Path, Any]) -> list[Path] | None:
    """If `part` mirrors the parameters at `paths`, those of them that it does not mask."""
    own = dict(jax.tree.leaves_with_path(part, is_leaf=lambda x: x is None or _is_masked(x)))
    shown = [path for path, leaf in own.items() if not _is_masked(leaf)]
    if not all(path in paths for path in shown) or (() in own and not shown):
        return None
    whole = all(any(path[:end] in own for end in range(len(path) + 1)) for path in paths)
    return shown if whole else None


class SeenParams(tuple[Path, ...]):
    """The paths of the parameters that a node sees, or may see if it is not `certain`."""

    certain = True


def params_seen(state: Tree, params: Tree) -> list[tuple[Node, SeenParams]]:
    """Every node, outer before inner, with the parameters that reach it."""
    leaves = by_path(params)

    def visit(state: Tree, seen: SeenParams) -> list[tuple[Node, SeenParams]]:
        found, level = [], walk.outermost(state)
        shares = iter(_share_out([node for node in level if node.is_group], seen, leaves))
        for node in level:
            own = next(shares) if node.is_group else seen
            found += [(node, own), *visit(node.inner, own)]
        return found

    return visit(state, SeenParams(leaves))


def _share_out(
    groups: Sequence[Node], seen: SeenParams, leaves: dict[Path, Any]
) -> list[SeenParams]:
    """A group shows its leaves in any per-parameter state. The rest go by elimination."""
    shown = [_shown_by(group.inner, leaves) for group in groups]
    taken = {path for paths in shown if paths for path in paths}
    left = [path for path in seen if path not in taken]
    return [
        _eliminate(group, left, seen, leaves) if paths is None else SeenParams(paths)
        for group, paths in zip(groups, shown, strict=True)
    ]


def _shown_by(state: Tree, leaves: dict[Path, Any]) -> list[Path] | None:
    for node in walk.outermost(state):
        if node.is_group:
            return None  # Whatever follows shows only a part.
        for field in node.stage.per_param:
            if (paths := _mirrored(getattr(node.state, field), leaves)) is not None:
                return paths
        if (paths := _shown_by(node.inner, leaves)) is not None:
            return paths
    if any(node.is_group for node in walk.nodes(state)):
        return None
    parts = jax.tree.leaves(state, is_leaf=lambda part: _mirrored(part, leaves) is not None)
    return next((paths for part in parts if (paths := _mirrored(part, leaves)) is not None), None)


def _eliminate(
    group: Node, left: list[Path], whole: SeenParams, leaves: dict[Path, Any]
) -> SeenParams:
    recorded = [
        node.stage.dtypes for node in walk.outermost(group.inner) if node.stage.dtypes is not None
    ]
    dtypes: Sequence[Dtype] | None = from_record(recorded[0]) if recorded else None
    if dtypes is None:
        candidates = SeenParams(left)
    elif len(left) < len(dtypes):  # Masks in a chain may overlap.
        candidates = SeenParams(whole)
    else:
        alike = [
            p for p in left if dtype_of(leaves[p]) in dtypes or not is_numeric(dtype_of(leaves[p]))
        ]
        candidates = SeenParams(alike if len(alike) >= len(dtypes) else left)
    candidates.certain = dtypes is not None and len(candidates) == len(dtypes)
    return candidates
