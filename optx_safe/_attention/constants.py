"""What is known of a scale, a mask or a bias while tracing. It builds nothing of their size.

A mask is followed along its diagonals. Each value on the way to it is taken as
`slope * query + diagonals[key - query]`. The positions of queries and of keys have that form, and
the slope cancels when they are compared. NaN stands for what is not known, as from the batch.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optx_safe._base.dtypes import Dtype, is_numeric, is_traced
from optx_safe._ir.program import Op, Var, closed
from optx_safe._ir.rules import rule_of
from optx_safe._ir.slicing import Axis, Slicing

_DEEPEST = 64  # Operations. What lies further back counts as unknown.
_MOST_VALUES = 4
_COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_LINEAR = {"add": np.add, "sub": np.subtract, "neg": np.negative}
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **_COMPARISONS,
    **_LINEAR,
    **{"mul": np.multiply, "div": np.divide, "rem": np.fmod, "pow": np.power},
    **{"max": np.maximum, "min": np.minimum, "abs": np.abs, "sign": np.sign},
    **{"sqrt": np.sqrt, "rsqrt": lambda x: x**-0.5, "log": np.log, "exp": np.exp, "tanh": np.tanh},
    "select_n": lambda index, no, yes: np.where(index, yes, no),
}
_LOGIC = {"and": np.minimum, "or": np.maximum, "not": lambda x: 1 - x}
UNCHANGED = "copy", "copy_p", "name", "pvary", "sharding_constraint", "stage"
MOVES = "broadcast_in_dim", "reshape", "squeeze", "transpose"
# Each element of the result is one of the operand's, apart from its dtype.
COPIES = (
    *UNCHANGED,
    *MOVES,
    "convert_element_type",
    "mesh_cast",
    "reshard",
    "slice",
    "stop_gradient",
)


class _Index(NamedTuple):
    """Where the queries or the keys are in an array."""

    axis: int
    start: int
    length: int


class _Line(NamedTuple):
    slope: float
    diagonals: Any  # An array, or one number for all.


_UNKNOWN = _Line(0, np.float64("nan"))
_Indices = tuple[_Index | None, _Index | None]


class Constants:
    """It reads `makers` when it is asked, so those may grow. It takes the `assumed` as known."""

    def __init__(
        self, makers: Mapping[Var, Op], assumed: Mapping[Var, float] | None = None
    ) -> None:
        self.makers, self._assumed = makers, assumed or {}
        self.varies = functools.cache(self._varies)
        self.values = functools.cache(self._values)

    def number(self, var: Var) -> float | None:
        """Of an array whose elements are all the same."""
        values = self.values(var)
        return next(iter(values)) if values and len(values) == 1 else None

    def source(self, var: Var) -> Var:
        """The array of which it is a copy, in another shape or dtype."""
        while (op := self.makers.get(var)) and op.name in COPIES and op.name != "slice":
            var = op.inputs[0]
        return var

    def diagonals(self, var: Var, queries: int, keys: int) -> np.ndarray:
        """Along its last two axes, from the last query's first key to the first one's last."""
        indices = [
            _Index(axis, 0, length) if var.shape[axis] > 1 else None
            for axis, length in enumerate((queries, keys), len(var.shape) - 2)
        ]
        line = _Lines(self.makers, queries, keys).of(var, (indices[0], indices[1]))
        return np.broadcast_to((_UNKNOWN if line.slope else line).diagonals, queries + keys - 1)

    def _varies(self, var: Var, axis: int, depth: int = 0) -> bool:
        """Whether its elements may differ along that axis."""
        op = self.makers.get(var)
        if var.shape[axis] == 1 or op is None or depth > _DEEPEST or not rule_of(op).fuses:
            return var.shape[axis] > 1
        if op.name == "iota":
            return op.params["dimension"] == axis
        places = _places_in_the_inputs(op, axis)
        return places is None or any(
            place is not None and self.varies(source, place, depth + 1)
            for source, place in zip(op.inputs, places, strict=True)
        )

    def _values(self, var: Var, depth: int = 0) -> frozenset[float] | None:
        """All that its elements may be, if those are few."""
        if var in self._assumed:
            return frozenset([self._assumed[var]])
        found, op = None, self.makers.get(var)
        if (array := _array(var)) is not None:
            ends = array.min(), array.max()
            if sum(np.count_nonzero(array == end) for end in set(ends)) == array.size:
                found = np.array(ends, np.float64)
        elif op and depth < _DEEPEST and (function := _function(op)):
            each = (self.values(source, depth + 1) for source in op.inputs)
            options = [own or () for own in itertools.takewhile(bool, each)]
            if len(options) == len(op.inputs):
                columns = np.array([*itertools.product(*options)]).T
                found = _computed(function, columns, var.dtype)
        if found is None or np.isnan(found).any() or len(set(found)) > _MOST_VALUES:
            return frozenset([0.0, 1.0]) if var.dtype == jnp.bool_ else None
        return frozenset(found.tolist())


class _Lines:
    def __init__(self, makers: Mapping[Var, Op], queries: int, keys: int) -> None:
        self._makers, self._distances = makers, np.arange(1.0 - queries, keys)
        self._lines: dict[tuple[Var, _Indices], _Line] = {}

    def of(self, var: Var, indices: _Indices, depth: int = 0) -> _Line:
        key = var, indices
        if key not in self._lines:
            line = self._new(var, indices, depth)
            # Narrow or unsigned positions may round or wrap.
            is_exact = var.dtype in (jnp.int32, jnp.int64, jnp.float32, jnp.float64)
            is_whole = line.slope % 1 == 0 and np.all(line.diagonals % 1 == 0) if line.slope else 1
            self._lines[key] = line if not line.slope or (is_exact and is_whole) else _UNKNOWN
        return self._lines[key]

    def _new(self, var: Var, indices: _Indices, depth: int) -> _Line:
        distances, op = self._distances, self._makers.get(var)
        if (array := _array(var)) is not None:
            return _line_of_an_array(array, indices, distances)
        if op is None or depth > _DEEPEST:
            return _UNKNOWN
        if op.name == "iota":
            for index, distance in zip(indices, (0, distances), strict=True):
                if index and index.axis == op.params["dimension"]:
                    return _Line(1, np.float64(index.start) + distance)
            return _Line(0, np.float64(0)) if var.shape[op.params["dimension"]] == 1 else _UNKNOWN
        function = _function(op)
        queries, keys = (_indices_in_the_inputs(op, index) for index in indices)
        if function is None or queries is None or keys is None:
            return _UNKNOWN
        each = zip(op.inputs, queries, keys, strict=True)
        return _joined(op, function, [self.of(x, (q, k), depth + 1) for x, q, k in each])


def _array(var: Var) -> np.ndarray | None:
    value = var.value
    if value is None or is_traced(value) or var.is_ref or not var.size:
        return None
    is_here = getattr(value, "is_fully_addressable", True)
    return np.asarray(jax.device_get(value), var.dtype) if _is_real(var) and is_here else None


def _is_real(var: Var) -> bool:
    return is_numeric(var.dtype) and var.dtype.kind != "c"


def _function(op: Op) -> Callable[..., Any] | None:
    if not _is_real(op.outputs[0]) or (op.name == "select_n" and len(op.inputs) != 3):
        return None
    if op.name in COPIES:
        return lambda x: x
    if op.name == "integer_pow":
        return lambda x: x ** op.params["y"]
    is_logic = op.name in _LOGIC and op.outputs[0].dtype == jnp.bool_
    return (_LOGIC if is_logic else _ARITHMETIC).get(op.name)


def _computed(function: Callable[..., Any], operands: Any, dtype: Dtype) -> np.ndarray:
    """In float64, but rounded as the program would round it."""
    with np.errstate(all="ignore"):
        exact = np.asarray(function(*operands), np.float64)
        if dtype == jnp.bool_:
            return np.where(np.isnan(exact), np.nan, exact != 0)
        if jnp.issubdtype(dtype, jnp.integer):
            fits = (jnp.iinfo(dtype).min <= exact) & (exact <= jnp.iinfo(dtype).max)
            return np.where(fits, np.trunc(exact), np.nan)
        return exact.astype(dtype).astype(np.float64)


def _joined(op: Op, function: Callable[..., Any], lines: Sequence[_Line]) -> _Line:
    slopes, operands = zip(*lines, strict=True)
    if op.name in _LINEAR or op.name in COPIES:
        slope = function(*slopes)
    elif not any(slopes) or (op.name in _COMPARISONS and slopes[0] == slopes[1]):
        slope = 0
    else:
        slope, operands = 0, [_UNKNOWN.diagonals if x.slope else x.diagonals for x in lines]
    found = _computed(function, operands, op.outputs[0].dtype)
    if op.name == "select_n":
        return _Line(0, np.where(np.isnan(operands[0]), np.nan, found))
    is_unknown = functools.reduce(np.logical_or, map(np.isnan, operands))
    found = np.where(is_unknown, np.nan, found)
    # One operand may decide alone.
    deciding = {"and": (0, 0), "or": (1, 1), "mul": (0, 0), "div": (0,)}.get(op.name, ())
    for operand, value in zip(operands, deciding, strict=False):
        found = np.where(is_unknown & (operand == value), value, found)
    return _Line(slope, found)


def _line_of_an_array(array: np.ndarray, indices: _Indices, distances: np.ndarray) -> _Line:
    given = [index for index in indices if index]
    array = np.moveaxis(array, [index.axis for index in given], range(-len(given), 0))
    array = array[(..., *(slice(index.start, index.start + index.length) for index in given))]
    first = array[(0,) * (array.ndim - len(given))]
    if array.size > first.size and not (array == first).all():
        return _UNKNOWN
    if len(given) == 2:
        is_banded = all(np.array_equal(a[:-1], b[1:]) for a, b in itertools.pairwise(first))
        edges = np.concatenate([first[:0:-1, 0], first[0]]).astype(np.float64)
        return _Line(0, edges) if is_banded else _UNKNOWN
    values = np.ravel(first).astype(np.float64)
    if (values == values[0]).all():
        return _Line(0, values[0])
    if not np.isfinite(values).all() or np.ptp(np.diff(values)):
        return _UNKNOWN
    slope = values[1] - values[0]
    return _Line(slope, values[0] + (slope * distances if indices[1] else 0))


def _indices_in_the_inputs(op: Op, index: _Index | None) -> Sequence[_Index | None] | None:
    if index is None:
        return [None] * len(op.inputs)
    if op.name == "slice":
        start = index.start + op.params["start_indices"][index.axis]
        return [index._replace(start=start)] if math.prod(op.params["strides"] or ()) == 1 else None
    places = _places_in_the_inputs(op, index.axis)
    if places is None:
        return None
    return [None if axis is None else index._replace(axis=axis) for axis in places]


def _places_in_the_inputs(op: Op, axis: int) -> list[int | None] | None:
    """Of an axis of its result. `None` stands for an input that lacks it, or for no answer."""
    if len(op.outputs) > 1:
        return None
    slicing = Slicing(closed([op], op.outputs), op.outputs[0].shape[axis], lambda _: False)
    way = slicing.way(op, {}, {0: Axis(axis)})
    if way is None or any(own and own != Axis(own.position) for own in way.inputs):
        return None
    return [own and own.position for own in way.inputs]
