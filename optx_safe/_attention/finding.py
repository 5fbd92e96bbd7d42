"""Finding attention by what a program computes, and not by how it is spelt.

A description travels beside each value. Anything that it does not cover ends it.

```text
scores = changes(product(queries, keys))      exps = exp(scores)      totals = sum(exps, keys)
probabilities = exps / totals                 attention = product(probabilities, values)
```

The division may also be a subtraction of logarithms, or come after the second product.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optx_safe._attention import idioms, scoring
from optx_safe._attention.constants import MOVES, UNCHANGED, Constants
from optx_safe._attention.layouts import Group, Layout, after_a_reshape, factors, new_group
from optx_safe._attention.look_alikes import LookAlike, LookAlikes
from optx_safe._attention.scoring import CAST, DTYPES, MASKED, Change, without_casts
from optx_safe._ir.axes import dot_general
from optx_safe._ir.building import literal
from optx_safe._ir.program import Op, Var
from optx_safe._ir.rewriting import Inliner

Kind = Literal[
    "scores",
    "exps",
    "totals",
    "inverse totals",
    "log totals",
    "log probabilities",
    "probabilities",
    "weighted sums",  # Of values, by exps.
]
_BEFORE_THE_VALUES: tuple[Kind, ...] = "scores", "exps", "probabilities"


class Laid(NamedTuple):
    var: Var
    layout: Layout


class Product(NamedTuple):
    op: Op
    operands: tuple[Laid, Laid]
    result: Laid


class Attention(NamedTuple):
    scoring: Product
    changes: tuple[Change, ...]
    keys: Group  # What the softmax is over.
    mixing: Product  # Its operands are the probabilities, and then the values.
    result: Laid
    zeroes_keyless_rows: bool
    gains: tuple[Laid, ...]  # Factors of whole rows of probabilities, such as a mask of heads.


class _Description(NamedTuple):
    kind: Kind
    scoring: Product
    layout: Layout
    changes: tuple[Change, ...] = ()
    keys: Group = ()
    mixing: Product | None = None
    zeroes_keyless_rows: bool = False
    gains: tuple[Laid, ...] = ()


def find(ops: Iterable[Op], constants: Constants) -> Iterator[tuple[Op, Attention | LookAlike]]:
    """Each, after the operation that ends it. Calls must have been opened."""
    finder = _Finder(constants)
    for op in ops:
        if len(op.outputs) == 1 and op.outputs[0].size and (found := finder.visit(op)):
            yield op, found


def is_jaxs_rule(op: Op, function: str) -> bool:
    """Whether it is this function of JAX's own, which has a custom derivative."""
    if op.name != "custom_jvp_call":
        return False
    source = op.params["call_jaxpr"].jaxpr.debug_info.func_src_info
    return source.startswith(f"{function} at ") and jax.__path__[0] in source


class _Finder:
    def __init__(self, constants: Constants) -> None:
        self._constants = constants
        self._described: dict[Var, _Description] = {}
        self._look_alikes = LookAlikes()

    def visit(self, op: Op) -> Attention | LookAlike | None:
        (result,) = op.outputs
        given = {i: self._described[x] for i, x in enumerate(op.inputs) if x in self._described}
        if op.name == "dot_general":
            return self._visit_a_product(op, given)
        for position, own in given.items() if result.dtype in DTYPES else ():
            if after := self._after(op, position, own):
                if after.kind == "probabilities" and after.mixing:
                    return self._attention(after, Laid(result, after.layout), op)
                self._described[result] = after
                return None
        ended = [own for own in given.values() if own.kind in _BEFORE_THE_VALUES]
        new = [LookAlike(x.scoring.op, op.name, _BEFORE_THE_VALUES.index(x.kind)) for x in ended]
        self._look_alikes.follow(op, new)
        return None

    def _visit_a_product(
        self, op: Op, given: dict[int, _Description]
    ) -> Attention | LookAlike | None:
        if op.outputs[0].dtype not in DTYPES or not all(var.size for var in op.inputs):
            return None
        are_floats = all(var.dtype in DTYPES for var in op.inputs)  # A gain need not be one.
        for position, own in given.items():
            if own.kind not in ("exps", "probabilities"):
                continue
            mixing = _product(op, position, own.layout)
            summed = _summed(mixing)
            new = own._replace(layout=mixing.result.layout, mixing=mixing)
            if own.kind == "exps" and are_floats:
                self._described[op.outputs[0]] = new._replace(kind="weighted sums", keys=summed)
                return None
            if own.kind == "probabilities" and not summed:
                if scaled := _with_a_gain(own, mixing.operands[1]):
                    self._described[op.outputs[0]] = scaled._replace(layout=new.layout)
                return None
            if are_floats and set(summed) == set(factors([own.keys])):
                return self._attention(new, mixing.result, op)
        if are_floats:
            product = _product(op, 0, tuple(map(new_group, op.inputs[0].shape)))
            self._described[op.outputs[0]] = _Description("scores", product, product.result.layout)
        return self._look_alikes.ended_by(op)

    def _after(self, op: Op, position: int, own: _Description) -> _Description | None:
        """The description of the result, given that of one input."""
        name, source, (result,) = op.name, op.inputs[position], op.outputs
        if name in UNCHANGED or (name == CAST and own.kind != "scores"):
            return own
        if own.kind == "scores" and is_jaxs_rule(op, "_logsumexp_impl"):
            return self._after_a_logsumexp(op, own)
        if name in MOVES:
            layout = _moved(op, own)
            return None if layout is None else own._replace(layout=layout)
        if name == "reduce_sum" and own.kind == "exps":
            axes = op.params["axes"]
            kept = tuple(group for axis, group in enumerate(own.layout) if axis not in axes)
            keys = factors(own.layout[axis] for axis in axes)
            return own._replace(kind="totals", layout=kept, keys=keys)
        if source.shape != result.shape:
            return None
        if own.kind == "scores":
            return self._after_scores(op, position, own)
        if name == "exp" and own.kind == "log probabilities":
            return own._replace(kind="probabilities")
        if own.kind in ("totals", "log totals"):
            return self._after_totals(op, position, own)
        if own.kind in ("exps", "weighted sums"):
            by = "totals" if name == "div" and position == 0 else "inverse totals"
            is_normalised = name == "mul" or by == "totals"
            if is_normalised and (keys := self._keys_of_totals(op.inputs[1 - position], by, own)):
                return own._replace(kind="probabilities", keys=keys)
        if own.kind == "probabilities" and name == "mul":
            gain = op.inputs[1 - position]
            layout = tuple(x if n > 1 else () for x, n in zip(own.layout, gain.shape, strict=False))
            return _with_a_gain(own, Laid(gain, layout)) or self._masked(op, position, own)
        return self._masked(op, position, own) if own.kind in ("exps", "probabilities") else None

    def _after_scores(self, op: Op, position: int, own: _Description) -> _Description | None:
        name, (result,) = op.name, op.outputs
        others = tuple(var for i, var in enumerate(op.inputs) if i != position)
        if name == "exp":
            return own._replace(kind="exps")
        if name == "sub" and position == 0:
            if keys := self._keys_of_totals(others[0], "log totals", own):
                return own._replace(kind="log probabilities", keys=keys)
        elif name == "sub":
            name, own = "add", _with(own, Change("neg", (), result.dtype))
        elif name == "select_n" and op.inputs[0].dtype == jnp.bool_:
            name = "where" if position == 2 else "unless"
        if name not in scoring.FUNCTIONS or (name == "div" and position == 1):
            return None
        change = Change(name, others, result.dtype, own.layout)
        if own.changes and (select := idioms.as_a_select(own.changes[-1], change, self._constants)):
            return own._replace(changes=(*own.changes[:-1], select))
        return _with(own, change)

    def _after_a_logsumexp(self, op: Op, own: _Description) -> _Description | None:
        """It is not opened for good, since a cross-entropy should keep that rule."""
        body = Inliner()
        (result,) = body.inline(op.bodies[0], op.inputs)
        for inner in body.ops:
            if len(inner.outputs) == 1:
                self.visit(inner)
        found = self._described.get(result)
        is_plain = found and without_casts(found.changes) == without_casts(own.changes)
        return found if is_plain else None

    def _after_totals(self, op: Op, position: int, own: _Description) -> _Description | None:
        if own.kind == "log totals":
            # `logsumexp` adds the maximum that it has subtracted.
            last = own.changes[-1] if own.changes else None
            if op.name != "add" or last is None or last.name != "sub":
                return None
            added = idioms.origin(op.inputs[1 - position], own.layout, self._constants)
            is_undone = added == idioms.origin(last.operands[0], last.layout, self._constants)
            return own._replace(changes=own.changes[:-1]) if is_undone else None
        if op.name == "abs":
            return own
        if op.name == "log":
            return own._replace(kind="log totals")
        is_inverted = op.name == "div" and self._constants.number(op.inputs[0]) == 1
        if is_inverted or (op.name == "integer_pow" and op.params["y"] == -1):
            return own._replace(kind="inverse totals")
        return None

    def _keys_of_totals(self, var: Var, kind: Kind, of: _Description) -> Group:
        """If `var` has the totals that belong to each element of a value. Otherwise nothing."""
        totals = self._described.get(var)
        if totals is None or totals.kind != kind or totals.scoring is not of.scoring:
            return ()
        keys, rows = factors([totals.keys]), factors(totals.layout)
        if without_casts(totals.changes) != without_casts(of.changes):
            return ()
        if of.mixing and set(factors([of.keys])) != set(keys):
            return ()
        if len(totals.layout) != len(of.layout):
            return ()
        for own, other in zip(totals.layout, of.layout, strict=True):
            is_spread = not own and set(rows).isdisjoint(factors([other]))
            if factors([own]) != factors([other]) and not is_spread:
                return ()
        return keys

    def _masked(self, op: Op, position: int, own: _Description) -> _Description | None:
        """For exps or probabilities of which some are set to zero."""
        dtype, others = op.outputs[0].dtype, [x for i, x in enumerate(op.inputs) if i != position]
        if op.name == "select_n" and others[0].dtype == jnp.bool_:
            if self._constants.number(others[1]) != 0:
                return None
            name = "where" if position == 2 else "unless"
        elif op.name == "mul" and self._constants.source(others[0]).dtype == jnp.bool_:
            name = "where"
        else:
            return None
        mask = Change(name, (others[0], literal(np.array(-np.inf, dtype))), dtype, own.layout)
        if idioms.repeats(mask, own.changes, -math.inf, self._constants):
            return own._replace(zeroes_keyless_rows=own.kind != "exps" and op.name != "mul")
        if own.kind == "exps":
            return _with(own, mask)
        if idioms.repeats(mask, own.changes, MASKED, self._constants):
            return _with(own, mask)._replace(zeroes_keyless_rows=True)
        return None

    def _attention(self, own: _Description, result: Laid, op: Op) -> Attention | LookAlike:
        assert own.mixing is not None
        keys = factors([own.keys])
        if sum(set(keys) <= set(factors(x.layout)) for x in own.scoring.operands) != 1:
            return LookAlike(own.scoring.op, op.name)
        changes = idioms.without_shifts(own.changes, keys, self._constants)
        first = Change(CAST, (), own.scoring.result.var.dtype)
        after = own.zeroes_keyless_rows, own.gains
        return Attention(own.scoring, (first, *changes), keys, own.mixing, result, *after)


def _with(own: _Description, change: Change) -> _Description:
    return own._replace(changes=(*own.changes, change))


def _with_a_gain(own: _Description, gain: Laid) -> _Description | None:
    rows = set(factors(own.layout)).difference(factors([own.keys]))
    return own._replace(gains=(*own.gains, gain)) if rows.issuperset(factors(gain.layout)) else None


def _moved(op: Op, own: _Description) -> Layout | None:
    (source,), (result,) = op.inputs, op.outputs
    if op.name == "transpose":
        return tuple(own.layout[axis] for axis in op.params["permutation"])
    if op.name == "broadcast_in_dim":
        if result.size != source.size and "totals" not in own.kind:
            return None
        groups = dict(zip(op.params["broadcast_dimensions"], own.layout, strict=True))
        return tuple(groups.get(axis, ()) for axis in range(len(result.shape)))
    is_spread = source.size != math.prod(factor.size for factor in factors(own.layout))
    if is_spread or (op.name == "reshape" and op.params["dimensions"] is not None):
        return None
    return after_a_reshape(own.layout, result.shape)


def _product(op: Op, position: int, layout: Layout) -> Product:
    """Given the layout of one operand, which becomes the first."""
    signature, other = dot_general(op), op.inputs[1 - position]
    groups = dict(zip(signature.inputs[position], layout, strict=True))
    labels = signature.inputs[1 - position]
    for label, size in zip(labels, other.shape, strict=True):
        groups.setdefault(label, new_group(size))
    operands = (
        Laid(op.inputs[position], layout),
        Laid(other, tuple(map(groups.__getitem__, labels))),
    )
    result = Laid(op.outputs[0], tuple(map(groups.__getitem__, signature.outputs[0])))
    return Product(op, operands, result)


def _summed(product: Product) -> Group:
    kept = factors(product.result.layout)
    return tuple(x for x in factors(product.operands[0].layout) if x not in kept)
