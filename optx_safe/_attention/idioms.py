"""Changes to scores that mean something simpler than they say."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from optx_safe._attention.constants import MOVES, UNCHANGED, Constants
from optx_safe._attention.layouts import Group, Layout, factors
from optx_safe._attention.scoring import CAST, Change, without_casts
from optx_safe._ir.axes import elementwise
from optx_safe._ir.building import literal
from optx_safe._ir.program import Op, Var
from optx_safe._ir.rules import rule_of

_ROUND_A_MAXIMUM = (*MOVES, *UNCHANGED, CAST, "max", "select_n", "stop_gradient")


class Origin(NamedTuple):
    """What an operand comes from, and the factors of the scores along which that lies."""

    var: Var
    groups: Sequence[Group]


def origin(var: Var, layout: Layout, constants: Constants, by_arithmetic: bool = False) -> Origin:
    """It is a copy of that, or `by_arithmetic` any function of its elements."""
    groups = [factors([group]) for group in layout]
    while op := constants.makers.get(var):
        sources = [source for source in op.inputs if constants.number(source) is None]
        if len(sources) != 1:
            break
        if op.name == "broadcast_in_dim":
            groups = [groups[axis] for axis in op.params["broadcast_dimensions"]]
        elif op.name == "transpose":
            groups = [groups[axis] for axis in np.argsort(op.params["permutation"])]
        elif not (_only_copies(op) or (by_arithmetic and rule_of(op).signature is elementwise)):
            break
        (var,) = sources
    return Origin(var, [group for group, size in zip(groups, var.shape, strict=False) if size > 1])


def _only_copies(op: Op) -> bool:
    return op.name in UNCHANGED or (op.name == CAST and op.inputs[0].dtype.kind == "b")


def as_a_select(factor: Change, term: Change, constants: Constants) -> Change | None:
    """For `scores * flags - 1e10 * (1 - flags)`."""
    if factor.name != "mul" or not term.adds:
        return None
    (flags,), (addend,) = factor.operands, term.operands
    source = origin(flags, factor.layout, constants, by_arithmetic=True)
    if source != origin(addend, term.layout, constants, by_arithmetic=True):
        return None
    terms = {}
    for value in constants.values(source.var) or ():
        assuming = Constants(constants.makers, {source.var: value})
        terms.setdefault(assuming.number(flags), set()).add(assuming.number(addend))
    if terms.keys() != {0, 1} or terms[1] != {0} or len(terms[0]) > 1 or None in terms[0]:
        return None
    fill = terms[0].pop() * (-1 if term.name == "sub" else 1)
    return factor._replace(name="where", operands=(flags, literal(np.array(fill, term.dtype))))


def repeats(mask: Change, changes: Sequence[Change], fill: float, constants: Constants) -> bool:
    """Whether the scores have had this mask last, with at most this `fill`.

    Unless that is infinite, they must have had no other.
    """
    changes = [one for one in without_casts(changes) if not _is_a_shift(one, constants)]
    if not changes or (last := changes[-1]).name != mask.name:
        return False
    if sum(one.selects or one.adds for one in changes) > 1 and fill > -math.inf:
        return False
    own, other = (origin(one.operands[0], one.layout, constants) for one in (last, mask))
    return own == other and (constants.number(last.operands[1]) or 0) <= fill


def without_shifts(changes: Sequence[Change], keys: Group, constants: Constants) -> list[Change]:
    """A maximum that is taken from all keys of a row alike changes no softmax."""
    kept: list[Change] = []
    for change in reversed(changes):
        is_even = _is_a_shift(change, constants) and not _varies(change, keys, constants)
        if not (is_even and _keep_differences(kept, constants)):
            kept.insert(0, change)
    return kept


def _is_a_shift(change: Change, constants: Constants) -> bool:
    waiting, seen = [*change.operands] if change.name == "sub" else [], set()
    while waiting:
        op = constants.makers.get(waiting.pop())
        if op and op.name == "reduce_max":
            return True
        if op and op not in seen and op.name in _ROUND_A_MAXIMUM:
            seen.add(op)
            waiting += op.inputs
    return False


def _varies(change: Change, keys: Group, constants: Constants) -> bool:
    (var,) = change.operands
    groups = enumerate(change.layout if var.shape else ())
    axes = [axis for axis, group in groups if not set(keys).isdisjoint(factors([group]))]
    return any(constants.varies(var, axis) for axis in axes)


def _keep_differences(changes: Iterable[Change], constants: Constants) -> bool:
    """Whether scores that differ by a constant before them still do after them."""
    for change in without_casts(changes):
        numbers = [*map(constants.number, change.operands)]
        is_linear = change.adds or (change.scales and None not in numbers)
        if not (is_linear or (change.selects and numbers[1] == -math.inf)):
            return False
    return True
