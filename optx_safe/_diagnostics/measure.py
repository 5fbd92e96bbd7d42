"""What real gradients show an audit. Shares are counted in NumPy, which keeps subnormals."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from optx_safe._base.differences import Row
from optx_safe._base.dtypes import cast, dtype_of, is_half, is_trainable, shape_of, widened
from optx_safe._base.trees import Leaves, Tree, abstract_call, flatten, trainable, widen
from optx_safe._diagnostics import findings as wording
from optx_safe._diagnostics.entries import Finding, Leaf
from optx_safe._inspection.expected_grads import abstract_grads, differentiated
from optx_safe._stages import walk

_LOST_ENOUGH = 0.5
_UNDERFLOWED_ENOUGH = 0.01


def lost_shares(
    tx: Any, params: Tree, grads: Tree, kept: Sequence[bool], extra_args: dict[str, Any]
) -> list[float | None]:
    def first_updates(params: Tree, grads: Tree) -> Leaves:
        state = tx.init(params)
        flush = {"flush": True} if walk.windows(state) else {}
        updates = tx.update(grads, state, params, **(flush | extra_args))[0]
        return flatten(differentiated(updates))[0]

    actual = intended = first_updates(params, grads)
    if any(is_half(dtype_of(weight)) for weight in flatten(params)[0]):
        # An update that underflows in half precision is lost too, and only a wide run shows it.
        wide = widen(params)
        dtypes = [*map(dtype_of, flatten(abstract_grads(abstract_call(tx.init, wide), wide))[0])]
        leaves, grads_def = flatten(trainable(grads))
        intended = first_updates(wide, grads_def.unflatten(map(cast, leaves, dtypes)))
    columns = zip(flatten(differentiated(params))[0], actual, intended, kept, strict=True)
    return [
        None if step is None else 0.0 if safe else _lost_share(weight, step, wanted)
        for weight, step, wanted, safe in columns
    ]


def with_shares(
    leaves: Sequence[Leaf | None], grads: Leaves, lost: Sequence[float | None]
) -> list[Leaf | None]:
    return [
        dataclasses.replace(
            leaf,
            lost_updates=share,
            nonfinite_grads=_nonfinite_share(grad),
            underflowed_grads=_underflowed_share(grad),
        )
        if leaf and is_trainable(dtype_of(grad)) and math.prod(shape_of(grad))
        else leaf
        for leaf, grad, share in zip(leaves, grads, lost, strict=True)
    ]


def findings(leaves: Sequence[Leaf]) -> list[Finding]:
    def worst_first(field: str, enough: float) -> list[Row]:
        shares = [(getattr(leaf, field) or 0.0, leaf.path) for leaf in leaves]
        shares.sort(key=lambda pair: -pair[0])
        return [
            (path, f"{100 * share:.3g}%") for share, path in shares if share and share >= enough
        ]

    return [
        *wording.about("lost-updates", worst_first("lost_updates", _LOST_ENOUGH)),
        *wording.about("nonfinite-gradients", worst_first("nonfinite_grads", 0.0)),
        *wording.about(
            "underflowed-gradients", worst_first("underflowed_grads", _UNDERFLOWED_ENOUGH)
        ),
    ]


def _on_host(leaf: Any) -> np.ndarray[Any, Any]:
    return np.asarray(leaf, dtype_of(leaf))


def _magnitude(leaf: Any) -> np.ndarray[Any, Any]:
    return np.abs(_on_host(leaf).astype(widened(dtype_of(leaf))))


def _nonfinite_share(grad: Any) -> float:
    return float(np.mean(~np.isfinite(_magnitude(grad))))


def _underflowed_share(grad: Any) -> float:
    """Subnormal gradients. Zeros are often real, as behind a ReLU.

    They count only in a float16 leaf in which no gradient reaches the normal range.
    """
    magnitude = _magnitude(grad)
    small = magnitude < float(jnp.finfo(dtype_of(grad)).tiny)
    if dtype_of(grad) == np.float16 and small.all():
        return 1.0
    return float(np.mean(small & (magnitude > 0)))


def _lost_share(param: Any, update: Any, intended: Any) -> float | None:
    """Of the weights that a float32 run would move, those that `update` leaves as they are."""
    moving = _magnitude(intended) > 0
    if not moving.any():
        return None
    weight = _on_host(param)
    wide = widened(weight.dtype)
    with np.errstate(all="ignore"):
        landed = (weight.astype(wide) + _on_host(update).astype(wide)).astype(weight.dtype)
    return float(np.mean((landed == weight)[moving]))
