"""Carrying out the sums of a backward pass in float32.

JAX adds up a cotangent in the dtype of its value. In bfloat16, such a sum stops growing after 256
equal terms: a frequent token's row of a table, or a weight that a loop uses in every turn.
"""

from collections.abc import Collection, Sequence

import jax
from jax import lax

from optx_safe._base.dtypes import is_half, is_trainable, widened
from optx_safe._ir.building import Builder, addition, conversion, renamed, with_inputs_renamed
from optx_safe._ir.loops import Out, body_of, with_body
from optx_safe._ir.program import Op, Program, Var, once_for_each_program
from optx_safe._ir.rewriting import with_bodies
from optx_safe._ir.rules import first_operand, rule_of


def with_wide_sums(program: Program, seed: Var) -> Program:
    return _widened(program, frozenset([program.inputs.index(seed)]))


@once_for_each_program
def _widened(program: Program, seeded: frozenset[int]) -> Program:
    """`seeded` are the positions of the inputs that are cotangents."""
    cotangents = program.reached([program.inputs[i] for i in seeded])
    widener = _Widener(program, cotangents)
    for op in program.ops:
        if cotangents.isdisjoint(op.inputs):
            widener.add(op)
        else:
            widener.widen(op)
    if widener.ops == list(program.ops):
        return program
    return Program(program.inputs, widener.ops, program.outputs)


class _Widener(Builder):
    def __init__(self, program: Program, cotangents: Collection[Var]) -> None:
        super().__init__()
        self._program, self._cotangents = program, cotangents
        self._unrounded: dict[Var, Var] = {}

    def widen(self, op: Op) -> None:
        if op.loop:
            self._loop(op)
        elif op.bodies and rule_of(op).control not in ("while", "custom"):
            self.add(self._with_wide_bodies(op, ()))
        elif rule_of(op).is_sum and is_half(op.outputs[0].dtype) and not self._is_exact(op):
            self._sum(op)
        else:
            self.add(op)

    def _is_exact(self, op: Op) -> bool:
        """One addition alone is rounded once anyway."""
        if op.name != "add_any":
            return len(op.outputs) > 1
        reader = self._program.only_reader(op.outputs[0])
        goes_on = reader is not None and rule_of(reader).is_sum
        return not goes_on and not any(map(self._is_partial, op.inputs))

    def _is_partial(self, var: Var) -> bool:
        return var in self._unrounded and len(self._program.readers.get(var, ())) <= 1

    def _sum(self, op: Op) -> None:
        (result,) = op.outputs
        dtype, inputs = widened(result.dtype), []
        for var in op.inputs:
            if var.dtype == result.dtype:
                var = self._unrounded[var] if self._is_partial(var) else self.cast(var, dtype)
            inputs.append(var)
        params = op.params
        if "update_jaxpr" in params:  # A scatter carries its addition with it.
            scalar = jax.ShapeDtypeStruct((), dtype)
            params = {**params, "update_jaxpr": jax.make_jaxpr(lax.add)(scalar, scalar).jaxpr}
        (wide,) = self.add(
            op.replace(inputs=inputs, outputs=[result.with_dtype(dtype)], params=params)
        )
        self._round(wide, result)

    def _round(self, wide: Var, result: Var) -> None:
        self.add(conversion(wide, result))
        self._unrounded[result] = wide

    def _with_wide_bodies(self, op: Op, also_seeded: Collection[int]) -> Op:
        operands = op.inputs[first_operand(op) :]
        seeded = {i for i, var in enumerate(operands) if var in self._cotangents}
        bodies = [_widened(body, frozenset(seeded.union(also_seeded))) for body in op.bodies]
        return op if bodies == list(op.bodies) else with_bodies(op, bodies)

    def _loop(self, op: Op) -> None:
        """A carry to which each turn only adds becomes a sum over the turns."""
        body, program = body_of(op), op.bodies[0]
        outs, names, sums, dropped = [], {}, [], []
        for out in body.outs:
            first = out.overwrites and _first_addition(program, out.overwrites.inner, out.inner)
            if not (first and out.overwrites):
                outs.append(out)
                continue
            (names[first.outputs[0]],) = (x for x in first.inputs if x is not out.overwrites.inner)
            dropped += [first, out.overwrites]
            total = out.outer.with_dtype(widened(out.outer.dtype))
            outs.append(Out(total, out.inner, "sum"))
            sums.append((out.overwrites.outer, total, out.outer))
        if sums:
            ins = [port for port in body.ins if port not in dropped]
            ops = with_inputs_renamed([own for own in body.ops if own not in dropped], names)
            outs = [out._replace(inner=renamed([out.inner], names)[0]) for out in outs]
            op = with_body(op, body._replace(ins=ins, ops=ops, outs=outs))
        self.add(self._with_wide_bodies(op, op.overwrites.values()))

        for start, total, result in sums:
            start = self._unrounded.get(start) or self.cast(start, total.dtype)
            self._round(self.add(addition(start, total, total.fresh()))[0], result)


def _first_addition(body: Program, carry: Var, result: Var) -> Op | None:
    """If nothing but additions lead from `carry` to `result`, and nothing else reads those."""
    chain: list[Op] = []
    var = carry
    while var is not result:
        op = body.only_reader(var)
        if op is None or op.name != "add_any":
            return None
        chain.append(op)
        var = op.outputs[0]
    is_private = result not in body.readers and _count(result, body.outputs) == 1
    return chain[0] if chain and is_private and is_trainable(carry.dtype) else None


def _count(var: Var, variables: Sequence[Var]) -> int:
    return sum(other is var for other in variables)
