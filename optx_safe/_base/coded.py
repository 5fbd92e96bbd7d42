"""The node that stands for a narrowed array in a state. This is a checkpoint format."""

from typing import Any, NamedTuple

import jax

from optx_safe._base.boxes import boxed_like, children, is_box
from optx_safe._base.by_value import public_path
from optx_safe._base.trees import Tree


@public_path
class Codes(NamedTuple):
    """An array of state that `quantize_state` has narrowed."""

    codes: dict[str, Any]
    """One array of the original shape, in its parameter's box if that has one. Its key, such as
    `"float32_in_8_bits"`, puts the setting into the structure, where no checkpoint library can
    cast it away."""
    header: Any
    """One for each row."""


def is_codes(node: object) -> bool:
    return isinstance(node, Codes)


def boxes_outside(state: Tree) -> Tree:
    """Moves each box from around the codes to around their node, where an array would stand."""

    def moved(node: Any) -> Any:
        if not is_codes(node):
            return node
        ((key, box),) = node.codes.items()
        code, header = (children(x)[0][0] if is_box(x) else x for x in (box, node.header))
        return boxed_like(box, Codes({key: code}, header))

    return jax.tree.map(moved, state, is_leaf=is_codes)


def boxes_inside(state: Tree) -> Tree:
    """The inverse. Trainers shard all that a box holds like the weight, which no header can be."""

    def moved(node: Any) -> Any:
        if not (is_box(node) and is_codes(stored := children(node)[0][0])):
            return node
        ((key, code),) = stored.codes.items()
        return Codes({key: boxed_like(node, code)}, stored.header)

    return jax.tree.map(moved, state, is_leaf=is_box)
