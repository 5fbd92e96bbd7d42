"""The arithmetic of a program."""

from typing import NamedTuple

from optx_safe._ir.program import Program, once_for_each_program
from optx_safe._ir.rules import rule_of


class Work(NamedTuple):
    flops: int = 0  # Of matrix products.
    elements: int = 0  # That all operations write.


@once_for_each_program
def work(program: Program) -> Work:
    flops = elements = 0
    for op in program.ops:
        inside = [*map(work, op.bodies)]
        if op.loop:
            inside[0] = Work(*(op.loop.turns * amount for amount in inside[0]))
        elif inside:
            inside = [max(inside)]
        else:
            inside = [Work(rule_of(op).flops(op), sum(var.size for var in op.outputs))]
        flops += sum(one.flops for one in inside)
        elements += sum(one.elements for one in inside)
    return Work(flops, elements)
