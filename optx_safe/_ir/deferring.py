"""Taking out of a program all that depends on some values, so that it can be run later.

```text
x, means = scan(layer) x means   ->   x, moments = scan(layer) x
                                      means = scan(moving average) means moments
```
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from optx_safe._ir.loops import Body, In, Out, body_of, with_body
from optx_safe._ir.program import SCANNED, Op, Var, free_variables


class Deferred(NamedTuple):
    now: list[Op]
    later: list[Op]
    late_values: set[Var]  # Those that were given, and all that `later` makes.


def deferred(ops: Sequence[Op], values: Collection[Var]) -> Deferred:
    """It takes a loop apart, and any other operation whole."""
    found = Deferred([], [], set(values))
    for op in ops:
        if found.late_values.isdisjoint(op.inputs):
            found.now.append(op)
            continue
        if op.loop:
            first, op = _as_two_loops(op, found.late_values)
            found.now.append(first)
        found.later.append(op)
        found.late_values.update(op.outputs)
    return found


def _as_two_loops(op: Op, late: Collection[Var]) -> tuple[Op, Op]:
    """The first stacks what the second needs of it."""
    assert op.loop is not None
    body = body_of(op)
    given = {port.inner for port in body.ins if port.outer in late}
    while True:
        now, later, inside = deferred(body.ops, given)
        carried = {x.overwrites.inner for x in body.outs if x.overwrites and x.inner in inside}
        if carried <= given:
            break
        given |= carried

    late_outs = [x for x in body.outs if inside & {x.inner, x.overwrites and x.overwrites.inner}]
    read = free_variables(later, [out.inner for out in late_outs])
    stacked = {x: x.stacked(op.loop.turns) for x in read if x not in given and x.value is None}
    first = Body(
        [port for port in body.ins if port.inner not in given],
        now,
        [x for x in body.outs if x not in late_outs]
        + [Out(y, x, SCANNED) for x, y in stacked.items()],
    )
    ins = [port for port in body.ins if port.inner in given]
    second = Body(ins + [In(y, x, SCANNED) for x, y in stacked.items()], later, late_outs)
    return with_body(op, first), with_body(op, second)
