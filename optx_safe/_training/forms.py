"""The arguments of a call less their arrays, which decide when a step is traced again."""

import dataclasses
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import jax

from optx_safe._base.by_value import frozen_leaf
from optx_safe._base.trees import Tree, TreeDef, flatten

_DEEPEST = 6  # Objects within objects. It also ends a cycle.


@dataclasses.dataclass(frozen=True)
class Form:
    treedef: TreeDef
    key: tuple[Hashable, ...]
    settings: Mapping[int, Any] = dataclasses.field(compare=False)

    def filled(self, arrays: Sequence[Any]) -> Tree:
        if not self.settings:
            return self.treedef.unflatten(arrays)
        rest = iter(arrays)
        indices = range(self.treedef.num_leaves)
        leaves = [self.settings[i] if i in self.settings else next(rest) for i in indices]
        return self.treedef.unflatten(leaves)


def split(tree: Tree, arrays: Collection[int]) -> tuple[Form, list[Any]]:
    """`arrays` are indices of leaves, where `None` counts as one."""
    leaves, treedef = flatten(tree)
    chosen = set(arrays)
    settings = {i: leaf for i, leaf in enumerate(leaves) if i not in chosen}
    key = tuple((i, _snapshot(leaf, _DEEPEST)) for i, leaf in settings.items())
    return Form(treedef, key, settings), [leaves[i] for i in sorted(chosen)]


def _snapshot(value: Any, depth: int) -> Hashable:
    """It differs if the value has been edited, as the fields of a configuration may be."""
    parts = _parts(value) if depth else None
    if parts is not None:
        inside = tuple(_snapshot(part, depth - 1) for part in parts)
        is_only_itself = type(value).__eq__ is object.__eq__
        return type(value), value if is_only_itself else None, inside
    return type(value), frozen_leaf(value)


def _parts(value: Any) -> Sequence[Any] | None:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple | set):
        return list(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if hasattr(value, "__dict__") and not (callable(value) or isinstance(value, jax.Array)):
        return list(vars(value).items())
    return None
