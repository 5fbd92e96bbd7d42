"""Reading from a state whether its last step was a real one."""

import jax
import jax.numpy as jnp
import optax

from optx_safe._readers.live_state import require_live
from optx_safe._stages import walk


def has_updated(state: optax.OptState) -> jax.Array:
    """Whether the call that returned `state` moved the weights.

    It is false after an idle micro-step or a skipped step, at any depth of chains and wrappers,
    `optax.MultiSteps` and `optax.apply_if_finite` included. In `optax.partition`, one group that
    stepped is enough; groups with no state, such as `optax.set_to_zero()`, do not count. An
    optimizer that never skips has always updated. That `optax.apply_if_finite` has given up and
    stepped shows only in a NaN or inf in the state inside it, so plain SGD hides it.

    Returns:
        A boolean array of shape `()`.

    Examples:
        >>> tx = optax.chain(optax.clip(1.0), optx_safe.accumulate(optx_safe.sgd(0.1), 2))
        >>> state = tx.init(jnp.zeros(1))
        >>> for _ in range(2):
        ...     _, state = tx.update(jnp.ones(1), state)
        ...     print(optx_safe.has_updated(state))
        False
        True
    """
    require_live("has_updated", state)
    return jnp.asarray(walk.stepped(state))
