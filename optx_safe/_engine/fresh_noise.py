"""Giving each micro-batch its own random numbers.

A key that comes from a further argument gets the number of the micro-batch folded in, once, where
it comes to be. A key that the loss only uses together with the batch is left as it is.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp

from optx_safe._base.dtypes import is_key
from optx_safe._engine.gradient import Gradient
from optx_safe._ir.building import Builder, renamed
from optx_safe._ir.program import Op, Program, Var, all_ops, once_for_each_program
from optx_safe._ir.rules import first_operand, rule_of

Sources = frozenset[Var]
_VARYING = frozenset([Var(None)])  # The label of all that differs between micro-batches.


def stale_sources(program: Program, seeds: Sequence[Var], varying: Collection[Var]) -> Sources:
    """The `seeds` of each draw whose key comes from nothing that is `varying`."""
    if not (seeds and _has_keys(program)):
        return frozenset()
    draws = _draws(program, _of(_given(program), _labelled(seeds, varying)))
    return frozenset().union(*filter(_VARYING.isdisjoint, draws))


def refreshed(gradient: Gradient, who: str, stale: Sources) -> Gradient:
    """For a gradient in which each `jit` has been opened."""
    if not stale:
        return gradient
    program, builder = gradient.program, Builder()
    varying = [gradient.number, *gradient.batch]
    origins = _labelled(stale, varying)
    folded: dict[Var, Var] = {}

    def fold_if_stale(var: Var) -> None:
        if _is_a_key(var) and origins.get(var) and origins[var] <= stale:
            folded[var] = builder.apply(_folded, var, gradient.number)
            origins[var] |= _VARYING

    for var in sorted(stale):
        fold_if_stale(var)
    for op in program.ops:
        builder.add(op.replace(inputs=renamed(op.inputs, folded)))
        origins.update(zip(op.outputs, _after(op, _of(op.inputs, origins)), strict=True))
        with builder.in_place_of(op):
            for var in op.outputs:
                fold_if_stale(var)

    # A key that the loss returns untouched, as NNX's streams are, stays the caller's.
    gradient = gradient.with_ops(builder.ops)
    if stale_sources(gradient.program, sorted(stale), varying):
        raise ValueError(
            f"{who}: every micro-batch would get the same random numbers, since the loss makes its "
            "key from an integer inside a loop or a conditional.\n"
            "Make the key first, and pass that in."
        )
    return gradient


@once_for_each_program
def _has_keys(program: Program) -> bool:
    return any(is_key(var.dtype) for op in all_ops(program) for var in op.inputs)


def _labelled(seeds: Collection[Var], varying: Collection[Var]) -> dict[Var, Sources]:
    return {var: frozenset([var]) for var in seeds} | dict.fromkeys(varying, _VARYING)


def _given(program: Program) -> list[Var]:
    return [*program.inputs, *program.constants]


def _of(variables: Sequence[Var], origins: Mapping[Var, Sources]) -> tuple[Sources, ...]:
    return tuple(origins.get(var, frozenset()) for var in variables)


@once_for_each_program
def _origins(program: Program, given: tuple[Sources, ...]) -> dict[Var, Sources]:
    """For each variable, the labels of the inputs whose bits may end up in it."""
    origins = dict(zip(_given(program), given, strict=False))
    for op in program.ops:
        origins.update(zip(op.outputs, _after(op, _of(op.inputs, origins)), strict=True))
    return origins


def _after(op: Op, given: tuple[Sources, ...]) -> Sequence[Sources]:
    """The labels of its outputs. What only travels beside a key adds none."""
    if rule_of(op).is_pairwise:
        return given
    if op.name == "select_n":
        return [_steering(given[0]).union(*given[1:])]
    if not (op.bodies and any(given)):
        return [frozenset().union(*given)] * len(op.outputs)
    while True:
        operands = given[first_operand(op) :]
        each = [_of(body.outputs, _origins(body, operands)) for body in op.bodies]
        tests = each.pop(0) if rule_of(op).control == "while" else given[: first_operand(op)]
        steering = _steering(frozenset().union(*tests))
        results = [steering.union(*options) for options in zip(*each, strict=True)]
        grown = list(given)
        for output, position in op.overwrites.items():
            results[output] = grown[position] = given[position] | results[output]
        if tuple(grown) == given:
            return results
        given = tuple(grown)


def _steering(labels: Sources) -> Sources:
    """A batch that only picks a branch, or the number of turns, does not make a key fresh."""
    return labels - _VARYING


def _draws(program: Program, given: Sequence[Sources]) -> Iterator[Sources]:
    """For each operation that makes something else of a key, the labels of that key."""
    origins = _origins(program, tuple(given))
    for op in program.ops:
        for body in filter(_has_keys, op.bodies):
            yield from _draws(body, _of(op.inputs[first_operand(op) :], origins))
        if _is_a_draw(op):
            yield frozenset().union(*_of([x for x in op.inputs if is_key(x.dtype)], origins))


def _is_a_draw(op: Op) -> bool:
    if op.bodies or op.name == "random_unwrap" or any(is_key(var.dtype) for var in op.outputs):
        return False
    return any(is_key(var.dtype) for var in op.inputs)


def _is_a_key(var: Var) -> bool:
    return is_key(var.dtype) or (var.dtype == jnp.uint32 and var.shape[-1:] in ((2,), (4,)))


def _folded(keys: jax.Array, number: jax.Array) -> jax.Array:
    if not is_key(keys.dtype):
        impl = "threefry2x32" if keys.shape[-1] == 2 else "rbg"
        return jax.random.key_data(_folded(jax.random.wrap_key_data(keys, impl=impl), number))
    if keys.ndim:
        return jax.vmap(_folded, (0, None))(keys, number)
    return jax.random.fold_in(keys, number)
