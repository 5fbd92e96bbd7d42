"""Changes to a program that keep its results."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from optx_safe._ir import contexts
from optx_safe._ir.building import Builder, renamed
from optx_safe._ir.evaluation import evaluate
from optx_safe._ir.platforms import only_branch
from optx_safe._ir.program import Op, Program, Var, closed, once_for_each_program
from optx_safe._ir.rules import body_params, rule_of

_CALLS = ("call", "custom", "checkpoint")
_FLATTENED_INSIDE = ("cond", "loop")


def with_bodies(op: Op, bodies: Sequence[Program]) -> Op:
    """`op`, to be run by `evaluation` unless JAX's primitive does more than run the bodies."""
    if op.equation is None:
        return op.replace(bodies=bodies)
    names, control = body_params(op), rule_of(op).control
    if control in ("custom", "annotated") or has_shardings(op):
        (name,), (body,) = names, bodies
        with contexts.entered(op.context, ()):
            jaxpr = jax.make_jaxpr(functools.partial(evaluate, body))(
                *(x.aval for x in body.inputs)
            )
        return op.replace(params={**op.params, name: jaxpr}, bodies=bodies)
    if control == "call":
        return op.replace(name="call", params={}, bodies=bodies, equation=None)
    params = {name: value for name, value in op.params.items() if name not in names}
    return op.replace(
        params={} if op.overwrites or op.loop else params, bodies=bodies, equation=None
    )


def has_shardings(call: Op) -> bool:
    return any(map(_is_sharding, _shardings(call, "in") + _shardings(call, "out")))


def is_call(op: Op) -> bool:
    """Whether it runs its one body once, on its own inputs."""
    return rule_of(op).control in _CALLS and bool(op.bodies)


class Inliner(Builder):
    """Opens each call that is added and that it `opens`, at any depth."""

    def opens(self, call: Op) -> bool:
        return True

    def rewritten(self, program: Program) -> Program:
        outputs = self.inline(program, program.inputs)
        return Program(program.inputs, self.ops, outputs)

    def inline(
        self, program: Program, arguments: Sequence[Var], caller: Op | None = None
    ) -> list[Var]:
        names = dict(zip(program.inputs, arguments, strict=True))
        for old in program.ops:
            op = old.replace(inputs=renamed(old.inputs, names))
            if caller is not None:
                op.is_replay |= caller.is_replay or bool(caller.params.get("differentiated"))
                if caller.scope is not None:
                    op.scope = caller.scope if op.scope is None else caller.scope + op.scope
            names.update(zip(old.outputs, self.expand(op), strict=True))
        return renamed(program.outputs, names)

    def expand(self, op: Op) -> Sequence[Var]:
        """The results of `op`, whose inputs are already variables of the new program."""
        if is_call(op) and self.opens(op):
            with self.in_place_of(op):
                arguments = self._constrained(op.inputs, _shardings(op, "in"))
                results = self.inline(op.bodies[0], arguments, op)
                return self._constrained(results, _shardings(op, "out"))
        # One body may be called many times, so each call gets variables of its own.
        return self.add(op.replace(outputs=[var.fresh() for var in op.outputs]))

    def pair_by_pair(self, op: Op) -> list[Var]:
        """Expands a pairwise operation. Each of its parameters has one entry for each operand."""
        results = []
        for i, (source, result) in enumerate(zip(op.inputs, op.outputs, strict=True)):
            params = {name: value[i : i + 1] for name, value in op.params.items()}
            results += self.expand(op.replace(inputs=[source], outputs=[result], params=params))
        return results

    def _constrained(self, variables: Sequence[Var], shardings: Sequence[Any]) -> Sequence[Var]:
        found = list(variables)
        for i, sharding in enumerate(shardings):
            if _is_sharding(sharding):
                found[i] = self.apply(lambda x, s=sharding: _laid_out(x, s), found[i])
        return found


def _laid_out(array: jax.Array, sharding: jax.sharding.Sharding) -> jax.Array:
    is_explicit = isinstance(sharding, jax.NamedSharding) and sharding.mesh.explicit_axes
    return (jax.device_put if is_explicit else lax.with_sharding_constraint)(array, sharding)


def _shardings(call: Op, side: str) -> tuple[Any, ...]:
    return tuple(call.params.get(f"{side}_shardings", ()))


def _is_sharding(param: Any) -> bool:
    return isinstance(param, jax.sharding.Sharding)


class _JitInliner(Inliner):
    def opens(self, call: Op) -> bool:
        return rule_of(call).control == "call"


def with_jits_opened(program: Program) -> Program:
    """Custom rules stay, so the result may be differentiated again."""
    return _JitInliner().rewritten(program)


class _Flattener(Inliner):
    def expand(self, op: Op) -> Sequence[Var]:
        if body := only_branch(op):
            return self.inline(body, op.inputs[1:], op)
        if rule_of(op).control in _FLATTENED_INSIDE:
            op = mapped_bodies(op, flattened)
        elif rule_of(op).is_pairwise and len({var.shape for var in op.inputs}) > 1:
            return self.pair_by_pair(op)
        return super().expand(op)


@once_for_each_program
def flattened(program: Program) -> Program:
    """With every call opened, also inside loops and conditionals. Custom derivatives are lost."""
    if not any(map(_can_flatten, program.ops)):
        return program
    return _Flattener().rewritten(program)


def _can_flatten(op: Op) -> bool:
    if rule_of(op).control in _FLATTENED_INSIDE:
        return bool(only_branch(op)) or any(flattened(body) is not body for body in op.bodies)
    return is_call(op) or (rule_of(op).is_pairwise and len({var.shape for var in op.inputs}) > 1)


def in_order(ops: Sequence[Op]) -> list[Op]:
    """`ops` as they stand, except that each is preceded by those that compute its inputs."""
    makers = closed(ops, ()).makers
    done: dict[Op, None] = {}
    waiting = list(reversed(ops))
    while waiting:
        missing = [makers[var] for var in waiting[-1].inputs if var in makers]
        missing = [op for op in missing if op not in done]
        if missing:
            waiting += reversed(missing)
        else:
            done[waiting.pop()] = None
    return list(done)


def mapped_bodies(op: Op, change: Callable[[Program], Program]) -> Op:
    bodies = [*map(change, op.bodies)]
    return op if bodies == list(op.bodies) else with_bodies(op, bodies)


def with_local_refs_hidden(program: Program) -> Program:
    """Makes one operation of all that happens while a `Ref` of the program's own is in use.

    Such an operation has no effect, so it can be moved and run again like any other.
    """
    last_use = {}
    for op in program.ops:
        for var in op.outputs:
            if var.is_ref:
                last_use[op] = program.order[program.readers.get(var, [op])[-1]]
    if not last_use:
        return program
    ops, span, end = [], [], -1
    for position, op in enumerate(program.ops):
        end = max(end, last_use.get(op, -1))
        (span if position <= end else ops).append(op)
        if position == end:
            read_later = closed(program.ops[end + 1 :], program.outputs).inputs
            results = [var for own in span for var in own.outputs if var in read_later]
            body = closed(span, results)
            ops.append(Op("with_refs", body.inputs, results, bodies=[body]))
            span = []
    return Program(program.inputs, ops, program.outputs)
