"""Replacing each attention in the forward program of a loss, which JAX then differentiates.

A body is searched with its calls opened, and reads its operands under their outer names.
So a mask is known for what it is, wherever it was made.
"""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
from jax import lax

from optx_safe._attention import axes, scoring, ways
from optx_safe._attention.constants import Constants
from optx_safe._attention.finding import Attention, find, is_jaxs_rule
from optx_safe._attention.kernels import Kernel
from optx_safe._attention.look_alikes import LookAlike
from optx_safe._attention.on_a_mesh import Spread
from optx_safe._attention.site import Site
from optx_safe._attention.ways import Summary
from optx_safe._base.dtypes import Dtype
from optx_safe._ir.building import copy, renamed, with_inputs_renamed
from optx_safe._ir.evaluation import evaluate
from optx_safe._ir.program import Op, Program, Var, all_ops, closed, free_variables
from optx_safe._ir.rewriting import Inliner, with_bodies
from optx_safe._ir.rules import rule_of


class Rewriter:
    """`kernel` is the user's own, if any.

    It adds to `summaries` for each attention that it meets. A `shard_map` does so as it runs.
    """

    def __init__(self, kernel: Kernel | None, spread: Spread | None = None) -> None:
        self.summaries: list[Summary] = []
        self._kernel, self._spread = kernel, spread
        self._makers: dict[Var, Op] = {}
        self._constants = Constants(self._makers)

    def rewritten(self, program: Program) -> Program:
        """The very same program, if it has nothing to replace."""
        new = self._body(program, program.inputs, range(len(program.outputs)))
        return program if new is None else Program(program.inputs, new.ops, new.outputs)

    def _body(
        self, body: Program, arguments: Sequence[Var], needed: Collection[int]
    ) -> Program | None:
        """Its inputs are all that it reads. An output whose position is not `needed` is zeros."""
        if not _may_attend(body):
            return None
        opener = _Opener(self._makers)
        outputs = opener.inline(body, arguments)
        outputs = [var if i in needed else opener.zeros(var) for i, var in enumerate(outputs)]
        program = _live(opener.ops, outputs)
        found = self._attentions(program)

        builder, is_changed = _Opener(self._makers), False
        for op in program.ops:
            new = self._with_new_bodies(op, program) or op
            if op in found and (result := self._written(found[op], op, program, builder)):
                new = copy(result, *op.outputs)
            builder.add(new)
            is_changed |= new is not op
        return _live(builder.ops, outputs) if is_changed else None

    def _attentions(self, program: Program) -> Mapping[Op, Attention | Summary]:
        """By the operation that ends each. One that has to stay as it is comes as its summary."""
        found = dict(find(program.ops, self._constants))
        attentions = {op: one for op, one in found.items() if isinstance(one, Attention)}

        def replaced(op: Op, _: Collection[Var]) -> Op:
            return op.replace(inputs=_inputs_of(attentions[op])) if op in attentions else op

        still_live = set(program.live(program.outputs, program.effects, narrowed=replaced))
        kept: dict[Op, Attention | Summary] = {}
        for op, one in found.items():
            if isinstance(one, LookAlike):
                kept |= {op: summary} if (summary := ways.of_a_look_alike(one)) else {}
            elif one.scoring.op in still_live:
                why = "the loss also reads its scores or probabilities"
                kept[op] = ways.left(axes.roles_of(one), why)
            else:
                kept[op] = one
        return kept

    def _written(
        self, found: Attention | Summary, op: Op, program: Program, builder: Inliner
    ) -> Var | None:
        result = None
        if isinstance(found, Attention):
            dtype = _next_dtype(found.result.var, program)
            site = Site(found, dtype, builder, self._constants, self._spread)
            with builder.in_place_of(op), jax.numpy_dtype_promotion("standard"):
                result, found = ways.write(site, self._kernel)
        self.summaries.append(found)
        return result

    def _with_new_bodies(self, op: Op, program: Program) -> Op | None:
        """A custom rule is the user's own, and JAX does not differentiate a `while`."""
        control = rule_of(op).control
        needed = {
            i for i, x in enumerate(op.outputs) if x in program.readers or x in program.outputs
        }
        if control == "loop":
            return self._scan(op, needed.union(op.overwrites))
        if control == "cond":
            return self._cond(op, needed)
        if control == "checkpoint" and not op.params["differentiated"]:
            body = self._body(op.bodies[0], op.inputs, needed)
            return body and _own(op, body.inputs, body, _checkpointed)
        if control == "shard_map" and _may_attend(body := op.bodies[0]):
            # Its axes are bound only while it is traced.
            later = Op("call", body.inputs, [x.fresh() for x in body.outputs], bodies=[body])
            later.function = lambda _, *inputs: evaluate(self.rewritten(body), *inputs)
            return with_bodies(op, [Program(body.inputs, [later], later.outputs)])
        return None

    def _scan(self, op: Op, needed: Collection[int]) -> Op | None:
        assert op.loop is not None
        (old,) = op.bodies
        own = {i: old.inputs[i].fresh() for i in op.overwrites.values()}
        own |= {i: old.inputs[i].fresh() for i, rows in enumerate(op.loop.reads) if rows}
        body = self._body(old, [own.get(i, var) for i, var in enumerate(op.inputs)], needed)
        if body is None:
            return None
        constants = [var for var in body.inputs if var not in own.values()]
        body = Program([*constants, *own.values()], body.ops, body.outputs)
        scan = functools.partial(_scanned, len(constants), len(op.overwrites))
        return _own(op, [*constants, *(op.inputs[i] for i in own)], body, scan)

    def _cond(self, op: Op, needed: Collection[int]) -> Op | None:
        index, *operands = op.inputs
        branches = [self._body(body, operands, needed) for body in op.bodies]
        if not any(branches):
            return None
        for i, old in enumerate(op.bodies):
            names = dict(zip(old.inputs, operands, strict=True))
            as_it_is = closed(with_inputs_renamed(old.ops, names), renamed(old.outputs, names))
            branches[i] = branches[i] or as_it_is
        inputs = list(dict.fromkeys(var for body in branches if body for var in body.inputs))
        bodies = [Program(inputs, body.ops, body.outputs) for body in branches if body]
        return with_bodies(op, bodies).replace(inputs=[index, *inputs])


class _Opener(Inliner):
    """Opens each `jit`, and JAX's own softmax. It notes what makes each value."""

    def __init__(self, makers: dict[Var, Op]) -> None:
        super().__init__()
        self._makers = makers

    def opens(self, call: Op) -> bool:
        return rule_of(call).control == "call" or is_jaxs_rule(call, "_softmax")

    def expand(self, op: Op) -> Sequence[Var]:
        # JAX 0.7 puts each NumPy constant on no device in particular.
        is_idle = op.name == "device_put" and all(own is None for own in op.params["devices"])
        if is_idle and all(var.value is not None for var in op.inputs):
            return op.inputs
        return super().expand(op)

    def add(self, op: Op) -> Sequence[Var]:
        outputs = super().add(op)
        self._makers.update(dict.fromkeys(outputs, self.ops[-1]))
        return outputs


def _may_attend(program: Program) -> bool:
    names = [op.name for op in all_ops(program)]
    return "exp" in names and names.count("dot_general") > 1


def _live(ops: Sequence[Op], outputs: Sequence[Var]) -> Program:
    program = Program((), ops, outputs)
    ops = program.live(outputs, [op for op in ops if op.has_effects or op.touches_a_ref])
    return Program(free_variables(ops, outputs), ops, outputs)


def _inputs_of(attention: Attention) -> list[Var]:
    arrays = [one.var for one in (*axes.query_key_value(attention), *attention.gains)]
    return arrays + scoring.operands_of(attention.changes)


def _next_dtype(var: Var, program: Program) -> Dtype:
    """The narrowest that it has on its way to its first real use."""
    dtypes = [var.dtype]
    while (reader := program.only_reader(var)) and rule_of(reader).is_layout:
        (var,) = reader.outputs
        dtypes += [var.dtype] if var.dtype in scoring.DTYPES else []
    return min(dtypes, key=lambda dtype: dtype.itemsize)


def _own(op: Op, inputs: Sequence[Var], body: Program, function: Any) -> Op:
    """`evaluation` runs bodies in ways that are not meant to be differentiated."""
    return op.replace(inputs=inputs, bodies=[body], equation=None, function=function)


def _checkpointed(op: Op, *inputs: Any) -> Sequence[Any]:
    prevent_cse = any(jax.tree.leaves(op.params["prevent_cse"]))
    body = functools.partial(evaluate, op.bodies[0])
    return jax.checkpoint(body, prevent_cse=prevent_cse, policy=op.params["policy"])(*inputs)


def _scanned(constants: int, carries: int, op: Op, *inputs: Any) -> Sequence[Any]:
    assert op.loop is not None

    def turn(carry: Sequence[Any], rows: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        results = evaluate(op.bodies[0], *inputs[:constants], *carry, *rows)
        return results[:carries], results[carries:]

    start, rows = list(inputs[constants : constants + carries]), inputs[constants + carries :]
    carry, stacked = lax.scan(turn, start, rows, op.loop.turns, op.loop.reverse, op.loop.unroll)
    return [*carry, *stacked]
