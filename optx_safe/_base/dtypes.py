"""What dtype a leaf has, what it is computed in, and how a state remembers it."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ref import AbstractRef

# A NumPy or PRNG key dtype, or the name of the type of a leaf that is no array.
Dtype = Any
# See `to_record`.
Record = Any

FLOAT32 = np.dtype("float32")
INT32 = np.dtype("int32")
BOOL = np.dtype("bool")
NOT_AN_ARRAY = "None"


def dtype_of(leaf: Any) -> Dtype:
    """The dtype that `leaf` has inside `jit`, so that eager and traced checks agree."""
    if leaf is None:
        return NOT_AN_ARRAY
    if isinstance(leaf, bool | int | float | complex):
        return jax.dtypes.canonicalize_dtype(np.result_type(leaf))
    dtype = getattr(leaf, "dtype", None)
    if isinstance(dtype, np.dtype):
        return jax.dtypes.canonicalize_dtype(dtype)
    return dtype if is_key(dtype) else type(leaf).__name__


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)  # pyright: ignore[reportAttributeAccessIssue]


def is_concrete(value: Any) -> bool:
    """Whether it is a JAX array with values. It is quick enough for each leaf in each step."""
    return _is_a_concrete_type(type(value))


@functools.cache
def _is_a_concrete_type(kind: type) -> bool:
    return issubclass(kind, jax.Array) and not issubclass(kind, jax.core.Tracer)  # pyright: ignore[reportAttributeAccessIssue]


def as_array(leaf: Any) -> Any:
    """A JAX array for anything that holds numbers. `None` and abstract leaves stay as they are."""
    # To JAX 0.7, a traced reference is no `Ref`.
    if isinstance(leaf, jax.Ref) or isinstance(getattr(leaf, "aval", None), AbstractRef):
        return leaf[...]
    kept = leaf is None or isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)
    return leaf if kept else jnp.asarray(leaf)


def strong(leaf: Any) -> Any:
    """A weak type would change in the first step, and so have the second one traced again."""
    is_concrete = is_array(leaf) and not isinstance(leaf, jax.ShapeDtypeStruct)
    return jnp.asarray(leaf, dtype_of(leaf)) if is_concrete and jax.typeof(leaf).weak_type else leaf


def cast(leaf: Any, dtype: Dtype) -> Any:
    if leaf is None or leaf.dtype == dtype:
        return leaf
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=leaf.sharding)
    return leaf.astype(dtype)


def shape_of(leaf: Any) -> tuple[int, ...]:
    return tuple(getattr(leaf, "shape", ()))


def is_key(dtype: Dtype) -> bool:
    return hasattr(dtype, "type") and jnp.issubdtype(dtype, jax.dtypes.prng_key)


def is_array(leaf: Any) -> bool:
    """Whether `jit` takes `leaf` as an argument."""
    return not isinstance(dtype_of(leaf), str)


def is_numeric(dtype: Dtype) -> bool:
    return isinstance(dtype, np.dtype) and (dtype.kind in "biu" or is_trainable(dtype))


@functools.cache
def is_trainable(dtype: Dtype) -> bool:
    return isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jnp.inexact)


def is_real_float(dtype: Dtype) -> bool:
    return is_trainable(dtype) and dtype.kind != "c"


def is_half(dtype: Dtype) -> bool:
    """Whether `dtype` is a float narrower than float32."""
    return is_trainable(dtype) and dtype.itemsize < FLOAT32.itemsize


def widened(dtype: Dtype) -> Dtype:
    """The dtype of arithmetic and state for a leaf of `dtype`."""
    return FLOAT32 if is_half(dtype) else dtype


def overridden(dtype: Dtype, override: Dtype | None) -> Dtype:
    """`override` for a real leaf. A complex one keeps its dtype, or it would lose a part."""
    return override if override is not None and is_real_float(dtype) else dtype


def storage_dtype(dtype: Dtype, requested: Dtype | None = None) -> Dtype | None:
    """The dtype of the buffer that a parameter of `dtype` gets. A frozen one gets none."""
    return overridden(widened(dtype), requested) if is_trainable(dtype) else None


def scalar_dtype(dtypes: Sequence[Dtype]) -> Dtype:
    """The real dtype of a scalar that must be as precise as the widest of `dtypes`."""
    real = (jnp.finfo(dtype).dtype for dtype in set(dtypes) if is_trainable(dtype))
    return max((FLOAT32, *real), key=lambda dtype: dtype.itemsize)


def to_record(dtypes: Sequence[Dtype]) -> Record:
    """Spells `dtypes` as `{"float32*2,int32*1": ()}`: static under `jit`, and holds no array.

    Unlike a custom pytree node, this passes through every checkpoint library.
    """
    if not dtypes:
        # `optax.tree.map_params` needs a leaf here when it probes `init` with no parameters.
        return jnp.zeros((), jnp.int32)
    kept = (dtype if is_numeric(dtype) else NOT_AN_ARRAY for dtype in dtypes)
    runs = (f"{dtype}*{len(list(run))}" for dtype, run in itertools.groupby(kept))
    return {",".join(runs): ()}


def from_record(record: Record) -> tuple[Dtype, ...]:
    return _parse(next(iter(record))) if isinstance(record, dict) else ()


@functools.lru_cache(maxsize=256)
def _parse(spelling: str) -> tuple[Dtype, ...]:
    dtypes: list[Dtype] = []
    for run in spelling.split(","):
        name, count = run.split("*")
        dtypes += [NOT_AN_ARRAY if name == NOT_AN_ARRAY else jnp.dtype(name)] * int(count)
    return tuple(dtypes)
