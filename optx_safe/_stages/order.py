"""The one check of the order of stages."""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

from optx_safe._base.errors import OrderWarning
from optx_safe._base.trees import Tree
from optx_safe._stages import walk


class WrongOrder(NamedTuple):
    problem: str
    remedy: str
    always_wrong: bool


def wrong_orders(state: Tree) -> Iterator[WrongOrder]:
    """Each pair of stages, at any distance, of which one has declared a conflict with the other."""
    for node in walk.nodes(state):
        outer = node.stage
        for _, inner in walk.nodes(node.inner):
            found = [c for c in outer.conflicts if c.side == "inside" and c.matches(inner)]
            found += [c for c in inner.conflicts if c.side == "outside" and c.matches(outer)]
            for conflict in found:
                yield WrongOrder(
                    f"{outer.name}: {inner.name} is inside it, so {conflict.problem}",
                    conflict.remedy.format(outer=outer.name, inner=inner.name),
                    conflict.always_wrong,
                )


def check_order(state: Tree) -> None:
    """Refuses an order that is always wrong, and warns of one that can be right."""
    for problem, remedy, always_wrong in wrong_orders(state):
        if always_wrong:
            raise ValueError(f"{problem}.\n{remedy}")
        warnings.warn(f"{problem}.\n{remedy}", OrderWarning, stacklevel=5)
