"""Putting an attention that has been found into one order of axes."""

import functools
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from optx_safe._attention.constants import Constants
from optx_safe._attention.finding import Attention, Laid
from optx_safe._attention.layouts import Group, Layout, arranged, factors, size_of
from optx_safe._attention.scoring import Change
from optx_safe._ir.building import Builder, literal
from optx_safe._ir.program import Var


class Roles(NamedTuple):
    """The factors of each axis."""

    rows: Group
    heads: Group  # Of the keys and the values.
    groups: Group  # The heads of queries that share one of those.
    queries: Group
    keys: Group
    width: Group
    value_width: Group

    @property
    def lengths(self) -> tuple[int, int]:
        return size_of(self.queries), size_of(self.keys)

    @property
    def scores(self) -> Layout:
        return self[:5]

    @property
    def matrices(self) -> int:
        """Of scores."""
        return size_of(self.rows + self.heads + self.groups)


def query_key_value(attention: Attention) -> tuple[Laid, Laid, Laid]:
    first, second = attention.scoring.operands
    if factors([attention.keys])[0] in factors(first.layout):
        first, second = second, first
    return first, second, attention.mixing.operands[1]


def roles_of(attention: Attention) -> Roles:
    _, key, value = (factors(one.layout) for one in query_key_value(attention))
    keys, scores = factors([attention.keys]), factors(attention.scoring.result.layout)
    shared = [x for x in dict.fromkeys(key + value) if x in scores and x not in keys]
    # Any split into rows and heads is right. This one spares the usual layouts a transpose.
    has_heads = len(shared) > 1 or (shared and shared[0] in key[key.index(keys[0]) :])
    rows, heads = (shared[:-1], shared[-1:]) if has_heads else (shared, [])
    others = [x for x in scores if x not in (*shared, *keys)]
    queries = sorted(others, key=lambda factor: factor.size)[-1:]
    return Roles(
        rows=tuple(rows),
        heads=tuple(heads),
        groups=tuple(x for x in others if x not in queries),
        queries=tuple(queries),
        keys=keys,
        width=tuple(x for x in key if x not in scores),
        value_width=tuple(x for x in value if x not in scores),
    )


def is_split_across_devices(attention: Attention, roles: Roles) -> bool:
    """Whether an explicit mesh shards anything but a whole axis of rows, heads or groups."""
    whole = [group for group in (roles.rows, roles.heads, roles.groups) if len(group) == 1]
    operands = [Laid(var, one.layout) for one in attention.changes for var in one.operands]
    for var, layout in (*query_key_value(attention), attention.result, *attention.gains, *operands):
        for axis in filter(var.is_sharded, range(len(var.shape))):
            if factors([layout[axis]]) not in whole:
                return True
    return False


def with_five_axes(builder: Builder, constants: Constants, change: Change, roles: Roles) -> Change:
    """Each operand becomes a number, or gets the axes of `roles.scores` along which it varies."""

    def operand(var: Var) -> Var:
        if (number := constants.number(var)) is not None:
            return literal(np.array(number, var.dtype))
        axes = [axis for axis in range(len(var.shape)) if constants.varies(var, axis)]
        return builder.apply(functools.partial(_along, axes, change.layout, roles.scores), var)

    return change._replace(operands=tuple(map(operand, change.operands)), layout=roles.scores)


def _along(axes: list[int], layout: Layout, scores: Layout, array: jax.Array) -> jax.Array:
    sizes = [size if axis in axes else 1 for axis, size in enumerate(array.shape)]
    if sizes != list(array.shape):
        array = lax.slice(array, [0] * array.ndim, sizes)
    own = tuple(layout[axis] for axis in axes)
    target = tuple(() if set(factors(own)).isdisjoint(group) else group for group in scores)
    return arranged(array, own, target)
