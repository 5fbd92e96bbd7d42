"""The platform that a program will be compiled for, as far as tracing can tell."""

from collections.abc import Iterable

import jax

from optx_safe._ir.program import Op, Program, Var


def platform_of(variables: Iterable[Var]) -> str:
    """That of their mesh, and otherwise JAX's default."""
    for var in variables:
        mesh = getattr(getattr(var.aval, "sharding", None), "mesh", None)
        if device := getattr(mesh, "abstract_device", None):
            kind = device.device_kind.lower()
            return "cpu" if kind == "cpu" else "tpu" if "tpu" in kind else "cuda"
    return {"gpu": "cuda"}.get(jax.default_backend(), jax.default_backend())


def branch_for(cond: Op, platform: str) -> Program | None:
    """Of a `lax.platform_dependent`. `None` for any other operation."""
    for names, body in zip(cond.params.get("branches_platforms") or (), cond.bodies, strict=False):
        if not names or platform in names:
            return body
    return None
