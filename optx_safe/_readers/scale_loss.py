"""Scaling a loss by the scale that a state holds."""

import jax
import jax.numpy as jnp
import optax

from optx_safe._base.boxes import unboxed
from optx_safe._base.dtypes import dtype_of, widened
from optx_safe._stages import walk


def scale_loss(loss: jax.typing.ArrayLike, state: optax.OptState) -> jax.Array:
    """Multiplies `loss`, in at least float32, by the scale of the `loss_scaling` in `state`.

    Args:
        loss: The loss that is about to be differentiated.
        state: An optimizer state that holds one `loss_scaling`, at any depth.

    Raises:
        ValueError: If `state` holds no loss scale, or several.

    Examples:
        >>> tx = optx_safe.mixed_precision(optx_safe.loss_scaling(optax.adam(1e-3)))
        >>> optx_safe.scale_loss(jnp.float16(4.0), tx.init(jnp.zeros(2, jnp.float16)))
        Array(131072., dtype=float32)
    """
    found = [getattr(own, stage.loss_scale) for own, stage in walk.nodes(state) if stage.loss_scale]
    if len(found) != 1:
        raise ValueError(
            f"scale_loss: `state` holds {len(found)} loss scales, expected 1.\n"
            "Wrap the whole optimizer in loss_scaling once, and call scale_loss(loss, state)."
        )
    dtype = widened(dtype_of(loss))
    return jnp.asarray(loss, dtype) * jnp.asarray(unboxed(found[0]), dtype)
