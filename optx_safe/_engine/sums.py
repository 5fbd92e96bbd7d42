"""Adding a term to the sum of a weight's gradient, with no copy of the term where that can be."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from optx_safe._base.dtypes import widened
from optx_safe._ir.building import is_zeros
from optx_safe._ir.loops import In, Out, bodies_of, with_body
from optx_safe._ir.program import Op, Program, Rows, Var
from optx_safe._ir.rewriting import in_order
from optx_safe._ir.tracing import trace
from optx_safe._numerics.devices import Axes


def accumulation(total: Var, term: Var, weighing: Sequence[Var], result: Var) -> Op:
    inputs = [total, term, *weighing]
    return Op("accumulate", inputs, [result], overwrites={0: 0}, function=_accumulate)


def over_devices(aval: object, axes: Axes) -> Program:
    """From one device's sum to that of all devices along `axes`. float16 could overflow there."""
    return trace(lambda own: _added_over(axes, own), aval)[0]


@functools.partial(jax.jit, static_argnums=0)
def _added_over(axes: Axes, own: jax.Array) -> jax.Array:
    total = lax.psum(own.astype(widened(own.dtype)), axes)
    return total if own.dtype == jnp.float16 else total.astype(own.dtype)


def weighed(term: jax.Array, weighing: Sequence[jax.Array]) -> jax.Array:
    """In at least float32. Padding adds nothing, not even a NaN."""
    term = term.astype(widened(term.dtype))
    if not weighing:
        return term
    share, seed = weighing
    return jnp.where((seed == 0) & ~jnp.isfinite(term), 0, term) * share.astype(term.dtype)


def _accumulate(_: Op, total: jax.Array, term: jax.Array, *weighing: jax.Array) -> list[jax.Array]:
    return [total + weighed(term, weighing).astype(total.dtype)]


def _weighed(_: Op, term: jax.Array, *weighing: jax.Array) -> list[jax.Array]:
    return [weighed(term, weighing)]


def with_terms_added_in_place(program: Program) -> Program:
    """Whatever makes a term a few rows at a time adds those rows to the sum itself."""
    for addition in [op for op in program.ops if op.name == "accumulate"]:
        term = addition.inputs[1]
        maker = program.makers.get(term)
        if maker is None or not program.only_reader(term):
            continue
        if new := _looking_up(maker, addition, program) or _looping(maker, addition, program):
            ops = [op for op in program.ops if op is not maker]
            ops[ops.index(addition) : ops.index(addition) + 1] = new
            program = Program(program.inputs, in_order(ops), program.outputs)
    return program


def _looking_up(scatter: Op, addition: Op, program: Program) -> list[Op]:
    """The term of a lookup is a table of zeros, but for a few rows."""
    if scatter.name != "scatter-add":
        return []
    (table, indices, rows), (total, _, *weighing) = scatter.inputs, addition.inputs
    # A constant's type may lack the mesh. Only on an explicit one does that matter.
    like = (
        table.aval
        if table.aval.sharding.mesh.explicit_axes
        else table.aval.update(sharding=total.aval.sharding)
    )
    if not (is_zeros(table, program) and like == total.aval):
        return []
    weighing_op = Op("mul", [rows, *weighing], [rows.fresh()], function=_weighed)
    inputs = [total, indices, *weighing_op.outputs]
    return [
        weighing_op,
        scatter.replace(inputs=inputs, outputs=addition.outputs, overwrites={0: 0}),
    ]


def _looping(loop: Op, addition: Op, program: Program) -> list[Op]:
    """The term of a scan over layers has a row from each turn."""
    total, term, *weighing = addition.inputs
    if not loop.loop or loop.has_effects:
        return []
    position = loop.outputs.index(term)
    how = loop.loop.writes[position]
    if not isinstance(how, Rows) or position in loop.overwrites:
        return []
    if total in program.reached(loop.outputs):
        return []
    bodies = bodies_of(loop)
    for ins, ops, outs in bodies:
        i = [out.outer for out in outs].index(term)
        ins.append(In(total, outs[i].inner.with_dtype(total.dtype), how))
        ops.append(accumulation(ins[-1].inner, outs[i].inner, weighing, ins[-1].inner.fresh()))
        outs[i] = Out(addition.outputs[0], ops[-1].outputs[0], how, ins[-1])
    return [with_body(loop, *bodies)]
