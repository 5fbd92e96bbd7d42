"""Giving each micro-batch its own random numbers.

A draw is stale if its key does not come from the batch, so that all micro-batches would share it.
The number of the micro-batch is folded into such a key, unless the key is a constant.
"""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from optx_safe._base.dtypes import is_key
from optx_safe._ir import flow
from optx_safe._ir.inlining import inlined
from optx_safe._ir.program import Op, Program, Var

BATCH = "batch"  # The label of the batch. Any other is that of something that may seed a key.
Sources = Mapping[Var, frozenset[Hashable]]
_DRAWS = ("random_bits", "random_gamma", "rng_bit_generator")


def stale_sources(program: Program, sources: Sources) -> frozenset[Hashable]:
    """The labels from which the keys of stale draws come."""
    if not any(map(_draws, program.ops)):
        return frozenset()
    found = flow.labels(program.ops, sources)
    return frozenset().union(*(_stale_in(op, found) for op in program.ops))


def refreshed(who: str, program: Program, sources: Sources, index: jax.Array) -> Program:
    """`program` with `index` folded into the key of each stale draw."""
    program = inlined(program, lambda op: op.name == "jit" and bool(_draws(op)))
    found, ops = flow.labels(program.ops, sources), []
    for op in program.ops:
        if _stale_in(op, found):
            op = _with_folded_keys(who, op, found, index)
        ops.append(op)
    return Program(program.inputs, ops, program.outputs)


def _draws(op: Op) -> set[flow.Positions]:
    """For each draw in `op`, the positions of the inputs that its key is made from."""
    if op.name in _DRAWS:
        return {frozenset([0])}
    inside = (draw for body in op.bodies for draw in _draws_in(body))
    return {frozenset(op.first_operand + i for i in draw) for draw in inside}


def _draws_in(program: Program) -> set[flow.Positions]:
    if "draws" not in program.findings:
        keys = [[op.inputs[i] for i in draw] for op in program.ops for draw in _draws(op)]
        program.findings["draws"] = {flow.gathered(flow.by_position(program), key) for key in keys}
    return program.findings["draws"]


def _stale_in(op: Op, found: Sources) -> frozenset[Hashable]:
    stale: frozenset[Hashable] = frozenset()
    for draw in _draws(op):
        origins = flow.gathered(found, [op.inputs[i] for i in draw])
        if BATCH not in origins:
            stale |= origins
    return stale


def _with_folded_keys(who: str, op: Op, found: Sources, index: jax.Array) -> Op:
    keys = set()
    for i in frozenset().union(*_draws(op)):
        var = op.inputs[i]
        is_raw = var.dtype == jnp.uint32 and var.shape[-1:] in ((2,), (4,))
        if (is_key(var.dtype) or is_raw) and var in found and BATCH not in found[var]:
            keys.add(i)
    if not keys:
        raise ValueError(
            f"{who}: every micro-batch would get the same random numbers, since the loss makes "
            f"its key from an integer inside a {op.name}.\nMake the key first, and pass that in."
        )

    def run(*inputs: Any) -> Any:
        return op.run(*(_folded(x, index) if i in keys else x for i, x in enumerate(inputs)))

    return dataclasses.replace(op, run=run)


def _folded(keys: jax.Array, index: jax.Array) -> jax.Array:
    if not is_key(keys.dtype):
        return jax.random.key_data(_folded(jax.random.wrap_key_data(keys), index))
    if keys.ndim:
        return jax.vmap(_folded, (0, None))(keys, index)
    return jax.random.fold_in(keys, index)
