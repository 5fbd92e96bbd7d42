"""Stepping one leaf, or some rows of it, in place. A result that is not finite is not written."""

import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optx_safe._base.dtypes import cast, is_half, is_trainable, widened
from optx_safe._ir.fingerprint import Fingerprints
from optx_safe._ir.part import Request
from optx_safe._ir.program import Var
from optx_safe._ir.slicing import WHOLE, Span
from optx_safe._numerics import codes, devices
from optx_safe._numerics.kernels import run_if
from optx_safe._training.engine.passes import Passes
from optx_safe._training.engine.pieces import Values
from optx_safe._training.engine.updates import LeafUpdate

_BLOCKS = 16


@dataclasses.dataclass(frozen=True)
class Stepper:
    """`held` is the weight and the state that changes. Each method returns `sound` and `held`."""

    leaf: LeafUpdate
    passes: Passes
    read: Values
    factor: jax.Array | None  # For clipping.

    def whole(self, sound: jax.Array, held: Values, grad: Any) -> tuple[jax.Array, Values]:
        return run_if(sound, lambda old: self._stepped(old, grad, WHOLE, Span(0, 0), None), held)

    def in_blocks(self, sound: jax.Array, held: Values, grad: Any) -> tuple[jax.Array, Values]:
        """For a leaf so large that the temporaries of its whole step would set the peak."""
        length = self.leaf.weight.shape[0]
        size = math.ceil(length / _BLOCKS)

        def one_block(loop: Any) -> Any:
            done, sound, held = loop
            span = Span(jnp.minimum(done, length - size), size)  # The last may overlap.
            rows = jax.tree.map(lambda x: restored(span.of(x, 0), grad.dtype), sliceable_grad)
            return done + size, *self.rows(
                sound, held, rows, 0, span, done if length % size else None
            )

        sliceable_grad = None if grad is None else sliceable(grad)
        loop = jnp.int32(0), sound, jax.tree.map(sliceable, held)
        _, sound, held = lax.while_loop(lambda loop: loop[1] & (loop[0] < length), one_block, loop)
        return sound, {var: restored(x, var.dtype) for var, x in held.items()}

    def rows(
        self, sound: jax.Array, held: Values, grad: Any, axis: int, span: Span, done: Any = None
    ) -> tuple[jax.Array, Values]:
        """`held` is `sliceable`, and `grad` has only these rows. Those below `done` stay."""
        old = {var: restored(span.of(x, axis), var.dtype) for var, x in held.items()}
        # XLA fuses nothing across a conditional. Otherwise it would read the whole arrays while it
        # writes them, and so copy them.
        sound, new = run_if(sound, lambda old: self._stepped(old, grad, axis, span, done), old)
        return sound, {var: span.written(x, sliceable(new[var]), axis) for var, x in held.items()}

    def _stepped(
        self, old: Values, grad: Any, axis: int, span: Span, done: Any
    ) -> tuple[jax.Array, Values]:
        leaf, weight = self.leaf, old[self.leaf.weight]
        if grad is None:  # The loss does not use it, but it may still decay.
            grad = jnp.zeros_like(weight)
        if self.factor is not None:
            grad = cast(grad, widened(grad.dtype))
            grad *= self.factor.astype(grad.dtype)
        given = {Request(var): value for var, value in self.read.items()}
        given |= {Request(var, axis): value for var, value in old.items()}
        given[Request(leaf.grad, axis)] = cast(grad, leaf.grad.dtype)

        update, *state = leaf.part(axis)(given, span)
        update = devices.resharded_like(update, weight)
        moved = (weight.astype(jnp.promote_types(weight.dtype, update.dtype)) + update).astype(
            weight.dtype
        )
        new = dict(zip(leaf.written, [moved, *state], strict=True))
        for var, value in new.items():
            new[var] = devices.resharded_like(value, old[var])
            if done is not None:
                is_due = lax.broadcasted_iota(jnp.int32, value.shape, axis) + span.start >= done
                new[var] = jnp.where(is_due, value, old[var])
        sound = self.passes.everywhere(stays_finite(old, new, leaf.headers))
        return sound, {var: jnp.where(sound, new[var], old[var]) for var in old}


class LeafSteps:
    """A jitted step for each kind of leaf, so that like leaves are traced once."""

    def __init__(self, passes: Passes) -> None:
        self._passes, self._fingerprints = passes, Fingerprints()
        self._known: dict[Hashable, Callable[..., Any]] = {}

    def get(self, leaf: LeafUpdate, in_blocks: bool) -> Callable[..., Any]:
        def step(read: list[Any], factor: Any, grad: Any, sound: jax.Array, held: list[Any]) -> Any:
            stepper = Stepper(
                leaf, self._passes, dict(zip(leaf.reads(), read, strict=True)), factor
            )
            old = dict(zip(leaf.written, held, strict=True))
            sound, new = (stepper.in_blocks if in_blocks else stepper.whole)(sound, old, grad)
            return sound, [new[var] for var in leaf.written]

        return self._known.setdefault(
            (leaf.fingerprint(self._fingerprints), in_blocks), jax.jit(step)
        )


def stays_finite(old: Values, new: Values, headers: Any) -> jax.Array:
    """What was not finite before, such as a mask of minus infinity, may stay so."""

    def finite(values: Values, var: Var) -> jax.Array:
        if var in headers:
            return codes.is_finite(values[var], values[headers[var]])
        if is_half(var.dtype):  # XLA may not have rounded it yet, and so not have overflowed.
            return jnp.abs(values[var]) <= float(jnp.finfo(var.dtype).max)
        return jnp.isfinite(values[var])

    sound = jnp.asarray(True)
    for var in new:
        if var in headers or is_trainable(var.dtype):
            sound &= jnp.all(finite(new, var) | ~finite(old, var))
    return sound


def sliceable(array: jax.Array) -> jax.Array:
    """These CPU compilers widen a whole bfloat16 array to slice it. A copy as integers is less."""
    widens = jax.__version_info__ < (0, 11) and jax.default_backend() == "cpu"
    return array.view(jnp.uint16) if widens and array.dtype == jnp.bfloat16 else array


def restored(array: Any, dtype: Any) -> jax.Array:
    return array if array.dtype == dtype else array.view(dtype)
