"""What a function computes from what, as one flat list of operations. Nothing is run."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, ParamSpec, TypeVar

import jax

from optx_safe._ir.program import Op, Program, Var
from optx_safe._ir.rewriting import Inliner

P = ParamSpec("P")
R = TypeVar("R")
# How far calls and conditionals are opened. A loop always stays one operation.
Depth = Literal["closed", "down to kernels", "open"]
LOOPS = ("scan", "while")
# What an outline shows decides which state is narrowed, so this list is part of the saved format.
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "shard_map")
_UNSEEN, _KERNEL = "optx_safe_unseen", "optx_safe_kernel_"
_LAYOUT = "sharded_like"  # It takes only a layout from its second argument.


def unseen(function: Callable[..., Any]) -> Callable[..., Any]:
    """Jits `function`, and leaves it out of every outline. It is for our own norms over a tree."""
    function.__name__ = _UNSEEN
    return jax.jit(function)


def kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Marks a function of one leaf's arrays, which an outline may leave closed. Jit the result."""
    function.__name__ = _KERNEL + function.__name__
    return function


def is_a_call_of(op: Op, jitted_kernel: Any) -> bool:
    return op.params.get("name") == jitted_kernel.__name__


def outline(program: Program, depth: Depth) -> Program:
    """It has no bodies, and cannot be run."""
    if depth == "closed":
        ops = [Op(op.name, _read_by(op), op.outputs) for op in program.ops]
        return Program(program.inputs, ops, program.outputs)
    outliner = _Outliner(opens_kernels=depth == "open")
    outputs = outliner.inline(program, program.inputs)
    return Program(program.inputs, outliner.ops, outputs)


class _Outliner(Inliner):
    def __init__(self, opens_kernels: bool) -> None:
        super().__init__()
        self._opens_kernels = opens_kernels

    def expand(self, op: Op) -> Sequence[Var]:
        inputs, label = _read_by(op), str(op.params.get("name"))
        if op.name == "optimization_barrier" or (op.name == "integer_pow" and op.params["y"] == 1):
            return inputs
        is_closed = label in (_UNSEEN, _LAYOUT)
        is_closed |= label.startswith(_KERNEL) and not self._opens_kernels
        if op.name in _CALLS and not is_closed:
            return self.inline(op.bodies[0], inputs)

        outputs = [var.fresh() for var in op.outputs]
        if op.name == "cond":
            results = [self.inline(branch, inputs[1:]) for branch in op.bodies]
            for output, *options in zip(outputs, *results, strict=True):
                self.add(Op("select_n", [inputs[0], *options], [output]))
        elif label != _UNSEEN:
            self.add(Op(op.name, inputs, outputs))
        return outputs


def _read_by(op: Op) -> Sequence[Var]:
    return op.inputs[:1] if op.params.get("name") == _LAYOUT else op.inputs
