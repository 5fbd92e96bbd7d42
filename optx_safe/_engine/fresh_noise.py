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
from optx_safe._ir.rules import first_operand

Sources = frozenset[Var]
Labels = Mapping[Var, frozenset[Var]]


def stale_sources(program: Program, seeds: Sequence[Var], varying: Collection[Var]) -> Sources:
    """The `seeds` of each draw whose key comes from nothing that is `varying`."""
    if not (seeds and _has_keys(program)):
        return frozenset()
    labels = {var: frozenset([var]) for var in (*seeds, *varying)}
    stale = [origins for origins in _draws(program, labels) if origins.isdisjoint(varying)]
    return frozenset().union(*stale)


def refreshed(who: str, gradient: Gradient, stale: Sources) -> Gradient:
    """For a gradient in which each `jit` has been opened."""
    if not stale:
        return gradient
    program, builder = gradient.program, Builder()
    folded: dict[Var, Var] = {}
    unfolded = set(stale)  # They come from a stale seed, and from nothing that varies.
    varying = {gradient.number, *gradient.batch}

    def fold(var: Var) -> None:
        if _is_a_key(var):
            folded[var] = builder.apply(_folded, var, gradient.number)
            varying.add(var)

    for var in sorted(stale):
        fold(var)
    for op in program.ops:
        builder.add(op.replace(inputs=renamed(op.inputs, folded)))
        if not varying.isdisjoint(op.inputs):
            varying.update(op.outputs)
        elif not unfolded.isdisjoint(op.inputs):
            unfolded.update(op.outputs)
            for var in op.outputs:
                fold(var)

    # A key that the loss returns untouched, as NNX's streams are, stays the caller's.
    program = Program(program.inputs, builder.ops, program.outputs)
    if stale_sources(program, sorted(stale), [gradient.number, *gradient.batch]):
        raise ValueError(
            f"{who}: every micro-batch would get the same random numbers, since the loss makes its "
            "key from an integer inside a loop or a conditional.\n"
            "Make the key first, and pass that in."
        )
    return gradient.with_program(program)


@once_for_each_program
def _has_keys(program: Program) -> bool:
    return any(is_key(var.dtype) for op in all_ops(program) for var in op.inputs)


def _draws(program: Program, given: Labels) -> Iterator[Sources]:
    """For each operation that makes something else of a key, the labels of that key."""
    labels = dict(given)

    def gathered(variables: Sequence[Var]) -> Sources:
        return frozenset().union(*(labels[var] for var in variables if var in labels))

    for op in program.ops:
        for body in filter(_has_keys, op.bodies):
            operands = zip(body.inputs, op.inputs[first_operand(op) :], strict=True)
            yield from _draws(body, {inner: gathered([outer]) for inner, outer in operands})
        if _is_a_draw(op):
            yield gathered([var for var in op.inputs if is_key(var.dtype)])
        if origins := gathered(op.inputs):
            labels.update(dict.fromkeys(op.outputs, origins))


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
