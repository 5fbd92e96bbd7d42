"""From a program back to JAX."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util

from optx_safe._base.dtypes import INT32
from optx_safe._ir import contexts, fences, turns
from optx_safe._ir.program import SMALL, Op, Program, Var, all_ops, once_for_each_program
from optx_safe._ir.rules import rule_of

Arrays = Sequence[Any]


def evaluate(program: Program, *arguments: Any) -> list[Any]:
    """Its tasks run one after another, and XLA can merge none with another."""
    values = dict(zip(program.inputs, arguments, strict=True))
    token = None

    def taken(variables: Sequence[Var]) -> list[Any]:
        for var in variables:
            if isinstance(pending := values.get(var), turns.PendingRows):
                values[var] = pending.taken(token)
        return read(variables, values)

    for op in program.ops:
        inputs = taken(op.inputs)
        if op.task:
            token = fences.first_token() if token is None else token
            token, results = _fenced(op.bodies[0], tuple(op.overwrites.items()))(token, *inputs)
        else:
            results = run(op, *inputs)
        values.update(zip(op.outputs, results, strict=True))
    return taken(program.outputs)


def evaluate_apart(program: Program, *arguments: Any) -> list[Any]:
    """For a trace that is run call by call. Each task is one call, and needs no fence.

    A group of tasks is not compiled as one, and nor is its loop over micro-batches.
    """
    values = dict(zip(program.inputs, arguments, strict=True))
    for op in program.ops:
        inputs = read(op.inputs, values)
        if op.task and op.task.is_group:
            results = evaluate_apart(op.bodies[0], *inputs)
        elif op.task:
            results = jitted(op.bodies[0])(*inputs)
        elif op.loop:
            bodies = [functools.partial(evaluate_apart, body) for body in op.bodies]
            results = turns.run_loop(op, bodies, inputs, is_unrolled=True)
        else:
            results = run(op, *inputs)
        values.update(zip(op.outputs, results, strict=True))
    return read(program.outputs, values)


def one_by_one(op: Op, *inputs: Any) -> Arrays:
    """Runs each primitive inside `op` by itself, so that `jax.debug_nans` can name one."""

    def body(program: Program, *arguments: Any) -> Arrays:
        values = dict(zip(program.inputs, arguments, strict=True))
        for own in program.ops:
            values.update(zip(own.outputs, one_by_one(own, *read(own.inputs, values)), strict=True))
        return read(program.outputs, values)

    bodies = [functools.partial(body, program) for program in op.bodies]
    if op.loop:
        return turns.run_loop(op, bodies, inputs, is_unrolled=True)
    if rule_of(op).control == "cond":
        return bodies[int(inputs[0])](*inputs[1:])
    return bodies[0](*inputs) if rule_of(op).control == "call" else run(op, *inputs)


def read(variables: Iterable[Var], values: Mapping[Var, Any]) -> list[Any]:
    return [values[var] if var.value is None else values.get(var, var.value) for var in variables]


def run(op: Op, *inputs: Any) -> Arrays:
    with _named(op), contexts.entered(op.context, () if op.bodies else op.outputs):
        if not jax.sharding.get_abstract_mesh().empty:
            inputs = tuple(map(_where_it_is_read, op.inputs, inputs))
        if op.equation is not None:
            return _bind(op, *inputs)
        if op.function is not None:
            return op.function(op, *inputs)
        return _WITH_OWN_BODIES[rule_of(op).control](op, *inputs)


def _where_it_is_read(var: Var, value: Any) -> Any:
    is_a_number = var.dtype == INT32 and not var.shape and not var.is_ref
    return contexts.on_this_mesh(value) if is_a_number and var.aval.sharding.mesh.empty else value


@once_for_each_program
def jitted(program: Program) -> Callable[..., Arrays]:
    def task(*arguments: Any) -> Arrays:
        return evaluate(program, *arguments)

    return jax.jit(task)


@once_for_each_program
def _fenced(program: Program, overwrites: tuple[tuple[int, int], ...]) -> Callable[..., Any]:
    starts_buffers = any(map(_starts_a_buffer, all_ops(program)))
    return fences.fenced(jitted(program), dict(overwrites), starts_buffers)


def _starts_a_buffer(op: Op) -> bool:
    is_filled_first = op.loop or op.name in ("zeros", "scatter-add")
    return bool(is_filled_first) and any(var.size > SMALL for var in op.new_buffers)


def _named(op: Op) -> contextlib.AbstractContextManager[Any]:
    """So that profiles and errors point to the user's code."""
    if op.scope is None:
        return contextlib.nullcontext()
    traceback = op.equation.source_info.traceback if op.equation else None
    names = source_info_util.current_name_stack() + op.scope
    return source_info_util.user_context(traceback, name_stack=names)


def _bind(op: Op, *inputs: Any) -> Arrays:
    """As `jax.core.eval_jaxpr` would."""
    assert op.equation is not None
    primitive = op.equation.primitive
    params: Any = primitive.get_bind_params(op.params)
    bodies, params = params if isinstance(params, tuple) else ((), params)  # A pair in JAX 0.7.
    result = primitive.bind(*bodies, *inputs, **params)
    return result if primitive.multiple_results else [result]


def _functions(op: Op) -> list[Callable[..., Arrays]]:
    return [functools.partial(evaluate, body) for body in op.bodies]


def _call(op: Op, *inputs: Any) -> Arrays:
    return evaluate(op.bodies[0], *inputs)


def _checkpoint(op: Op, *inputs: Any) -> Arrays:
    if op.params["differentiated"] and op.params["prevent_cse"]:
        return _call(op, *fences.behind_a_barrier(inputs))
    return _call(op, *inputs)


def _cond(op: Op, index: Any, *inputs: Any) -> Arrays:
    if not (platforms := op.params.get("branches_platforms")):
        return lax.switch(index, _functions(op), *inputs)
    by_platform = {}
    for names, branch in zip(platforms, _functions(op), strict=True):
        by_platform |= dict.fromkeys(names or ["default"], branch)
    return lax.platform_dependent(*inputs, **by_platform)


def _while(op: Op, *inputs: Any) -> Arrays:
    constants = len(inputs) - len(op.outputs)
    goes_on, body = (functools.partial(own, *inputs[:constants]) for own in _functions(op))

    def turn(old: Arrays) -> Arrays:
        if not op.bodies[0].outputs[0].shape:
            return body(*old)
        # Under `vmap` each example has its own test, along the leading axes.
        (flags,) = goes_on(*old)
        masks = [lax.broadcast_in_dim(flags, x.shape, range(flags.ndim)) for x in old]
        return [*map(lax.select, masks, body(*old), old)]

    return lax.while_loop(lambda old: jnp.any(goes_on(*old)[0]), turn, list(inputs[constants:]))


def _shard_map(op: Op, *inputs: Any) -> Arrays:
    params = op.params
    return jax.shard_map(
        lambda *inputs: tuple(_call(op, *inputs)),
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=params.get("newly_manual_axes") or params["manual_axes"],
        check_vma=params["check_vma"],
    )(*inputs)


def _loop(op: Op, *inputs: Any) -> Arrays:
    return turns.run_loop(op, _functions(op), inputs)


_WITH_OWN_BODIES: dict[str | None, Callable[..., Arrays]] = {
    "call": _call,
    "checkpoint": _checkpoint,
    "cond": _cond,
    "loop": _loop,
    "sealed": _call,
    "shard_map": _shard_map,
    "while": _while,
}
