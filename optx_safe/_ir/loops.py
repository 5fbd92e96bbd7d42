"""A loop as lists of what goes in and what comes out, which are easier to edit than positions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from optx_safe._ir.building import literal, with_inputs_renamed
from optx_safe._ir.program import (
    Loop,
    Op,
    Program,
    Reduction,
    Rows,
    Var,
    free_variables,
    takes_part,
)

_NOTHING = literal(np.zeros((), bool))  # What a body gives for an array of the other part.
_Role = tuple[
    Var, Rows | None, Var | None
]  # An input, its rows, and the output that overwrites it.


class In(NamedTuple):
    outer: Var
    inner: Var
    rows: Rows | None = None


class Out(NamedTuple):
    outer: Var
    inner: Var
    how: Rows | Reduction | None = None
    overwrites: In | None = None


class Body(NamedTuple):
    """Anything else that `ops` read comes whole from outside the loop."""

    ins: list[In]
    ops: list[Op]
    outs: list[Out]

    def then(self, other: "Body") -> "Body":
        """Both in one turn."""
        return Body(self.ins + other.ins, self.ops + other.ops, self.outs + other.outs)


def body_of(op: Op) -> Body:
    (body,) = bodies_of(op)
    return body


def bodies_of(op: Op) -> list[Body]:
    """One for each part of the loop, with only that part's ports."""
    assert op.loop is not None
    found = []
    for part, program in enumerate(op.bodies):
        ins = [*map(In, op.inputs, program.inputs, op.loop.reads)]
        outs = [*map(Out, op.outputs, program.outputs, op.loop.writes)]
        for output, position in op.overwrites.items():
            outs[output] = outs[output]._replace(overwrites=ins[position])
        ins = [port for port in ins if takes_part(port.rows, part)]
        found.append(Body(ins, list(program.ops), [x for x in outs if takes_part(x.how, part)]))
    return found


def loop_op(turns: int, *bodies: Body, reverse: bool = False) -> Op:
    """Two bodies share each port of the same outer variable. The second runs the last turn."""
    bodies = tuple(map(_completed, bodies))
    ins = [{_role(port, body): port for port in body.ins} for body in bodies]
    outs = [{out.outer: out for out in body.outs} for body in bodies]
    all_ins, all_outs = ins[0] | ins[-1], outs[0] | outs[-1]
    programs = []
    for body, own_ins, own_outs in zip(bodies, ins, outs, strict=True):
        inputs = [own_ins[x].inner if x in own_ins else all_ins[x].inner.fresh() for x in all_ins]
        outputs = [own_outs[var].inner if var in own_outs else _NOTHING for var in all_outs]
        programs.append(Program(inputs, body.ops, outputs))
    reads = tuple(port.rows for port in all_ins.values())
    writes: tuple[Rows | Reduction | None, ...] = tuple(out.how for out in all_outs.values())
    outputs = list(all_outs)
    return Op(
        "scan",
        inputs=[port.outer for port in all_ins.values()],
        outputs=outputs,
        bodies=programs,
        loop=Loop(turns, reads, writes, reverse, split=turns - 1 if len(bodies) > 1 else None),
        overwrites={outputs.index(new): i for i, (_, _, new) in enumerate(all_ins) if new},
    )


def _role(port: In, body: Body) -> _Role:
    return port.outer, port.rows, next((x.outer for x in body.outs if x.overwrites == port), None)


def _completed(body: Body) -> Body:
    """With one port for each thing that it reads."""
    given = {port.inner for port in body.ins}
    read = free_variables(body.ops, [out.inner for out in body.outs])
    return _read_once(body._replace(ins=[*body.ins, *(In(x, x) for x in read if x not in given)]))


def _read_once(body: Body) -> Body:
    """Rows that a turn overwrites must also be read from the array that it writes to."""
    first: dict[tuple[Var, Rows | None], In] = {}
    changing = carries(body)
    for port in (*(out.overwrites for out in body.outs), *body.ins):
        if port and port not in changing:
            first.setdefault((port.outer, port.rows), port)
    ins, names = [], {}
    for port in dict.fromkeys(body.ins):
        kept = port if port in changing else first[port.outer, port.rows]
        if kept == port:
            ins.append(port)
        else:
            names[port.inner] = kept.inner
    if not names:
        return body._replace(ins=ins)
    outs = [out._replace(inner=names.get(out.inner, out.inner)) for out in body.outs]
    return Body(ins, with_inputs_renamed(body.ops, names), outs)


def with_body(op: Op, *bodies: Body) -> Op:
    """A loop that runs as `op` does, with a body for each of its parts."""
    assert op.loop is not None
    new = loop_op(op.loop.turns, *bodies)
    assert new.loop is not None
    loop = op.loop._replace(reads=new.loop.reads, writes=new.loop.writes)
    return new.replace(loop=loop, scope=op.scope, context=op.context, is_replay=op.is_replay)


def in_two_parts(op: Op, split: int) -> Op:
    """Both have the body of `op`."""
    assert op.loop is not None
    return op.replace(bodies=[*op.bodies] * 2, loop=op.loop._replace(split=split))


def as_a_stack(op: Op, is_stack: bool = True) -> Op:
    """It is not unrolled, since XLA would then copy each stack that it steps."""
    assert op.loop is not None and op.equation is None
    return op.replace(loop=op.loop._replace(unroll=1, is_stack=is_stack))


def carries(body: Body) -> Sequence[In]:
    return [out.overwrites for out in body.outs if out.how is None and out.overwrites]


def in_chunks(op: Op, size: int) -> Op:
    """The same loop as two, of which the inner one has `size` turns."""
    assert op.loop is not None and op.loop.turns % size == 0

    def chunk(var: Var, how: Rows) -> tuple[Var, Rows]:
        rows = how._replace(step=size * how.step, drops_axis=False)
        return var.with_length(rows.axis, rows.outer * rows.step), rows

    ins, outs = [], []
    for var, rows in zip(op.inputs, op.loop.reads, strict=True):
        ins.append(In(var, *chunk(var, rows)) if rows else In(var, var.fresh()))
    for i, (var, how) in enumerate(zip(op.outputs, op.loop.writes, strict=True)):
        old = ins[op.overwrites[i]] if i in op.overwrites else None
        inner, how = chunk(var, how) if isinstance(how, Rows) else (var.fresh(), how)
        outs.append(Out(var, inner, how, old))
    inner = op.replace(
        inputs=[port.inner for port in ins],
        outputs=[out.inner for out in outs],
        loop=op.loop._replace(turns=size, is_stack=False),
        equation=None,
        params={},
    )
    outer = loop_op(op.loop.turns // size, Body(ins, [inner], outs), reverse=op.loop.reverse)
    return as_a_stack(outer, op.is_stack)
