"""Running a program on shards, for JAX's arrays on a mesh."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax

from optx_safe._ir.evaluation import evaluate
from optx_safe._ir.program import Program, Var, once_for_each_program

Mesh = jax.sharding.Mesh | jax.sharding.AbstractMesh
Result = TypeVar("Result")
Specs = tuple[jax.P | None, ...]


def inside(mesh: Mesh, function: Callable[[], Result]) -> Result:
    """What `function` returns in a `shard_map` that is only traced. It must hold no tracer."""
    results = []
    jax.eval_shape(_shard_map(lambda: results.append(function()), mesh, (), None))
    return results[0]


def run(
    mesh: Mesh, program: Program, specs: Mapping[Var, jax.P], arrays: Sequence[Any]
) -> Sequence[Any]:
    """`specs` are those of its inputs and its outputs."""
    ends = (tuple(map(specs.get, own)) for own in (program.inputs, program.outputs))
    return _on_each_device(program, mesh, *ends)(*arrays)


def run_apart(
    mesh: Mesh, schedule: Program, specs: Mapping[Var, jax.P], arrays: Sequence[Any]
) -> Sequence[Any]:
    """With one call for each task."""
    values = dict(zip(schedule.inputs, arrays, strict=True))
    for op in schedule.ops:
        ends = (tuple(map(specs.get, own)) for own in (op.inputs, op.outputs))
        results = _on_each_device(op.bodies[0], mesh, *ends)(*map(values.get, op.inputs))
        values.update(zip(op.outputs, results, strict=True))
    return [values.get(var, var.value) for var in schedule.outputs]


@once_for_each_program
def _on_each_device(program: Program, mesh: Mesh, inputs: Specs, outputs: Specs) -> Any:
    """A value with no spec is kept as the stack of all devices' shards."""

    def task(*shards: Any) -> tuple[Any, ...]:
        arguments = [
            x if spec is not None else x[0] for x, spec in zip(shards, inputs, strict=True)
        ]
        results = zip(evaluate(program, *arguments), outputs, strict=True)
        return tuple(x if spec is not None else jax.numpy.asarray(x)[None] for x, spec in results)

    stacked = jax.P(mesh.axis_names)
    specs = (tuple(stacked if x is None else x for x in own) for own in (inputs, outputs))
    return jax.jit(_shard_map(task, mesh, *specs))


def _shard_map(function: Callable[..., Any], mesh: Mesh, inputs: Any, outputs: Any) -> Any:
    mapped = functools.partial(jax.shard_map, mesh=mesh, check_vma=False)
    return mapped(function, in_specs=inputs, out_specs=outputs)
