"""Taking the true weights out of half-precision parameters and their state, and putting them in."""

import collections
from typing import Any, TypeVar

import jax
import optax

from optx_safe._base import hyperparams as hyper
from optx_safe._base.dtypes import (
    Dtype,
    as_array,
    cast,
    dtype_of,
    from_record,
    is_half,
    is_traced,
    is_trainable,
    shape_of,
    widened,
)
from optx_safe._base.errors import StructureError, message
from optx_safe._base.trees import Path, Tree, by_path, path_name
from optx_safe._contract import checks
from optx_safe._contract.checks import PARAMS
from optx_safe._inspection import ownership
from optx_safe._numerics import compensation, rounding
from optx_safe._readers.live_state import require_live
from optx_safe._stages import walk

Params = TypeVar("Params")
State = TypeVar("State")
_WEIGHTS = PARAMS._replace(
    argument="the tree of weights",
    remedy="Pass the weights of the model that this state was made for.",
    always=True,
)


def full_precision(
    params: Params,
    state: optax.OptState,
    *,
    device: Any = None,
) -> Params:
    """The true weights: each parameter plus its residual, in at least float32.

    Export and evaluate these. A plain cast leaves out what training has put into the residuals.
    Leaves that are not floats come back as they are.

    Args:
        params: The parameters.
        state: Their optimizer state, with `mixed_precision` at any depth, or none.
        device: Where to put each leaf before the next is made, such as `jax.devices("cpu")[0]`.
            The accelerator then never holds all the weights in float32.

    Examples:
        >>> tx = optx_safe.mixed_precision(optx_safe.sgd(2.0**-10))
        >>> x = jnp.bfloat16(1.0)
        >>> update, state = tx.update(x, tx.init(x), x)
        >>> print(x + update, optx_safe.full_precision(x + update, state))
        1 0.99902344
    """
    who, residuals = "full_precision", _residuals("full_precision", state, params)
    dtypes, leaves = _dtypes_at_init(who, state, params), by_path(params)
    pairs = [(dtype_of(x), dtypes[p] if p in residuals else dtype_of(x)) for p, x in leaves.items()]
    checks.require_dtypes(who, _WEIGHTS, params, pairs)

    def true_weight(path: Path, leaf: Any) -> Any:
        if path in residuals:
            return compensation.true_weight(as_array(leaf), residuals[path])
        if not is_trainable(dtype_of(leaf)):
            return leaf
        if is_half(dtype_of(leaf)) and is_traced(leaf):
            return rounding.as_stored(as_array(leaf))
        return cast(as_array(leaf), widened(dtype_of(leaf)))

    def moved(path: Path, leaf: Any) -> Any:
        weight = true_weight(path, leaf)
        if device is None or not isinstance(weight, jax.Array):
            return weight
        return jax.block_until_ready(jax.device_put(weight, device))

    return jax.tree.map_with_path(moved, params)


def from_full_precision(
    wide: Params, state: State, *, donate: bool = False
) -> tuple[Params, State]:
    """Splits true weights into parameters and residuals: the inverse of `full_precision`.

    Use it to start from a float32 checkpoint, or after editing the true weights. Only residuals
    change in `state`. Where it has none, the weights are rounded to nearest.

    Args:
        wide: The weights, in any float dtype.
        state: An optimizer state for them, new or from a run in progress.
        donate: Whether to use up `wide` and the old residuals, leaf by leaf. Each is then freed
            before the next leaf is split.

    Returns:
        The parameters in the dtypes that `init` saw, and the state. A leaf that no stage of this
        package has seen, as in a frozen group of `optax.partition`, comes back as it is;
        `guard` around the partition sees them all.

    Examples:
        >>> tx = optx_safe.mixed_precision(optax.adam(1e-3))
        >>> wide = jnp.float32(1 + 2.0**-10)
        >>> x, state = optx_safe.from_full_precision(wide, tx.init(wide.astype(jnp.bfloat16)))
        >>> print(x.dtype, x, optx_safe.full_precision(x, state) == wide)
        bfloat16 1 True
    """
    who = "from_full_precision"
    hyper.check_flag(who, "donate", donate)
    residuals = _residuals(who, state, wide)
    dtypes = _dtypes_at_init(who, state, wide, every=True)

    def split(path: Path, leaf: Any) -> Any:
        if not (is_trainable(dtype_of(leaf)) and is_trainable(dtypes.get(path))):
            return leaf
        if path not in residuals:
            return cast(as_array(leaf), dtypes[path])
        param, residuals[path] = compensation.split(as_array(leaf), residuals[path], dtypes[path])
        return param

    uses = collections.Counter(map(id, jax.tree.leaves((wide, state))))

    def split_and_free(path: Path, leaf: Any) -> Any:
        old = [leaf, *jax.tree.leaves(residuals.get(path))]
        param = split(path, leaf)
        new = jax.block_until_ready([param, *jax.tree.leaves(residuals.get(path))])
        for array in old:
            # An array may stand in two places, or come back as it is.
            uses[id(array)] -= not any(array is other for other in new)
            if isinstance(array, jax.Array) and not (uses[id(array)] or is_traced(array)):
                array.delete()
        return param

    def renewed(node: walk.Node) -> Any:
        if not node.stage.rounding:
            return node.state
        new = jax.tree.map_with_path(lambda path, _: residuals[path], node.residuals)
        return node.state._replace(**{node.stage.rounding.residuals: new})

    params = jax.tree.map_with_path(split_and_free if donate else split, wide)
    return params, walk.map_nodes(renewed, state)


def _residuals(who: str, state: Tree, params: Tree) -> dict[Path, Any]:
    require_live(who, state)
    found = {}
    for node in walk.nodes(state):
        found |= dict(jax.tree.leaves_with_path(node.residuals))
    leaves = by_path(params)
    if missing := [(path_name(path), "missing") for path in found if leaves.get(path) is None]:
        raise StructureError(
            message(f"{who}: the state has residuals for other weights", missing, _WEIGHTS.remedy)
        )
    pairs = [(shape_of(x), shape_of(found.get(path, x))) for path, x in leaves.items()]
    checks.require_shapes(who, _WEIGHTS, params, pairs)
    return found


def _dtypes_at_init(who: str, state: Tree, params: Tree, every: bool = False) -> dict[Path, Dtype]:
    """As the outermost stage that saw each leaf has recorded them: inner ones may see float32."""
    dtypes: dict[Path, Dtype] = {}
    unplaced: dict[ownership.SeenParams, list[Dtype]] = {}
    recording = walk.first(state, lambda stage: stage.dtypes is not None)
    for node, seen in ownership.params_seen(state, params):
        recorded = from_record(node.stage.dtypes)
        if not recorded or not any(node.state is one.state for one in recording):
            continue
        if len(seen) == len(recorded):
            dtypes = dict(zip(seen, recorded, strict=True)) | dtypes
        elif seen.certain or len(seen) < len(recorded):
            headline = f"{who}: there are {len(seen)} leaves, but `init` saw {len(recorded)}"
            raise StructureError(message(headline, [], _WEIGHTS.remedy))
        else:
            unplaced.setdefault(seen, []).extend(recorded)
    for seen, recorded in unplaced.items() if every else ():
        if len(recorded) != len(seen) or len(set(recorded)) > 1:
            raise ValueError(
                f"{who}: the state does not show which leaves belong to which group, since these "
                "keep nothing for each leaf.\nWrap the partition: guard(optax.partition(...))."
            )
        dtypes = dict.fromkeys(seen, recorded[0]) | dtypes
    return dtypes
