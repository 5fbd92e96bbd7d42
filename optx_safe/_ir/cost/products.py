"""The flops of a program's matrix products, and an estimate of those in its kernels."""

import math

from optx_safe._base.dtypes import is_trainable
from optx_safe._ir.program import Op, Program, once_for_each_program
from optx_safe._ir.replays import is_recomputed
from optx_safe._ir.rules import has_a_rule, rule_of


def flops(program: Program) -> int:
    return _flops(program, True)


def flops_without_replays(program: Program) -> int:
    """Less those that a `jax.checkpoint` has asked for a second time."""
    return _flops(program, False)


def flops_of(op: Op) -> int:
    """Of an operation without bodies."""
    if op.equation is None or has_a_rule(op.name):
        return rule_of(op).flops(op)
    if estimate := op.params.get("cost_estimate"):  # A Pallas kernel may have one.
        return estimate.flops
    if op.name.startswith("dot_product_attention"):
        return _attention_flops(op)
    # As a product of matrices as large as its two largest operands and its largest result.
    operands = sorted(var.size for var in op.inputs if is_trainable(var.dtype))
    if len(operands) < 2 or not op.outputs:
        return 0
    return 2 * math.isqrt(operands[-1] * operands[-2] * max(var.size for var in op.outputs))


def _attention_flops(op: Op) -> int:
    """cuDNN does two products forward and five backward, where a causal mask leaves them."""
    queries, keys = op.inputs[0], op.inputs[1].shape[-3]
    seen = min(op.params.get("sliding_window_length") or keys, keys)
    is_causal = "CAUSAL" in str(op.params.get("mask_type"))
    seen = seen - seen**2 // (2 * keys) if is_causal else keys
    return 2 * (5 if "bwd" in op.name else 2) * queries.size * seen


@once_for_each_program
def _flops(program: Program, counts_replays: bool) -> int:
    total = 0
    for op in program.ops:
        if not counts_replays and op.is_replay and is_recomputed(op):
            continue
        inside = [_flops(body, counts_replays) for body in op.bodies]
        if op.loop:
            total += sum(len(turns) * own for turns, own in zip(op.loop.parts, inside, strict=True))
        else:
            total += max(inside) if inside else flops_of(op)
    return total
