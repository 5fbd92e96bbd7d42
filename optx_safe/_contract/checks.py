"""The tree checks. chex compares the dtypes, shapes and structures; the wording is ours.

Paths and messages are built only after chex has refused.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import chex

from optx_safe._base.differences import Difference, leaf_differences, structure_rows
from optx_safe._base.dtypes import dtype_of, is_real_float, shape_of
from optx_safe._base.errors import DtypeError, MismatchError, ShapeError, StructureError, message
from optx_safe._base.trees import Tree, flatten

# What was found and what was expected, for each leaf in order.
Pairs = Sequence[tuple[Any, Any]]


class ErrorWording(NamedTuple):
    """The words for one comparison."""

    argument: str  # "`grads`"
    items: str  # "gradients"
    reference: str  # "the parameters"
    label: str  # "parameter is"
    remedy: str
    dtype_remedy: Callable[[Sequence[Difference]], str] | None = None
    shape_remedy: str | None = None
    always: bool = False  # See `refused`.


def refused(pairs: Iterable[tuple[Any, Any]], always: bool = False) -> bool:
    """Whether chex finds an unequal pair. A large tree has few distinct pairs.

    A check that the user asked for by name runs `always`, even after `chex.disable_asserts`.
    """
    if always:
        return any(found != expected for found, expected in set(pairs))
    try:
        for found, expected in set(pairs):
            chex.assert_equal(found, expected)
    except AssertionError:
        return True
    return False


def require_structure(who: str, wording: ErrorWording, found: Tree, expected: Tree) -> None:
    if refused([(flatten(found)[1], flatten(expected)[1])], wording.always):
        headline = f"{who}: {wording.argument} differs in structure from {wording.reference}"
        raise StructureError(message(headline, structure_rows(found, expected), wording.remedy))


def require_dtypes(who: str, wording: ErrorWording, tree: Tree, pairs: Pairs) -> None:
    if refused(pairs, wording.always):
        wrong = leaf_differences(tree, pairs)
        remedy = wording.dtype_remedy(wrong) if wording.dtype_remedy else wording.remedy
        raise _leaf_error(DtypeError, who, wording, "dtype", wrong, len(pairs), remedy)


def require_shapes(who: str, wording: ErrorWording, tree: Tree, pairs: Pairs) -> None:
    if refused(pairs, wording.always):
        wrong = leaf_differences(tree, pairs)
        remedy = wording.shape_remedy or wording.remedy
        raise _leaf_error(ShapeError, who, wording, "shape", wrong, len(pairs), remedy)


def require_alike(who: str, wording: ErrorWording, found: Tree, expected: Tree) -> None:
    """Refuses a difference in structure, dtype or shape."""
    require_structure(who, wording, found, expected)
    # The lengths differ only with the checks disabled.
    leaves = list(zip(flatten(found)[0], flatten(expected)[0], strict=False))
    require_dtypes(who, wording, found, [(dtype_of(a), dtype_of(b)) for a, b in leaves])
    require_shapes(who, wording, found, [(shape_of(a), shape_of(b)) for a, b in leaves])


def _leaf_error(
    error: type[MismatchError],
    who: str,
    wording: ErrorWording,
    aspect: str,
    wrong: Sequence[Difference],
    total: int,
    remedy: str,
) -> MismatchError:
    verb = "differs" if len(wrong) == 1 else "differ"
    headline = (
        f"{who}: {len(wrong)} of {total} {wording.items} {verb} in {aspect} "
        f"from {wording.reference}"
    )
    return error(message(headline, [leaf.row(wording.label) for leaf in wrong], remedy))


# The words for the three arguments of `update`.
def _gradient_remedy(wrong: Sequence[Difference]) -> str:
    found, expected = {leaf.found for leaf in wrong}, {leaf.expected for leaf in wrong}
    target = expected.pop() if len(expected) == 1 else "their parameters' dtypes"
    dtype = wrong[0].found
    if len(found) == 1 and is_real_float(dtype) and is_real_float(wrong[0].expected):
        return (
            f"Compute the gradients in {target}, or declare the mix: "
            f"mixed_precision(tx, grad_dtype=jnp.{dtype})."
        )
    return f"Compute the gradients in {target}."


GRADS = ErrorWording(
    "`grads`",
    "gradients",
    "the parameters",
    "parameter is",
    "Call update(grads, state, params), with `grads` as jax.grad returns them for these `params`.",
    dtype_remedy=_gradient_remedy,
    shape_remedy="Gradients are not broadcast. Look for a batch axis that was not averaged, "
    "or a stray axis of size 1.",
)
DECLARED_GRADS = GRADS._replace(
    reference="the declared `grad_dtype`",
    label="declared",
    dtype_remedy=lambda wrong: (
        f"Compute the gradients in {wrong[0].expected}, or change `grad_dtype` in mixed_precision."
    ),
)
PARAMS = ErrorWording(
    "`params`",
    "parameters",
    "those that `init` saw",
    "init saw",
    "Cast the parameters first, then call `init` with them.",
)
STATE = ErrorWording(
    "`state`",
    "state leaves",
    "what `init` builds",
    "init builds",
    "Pass the state that this transformation made for these parameters. Do not cast a state "
    "along with the model; check_state(tx, state, params) verifies a restored one.",
)
