"""The rates and the quirks of each platform. They steer plans, and change no result."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optx_safe._ir.platforms import platform_of
from optx_safe._ir.program import Var


class Target(NamedTuple):
    """Rates are what one device sustains in a second. Only their ratios matter to a plan."""

    half_flops: float  # Of matrix products.
    float32_flops: float
    bandwidth: float  # Bytes to and from memory.
    elements: float  # The results of elementwise operations, fused or not.
    launch: float  # The seconds that it takes to start a kernel.
    link: float  # Bytes to and from other devices.
    # XLA orders the operations of a task as it likes, and leaves gaps between buffers.
    margin: float = 1.1  # On what a task needs besides its results.
    margin_in_half: float = 1  # A further one, if the task has products in half precision.
    margin_without_cuts: float = 1.15  # And if one task has the whole model.
    reserve: float = 0.005  # On all bytes that are held, for libraries and those gaps.

    has_ragged_products: bool = False  # Otherwise each group gets a masked copy of all rows.
    # It fuses into reductions and concatenations, computes a value again for each reader if that
    # saves traffic, and makes several results in one kernel.
    fuses_freely: bool = True
    # Once an update's values for each row leave its cache, it stores what their reductions read.
    # With a gradient in float32, an eighth as many rows will do that.
    cached_rows: float = math.inf
    # A collective's result has its axis first in memory, and hands that layout on to a whole stack.
    spreads_layouts: bool = False
    widens_products: bool = False  # It multiplies half precision in float32.
    copies_layouts: bool = False  # It copies the operands of some products and loops.
    runs_readers_late: bool = False  # Its order of operations does not go by their bytes.
    fills_early: bool = False  # A task starts by zeroing all that its loops will write by rows.
    holds_all_rows: bool = False  # A turn may take its rows of every array at its start.
    # It stores each element's counters for random bits, and its indices for a maximum's place.
    stores_indices: bool = False
    widens_to_slice: bool = False  # It makes a whole bfloat16 array float32, to take some rows.


# An H100, with NVLink. Its float32 products are in TF32.
_GPU = Target(
    650e12,
    325e12,
    2.8e12,
    math.inf,
    launch=3e-6,
    link=360e9,
    cached_rows=2**18,
    spreads_layouts=True,
)
# A v5p, from its data sheet.
_TPU = Target(320e12, 320e12, 2.2e12, math.inf, launch=1e-6, link=400e9, has_ragged_products=True)
# Two cores of an AMD EPYC, with AVX2.
_CPU = Target(
    60e9,
    65e9,
    15e9,
    8e9,
    launch=1e-6,
    link=5e9,
    margin=1.15 if jax.__version_info__ >= (0, 10) else 1.25,
    margin_in_half=1 if jax.__version_info__ >= (0, 11) else 1.3,
    margin_without_cuts=1.4,
    reserve=0,
    fuses_freely=False,
    widens_products=True,
    copies_layouts=True,
    runs_readers_late=True,
    fills_early=True,
    holds_all_rows=True,
    stores_indices=True,
    widens_to_slice=jax.__version_info__ < (0, 11),
)


def target_of(variables: Iterable[Var]) -> Target:
    return {"cpu": _CPU, "tpu": _TPU}.get(platform_of(variables), _GPU)


def widens_to_slice(var: Var) -> bool:
    return var.dtype == jnp.bfloat16 and target_of([var]).widens_to_slice
