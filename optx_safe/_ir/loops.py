"""A loop as lists of what goes in and what comes out, which are easier to edit than positions."""

from collections.abc import Sequence
from typing import NamedTuple

from optx_safe._ir.building import with_inputs_renamed
from optx_safe._ir.program import Loop, Op, Program, Reduction, Rows, Var, free_variables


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
    assert op.loop is not None
    (program,) = op.bodies
    ins = [*map(In, op.inputs, program.inputs, op.loop.reads)]
    outs = [*map(Out, op.outputs, program.outputs, op.loop.writes)]
    for output, position in op.overwrites.items():
        outs[output] = outs[output]._replace(overwrites=ins[position])
    return Body(ins, list(program.ops), outs)


def loop_op(turns: int, body: Body, reverse: bool = False) -> Op:
    ins, ops, outs = _with_rows_read_once(body)
    results = [out.inner for out in outs]
    given = {port.inner for port in ins}
    ins = [*ins, *(In(var, var) for var in free_variables(ops, results) if var not in given)]
    return Op(
        "scan",
        inputs=[port.outer for port in ins],
        outputs=[out.outer for out in outs],
        bodies=[Program([port.inner for port in ins], ops, results)],
        loop=Loop(turns, tuple(port.rows for port in ins), tuple(x.how for x in outs), reverse),
        overwrites={i: ins.index(out.overwrites) for i, out in enumerate(outs) if out.overwrites},
    )


def _with_rows_read_once(body: Body) -> Body:
    """Rows that a turn overwrites must also be read from the array that it writes to."""
    first: dict[tuple[Var, Rows | None], In] = {}
    for port in (*(out.overwrites for out in body.outs), *body.ins):
        if port and port.rows:
            first.setdefault((port.outer, port.rows), port)
    ins, names = [], {}
    for port in dict.fromkeys(body.ins):
        kept = first.get((port.outer, port.rows), port)
        if kept == port:
            ins.append(port)
        else:
            names[port.inner] = kept.inner
    if not names:
        return body._replace(ins=ins)
    outs = [out._replace(inner=names.get(out.inner, out.inner)) for out in body.outs]
    return Body(ins, with_inputs_renamed(body.ops, names), outs)


def with_body(op: Op, body: Body) -> Op:
    """A loop that runs as `op` does."""
    assert op.loop is not None
    new = loop_op(op.loop.turns, body, op.loop.reverse)
    assert new.loop is not None
    loop = op.loop._replace(reads=new.loop.reads, writes=new.loop.writes)
    return new.replace(loop=loop, scope=op.scope, context=op.context, is_replay=op.is_replay)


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
    outer = loop_op(op.loop.turns // size, Body(ins, [inner], outs), op.loop.reverse)
    return as_a_stack(outer, op.is_stack)
