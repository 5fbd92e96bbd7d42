"""The gradient or update of some rows of a table."""

from typing import Any, NamedTuple

from optx_safe._base.by_value import public_path


@public_path
class Rows(NamedTuple):
    """A table's gradient or update that is zero outside some rows. It is a pytree.

    A repeated index adds its values. A negative or oversized one is padding, and is ignored.
    """

    indices: Any
    """Integers, in any shape."""
    values: Any
    """Of shape `indices.shape + table.shape[1:]`."""


def is_rows(node: Any) -> bool:
    return isinstance(node, Rows)
