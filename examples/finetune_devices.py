"""Spreading a run over all devices. What it computes does not depend on how many there are."""

import math
from typing import Any

import jax
import numpy as np
from finetune_files import Rows
from gpt2 import PADDING


def _sharding(*spec: str | None) -> jax.NamedSharding:
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))
    return jax.NamedSharding(mesh, jax.P(*spec))


def sharding_of(path: Any, array: Any) -> jax.NamedSharding:
    """As in FSDP: along the first axis that the devices divide, but not that of the layers."""
    first = jax.tree_util.DictKey("layers") in path
    axes = [i for i in range(first, array.ndim) if array.shape[i] % jax.device_count() == 0]
    return _sharding(*[None] * axes[0], "data") if axes else _sharding()


def in_turn(micro_batches: int) -> int:
    """How many micro-batches are left to run one after another."""
    return math.ceil(micro_batches / jax.device_count())


def spread(rows: Rows, micro_batches: int) -> jax.Array:
    """Rows of padding, which weigh nothing, give each device as many as the others."""
    missing = -len(rows) % (in_turn(micro_batches) * jax.device_count())
    padded = np.pad(rows, [(0, missing), (0, 0)], constant_values=PADDING)
    return jax.device_put(padded, _sharding("data"))
