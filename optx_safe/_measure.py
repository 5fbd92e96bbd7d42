"""What real gradients show about one leaf. It runs in NumPy, which keeps subnormal numbers."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from optx_safe._dtypes import dtype_of, widened


def _on_host(leaf: Any) -> np.ndarray[Any, Any]:
    return np.asarray(leaf, dtype_of(leaf))


def _magnitude(leaf: Any) -> np.ndarray[Any, Any]:
    return np.abs(_on_host(leaf).astype(widened(dtype_of(leaf))))


def nonfinite_share(grad: Any) -> float:
    return float(np.mean(~np.isfinite(_magnitude(grad))))


def underflowed_share(grad: Any) -> float:
    """Subnormal gradients. Zeros are often real, as behind a ReLU.

    They count only in a float16 leaf in which no gradient reaches the normal range.
    """
    magnitude = _magnitude(grad)
    small = magnitude < float(jnp.finfo(dtype_of(grad)).tiny)
    if dtype_of(grad) == np.float16 and small.all():
        return 1.0
    return float(np.mean(small & (magnitude > 0)))


def lost_share(param: Any, update: Any, intended: Any) -> float | None:
    """Of the weights that a float32 run would move, those that `update` leaves as they are."""
    moving = _magnitude(intended) > 0
    if not moving.any():
        return None
    weight = _on_host(param)
    wide = widened(weight.dtype)
    with np.errstate(all="ignore"):
        landed = (weight.astype(wide) + _on_host(update).astype(wide)).astype(weight.dtype)
    return float(np.mean((landed == weight)[moving]))
