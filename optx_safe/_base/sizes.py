"""Counting and showing bytes."""

import math

import jax

from optx_safe._base.dtypes import dtype_of, is_array, shape_of
from optx_safe._base.trees import Tree


def bytes_of(tree: Tree) -> int:
    arrays = filter(is_array, jax.tree.leaves(tree))
    return sum(math.prod(shape_of(leaf)) * dtype_of(leaf).itemsize for leaf in arrays)


def size_text(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"
