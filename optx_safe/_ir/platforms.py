"""The platform that a program will be compiled for, as far as tracing can tell.

It is a guess, since a trace may be lowered for any platform. So no result may depend on it.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
from jax import lax

from optx_safe._ir.program import Op, Program, Var

_assumed: contextvars.ContextVar[str | None] = contextvars.ContextVar("platform", default=None)
_TUNED = "tuned_for_the_platform"


def platform_of(variables: Iterable[Var]) -> str:
    """That of their mesh, or else of the call's arrays, or else JAX's default."""
    for var in variables:
        mesh = getattr(getattr(var.aval, "sharding", None), "mesh", None)
        if device := getattr(mesh, "abstract_device", None):
            kind = device.device_kind.lower()
            return "cpu" if kind == "cpu" else "tpu" if "tpu" in kind else "cuda"
    return _assumed.get() or platform_of_arrays(())


def platform_of_arrays(arrays: Iterable[Any]) -> str:
    """Where JAX would run a call on them. They may be shapes."""
    device = jax.default_device.value or jax.default_backend()
    for array in arrays:
        sharding = getattr(array, "committed", True) and getattr(array, "sharding", None)
        if isinstance(sharding, jax.sharding.Sharding):
            with contextlib.suppress(ValueError):  # An abstract mesh has no devices.
                device = next(iter(sharding.device_set))
                break
    name = getattr(device, "platform", device)
    return "cuda" if name == "gpu" else name


@contextlib.contextmanager
def assumed(platform: str) -> Iterator[None]:
    """The type of an array on one device does not say which that is."""
    token = _assumed.set(platform)
    try:
        yield
    finally:
        _assumed.reset(token)


def tuned(*operands: Any, **branches: Callable[..., Any]) -> Any:
    """`lax.platform_dependent`, for branches that differ only in speed. Any of them will do."""
    with jax.named_scope(_TUNED):
        return lax.platform_dependent(*operands, **branches)


def is_tuned(cond: Op) -> bool:
    return str(cond.scope).endswith(_TUNED)


def depends_on_the_platform(op: Op) -> bool:
    return bool(op.params.get("branches_platforms"))


def only_branch(cond: Op) -> Program | None:
    """The default one, if all others are for the inside of a Pallas kernel, as in `jnp.diag`."""
    others = {name for names in cond.params.get("branches_platforms") or () for name in names or ()}
    return branch_for(cond, "") if others == {"mosaic"} else None


def branch_for(cond: Op, platform: str) -> Program | None:
    """Of a `lax.platform_dependent`. `None` for any other operation."""
    for names, body in zip(cond.params.get("branches_platforms") or (), cond.bodies, strict=False):
        if not names or platform in names:
            return body
    return None
