"""The `attention` setting: differentiating a loss whose attention has been replaced."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp

from optx_safe._attention.kernels import Kernel
from optx_safe._attention.on_a_mesh import Spread
from optx_safe._attention.rewriting import Rewriter
from optx_safe._attention.ways import AS_WRITTEN, Summary
from optx_safe._base.dtypes import is_traced
from optx_safe._base.trees import Tree
from optx_safe._ir.evaluation import evaluate
from optx_safe._ir.program import Program
from optx_safe._ir.tracing import trace

Setting = Kernel | Literal[False] | None
Forward = Callable[[Tree], tuple[jax.Array, Tree]]  # From the weights to the loss and the rest.


def check_attention(who: str, setting: Any) -> None:
    if not (setting is None or setting is False or callable(setting)):
        raise TypeError(
            f"{who}: `attention` is {setting!r}.\n"
            "Pass None for the best on this device, False to leave it as it is written, "
            "or a function like jax.nn.dot_product_attention."
        )


class AttentionRewrite:
    """Give `trace` a function that differentiates what `replaced` returns."""

    def __init__(self, setting: Setting, spread: Spread | None = None) -> None:
        self.summaries: list[Summary] = []
        self._rewriter = None if setting is False else Rewriter(setting, spread)
        self._closed_over: dict[int, Any] = {}

    def replaced(self, forward: Forward, weights: Tree) -> Forward:
        if self._rewriter is None:
            return forward
        program, result = trace(forward, weights)
        self._closed_over = _tracers(program)
        program = self._rewriter.rewritten(program)

        def run(weights: Tree) -> tuple[jax.Array, Tree]:
            outputs = evaluate(program, *jax.tree.leaves(weights))
            value, rest = jax.tree.structure(result).unflatten(outputs)
            return jnp.asarray(value), rest

        return run

    def trace(self, gradient: Callable[..., Tree], *arguments: Tree) -> tuple[Program, Tree]:
        """JAX traces a custom rule only now, when a value of the loss that it closes over is gone.

        Such a loss is traced again, as it is written.
        """
        program, result = trace(gradient, *arguments)
        if self._rewriter is None:
            return program, result
        self.summaries = self._rewriter.summaries
        if _tracers(program).keys() <= self._closed_over.keys():
            return program, result
        why = "a custom rule in the loss closes over a traced value"
        self.summaries = [Summary(one.what, AS_WRITTEN, why) for one in self.summaries]
        self._rewriter = None
        return trace(lambda *own: gradient(*own), *arguments)  # JAX has cached `gradient` itself.


def _tracers(program: Program) -> dict[int, Any]:
    return {id(var.value): var.value for var in program.constants if is_traced(var.value)}
