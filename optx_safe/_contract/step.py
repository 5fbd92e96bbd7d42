"""The contract, applied to the arguments of one `update` call."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from optx_safe._base.differences import leaf_differences
from optx_safe._base.dtypes import (
    Dtype,
    Record,
    dtype_of,
    from_record,
    is_numeric,
    is_trainable,
    shape_of,
)
from optx_safe._base.errors import DtypeError, StructureError, message
from optx_safe._base.trees import Tree, TreeDef, flatten
from optx_safe._contract import checks
from optx_safe._contract.checks import Subject
from optx_safe._contract.subjects import DECLARED_GRADS, GRADS, PARAMS, STATE

# One entry for each leaf of the parameters; `None` where the leaf is frozen.
Leaves = list[Any]
Shape = tuple[int, ...]
State = TypeVar("State", bound=tuple[Any, ...])


class NoUpdate(np.ndarray):
    """Zeros for an integer leaf, which `optax.apply_updates` can add and our stages pass on."""


def is_absent(leaf: Any) -> bool:
    """Whether a gradient or update says "leave this parameter alone"."""
    if leaf is None or isinstance(leaf, NoUpdate):
        return True
    return getattr(leaf, "dtype", None) is not None and leaf.dtype == jax.dtypes.float0


def as_array(leaf: Any) -> Any:
    kept = leaf is None or isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)
    return leaf if kept else jnp.asarray(leaf)


@dataclasses.dataclass(frozen=True)
class Step:
    """The checked arguments of one call, as lists in leaf order."""

    who: str
    treedef: TreeDef
    dtypes: Sequence[Dtype]
    grad_dtypes: Sequence[Dtype]
    shapes: Sequence[Shape | None]
    grads: Leaves
    params: Leaves | None
    given_grads: Leaves

    def tree(self, leaves: Leaves) -> Tree:
        return self.treedef.unflatten(leaves)

    def sits_out(self, i: int) -> bool:
        """Whether leaf `i` can be trained but has no gradient in this step."""
        return self.grads[i] is None and is_trainable(self.dtypes[i])

    def present(self, leaves: Leaves) -> Leaves:
        """`leaves`, with `None` wherever this step has no gradient."""
        pairs = zip(leaves, self.grads, strict=True)
        return [None if grad is None else leaf for leaf, grad in pairs]

    def updates(self, leaves: Leaves) -> Tree:
        """The tree to return: each update in its parameter's dtype, and none for frozen leaves."""
        cast = cast_leaves(self.present(leaves), self.dtypes)
        columns = zip(cast, self.given_grads, self.dtypes, strict=True)
        return self.tree([_no_update(g, dtype) if u is None else u for u, g, dtype in columns])

    def state_leaves(
        self, field: str, tree: Tree, dtypes: Sequence[Dtype], leading: Shape = ()
    ) -> Leaves:
        """The checked leaves of a per-parameter field of the state."""
        named = {field: tree}
        checks.require_structure(self.who, STATE, named, {field: self.tree(self.grads)})
        leaves = self.treedef.flatten_up_to(tree)
        expected = [dtype if is_trainable(dtype) else dtype_of(None) for dtype in dtypes]
        checks.require_dtypes(self.who, STATE, named, [*map(dtype_of, leaves)], expected)
        found = [*map(shape_of, leaves)]
        shapes = [
            own if leaf is None or shape is None else leading + shape
            for leaf, own, shape in zip(leaves, found, self.shapes, strict=True)
        ]
        checks.require_shapes(self.who, STATE, named, found, shapes)
        return [*map(as_array, leaves)]


def cast_leaves(leaves: Leaves, dtypes: Sequence[Dtype]) -> Leaves:
    pairs = zip(leaves, dtypes, strict=True)
    return [x if x is None or x.dtype == dtype else x.astype(dtype) for x, dtype in pairs]


def _no_update(given: Any, dtype: Dtype) -> NoUpdate | None:
    if given is None or not is_numeric(dtype):
        return None
    return np.broadcast_to(np.zeros((), dtype), shape_of(given)).view(NoUpdate)


def check_state_type(who: str, state: Any, kind: type[State]) -> State:
    if checks.refused([(isinstance(state, kind), True)]):
        raise StructureError(
            f"{who}: `state` is a {type(state).__name__}, expected the {kind.__name__} "
            "that `init` returns.\n"
            "Check the order of the arguments, and that the state comes from this transformation."
        )
    return state


def check_scalars(who: str, state: State, **dtypes: Dtype) -> State:
    """Checks the counters of a state, and turns Python or NumPy ones into arrays."""
    scalars = {name: getattr(state, name) for name in sorted(dtypes)}
    expected = [dtypes[name] for name in scalars]
    found = [
        dtype if jax.typeof(scalar).weak_type else dtype_of(scalar)
        for scalar, dtype in zip(scalars.values(), expected, strict=True)
    ]
    checks.require_dtypes(who, STATE, scalars, found, expected)
    arrays = {name: jnp.asarray(scalar, dtypes[name]) for name, scalar in scalars.items()}
    return state._replace(**arrays)  # pyright: ignore[reportAttributeAccessIssue]


def check_params(who: str, params: Tree, dtypes: Sequence[Dtype]) -> None:
    """Refuses parameters whose dtypes are not those in a state's record."""
    leaves = flatten(params)[0]
    _check_leaf_count(who, PARAMS, len(leaves), len(dtypes))
    # Equinox filters hide leaves from `init` or from `update`, so `None` agrees with anything.
    found = [
        dtype_of(leaf) if leaf is not None and is_numeric(dtype) else dtype
        for leaf, dtype in zip(leaves, dtypes, strict=False)
    ]
    checks.require_dtypes(who, PARAMS, params, found, dtypes[: len(found)])


def check_step(
    who: str,
    grads: Tree,
    params: Tree | None,
    record: Record,
    *,
    like: Tree | None = None,
    leading: int = 0,
    grad_record: Record | None = None,
    subject: Subject = GRADS,
) -> Step:
    """Checks gradients against parameters.

    Without `params`, the per-parameter state `like` stands in for them, less `leading` axes.
    """
    dtypes = from_record(record)
    grad_dtypes = dtypes if grad_record is None else from_record(grad_record)
    reference, leading = (like, leading) if params is None else (params, 0)
    given, treedef = flatten(grads)
    references = [None] * len(given)
    if reference is not None:
        checks.require_structure(who, subject, grads, reference)
        references = treedef.flatten_up_to(reference)
    if params is not None:
        check_params(who, params, dtypes)
    _check_leaf_count(who, subject, len(given), len(dtypes))

    present = [None if is_absent(grad) else grad for grad in given]
    _check_frozen(who, grads, present, dtypes)
    found = [
        dtype if grad is None or not is_trainable(dtype) else dtype_of(grad)
        for grad, dtype in zip(given, grad_dtypes, strict=True)
    ]
    declared = grad_dtypes != dtypes
    checks.require_dtypes(who, DECLARED_GRADS if declared else subject, grads, found, grad_dtypes)

    own = [None if grad is None else shape_of(grad) for grad in present]
    shapes = [
        shape if leaf is None else shape_of(leaf)[leading:]
        for leaf, shape in zip(references, own, strict=True)
    ]
    found = [shape if mine is None else mine for mine, shape in zip(own, shapes, strict=True)]
    checks.require_shapes(who, subject, grads, found, shapes)

    arrays = trainable_leaves(present, dtypes)
    weights = None if params is None else trainable_leaves(references, dtypes)
    return Step(who, treedef, dtypes, grad_dtypes, shapes, arrays, weights, given)


def trainable_leaves(leaves: Leaves, dtypes: Sequence[Dtype]) -> Leaves:
    pairs = zip(leaves, dtypes, strict=True)
    return [as_array(leaf) if is_trainable(dtype) else None for leaf, dtype in pairs]


def _check_leaf_count(who: str, subject: Subject, found: int, expected: int) -> None:
    if checks.refused([(found, expected)]):
        raise StructureError(
            f"{who}: {subject.argument} has {found} leaves, but `init` saw {expected}.\n"
            "Give `init` and `update` trees of the same structure."
        )


def _check_frozen(who: str, grads: Tree, present: Leaves, dtypes: Sequence[Dtype]) -> None:
    stray = [
        grad is not None and not is_trainable(dtype)
        for grad, dtype in zip(present, dtypes, strict=True)
    ]
    if not checks.refused((flag, False) for flag in stray):
        return
    details = [
        f"{dtype_of(grad)}, parameter is {dtype if is_numeric(dtype) else 'not a numeric array'}"
        if flag
        else ""
        for grad, dtype, flag in zip(present, dtypes, stray, strict=True)
    ]
    rows = [(leaf.path, leaf.found) for leaf in leaf_differences(grads, details, [""] * len(stray))]
    raise DtypeError(
        message(
            f"{who}: {len(rows)} of {len(stray)} gradients cannot be applied, "
            "because only floating-point parameters can be trained",
            rows,
            "To freeze such a leaf, pass None or the float0 from jax.grad(..., allow_int=True). "
            "To train it, make it a float (1.0, not 1).",
        )
    )
