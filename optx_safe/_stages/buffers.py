"""The sums in a state that gather gradients over several calls, whoever keeps them."""

from typing import Any, NamedTuple

import jax
import optax

from optx_safe._base.dtypes import shape_of
from optx_safe._base.trees import Tree
from optx_safe._stages import walk

# Optax's sums that wrap nothing: their state's class, and its fields for the sums and their count.
_IN_A_CHAIN: dict[type, tuple[str, str]] = {optax.ApplyEvery: ("grad_acc", "count")}
if aggregating := getattr(getattr(optax, "experimental", None), "aggregating", None):
    _IN_A_CHAIN[aggregating.AccumulateAvgUpdatesState] = "avg_grad", "micro_step"


class Buffer(NamedTuple):
    sums: Tree
    filled: Any  # While it is 0, the sums are scratch space.
    fed: Tree  # The part of the state that may depend on these sums.
    has_marks: bool = False  # See `marks.py`. Otherwise a sum of zero has had no gradient.
    per_replica: bool = False  # Whether the sums have a leading axis.


def buffers(state: Tree) -> list[Buffer]:
    found = []
    for node in walk.nodes(state):
        if window := node.stage.window:
            per_replica = bool(shape_of(window.weight))
            found.append(
                Buffer(node.sums, window.filled, node.state, window.obeys_keywords, per_replica)
            )
    for part in jax.tree.leaves(state, is_leaf=lambda part: type(part) in _IN_A_CHAIN):
        if fields := _IN_A_CHAIN.get(type(part)):
            found.append(Buffer(getattr(part, fields[0]), getattr(part, fields[1]), state))
    return found
