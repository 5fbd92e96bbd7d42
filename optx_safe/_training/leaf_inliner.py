"""Opening the operations of an update that take several leaves, so that each leaf can go alone."""

from collections.abc import Callable, Sequence

import jax
from jax import lax

from optx_safe._base.trees import Tree
from optx_safe._engine.update import Ownership
from optx_safe._ir.platforms import branch_for, platform_of
from optx_safe._ir.program import Op, Program, Var, closed
from optx_safe._ir.rewriting import Inliner
from optx_safe._ir.rules import rule_of
from optx_safe._ir.tracing import trace


class LeafInliner(Inliner):
    """What takes one leaf stays closed, which keeps the program small."""

    def __init__(self, ownership: Ownership) -> None:
        super().__init__()
        self.ownership = ownership
        self._conditions: list[tuple[Var, int]] = []  # Of the branches that are being opened.

    def add(self, op: Op) -> Sequence[Var]:
        if op.has_effects:
            for index, branch in self._conditions:
                op = self._only_if(index, branch, op)
        self.ownership.see(op)
        return super().add(op)

    def join(self, function: Callable[..., Tree], *arguments: Tree) -> Tree:
        """As `apply`, but the results are shared values, even if they come from one leaf."""
        program, result = trace(function, *arguments)
        outputs = [var.fresh() for var in program.outputs]
        call = Op("call", jax.tree.leaves(arguments), outputs, bodies=[program])
        self.ownership.see(call, is_shared=True)
        self.ops.append(call)
        return jax.tree.structure(result).unflatten(outputs)

    def opens(self, call: Op) -> bool:
        # A scalar may be a count, or go into a sum over the leaves.
        has_a_scalar = any(not var.shape for var in call.outputs)
        return has_a_scalar or call.has_effects or len(self.ownership.owners_in(call)) > 1

    def expand(self, op: Op) -> Sequence[Var]:
        rule = rule_of(op)
        if rule.is_pairwise and len(op.inputs) > 1:
            return self.pair_by_pair(op)
        if rule.control == "cond" and len(self.ownership.owners_in(op)) > 1 and _can_open(op):
            return self._as_selects(op)
        return super().expand(op)

    def _as_selects(self, cond: Op) -> Sequence[Var]:
        """Every branch is computed, as under `vmap`. That costs little, since skips are rare."""
        index, *operands = cond.inputs
        if body := branch_for(cond, platform_of(operands)):
            return self.inline(body, operands, cond)
        options = []
        for branch, body in enumerate(cond.bodies):
            self._conditions.append((index, branch))
            options.append(self.inline(body, operands, cond))
            self._conditions.pop()
        results = []
        for own in zip(*options, strict=True):
            results.append(own[0] if len(set(own)) == 1 else self.apply(lax.select_n, index, *own))
        return results

    def _only_if(self, index: Var, branch: int, effect: Op) -> Op:
        busy = closed([effect], [])
        idle = Program(busy.inputs, [], [])
        is_taken = self.apply(lambda index: (index == branch).astype(index.dtype), index)
        return Op("cond", [is_taken, *busy.inputs], [], bodies=[idle, busy])


def _can_open(cond: Op) -> bool:
    """A print can be made conditional by itself. An effect with a result cannot."""
    for body in cond.bodies:
        for op in body.ops:
            if op.has_effects and (not _can_open(op) if op.bodies else op.outputs):
                return False
    return True
