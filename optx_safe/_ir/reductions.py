"""Keeping a CPU's compiler from fusing a reduction with what reads its result.

XLA hands such fusions to YNNPACK, which gets some of them wrong in jaxlib 0.12.1 and 0.12.2.
One is the backward pass of an RMS norm over thousands of rows, which comes out 10% to 20% off.
A barrier on each reduction's result ends the fusion there.
"""

import jax
import jaxlib
from jax import lax

from optx_safe._base.dtypes import is_trainable
from optx_safe._ir.program import Op, Program, once_for_each_program
from optx_safe._ir.rewriting import mapped_bodies
from optx_safe._ir.rules import rule_of

_FIRST_WRONG = (0, 12)  # Later releases count as wrong until `test_library_code.py` clears them.


def with_reductions_apart(program: Program) -> Program:
    return _apart(program) if jaxlib.version.__version_info__ >= _FIRST_WRONG else program


@once_for_each_program
def _apart(program: Program) -> Program:
    ops = []
    for op in program.ops:
        if _may_go_wrong(op):
            fused = op.replace(outputs=[op.outputs[0].fresh()])
            barrier = Op("optimization_barrier", fused.outputs, op.outputs, function=_barrier)
            ops += [fused, barrier.replace(context=op.context)]
        else:
            ops.append(mapped_bodies(op, _apart))
    return program if ops == list(program.ops) else Program(program.inputs, ops, program.outputs)


def _may_go_wrong(op: Op) -> bool:
    """The library takes only reductions of one array of floats."""
    return rule_of(op).reduces and len(op.outputs) == 1 and is_trainable(op.outputs[0].dtype)


def _barrier(_: Op, array: jax.Array) -> list[jax.Array]:
    return [_barrier_on_a_cpu(array)]


@jax.jit
def _barrier_on_a_cpu(array: jax.Array) -> jax.Array:
    return lax.platform_dependent(array, cpu=lax.optimization_barrier, default=lambda same: same)
