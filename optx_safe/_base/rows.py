"""The gradient or update of some rows of a table."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np

from optx_safe._base.by_value import public_path


class _Fields(NamedTuple):
    indices: Any
    values: Any


@public_path
class Rows(_Fields):
    """A table's gradient or update that is zero outside some rows. It is a named tuple.

    A repeated index adds its values. A negative or oversized one is padding, and is ignored.

    Attributes:
        indices: Integers, in any shape.
        values: Of shape `indices.shape + table.shape[1:]`.
    """

    __slots__ = ()

    def __new__(cls, indices: Any, values: Any) -> Self:
        # On its way into `jit`, JAX would cut 2**32 + 5 down to row 5.
        if isinstance(indices, np.ndarray | np.generic) and indices.dtype in (np.int64, np.uint64):
            beyond = indices != indices.astype(np.int32).astype(indices.dtype)
            if beyond.any():
                indices = np.where(beyond, -1, indices.astype(np.int64))
        return super().__new__(cls, indices, values)

    # Otherwise `_replace` would go round `__new__`.
    @classmethod
    def _make(cls, iterable: Iterable[Any]) -> Self:  # pyright: ignore[reportIncompatibleMethodOverride]
        return cls(*iterable)


def is_rows(node: Any) -> bool:
    return isinstance(node, Rows)
