"""Any element-wise optimizer on the touched rows of a table alone."""

import dataclasses
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optx_safe._base.by_value import Transformation, by_value
from optx_safe._base.dtypes import cast, shape_of
from optx_safe._base.errors import ShapeError, WideStateWarning, message
from optx_safe._base.rows import Rows, is_rows
from optx_safe._base.trees import Leaves, Shape, Tree, flatten, path_names, record_of
from optx_safe._contract import sparse
from optx_safe._contract.step import LeafStep, Step, check_wrapped_step, checked_state
from optx_safe._inner.inner import Inner
from optx_safe._inner.wrapper import checked_init
from optx_safe._inspection import joins, ownership
from optx_safe._numerics import rows
from optx_safe._stages.stage import WINDOW_INSIDE
from optx_safe._states import RowSparseState

_WHO = "row_sparse"
_USE_ANOTHER = (
    "Give the table an optimizer such as Adam or Adagrad with optax.partition, "
    "or pass it a dense gradient."
)


@by_value
def row_sparse(inner: optax.GradientTransformation) -> Transformation:
    """Lets `inner` take `Rows` as the gradient of any leaf, at the cost of those rows alone.

    Repeated indices are summed. Then `inner` runs once, on the touched rows and on the dense
    leaves together, so a global norm is exact. Other rows keep their weights and state bit for
    bit: no momentum or decay acts on them. The update for `Rows` is `Rows`, which
    `optx_safe.apply_updates` adds. Donate parameters and state, or `jit` copies the tables.

    Args:
        inner: An Optax transformation that is element-wise, such as Adam or Adagrad.

    Raises:
        ValueError: If `inner` gathers gradients over several steps. From `update`, if it takes
            a statistic of a table that has `Rows` as its gradient, as LAMB and Muon do.
        ShapeError: From `update`, if a table's state has no rows, as Adafactor's.

    Examples:
        >>> tx = optx_safe.row_sparse(optx_safe.sgd(0.5))
        >>> table = jnp.zeros((3, 1))
        >>> grad = optx_safe.Rows(jnp.array([2, 2, -1]), jnp.ones((3, 1)))
        >>> updates, state = tx.update(grad, tx.init(table), table)
        >>> print(optx_safe.apply_updates(table, updates).ravel())
        [ 0.  0. -1.]
    """
    wrapped = Inner(_WHO, inner)

    checked_calls: set[Any] = set()

    @checked_init
    def init(params: Tree) -> RowSparseState:
        weights = flatten(params)[0]
        inner_state = ownership.map_owned(
            lambda i, part: _unshared(part, weights[i]), params, wrapped.init(params)
        )
        return RowSparseState(inner_state, record_of(params))

    def update(
        updates: Tree, state: Any, params: Tree | None = None, **extra_args: Any
    ) -> tuple[Tree, RowSparseState]:
        state = checked_state(_WHO, state, RowSparseState)
        given, treedef = jax.tree.flatten(updates, is_leaf=lambda x: x is None or is_rows(x))
        tables = _tables(state, treedef, given) if params is None else params
        step = check_wrapped_step(
            _WHO, sparse.as_dense(_WHO, updates, tables), state, params, extra_args
        )
        touched = step.map(
            lambda leaf, grad: rows.merged(grad, leaf.shape[0]) if is_rows(grad) else None, given
        )
        if not any(touched):
            steps, new = wrapped.update(step, state.inner_state)
            return step.updates(steps), state._replace(inner_state=new)

        def gathered(i: int, part: Tree) -> Tree:
            if touched[i] is None:
                return part
            _require_rows(step, i, part)
            return jax.tree.map(lambda leaf: rows.gather(leaf, touched[i].indices), part)

        def scattered(i: int, new: Tree, old: Tree) -> Tree:
            if touched[i] is None:
                return new
            return jax.tree.map(lambda a, b: rows.scatter(b, touched[i].indices, a), new, old)

        small = step.with_leaves(map(_on_rows, step.leaves, touched))
        small_state = ownership.map_owned(gathered, tables, state.inner_state)
        # A small table's state is rightly wide, although more rows may be listed than it has.
        with warnings.catch_warnings(action="ignore", category=WideStateWarning):
            steps, new = wrapped.update(small, small_state)
            if (call := jax.tree.structure((updates, state))) not in checked_calls:
                _check_joins(wrapped, small, small_state, touched)
                checked_calls.add(call)  # An eager loop is traced for this only once.
        new = ownership.map_owned(scattered, tables, new, state.inner_state)
        pairs = zip(treedef.flatten_up_to(small.updates(steps)), touched, strict=True)
        updates = treedef.unflatten(Rows(own.indices, u) if own else u for u, own in pairs)
        return updates, state._replace(inner_state=new)

    return Transformation(init, update)


def _on_rows(leaf: LeafStep, touched: Any) -> LeafStep:
    if touched is None:
        return leaf
    param = None if leaf.param is None else rows.gather(leaf.param, touched.indices)
    grad = cast(touched.values, leaf.grad_dtype)
    return dataclasses.replace(leaf, shape=grad.shape, grad=grad, given=grad, param=param)


def _check_joins(inner: Inner, small: Step, state: Tree, touched: Leaves) -> None:
    def marked(i: int, part: Tree) -> Tree:
        def abstract(leaf: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((joins.MARKED_ROWS, *leaf.shape[1:]), leaf.dtype)

        return part if touched[i] is None else jax.tree.map(abstract, part)

    def marked_leaf(i: int, leaf: LeafStep) -> LeafStep:
        grad, param = marked(i, (leaf.grad, leaf.param))
        shape = leaf.shape if grad is None else grad.shape
        return dataclasses.replace(leaf, shape=shape, grad=grad, given=grad, param=param)

    step = small.with_leaves(map(marked_leaf, range(len(touched)), small.leaves))
    state = ownership.map_owned(marked, small.tree(small.grads), state)
    traced = inner.traced(step, state)
    paths = path_names(small.tree(small.grads))

    def tables_among(indices: set[int]) -> list[tuple[str, str]]:
        return [(paths[i], "has Rows as its gradient") for i in sorted(indices) if touched[i]]

    if tables := tables_among(joins.of_leaves(traced).windowed):
        headline = f"{inner.label}: it gathers gradients over steps, but each touches other rows"
        raise ValueError(message(headline, tables, WINDOW_INSIDE.remedy))
    if tables := tables_among(joins.between_rows(traced)):
        headline = (
            f"{inner.label}: it is not element-wise, so its step would depend on which rows are "
            "listed, and differ from the dense one"
        )
        raise ValueError(message(headline, tables, _USE_ANOTHER))


def _tables(state: RowSparseState, treedef: Any, given: Leaves) -> Tree:
    """With no `params`, the state has to tell how many rows each table has."""
    tree = treedef.unflatten([0] * len(given))
    tables = []
    for grad, owned in zip(given, ownership.owned_leaves(tree, state.inner_state), strict=True):
        if is_rows(grad) and not owned:
            raise ValueError(
                f"{_WHO}: `params` is missing, and this state does not show the tables' sizes. "
                "Call update(grads, state, params)."
            )
        tables.append(max(owned, key=jnp.size) if is_rows(grad) else grad)
    return treedef.unflatten(tables)


def _is_elementwise(part: Tree, shape: Shape | None) -> bool:
    """Whether `part` is an array like the table, perhaps with some that broadcast against it."""
    shapes = [*map(shape_of, jax.tree.leaves(part))]
    return not shapes or (shape in shapes and all(len(own) == len(shape) for own in shapes))


def _unshared(part: Tree, table: Any) -> Tree:
    """Gives each row its own copy of what several share, so that it can change alone."""
    shape = shape_of(table)
    if not shape or not _is_elementwise(part, shape):
        return part

    def for_each_row(leaf: jax.Array) -> jax.Array:
        if len(leaf) == shape[0]:
            return leaf
        like = next(other for other in jax.tree.leaves(part) if other.shape == shape)
        corner = like[(slice(None), *(slice(size) for size in leaf.shape[1:]))]
        return jnp.zeros_like(corner, leaf.dtype) + leaf

    return jax.tree.map(for_each_row, part)


def _require_rows(step: Step, i: int, part: Tree) -> None:
    shape = step.leaves[i].shape
    if not _is_elementwise(part, shape):
        found = ", ".join(str(shape_of(leaf)) for leaf in jax.tree.leaves(part))
        raise ShapeError(
            message(
                f"{_WHO}: this table's state is not element-wise, so it cannot be gathered by row",
                [(path_names(step.tree(step.grads))[i], f"state {found}, table is {shape}")],
                _USE_ANOTHER,
            )
        )
