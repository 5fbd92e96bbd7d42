"""The tree checks. chex decides, so `chex.disable_asserts` applies; the wording is ours.

Paths and messages are built only after chex has refused.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import chex

from optx_safe._base.differences import Difference, leaf_differences, structure_rows
from optx_safe._base.dtypes import Dtype, dtype_of, shape_of
from optx_safe._base.errors import DtypeError, MismatchError, ShapeError, StructureError, message
from optx_safe._base.trees import Tree, flatten


class Subject(NamedTuple):
    """The words for one comparison."""

    argument: str  # "`grads`"
    items: str  # "gradients"
    reference: str  # "the parameters"
    label: str  # "parameter is"
    remedy: str
    dtype_remedy: Callable[[Sequence[Difference]], str] | None = None
    shape_remedy: str | None = None


def refused(pairs: Iterable[tuple[Any, Any]]) -> bool:
    """Whether chex finds an unequal pair. A large tree has few distinct pairs."""
    try:
        for found, expected in set(pairs):
            chex.assert_equal(found, expected)
    except AssertionError:
        return True
    return False


def require_structure(who: str, subject: Subject, found: Tree, expected: Tree) -> None:
    if refused([(flatten(found)[1] == flatten(expected)[1], True)]):
        headline = f"{who}: {subject.argument} differs in structure from {subject.reference}"
        raise StructureError(message(headline, structure_rows(found, expected), subject.remedy))


def require_dtypes(
    who: str, subject: Subject, tree: Tree, found: Sequence[Dtype], expected: Sequence[Dtype]
) -> None:
    if refused(zip(found, expected, strict=True)):
        wrong = leaf_differences(tree, found, expected)
        remedy = subject.dtype_remedy(wrong) if subject.dtype_remedy else subject.remedy
        raise _leaf_error(DtypeError, who, subject, "dtype", wrong, len(found), remedy)


def require_shapes(
    who: str, subject: Subject, tree: Tree, found: Sequence[Any], expected: Sequence[Any]
) -> None:
    if refused(zip(found, expected, strict=True)):
        wrong = leaf_differences(tree, found, expected)
        remedy = subject.shape_remedy or subject.remedy
        raise _leaf_error(ShapeError, who, subject, "shape", wrong, len(found), remedy)


def require_alike(who: str, subject: Subject, found: Tree, expected: Tree) -> None:
    """Refuses a difference in structure, dtype or shape."""
    require_structure(who, subject, found, expected)
    found_leaves, expected_leaves = flatten(found)[0], flatten(expected)[0]
    if len(found_leaves) != len(expected_leaves):
        return  # Only with the checks disabled.
    for require, aspect in ((require_dtypes, dtype_of), (require_shapes, shape_of)):
        require(who, subject, found, [*map(aspect, found_leaves)], [*map(aspect, expected_leaves)])


def _leaf_error(
    error: type[MismatchError],
    who: str,
    subject: Subject,
    aspect: str,
    wrong: Sequence[Difference],
    total: int,
    remedy: str,
) -> MismatchError:
    verb = "differs" if len(wrong) == 1 else "differ"
    headline = (
        f"{who}: {len(wrong)} of {total} {subject.items} {verb} in {aspect} "
        f"from {subject.reference}"
    )
    return error(message(headline, [leaf.row(subject.label) for leaf in wrong], remedy))
