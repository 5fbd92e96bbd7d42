"""Opening the operations of an update that take several leaves, so that each leaf can go alone."""

import functools
from collections.abc import Callable, Sequence

import jax
from jax import lax

from optx_safe._base.trees import Tree
from optx_safe._engine.update import Ownership
from optx_safe._ir import contexts, platforms
from optx_safe._ir.building import Builder
from optx_safe._ir.program import MemorySpace, Op, Program, Var, all_ops, closed
from optx_safe._ir.rewriting import Inliner, with_bodies
from optx_safe._ir.rules import has_a_rule, rule_of
from optx_safe._ir.tracing import trace


class LeafInliner(Inliner):
    """What takes one leaf stays closed, which keeps the program small."""

    def __init__(self, ownership: Ownership) -> None:
        super().__init__()
        self.ownership = ownership
        self._branches: list[tuple[Op, int]] = []  # Of the conditionals that are being opened.
        self.makers: dict[Var, Op] = {}

    def add(self, op: Op) -> Sequence[Var]:
        for cond, branch in self._branches:
            if op.runs_once or (platforms.depends_on_the_platform(cond) and _may_not_lower(op)):
                op = _only_in(cond, branch, op)
        self.makers.update(dict.fromkeys(op.outputs, op))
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

    def on_device(self, var: Var) -> Var:
        """State may live in the host's memory, where nothing is computed."""
        maker = self.makers.get(var)
        if var.memory_space != contexts.DEVICE and maker and maker.name == "device_put":
            (var,) = maker.inputs
        return self._moved_to(contexts.DEVICE, var)

    def select(self, index: Var, *options: Var) -> Var:
        """The result lives where the first option does."""
        chosen = self.apply(_selected, index, *map(self.on_device, options))
        return self._moved_to(options[0].memory_space, chosen)

    def opens(self, call: Op) -> bool:
        # A scalar may be a count, or go into a sum over the leaves.
        has_a_scalar = any(not var.shape for var in call.outputs)
        return has_a_scalar or call.runs_once or len(self.ownership.owners_in(call)) > 1

    def expand(self, op: Op) -> Sequence[Var]:
        rule = rule_of(op)
        if rule.is_pairwise and len(op.inputs) > 1:
            return self.pair_by_pair(op)
        if rule.control != "cond" or len(self.ownership.owners_in(op)) <= 1:
            return super().expand(op)
        body = platforms.branch_for(op, platforms.platform_of(op.inputs))
        if body and platforms.is_tuned(op):
            return self.inline(body, op.inputs[1:], op)
        return self._as_selects(op)

    def _as_selects(self, cond: Op) -> Sequence[Var]:
        """Every branch is computed, as under `vmap`. That costs little, since skips are rare.

        The index of a platform is a constant, so XLA drops the other platforms' branches.
        """
        index, *operands = cond.inputs
        options = []
        for branch, body in enumerate(cond.bodies):
            self._branches.append((cond, branch))
            options.append(self.inline(body, operands, cond))
            self._branches.pop()
        each = zip(*options, strict=True)
        return [own[0] if len(set(own)) == 1 else self.select(index, *own) for own in each]

    def _moved_to(self, space: MemorySpace, var: Var) -> Var:
        if var.memory_space == space:
            return var
        return self.apply(functools.partial(contexts.moved_to, space), var)


@jax.jit
def _selected(index: jax.Array, *options: jax.Array) -> jax.Array:
    return lax.select_n(index, *options)


def _may_not_lower(op: Op) -> bool:
    """A primitive that we do not know may be a kernel for one platform."""
    return any(x.equation and not has_a_rule(x.name) for x in all_ops(Program([], [op], [])))


def _only_in(cond: Op, branch: int, op: Op) -> Op:
    """`op` as a conditional of its own, which gives zeros in the other branches."""
    busy, idle = closed([op], op.outputs), Builder()
    zeros = [*map(idle.zeros, op.outputs)]
    bodies = [Program(busy.inputs, idle.ops, zeros)] * len(cond.bodies)
    bodies[branch] = busy
    own = cond.replace(inputs=[cond.inputs[0], *busy.inputs], outputs=[x.fresh() for x in zeros])
    return with_bodies(own, bodies)
