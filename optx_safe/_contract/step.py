"""The contract, applied to the arguments of one `update` call."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from optx_safe._base import keywords
from optx_safe._base.dtypes import (
    NOT_AN_ARRAY,
    Dtype,
    as_array,
    cast,
    dtype_of,
    from_record,
    is_numeric,
    is_trainable,
    scalar_dtype,
    shape_of,
    widened,
)
from optx_safe._base.errors import DtypeError, StructureError, message
from optx_safe._base.keywords import Keywords
from optx_safe._base.trees import Leaves, Shape, Tree, TreeDef, flatten, key_paths, path_names
from optx_safe._contract import checks, sparse
from optx_safe._contract.checks import DECLARED_GRADS, GRADS, PARAMS, STATE, ErrorWording
from optx_safe._inspection import expected_grads
from optx_safe._numerics import devices
from optx_safe._numerics.kernels import idle_update
from optx_safe._stages import walk
from optx_safe._stages.buffers import buffers
from optx_safe._stages.order import check_order
from optx_safe._stages.stage import Stage

State = TypeVar("State", bound=tuple[Any, ...])
# For `checked_state`: a scalar that is as precise as the widest parameter.
WIDEST_FLOAT = object()


class NoUpdate(np.ndarray):
    """Zeros for an integer leaf, which `optax.apply_updates` can add and our stages pass on."""


def is_absent(leaf: Any) -> bool:
    """Whether a gradient or update says "leave this parameter alone"."""
    if leaf is None or isinstance(leaf, NoUpdate):
        return True
    return getattr(leaf, "dtype", None) is not None and leaf.dtype == jax.dtypes.float0


@dataclasses.dataclass(frozen=True)
class LeafStep:
    """What one call knows of one parameter."""

    dtype: Dtype
    grad_dtype: Dtype
    shape: Shape | None  # Unknown with no gradient, no parameter and no state.
    grad: Any  # `None` if the leaf is frozen or left out.
    param: Any  # `None` if the leaf is frozen, or `params` was not passed.
    given: Any  # The gradient as it was passed.
    # Whether `grad` is zeros in place of `None`, since a window may hold an earlier gradient.
    # `False`, `True`, or an array once it depends on what a window holds.
    absent: Any = False

    @property
    def left_out(self) -> bool:
        """Whether the leaf can be trained, but has no gradient in this step."""
        return self.grad is None and is_trainable(self.dtype)

    def widened(self) -> "LeafStep":
        """The leaf for an inner stage that runs in at least float32."""
        dtype = widened(self.dtype)
        grad, param = cast(self.grad, dtype), cast(self.param, dtype)
        return dataclasses.replace(self, dtype=dtype, grad_dtype=dtype, grad=grad, param=param)

    def update(self, value: Any) -> Any:
        """`value` as this leaf's update: in the parameter's dtype and sharding."""
        if self.grad is not None:
            return devices.resharded_like(cast(value, self.dtype), self.param)
        if self.given is None or not is_numeric(self.dtype):
            return None
        if not is_absent(self.given):  # Zeros stood in for `None`, and the caller needs an array.
            return cast(idle_update(self.given), self.dtype)
        shape = shape_of(self.given)
        if not all(isinstance(size, int) for size in shape):  # Symbolic, under `jax.export`.
            shape = ()
        return np.broadcast_to(np.zeros((), self.dtype), shape).view(NoUpdate)


@dataclasses.dataclass(frozen=True)
class Step:
    """The checked arguments of one call."""

    who: str
    stage: Stage
    treedef: TreeDef
    leaves: Sequence[LeafStep]
    has_params: bool
    keywords: Keywords

    @property
    def dtypes(self) -> list[Dtype]:
        return [leaf.dtype for leaf in self.leaves]

    @property
    def grads(self) -> Leaves:
        return [leaf.grad for leaf in self.leaves]

    @property
    def params(self) -> Tree | None:
        return self.tree([leaf.param for leaf in self.leaves]) if self.has_params else None

    def tree(self, leaves: Sequence[Any]) -> Tree:
        return self.treedef.unflatten(leaves)

    def map(self, function: Callable[..., Any], *columns: Sequence[Any]) -> Leaves:
        """`function(leaf, *entries)` for each leaf that has a gradient, and `None` for the rest."""
        rows = zip(self.leaves, *columns, strict=True)
        return [None if row[0].grad is None else function(*row) for row in rows]

    def with_grads(self, grads: Leaves) -> "Step":
        """The step to hand to an inner stage. Leaves that have no gradient get none."""
        return self.with_leaves(
            dataclasses.replace(leaf, grad=None if leaf.grad is None else grad)
            for leaf, grad in zip(self.leaves, grads, strict=True)
        )

    def with_leaves(self, leaves: Any) -> "Step":
        return dataclasses.replace(self, leaves=list(leaves))

    def with_keywords(self, **more: Any) -> "Step":
        return dataclasses.replace(self, keywords={**self.keywords, **more})

    def updates(self, values: Leaves) -> Tree:
        """The tree to return."""
        pairs = zip(self.leaves, values, strict=True)
        updates = self.tree([leaf.update(value) for leaf, value in pairs])
        if listener := self.keywords.get(keywords.UPDATE_LISTENER):
            listener.tell(self.stage, updates)
        return updates

    def state_leaves(
        self, field: str, tree: Tree, stored: Callable[[Dtype], Dtype | None], leading: Shape = ()
    ) -> Leaves:
        """The checked leaves of a per-parameter field. `stored` maps a parameter's dtype to its."""
        named = {field: tree}
        checks.require_structure(self.who, STATE, named, {field: self.tree(self.grads)})
        arrays = self.treedef.flatten_up_to(tree)
        dtypes, shapes = [], []
        for leaf, buffer in zip(self.leaves, arrays, strict=True):
            dtype, shape = stored(leaf.dtype), shape_of(buffer)
            known = buffer is not None and leaf.shape is not None
            dtypes.append((dtype_of(buffer), NOT_AN_ARRAY if dtype is None else dtype))
            shapes.append((shape, leading + (leaf.shape or ()) if known else shape))
        checks.require_dtypes(self.who, STATE, named, dtypes)
        checks.require_shapes(self.who, STATE, named, shapes)
        return [*map(as_array, arrays)]


def checked_state(who: str, state: Any, kind: type[State], **dtypes: Dtype) -> State:
    """Checks a state's class, order and counters, and turns Python or NumPy ones into arrays."""
    if checks.refused([(type(state), kind)]):
        raise StructureError(
            f"{who}: `state` is a {type(state).__name__}, expected the {kind.__name__} "
            "that `init` returns.\n"
            "Check the order of the arguments, and that the state comes from this transformation."
        )
    check_order(state)
    widest = scalar_dtype(from_record(state.dtypes))
    dtypes = {name: widest if dtype is WIDEST_FLOAT else dtype for name, dtype in dtypes.items()}
    scalars = {name: getattr(state, name) for name in sorted(dtypes)}
    pairs = [
        (dtypes[name] if jax.typeof(scalar).weak_type else dtype_of(scalar), dtypes[name])
        for name, scalar in scalars.items()
    ]
    checks.require_dtypes(who, STATE, scalars, pairs)
    arrays = {name: jnp.asarray(scalar, dtypes[name]) for name, scalar in scalars.items()}
    return state._replace(**arrays)


def check_params(who: str, params: Tree, dtypes: Sequence[Dtype]) -> None:
    """Refuses parameters whose dtypes are not those in a state's record."""
    leaves = flatten(params)[0]
    _check_leaf_count(who, PARAMS, len(leaves), len(dtypes))
    # Equinox filters hide leaves from `init` or from `update`, so `None` agrees with anything.
    pairs = [
        (dtype_of(leaf) if leaf is not None and is_numeric(dtype) else dtype, dtype)
        for leaf, dtype in zip(leaves, dtypes, strict=False)
    ]
    checks.require_dtypes(who, PARAMS, params, pairs)


def check_step(
    who: str,
    grads: Tree,
    state: Any,
    params: Tree | None,
    extra_args: Keywords,
    *,
    like: Tree | None = None,
    leading: int = 0,
    grad_dtypes: Sequence[Dtype] | None = None,
    wording: ErrorWording = GRADS,
) -> Step:
    """Checks gradients against parameters.

    Without `params`, the per-parameter state `like` stands in for them, less `leading` axes.
    """
    sparse.refuse_sparse(who, grads)
    dtypes = from_record(state.dtypes)
    reference, leading = (like, leading) if params is None else (params, 0)
    given, treedef = flatten(grads)
    references = [None] * len(given)
    if reference is not None:
        checks.require_structure(who, wording, grads, reference)
        references = treedef.flatten_up_to(reference)
    if params is not None:
        check_params(who, params, dtypes)
    _check_leaf_count(who, wording, len(given), len(dtypes))

    leaves = []
    for grad, other, dtype, grad_dtype in zip(
        given, references, dtypes, grad_dtypes or dtypes, strict=True
    ):
        shape = None if is_absent(grad) else shape_of(grad)
        if other is not None:
            shape = shape_of(other)[leading:]
        param = as_array(other) if params is not None and is_trainable(dtype) else None
        leaves.append(LeafStep(dtype, grad_dtype, shape, None, param, grad))
    _check_gradients(who, wording, grads, leaves)

    extra_args = dict(extra_args)
    left_out = extra_args.pop(keywords.LEFT_OUT, None)
    paths = key_paths(grads) if left_out else []
    for i, leaf in enumerate(leaves):
        stands_in = left_out and paths[i] in left_out.paths
        if is_trainable(leaf.dtype) and not is_absent(leaf.given) and not stands_in:
            leaves[i] = dataclasses.replace(leaf, grad=as_array(leaf.given))
    step = Step(who, state.stage(), treedef, leaves, params is not None, extra_args)
    return _with_zeros_for_windows(step, state)


def check_wrapped_step(
    who: str, grads: Tree, state: Any, params: Tree | None, extra_args: Keywords
) -> Step:
    """`check_step` for a wrapper that hands gradients on as they are."""
    dtypes, (given, treedef) = from_record(state.dtypes), flatten(grads)
    expected = None
    if walk.rounding_stages(state) and len(given) == len(dtypes):
        like = [jax.ShapeDtypeStruct((), d) if is_trainable(d) else None for d in dtypes]
        found = expected_grads.grad_dtypes(state, treedef.unflatten(like), grads)
        expected = [
            new if is_trainable(old) else old for new, old in zip(found, dtypes, strict=True)
        ]
    return check_step(who, grads, state, params, extra_args, grad_dtypes=expected)


def _with_zeros_for_windows(step: Step, state: Tree) -> Step:
    """A leaf with no gradient may yet move, when a window releases what it holds for that leaf."""
    if not any(leaf.left_out for leaf in step.leaves):
        return step
    sums = {}
    for buffer in buffers(state):
        for path, total in jax.tree.leaves_with_path(buffer.sums):
            sums[path] = total.sum(0) if buffer.per_replica else total
    leaves = []
    for path, leaf in zip(key_paths(step.tree(step.grads)), step.leaves, strict=True):
        # Equinox may hide a leaf from `params` too, and then nothing can step it.
        like = leaf.param if step.has_params else sums.get(path)
        if leaf.left_out and path in sums and like is not None:
            zeros = jnp.zeros_like(like, leaf.grad_dtype)
            leaf = dataclasses.replace(leaf, shape=zeros.shape, grad=zeros, absent=True)
        leaves.append(leaf)
    return step.with_leaves(leaves)


def _check_gradients(
    who: str, wording: ErrorWording, grads: Tree, leaves: Sequence[LeafStep]
) -> None:
    frozen, dtypes, shapes = [], [], []
    for leaf in leaves:
        trained, absent = is_trainable(leaf.dtype), is_absent(leaf.given)
        frozen.append((NOT_AN_ARRAY if trained or absent else dtype_of(leaf.given), NOT_AN_ARRAY))
        checked = trained and leaf.given is not None
        dtypes.append((dtype_of(leaf.given) if checked else leaf.grad_dtype, leaf.grad_dtype))
        shapes.append((leaf.shape if absent else shape_of(leaf.given), leaf.shape))
    if checks.refused(frozen):
        raise _frozen_error(who, grads, leaves)
    declared = any(leaf.grad_dtype != leaf.dtype for leaf in leaves)
    checks.require_dtypes(who, DECLARED_GRADS if declared else wording, grads, dtypes)
    checks.require_shapes(who, wording, grads, shapes)


def _check_leaf_count(who: str, wording: ErrorWording, found: int, expected: int) -> None:
    if checks.refused([(found, expected)]):
        raise StructureError(
            f"{who}: {wording.argument} has {found} leaves, but `init` saw {expected}.\n"
            "Give `init` and `update` trees of the same structure."
        )


def _frozen_error(who: str, grads: Tree, leaves: Sequence[LeafStep]) -> DtypeError:
    rows = []
    for path, leaf in zip(path_names(grads), leaves, strict=True):
        if not (is_trainable(leaf.dtype) or is_absent(leaf.given)):
            parameter = leaf.dtype if is_numeric(leaf.dtype) else "not a numeric array"
            rows.append((path, f"{dtype_of(leaf.given)}, parameter is {parameter}"))
    return DtypeError(
        message(
            f"{who}: {len(rows)} of {len(leaves)} gradients cannot be applied, "
            "because only floating-point parameters can be trained",
            rows,
            "To freeze such a leaf, pass None or the float0 from jax.grad(..., allow_int=True). "
            "To train it, make it a float (1.0, not 1).",
        )
    )
