"""The error classes, and the layout that every message shares."""

from collections.abc import Sequence


class MismatchError(AssertionError):
    """Two trees that must agree do not. The base of every error from a tree check."""


class DtypeError(MismatchError, TypeError):
    """A leaf has the wrong dtype."""


class ShapeError(MismatchError, ValueError):
    """A leaf has the wrong shape."""


class StructureError(MismatchError, ValueError):
    """A tree has missing or extra leaves, or other containers."""


class WideStateWarning(UserWarning):
    """A state has wide arrays where `init` makes codes. Results are right, but take more memory."""


# Tracebacks then show the name that users import.
for _error in (MismatchError, DtypeError, ShapeError, StructureError, WideStateWarning):
    _error.__module__ = "optx_safe"


def message(
    headline: str, rows: Sequence[tuple[str, str]], remedy: str = "", limit: int = 10
) -> str:
    """Lays out a headline, aligned `(path, detail)` rows up to a cap, and a remedy."""
    shown = rows[:limit]
    width = max((len(path) for path, _ in shown), default=0)
    lines = [headline, *(f"  {path:<{width}}   {detail}" for path, detail in shown)]
    if len(rows) > len(shown):
        lines.append(f"  ... and {len(rows) - len(shown)} more")
    return "\n".join([*lines, remedy] if remedy else lines)
