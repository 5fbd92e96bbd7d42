"""Swapping the operands of a weight's gradient, where the compiler copies the left one.

A CPU multiplies rows by columns, so it first transposes a left operand that is summed over its
leading axes. JAX puts the cotangent on the left, even if that is as large as the logits.

```text
transpose (dot cotangent x)   ->   dot x cotangent
```
"""

from types import NoneType

from optx_safe._ir.program import Op, Program, once_for_each_program
from optx_safe._ir.rewriting import mapped_bodies
from optx_safe._ir.rules import rule_of
from optx_safe._ir.targets import target_of


def transposes_its_left(op: Op) -> bool:
    if op.name != "dot_general" or not target_of(op.inputs).copies_layouts:
        return False
    (summed, _), (batch, _) = op.params["dimension_numbers"]
    rank = len(op.inputs[0].shape)
    return not batch and sorted(summed) != [*range(rank - len(summed), rank)]


@once_for_each_program
def with_the_smaller_operand_left(program: Program) -> Program:
    swapped: dict[Op, Op] = {}  # In the place of each transpose.
    ops = []
    for op in program.ops:
        reader = program.only_reader(op.outputs[0]) if transposes_its_left(op) else None
        if reader and _is_better_swapped(op, reader):
            swapped[reader] = _swapped(op, reader)
        elif rule_of(op).control in ("loop", "cond"):
            ops.append(mapped_bodies(op, with_the_smaller_operand_left))
        else:
            ops.append(swapped.get(op, op))
    return program if ops == list(program.ops) else Program(program.inputs, ops, program.outputs)


def _is_better_swapped(product: Op, reader: Op) -> bool:
    (left, right), (result,) = product.inputs, product.outputs
    free = len(left.shape) - len(product.params["dimension_numbers"][0][0])
    undoing = *range(free, len(result.shape)), *range(free)
    is_undone = reader.name == "transpose" and tuple(reader.params["permutation"]) == undoing
    # An algorithm may treat its two sides differently.
    is_plain = product.params.get("out_sharding") is None and type(product.params["precision"]) in (
        tuple,
        NoneType,
    )
    return is_undone and is_plain and left.size >= right.size


def _swapped(product: Op, transpose: Op) -> Op:
    params = dict(product.params)
    params["dimension_numbers"] = tuple(pair[::-1] for pair in params["dimension_numbers"])
    params["precision"] = params["precision"] and params["precision"][::-1]
    return product.replace(inputs=product.inputs[::-1], outputs=transpose.outputs, params=params)
