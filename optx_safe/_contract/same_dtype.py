"""A check that a set of arrays shares one float dtype."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from optx_safe._base.dtypes import FLOAT32, dtype_of, is_real_float
from optx_safe._base.errors import DtypeError, message
from optx_safe._base.hyperparams import float_dtype
from optx_safe._base.trees import path_name
from optx_safe._contract import checks

_WHO = "assert_same_float_dtype"


def assert_same_float_dtype(tree: Any, dtype: DTypeLike | None = None) -> np.dtype[Any]:
    """Checks that all leaves have one real floating-point dtype, and returns it.

    Args:
        tree: A pytree or any iterable of pytrees, a generator included. `None` is skipped.
        dtype: The dtype to require. By default it is that of the first leaf.

    Returns:
        The common dtype. With no leaves, `dtype` or else float32.

    Raises:
        DtypeError: If a leaf is not a real float, or differs from `dtype` or the first leaf.
        ValueError: If `dtype` is not a floating-point dtype.

    Examples:
        >>> optx_safe.assert_same_float_dtype(jnp.ones(n, "bfloat16") for n in (1, 2))
        dtype(bfloat16)
        >>> optx_safe.assert_same_float_dtype({"a": 1.0, "b": jnp.float16(1)})
        Traceback (most recent call last):
        optx_safe.DtypeError: assert_same_float_dtype: 1 of 2 items is not float32
          b   float16, but item a is float32
        Cast to one dtype, for example with optax.tree.cast(tree, jnp.float32).
    """
    required = float_dtype(_WHO, "dtype", dtype)
    opaque = jax.tree_util.all_leaves([tree]) and not hasattr(tree, "dtype")
    if opaque and isinstance(tree, Iterable) and not isinstance(tree, str | bytes):
        tree = list(tree)
    found = [dtype_of(leaf) for leaf in jax.tree.leaves(tree)]
    first = next((i for i, own in enumerate(found) if is_real_float(own)), None)
    common = required if required is not None else FLOAT32 if first is None else found[first]
    if not checks.refused(((own, common) for own in found), always=True):
        return common

    paths = [path_name(path) for path, _ in jax.tree.leaves_with_path(tree)]
    if required is not None:
        reason = f"but `dtype` is {common}"
    else:
        reason = "not a real float" if first is None else f"but item {paths[first]} is {common}"
    rows = [(p, f"{own}, {reason}") for p, own in zip(paths, found, strict=True) if own != common]
    verb = "is" if len(rows) == 1 else "are"
    headline = f"{_WHO}: {len(rows)} of {len(found)} items {verb} not {common}"
    remedy = f"Cast to one dtype, for example with optax.tree.cast(tree, jnp.{common})."
    raise DtypeError(message(headline, rows, remedy))
