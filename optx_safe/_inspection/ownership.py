"""Which parameter each part of a state belongs to. A name never decides it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import optax

from optx_safe._base.boxes import children, holds_one, is_box, unboxed
from optx_safe._base.coded import is_codes
from optx_safe._base.dtypes import Dtype, dtype_of, from_record, is_numeric, is_trainable, shape_of
from optx_safe._base.trees import Leaves, Path, Tree, by_path, flatten, is_none
from optx_safe._stages import walk
from optx_safe._stages.walk import Node


@dataclasses.dataclass(frozen=True)
class _Slot:
    """Stands where a state has something for one parameter, or masks some (`None`)."""

    index: int | None


_NO_MIRROR = object()


def map_owned(function: Callable[..., Any], params: Tree, state: Tree, *rest: Tree) -> Tree:
    """Replaces each per-parameter part of `state` by `function(leaf index, part, *rest)`.

    A part belongs to a parameter if it stands in its place, in a tree with the containers of
    `params`. A box is handed over with its content.
    """

    def visit(slot: Any, part: Any, *others: Any) -> Any:
        owned = isinstance(slot, _Slot) and slot.index is not None
        return function(slot.index, part, *others) if owned else part

    return jax.tree.map(visit, _with_slots(state, params), state, *rest, is_leaf=is_none)


def owned_leaves(params: Tree, state: Tree, *instead: Tree) -> list[Leaves]:
    """For each parameter, its leaves in `state`, or those in the same places `instead`."""
    owned: list[Leaves] = [[] for _ in flatten(params)[0]]
    map_owned(
        lambda i, *parts: owned[i].extend(jax.tree.leaves(parts[-1])), params, state, *instead
    )
    return owned


def owners(params: Tree, state: Tree) -> list[int | None]:
    """For each leaf of `state`, the index of its parameter, if it has one."""
    leaves, treedef = jax.tree.flatten(state)
    found: list[int | None] = [None] * len(leaves)
    for owner, indices in enumerate(
        owned_leaves(params, state, treedef.unflatten(range(len(leaves))))
    ):
        for i in indices:
            found[i] = owner
    return found


def _with_slots(state: Tree, params: Tree, enter_groups: bool = True) -> Tree:
    weights, treedef = flatten(params)
    slots = treedef.unflatten(map(_Slot, range(len(weights))))
    slots = jax.tree.map(lambda x: unboxed(x) if holds_one(x) else x, slots, is_leaf=holds_one)

    def fits(part: Any) -> bool:
        # A bare parameter has no containers to go by. It owns no counter, key or stray scalar.
        if not isinstance(slots, _Slot) or is_codes(part) or _is_masked(part):
            return _is_one_array(part)
        if is_box(part):
            return fits(children(part)[0][0])
        return is_trainable(dtype_of(part)) and bool(shape_of(part) or not shape_of(weights[0]))

    def search(part: Any) -> Any:
        if node := walk.node_of(part):
            return in_stage(node) if enter_groups or not node.is_group else part
        if (found := _mirror(part, slots, fits)) is not _NO_MIRROR:
            return found
        if _is_one_array(part):
            return part
        inside, container = children(part)
        searched = container.unflatten(map(search, inside))
        if isinstance(slots, _Slot) or _slots_in(searched) or walk.outermost(part):
            return searched
        # Some optimizers keep a small tree for each parameter, as SM3 does.
        found = _mirror(part, slots, _is_no_counter) if jax.tree.leaves(part) else _NO_MIRROR
        return searched if found is _NO_MIRROR else found

    def in_stage(node: Node) -> Any:
        fields = {node.stage.inner: search(node.inner)} if node.stage.inner else {}
        for name in node.stage.per_param:
            found = _mirror(getattr(node.state, name), slots, _is_one_array)
            if found is not _NO_MIRROR:
                fields[name] = found
        return node.state._replace(**fields)

    return search(state) if weights else state


def _mirror(part: Any, slots: Tree, fits: Callable[[Any], bool]) -> Any:
    """`part` with slots in the parameters' places, if it has their containers."""
    if _is_masked(part):
        return _Slot(None)
    if isinstance(slots, _Slot):
        return slots if fits(part) else _NO_MIRROR
    (inside, container), (wanted, their_container) = children(part), children(slots)
    if container != their_container:
        return _NO_MIRROR
    mirrored = []
    for child, child_slots in zip(inside, wanted, strict=True):
        mirrored.append(_mirror(child, child_slots, fits))
        if mirrored[-1] is _NO_MIRROR:
            return _NO_MIRROR
    return container.unflatten(mirrored)


def _slots_in(tree: Tree) -> list[_Slot]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, _Slot)]


def _is_masked(part: Any) -> bool:
    return isinstance(unboxed(part) if is_box(part) else part, optax.MaskedNode)


def _is_one_array(part: Any) -> bool:
    return part is None or is_codes(part) or is_box(part) or jax.tree_util.all_leaves([part])


def _is_no_counter(part: Any) -> bool:
    leaves = jax.tree.leaves(part)
    return not leaves or any(shape_of(leaf) or is_trainable(dtype_of(leaf)) for leaf in leaves)


class SeenParams(tuple[Path, ...]):
    """The paths of the parameters that a node sees, or may see if it is not `certain`."""

    certain = True


def params_seen(state: Tree, params: Tree) -> list[tuple[Node, SeenParams]]:
    """Every node, outer before inner, with the parameters that reach it."""

    def visit(state: Tree, seen: SeenParams) -> list[tuple[Node, SeenParams]]:
        found, level = [], walk.outermost(state)
        shares = iter(_share_out([node for node in level if node.is_group], seen, params))
        for node in level:
            own = next(shares) if node.is_group else seen
            found += [(node, own), *visit(node.inner, own)]
        return found

    return visit(state, SeenParams(by_path(params)))


def _share_out(groups: Sequence[Node], seen: SeenParams, params: Tree) -> list[SeenParams]:
    """A group shows its leaves in any per-parameter state. The rest go by elimination."""
    if not groups:
        return []
    leaves = by_path(params)
    shown = [_shown_by(group.inner, params, list(leaves)) for group in groups]
    taken = {path for paths in shown if paths for path in paths}
    left = [path for path in seen if path not in taken]
    return [
        _eliminate(group, left, seen, leaves) if paths is None else SeenParams(paths)
        for group, paths in zip(groups, shown, strict=True)
    ]


def _shown_by(state: Tree, params: Tree, paths: list[Path]) -> list[Path] | None:
    # A group inside this one would show only a part.
    indices = {slot.index for slot in _slots_in(_with_slots(state, params, enter_groups=False))}
    return [paths[i] for i in sorted(i for i in indices if i is not None)] if indices else None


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
