"""A refusal that depends on a value, and so under `jit` has to wait until the step runs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optx_safe._base.dtypes import BOOL, is_traced


def refuse_if(wrong: Any, text: str, result: Any) -> Any:
    """Returns `result`, unless `wrong`. Use what it returns, or the check is compiled away."""

    def check(wrong: Any) -> Any:
        if np.any(wrong):
            raise ValueError(text)
        return np.asarray(wrong)

    if not is_traced(wrong):
        check(wrong)
        return result

    def ask_the_host() -> jax.Array:
        like = jax.ShapeDtypeStruct((), BOOL)
        return jax.pure_callback(check, like, wrong, vmap_method="expand_dims") & wrong

    # A sound step never leaves the device.
    failed = jax.lax.cond(wrong, ask_the_host, lambda: wrong)
    return jnp.where(failed, 0, result)
