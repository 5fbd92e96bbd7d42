"""Taking an optimizer's own state out of our wrappers, and putting it in."""

import functools
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax

from optx_safe._base.boxes import unboxed
from optx_safe._base.coded import boxes_outside, is_codes
from optx_safe._base.dtypes import INT32, as_array, cast, dtype_of, is_traced, shape_of, widened
from optx_safe._base.trees import Tree
from optx_safe._contract import checks
from optx_safe._contract.checks import ErrorWording
from optx_safe._contract.refuse_if import refuse_if
from optx_safe._numerics import codes, devices, marks, noise
from optx_safe._readers.live_state import require_live
from optx_safe._readers.metrics import metrics
from optx_safe._stages import walk
from optx_safe._stages.buffers import buffers
from optx_safe._states import AccumulateState

State = TypeVar("State")
_WHO = "from_plain_state"
_PLAIN = ErrorWording(
    "`plain`",
    "state leaves",
    "what `like` holds",
    "`like` holds",
    "Pass the state of the same optimizer, for parameters of the same shapes. Widen one for "
    "half-precision parameters first, as in optax.tree.cast_like(plain, plain_state(like)).",
    always=True,
)
_WRAPPED = _PLAIN._replace(
    remedy="A state that still has wrappers needs those of `like`, with the same settings but for "
    "those of quantize_state. Pass plain_state(state) to leave them behind."
)
_NO_COUNT = (
    f"{_WHO}: the schedule for `every_k` would start again, since `plain` does not count the steps "
    "of its window.\nPass the state with its wrappers, or set `gradient_step` in `like`."
)


def plain_state(state: optax.OptState) -> Any:
    """The state that the same stack would have without our wrappers, with its codes decoded.

    What the wrappers hold themselves is left behind: residuals (see `full_precision`), the loss
    scale, counts of skips, and the open window of `accumulate`, so flush that first. Optax's own
    wrappers, `adadelta` and `sgd` stay. It works under `jit`, where only what you use is decoded.

    Examples:
        >>> tx = optx_safe.mixed_precision(optx_safe.quantize_state(optax.trace(0.9)))
        >>> w = jnp.ones((64, 64), jnp.bfloat16)
        >>> _, state = tx.update(w, tx.init(w), w)
        >>> optx_safe.plain_state(state).trace[0, :2]
        Array([1., 1.], dtype=float32)
    """
    require_live("plain_state", state)
    stored = boxes_outside(_without_wrappers(state))
    return jax.tree.map(lambda x: codes.decode(x) if is_codes(x) else x, stored, is_leaf=is_codes)


def from_plain_state(plain: optax.OptState, like: State) -> State:
    """`like` with `plain` in it, encoded as `like` is: the inverse of `plain_state`.

    It works under `jit`. The result shares arrays with both arguments.

    Args:
        plain: The state of the same stack without our wrappers. If it still has those of `like`,
            in any order, what they hold comes along too. So a run can change that order, or its
            `bits`, `min_size` or `keep`, and lose nothing else.
        like: A state of the whole stack, such as `tx.init(params)`. It supplies the wrappers' own
            fields: residuals, the loss scale and the window. A new window takes its count of steps
            from the optimizer inside it, so that a schedule for `every_k` carries on.

    Raises:
        StructureError: If `plain` has missing or extra leaves.
        DtypeError: If a leaf has another dtype than `plain_state(like)` has.
        ShapeError: If a leaf has another shape.
        ValueError: If `every_k` is a schedule, and `plain` does not count its window's steps.

    Examples:
        >>> w, adam = jnp.ones((64, 64)), optax.adam(1e-3)
        >>> _, plain = adam.update(w, adam.init(w))
        >>> state = optx_safe.from_plain_state(plain, optx_safe.quantize_state(adam).init(w))
        >>> print(optx_safe.metrics(state)["steps"], type(state.inner_state[0].mu).__name__)
        1 Codes
    """
    require_live(_WHO, (plain, like))
    given, target = unboxed(plain), unboxed(like)
    held, treedef = jax.tree.flatten(target, is_leaf=is_codes)
    places = treedef.unflatten(range(len(held)))
    is_plain = not _wrappers(given)
    if is_plain:
        wording, target, places = _PLAIN, _without_wrappers(target), _without_wrappers(places)
    else:
        wording = _WRAPPED
        if sorted(_wrapper_names(given)) == sorted(_wrapper_names(target)):
            given, target, places = map(_taken_apart, (given, target, places))
            given["plain"] = _with_wide_sums(given["plain"], target["plain"])
    found, expected = (jax.tree.map(codes.abstract, x, is_leaf=is_codes) for x in (given, target))
    checks.require_alike(_WHO, wording, found, expected)
    table = noise.dither_table(jnp.uint32(0), len(held), jnp.uint32(0))
    for i, value in zip(jax.tree.leaves(places), jax.tree.leaves(given, is_codes), strict=True):
        held[i] = _stored_like(value, held[i], table, i)
    state = treedef.unflatten(held)
    if is_plain:
        state = walk.map_nodes(_with_steps_counted, state)
    return jax.tree.structure(like).unflatten(jax.tree.leaves(state))


def _wrappers(state: Tree) -> list[walk.Node]:
    return [node for node in walk.nodes(state) if node.stage.is_our_wrapper]


def _wrapper_names(state: Tree) -> list[str]:
    return [node.stage.name for node in _wrappers(state)]


def _taken_apart(state: Tree) -> dict[str, Tree]:
    """The plain state and each wrapper's own fields, in a form that does not show their order."""
    parts: dict[str, Tree] = {"plain": _without_wrappers(state)}
    for own, stage in _wrappers(state):
        fields = {name: x for name, x in own._asdict().items() if name != stage.inner}
        if not stage.rounding:  # Inside `mixed_precision` a wrapper sees other dtypes than outside.
            del fields["dtypes"]
        parts.setdefault(stage.name, []).append(fields)
    return parts


def _with_wide_sums(plain: Tree, like: Tree) -> Tree:
    """`optax.MultiSteps` sums in its parameters' dtype, which is float32 in `mixed_precision`."""
    leaves, treedef = jax.tree.flatten(plain, is_leaf=is_codes)
    wanted = jax.tree.leaves(like, is_leaf=is_codes)
    for node in walk.nodes(treedef.unflatten(range(len(leaves)))):
        for i in jax.tree.leaves(node.sums) if len(wanted) == len(leaves) else ():
            if dtype_of(wanted[i]) == widened(dtype_of(leaves[i])):
                leaves[i] = cast(leaves[i], dtype_of(wanted[i]))
    return treedef.unflatten(leaves)


def _with_steps_counted(node: walk.Node) -> Any:
    state = node.state
    if not isinstance(state, AccumulateState):
        return state
    is_new = state.gradient_step == 0
    counts = [x for name, x in metrics(node.inner).items() if name.split("/")[-1] == "steps"]
    if counts and not buffers(node.inner):
        counted = functools.reduce(jnp.maximum, counts).astype(INT32)
        steps = jnp.where(is_new, counted, state.gradient_step)
    else:
        scheduled = marks.is_marked(state.total_weight).all()
        steps = refuse_if(is_new & scheduled, _NO_COUNT, state.gradient_step)
    return state._replace(gradient_step=_placed_like(steps, state.gradient_step))


def _without_wrappers(state: Tree) -> Tree:
    return walk.map_nodes(
        lambda node: node.inner if node.stage.is_our_wrapper else node.state, state
    )


def _stored_like(value: Any, like: Any, table: jax.Array, index: int) -> Any:
    if is_codes(value) and not _same_form(value, like):
        value = codes.decode(value)
    if is_codes(like) and not is_codes(value):
        seeds = noise.Seeds.of(table, index)
        values = _placed_like(value, *like.codes.values())
        value = codes.first_codes(values, like.header, seeds, bits=codes.dtype_and_bits(like)[1])
    return jax.tree.map(_placed_like, value, like)


def _same_form(stored: Any, like: Any) -> bool:
    return (
        is_codes(like)
        and stored.codes.keys() == like.codes.keys()
        and shape_of(stored.header) == shape_of(like.header)
    )


def _placed_like(value: Any, like: Any) -> jax.Array:
    value = jnp.asarray(as_array(value), dtype_of(value))
    if is_traced(value) or is_traced(like):
        return devices.resharded_like(value, like)
    return jax.device_put(value, like.sharding) if getattr(like, "committed", False) else value
