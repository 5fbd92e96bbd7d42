"""The one check of the order of stages."""

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

from optx_safe._base.boxes import children
from optx_safe._base.trees import Tree
from optx_safe._stages import walk

_MOVE_A_STATE = " To carry a run over, call from_plain_state(state, new_tx.init(params))."


class WrongOrder(NamedTuple):
    problem: str
    remedy: str
    refused_by_init: bool


STAGE_BEFORE_SCALING = WrongOrder(
    "loss_scaling: a stage before it in a chain would act on gradients that are still scaled",
    "Put the whole chain inside it: loss_scaling(optax.chain(...)).",
    refused_by_init=False,
)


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
                    conflict.refused_by_init,
                )
    if _scales_after_a_stage(state):
        yield STAGE_BEFORE_SCALING


def check_new_order(state: Tree) -> None:
    """For `init`, which has to build any state that someone may have saved."""
    for problem, remedy, refused_by_init in wrong_orders(state):
        if refused_by_init:
            raise ValueError(f"{problem}.\n{remedy}")


def check_order(state: Tree, prefix: str = "") -> None:
    for problem, remedy, _ in wrong_orders(state):
        raise ValueError(f"{prefix}{problem}.\n{remedy}{_MOVE_A_STATE}")


def _scales_after_a_stage(state: Tree) -> bool:
    if not walk.loss_scales(state):
        return False
    parts = children(state)[0]
    if _is_chain(state):
        for i, part in enumerate(parts):
            if walk.loss_scales(part) and any(map(_may_change_gradients, parts[:i])):
                return True
    return any(map(_scales_after_a_stage, parts))


def _is_chain(state: Any) -> bool:
    return type(state) in (tuple, collections.OrderedDict)


def _may_change_gradients(state: Any) -> bool:
    """A state does not show what its stage does, so only those that just measure are let off."""
    if _is_chain(state):
        return any(map(_may_change_gradients, children(state)[0]))
    node = walk.node_of(state)
    return isinstance(state, tuple) and not (node and node.stage.name in ("snapshot", "monitor"))
