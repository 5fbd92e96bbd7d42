"""Trying a leaf's update in the first pass, when the shared values that it reads are not yet known.

A trial runs the leaf's own operations on guesses: the shared values that a faint gradient would
give. So nothing is clipped or skipped in it, and it needs no other leaf and no other row.

- Behind a skip, the leaf reads only flags. If those turn out as guessed, the trial was the step.
- Behind a clip, the leaf reads a factor. Each entry of its gradient is then limited, so that a
  spike which the clip will tame raises no alarm. A bad rate or 0 / 0 still shows.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optx_safe._base.dtypes import BOOL, is_trainable
from optx_safe._ir.building import renamed
from optx_safe._ir.program import SMALL, Op, Program, Var, closed
from optx_safe._ir.pruning import can_run_again, part
from optx_safe._ir.zeros import zeros_of
from optx_safe._training.leaf_inliner import LeafInliner

_FAINT = 2.0**-20  # Stands in for a leaf's sum of squares, or any other statistic that is a float.


class Clip(NamedTuple):
    """That of `max_norm`."""

    factor: Var
    limit: Any


class Trial(NamedTuple):
    values: Sequence[Var]
    guessed: tuple[Var, ...]  # The shared values that it could not wait for.


class Trials:
    """For the operations in `builder`. The gradients have been multiplied by the loss `scale`."""

    def __init__(self, builder: LeafInliner, scale: Var, clip: Clip | None) -> None:
        self._builder, self._scale, self._clip = builder, scale, clip
        self._program, self._ownership = closed(list(builder.ops), ()), builder.ownership
        self._kept = {var for op in builder.ops if not can_run_again(op) for var in op.outputs}
        self._filled = functools.cache(self._filled_with)
        self._limit = functools.cache(self._limit_for)
        self._guesses = {clip.factor: self._filled(clip.factor.aval, 1)} if clip else {}

    def of(self, weight: Var, gradient: Var | None, new: Sequence[Var]) -> Trial | None:
        """`None` if the `new` values come from a callback, which must not run twice."""
        owners, passes = self._ownership.owners, self._ownership.passes

        def is_anothers(var: Var) -> bool:
            return owners.get(var, weight) is not weight

        def is_given(var: Var) -> bool:
            is_shared = var not in owners and var.size <= SMALL
            return var is gradient or is_shared or is_anothers(var) or var in self._kept

        own = part(self._program, new, is_given)
        if any(var in self._kept and var in owners for var in own.inputs):
            return None
        late = [var for var in own.inputs if passes.get(var) or is_anothers(var)]
        names = {var: self._guess(var) for var in late}
        guessed = tuple(var for var in late if not (self._clip and var is self._clip.factor))
        if gradient is not None and (self._clip or _rescales(guessed)):
            limit = self._limit(_rescales(guessed))
            names[gradient] = self._builder.apply(_limited, gradient, limit)
        return Trial(self._builder.inline(own, renamed(own.inputs, names)), guessed)

    def passed(self, flags: Sequence[Var], guessed: Sequence[Var]) -> Var:
        """Whether all `flags` of some trials hold, or the guesses were too far off to tell."""
        pairs = [(self._guesses[var], var) for var in guessed]
        return self._builder.join(functools.partial(_passed, _rescales(guessed)), flags, pairs)

    def _guess(self, var: Var) -> Var:
        owners, passes = self._ownership.owners, self._ownership.passes

        def is_given(var: Var) -> bool:
            return var in self._guesses or var in owners or var in self._kept or not passes.get(var)

        own = part(self._program, [var], is_given)
        for given in own.inputs:
            if given not in self._guesses and (given in owners or passes.get(given)):
                self._guesses[given] = self._stand_in(given)
        made = [x for op in own.ops for x in op.outputs]
        guesses = renamed(own.inputs, self._guesses)
        copies = self._builder.inline(Program(own.inputs, own.ops, made), guesses)
        self._guesses.update(zip(made, copies, strict=True))
        return self._guesses[var]

    def _stand_in(self, statistic: Var) -> Var:
        """A flag gets the value that changes nothing in its reduction."""
        if statistic.dtype == BOOL:
            maker = self._builder.makers.get(statistic)
            return self._filled(statistic.aval, not (maker and maker.name == "reduce_or"))
        return self._filled(statistic.aval, _FAINT if is_trainable(statistic.dtype) else 0)

    def _filled_with(self, aval: Any, value: float) -> Var:
        # It reads an input only so that what follows is computed once, and not by each leaf.
        filling = Op("stand_in", [self._scale], [Var(aval)], function=_Filling(value))
        return self._builder.add(filling)[0]

    def _limit_for(self, is_rescaled: bool) -> Var:
        """Of another clip than ours, we do not know the limit."""

        def limit(scale: jax.Array) -> jax.Array:
            own = jnp.asarray(self._clip.limit if self._clip else 1, scale.dtype)
            return scale * (jnp.minimum(own, 1) if is_rescaled else own)

        return self._builder.apply(limit, self._scale)


class _Filling(NamedTuple):
    value: float

    def __call__(self, op: Op, _: jax.Array) -> list[jax.Array]:
        zeros = zeros_of(op.outputs[0].aval)
        return [zeros + jnp.asarray(self.value, zeros.dtype) if self.value else zeros]


def _rescales(shared: Sequence[Var]) -> bool:
    return any(is_trainable(var.dtype) for var in shared)


@jax.jit
def _limited(gradient: jax.Array, limit: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(gradient):
        return jax.lax.complex(_limited(gradient.real, limit), _limited(gradient.imag, limit))
    limit = limit.astype(gradient.dtype)
    return jnp.clip(gradient, -limit, limit)


def _passed(
    rescales: bool, flags: Sequence[jax.Array], pairs: Sequence[tuple[jax.Array, jax.Array]]
) -> jax.Array:
    passed = jnp.all(jnp.stack(flags))
    for guess, real in pairs:
        if is_trainable(guess.dtype):
            passed |= jnp.any(jnp.isfinite(real) & ~jnp.isfinite(guess))
        elif not rescales:
            passed |= jnp.any(guess != real)
    return passed
