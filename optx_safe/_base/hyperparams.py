"""Validation of hyper-parameters. Always on; a traced value is checked for dtype and shape only."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optx_safe._base.dtypes import (
    Dtype,
    dtype_of,
    is_half,
    is_key,
    is_numeric,
    is_real_float,
    is_traced,
    shape_of,
)
from optx_safe._base.errors import DtypeError

# A Python number, or an array of shape ().
Scalar = Any


class Range(NamedTuple):
    description: str
    contains: Callable[[float], bool]


NON_NEGATIVE = Range("a finite number of at least 0", lambda x: 0 <= x < math.inf)
POSITIVE = Range("a finite number above 0", lambda x: 0 < x < math.inf)
UNIT_INTERVAL = Range("a number from 0 to 1", lambda x: 0 <= x <= 1)


def known_value(value: Scalar) -> Any:
    """`value` as a Python number, or `None` while it is traced."""
    if is_traced(value):
        return None
    number = np.asarray(value).item()
    return number.real if number.imag == 0 else number


def check_number(
    who: str, name: str, value: Any, allowed: Range, *, kinds: str = "iufVc", hint: str = ""
) -> None:
    """`kinds` are NumPy's letters for kinds of dtype; bfloat16 has "V".

    Complex is among them because `inject_hyperparams` casts numbers to the parameters' dtype.
    """
    dtype = dtype_of(value)
    if not is_numeric(dtype) or dtype.kind not in kinds or shape_of(value):
        got = f"an array of {dtype} and shape {value.shape}" if hasattr(value, "shape") else None
        got = got or f"{value!r:.80}"
    else:
        got = known_value(value)
        if got is None or (not isinstance(got, complex) and allowed.contains(got)):
            return
    raise ValueError(f"{who}: `{name}` must be {allowed.description}, got {got}.{hint}")


def check_schedulable(who: str, name: str, value: Any, *, hint: str = "") -> None:
    if not callable(value):
        check_number(who, name, value, NON_NEGATIVE, hint=hint)


def check_precise(who: str, name: str, value: Any, allowed: Range) -> None:
    """For a number that half precision would change beyond recognition."""
    if is_half(dtype_of(value)):
        raise DtypeError(
            f"{who}: `{name}` is {dtype_of(value)}, which is too coarse for it "
            "(0.999 is 1.0 in bfloat16, and 1e-8 is 0 in float16).\n"
            "Pass a Python float or a float32 array; with optax.inject_hyperparams, "
            "pass hyperparam_dtype=jnp.float32."
        )
    check_number(who, name, value, allowed)


def check_integer(who: str, name: str, value: Any, minimum: int) -> None:
    allowed = Range(f"an integer of at least {minimum}", lambda x: minimum <= x < 2**31)
    check_number(who, name, value, allowed, kinds="iu")


def check_static_integer(who: str, name: str, value: Any, minimum: int) -> None:
    if is_traced(value):
        raise ValueError(
            f"{who}: `{name}` sets a shape, so it cannot be traced. "
            f"With optax.inject_hyperparams, pass static_args={name!r}."
        )
    check_integer(who, name, value, minimum)


def check_flag(who: str, name: str, value: Any) -> None:
    check_number(who, name, value, Range("True or False", lambda x: x in (0, 1)), kinds="biu")


def check_choice(who: str, name: str, value: Any, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{who}: `{name}` must be one of {listed}, got {value!r}.")


def check_key(who: str, key: Any) -> None:
    dtype, shape = dtype_of(key), shape_of(key)
    raw = dtype == jnp.uint32 and len(shape) == 1
    single = not shape and (is_key(dtype) or getattr(dtype, "kind", None) in ("i", "u"))
    if not (key is None or raw or single):
        raise ValueError(f"{who}: `key` must be one PRNG key or an integer, got {key!r:.80}.")


def float_dtype(
    who: str, name: str, value: Any, accepts: Callable[[Dtype], bool] = is_real_float
) -> Dtype | None:
    """An optional dtype argument, as the dtype that JAX would use for it."""
    if value is None:
        return None
    try:
        dtype = jax.dtypes.canonicalize_dtype(jnp.dtype(value))
    except TypeError:
        dtype = None
    if dtype is None or not accepts(dtype):
        raise ValueError(f"{who}: `{name}` must be a floating-point dtype, got {value!r}.")
    return dtype


def coefficient(value: Any, dtype: Dtype, count: jax.Array | None = None) -> Scalar:
    """A hyper-parameter or its schedule's value, ready for arithmetic in `dtype`.

    Python numbers stay in Python, where `1 - rho` keeps all its digits.
    """
    value = value(count) if callable(value) else value
    if isinstance(value, int | float):
        return float(value)
    return jnp.real(jnp.asarray(value)).astype(dtype)
