"""FlashOptim's JAX port, if it is installed. Its Pallas kernels need a GPU."""

import importlib
import importlib.util
from typing import Any

import jax
import optax

INSTALLED = importlib.util.find_spec("flashoptim_jax") is not None
NAME = "flashoptim-jax"


def adamw(rate: Any, **settings: Any) -> Any:
    """It has `init` and `step`, and no `update`."""
    fused = jax.default_backend() == "gpu"
    module = importlib.import_module("flashoptim_jax")
    return module.flash_adamw(rate, **{"weight_decay": 1e-4} | settings, fused=fused)


def adam_updates(rate: float) -> optax.GradientTransformation:
    """For float32 parameters of zero, where the new parameters are the updates."""
    peer = adamw(rate, weight_decay=0.0, master_weight_bits=None)
    update: Any = lambda grads, state, params: peer.step(params, state, grads)  # noqa: E731
    return optax.GradientTransformation(peer.init, update)
