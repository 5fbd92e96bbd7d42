"""Carrying out the sums of a backward pass in float32.

JAX adds up a cotangent in the dtype of its value. In bfloat16, such a sum stops growing after 256
equal terms: a frequent token's row of a table, or a weight that a loop uses in every turn.

```text
g:bf16 = scatter-add zeros i ct   ->   wide:f32 = scatter-add f32(zeros) i f32(ct);  g = bf16(wide)
```

Later passes drop a last rounding such as that one. So this pass also marks each rounding that a
rule makes on purpose, to a narrow dtype and back.
"""

from collections.abc import Collection

from optx_safe._base.dtypes import is_half, is_trainable, widened
from optx_safe._engine.gradient import Gradient
from optx_safe._engine.wide_carries import in_float32, running_sums, with_wide_results
from optx_safe._ir.building import Builder, conversion, renamed, with_inputs_renamed
from optx_safe._ir.loops import Body, Out, body_of, with_body
from optx_safe._ir.program import Op, Program, Var, once_for_each_program
from optx_safe._ir.rewriting import mapped_bodies
from optx_safe._ir.rules import first_operand, rule_of


def with_wide_sums(gradient: Gradient) -> Gradient:
    seed = gradient.program.inputs.index(gradient.seed)
    return gradient.with_program(_widened(gradient.program, frozenset([seed])))


@once_for_each_program
def _widened(program: Program, seeded: frozenset[int]) -> Program:
    """`seeded` are the positions of the inputs that are cotangents."""
    cotangents = program.reached([program.inputs[i] for i in seeded])
    widener = _Widener(program, cotangents)
    for op in program.ops:
        if cotangents.isdisjoint(op.inputs):
            widener.add(op)
        else:
            with widener.in_place_of(op):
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
        if op.bodies:
            self._control_flow(op)
        elif self._rounds_on_purpose(op):
            self.add(op.replace(name="rounding"))
        elif len(op.outputs) == 1 and is_half(op.outputs[0].dtype) and self._must_be_wide(op):
            inputs = [self._unrounded[x] if self._is_partial(x) else x for x in op.inputs]
            self._round(in_float32(self, op.replace(inputs=inputs))[0], op.outputs[0])
        else:
            self.add(op)

    def _must_be_wide(self, op: Op) -> bool:
        rule, continues_a_sum = rule_of(op), any(map(self._is_partial, op.inputs))
        if not rule.is_sum:
            return rule.passes_sums_on and continues_a_sum and self._is_added_to(op.outputs[0])
        # One addition alone is rounded once anyway.
        return not rule.fuses or continues_a_sum or self._is_added_to(op.outputs[0])

    def _is_added_to(self, var: Var) -> bool:
        while (reader := self._program.only_reader(var)) and len(reader.outputs) == 1:
            if rule_of(reader).is_sum or not rule_of(reader).passes_sums_on:
                return rule_of(reader).is_sum
            (var,) = reader.outputs
        return False

    def _is_partial(self, var: Var) -> bool:
        return var in self._unrounded and len(self._program.readers.get(var, ())) <= 1

    def _rounds_on_purpose(self, op: Op) -> bool:
        """Whether it casts to a narrow dtype, from which the result is cast again."""
        if not _is_a_cast(op):
            return False
        (source,), (result,) = op.inputs, op.outputs
        narrows = result.dtype != source.dtype and result.nbytes <= source.nbytes
        return narrows and self._is_cast_again(result)

    def _is_cast_again(self, var: Var) -> bool:
        layouts = [op for op in self._program.readers.get(var, ()) if rule_of(op).is_layout]
        return any(_is_a_cast(op) or self._is_cast_again(op.outputs[0]) for op in layouts)

    def _round(self, wide: Var, result: Var) -> None:
        self.add(conversion(wide, result))
        self._unrounded[result] = wide

    def _control_flow(self, op: Op) -> None:
        op, sums = _with_sums_over_turns(op) if op.loop else (op, [])
        new = op
        if carries := running_sums(op):
            new = with_wide_results(self, op, [op.overwrites[i] for i in carries])

        seeded = {i for i, var in enumerate(op.inputs) if var in self._cotangents}
        seeded.update(op.overwrites.values())
        inside = frozenset(i - first_operand(op) for i in seeded if i >= first_operand(op))
        self.add(mapped_bodies(new, lambda body: _widened(body, inside)))

        for i in carries:
            self._round(new.outputs[i], op.outputs[i])
        for start, total, result in sums:
            self._round(self.wide_sum(self._unrounded.get(start, start), total), result)


def _is_a_cast(op: Op) -> bool:
    return op.name == "convert_element_type"


def _with_sums_over_turns(loop: Op) -> tuple[Op, list[tuple[Var, Var, Var]]]:
    """A carry to which each turn only adds becomes a sum, which a stack can hand out as a term.

    For each, it also returns what the carry started from, the sum, and the result that it replaces.
    """
    body, program = body_of(loop), loop.bodies[0]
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
    if not sums:
        return loop, []
    ins = [port for port in body.ins if port not in dropped]
    ops = with_inputs_renamed([op for op in body.ops if op not in dropped], names)
    outs = [out._replace(inner=renamed([out.inner], names)[0]) for out in outs]
    return with_body(loop, Body(ins, ops, outs)), sums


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
    is_private = result not in body.readers and list(body.outputs).count(result) == 1
    return chain[0] if chain and is_private and is_trainable(carry.dtype) else None
