"""Scaling a loss by the scale that a state holds."""

import jax
import jax.numpy as jnp
import optax

from optx_safe._base.boxes import unboxed
from optx_safe._base.dtypes import dtype_of, widened
from optx_safe._readers.live_state import require_live
from optx_safe._stages import walk
from optx_safe._stages.order import check_order


def scale_loss(loss: jax.typing.ArrayLike, state: optax.OptState) -> jax.Array:
    """Multiplies `loss`, in at least float32, by the scale of the `loss_scaling` in `state`.

    Args:
        loss: The loss that is about to be differentiated.
        state: An optimizer state that holds one `loss_scaling`, at any depth.

    Raises:
        ValueError: If `state` holds no loss scale, or several, or if some stage would get
            gradients that are still scaled.

    Examples:
        >>> tx = optx_safe.mixed_precision(optx_safe.loss_scaling(optax.adam(1e-3)))
        >>> optx_safe.scale_loss(jnp.float16(4.0), tx.init(jnp.zeros(2, jnp.float16)))
        Array(131072., dtype=float32)
    """
    require_live("scale_loss", state)
    found = walk.loss_scales(state)
    if len(found) != 1:
        raise ValueError(
            f"scale_loss: `state` holds {len(found)} loss scales, expected 1.\n"
            "Wrap the whole optimizer in loss_scaling once, and call scale_loss(loss, state)."
        )
    check_order(state, prefix="scale_loss: ")
    _refuse_unscaled_groups(state)
    dtype = widened(dtype_of(loss))
    return jnp.asarray(loss, dtype) * jnp.asarray(unboxed(found[0]), dtype)


def _refuse_unscaled_groups(state: optax.OptState) -> None:
    level = walk.outermost(state)
    scaled = next(node for node in level if walk.loss_scales(node.state))
    if scaled.stage.loss_scale:
        return
    others = [node for node in level if node is not scaled and node.is_group]
    if scaled.is_group and not all(map(walk.is_frozen_group, others)):
        raise ValueError(
            "scale_loss: only one group has loss_scaling, and nothing would unscale the gradients "
            "of the others.\nPut the partition inside it: loss_scaling(optax.partition(...))."
        )
    _refuse_unscaled_groups(scaled.inner)
