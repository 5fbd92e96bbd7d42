"""Gradients of one micro-batch that devices need not add up yet."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from optx_safe._base.trees import Leaves, Tree
from optx_safe._numerics import devices
from optx_safe._numerics.devices import Axes

Loss = Callable[[Tree, jax.Array], tuple[jax.Array, Tree]]  # Of a micro-batch, by its number.
_CANNOT_LEAVE_UNREDUCED = (
    NotImplementedError,
    TypeError,
    ValueError,
    # JAX's type checker has errors of its own, which it does not export.
    *(kind for kind in Exception.__subclasses__() if kind.__module__ == jax.typeof.__module__),
)


class Plan(NamedTuple):
    run: Callable[[jax.Array], tuple[jax.Array, Tree, Leaves]]  # The loss, aux and the gradients.
    like: Leaves  # The types of the gradients.
    finish: Callable[[jax.Array], jax.Array]  # For each sum of them.


def data_shards(batch: Tree) -> int:
    mesh = devices.mesh_of(batch)
    return math.prod(mesh.shape[axis] for axis in _data_axes(batch))


def plan(loss: Loss, params: Tree, batch: Tree) -> Plan:
    """On an explicit mesh, each device keeps its own sum if JAX can leave the gradients unreduced.

    It can for matrix products and lookups, but not for a bias. Both ways give the same result.
    """
    axes = _data_axes(batch)
    sharded = {axis for leaf in jax.tree.leaves(params) for axis in devices.sharded_axes(leaf)}

    def run(params: Tree, index: jax.Array) -> tuple[jax.Array, Tree, Leaves]:
        (value, aux), grads = jax.value_and_grad(loss, has_aux=True)(params, index)
        return value, aux, jax.tree.leaves(grads)

    def whole(index: jax.Array) -> tuple[jax.Array, Tree, Leaves]:
        value, aux, grads = run(params, index)
        return value, aux, [*map(devices.reduced, grads)]

    def unreduced(index: jax.Array) -> tuple[jax.Array, Tree, Leaves]:
        value, aux, grads = run(jax.tree.map(lambda x: _marked(x, axes), params), index)
        if any(set(devices.unreduced_axes(grad)) != set(axes) for grad in grads):
            raise NotImplementedError
        return value, aux, [devices.partial_sums(grad, axes) for grad in grads]

    def planned(run: Any, finish: Any) -> Plan:
        compiled = jax.jit(run)  # So that the loss is traced only once.
        return Plan(compiled, jax.eval_shape(compiled, jnp.arange(1)[0])[2], finish)

    if axes and not sharded & set(axes):
        with contextlib.suppress(*_CANNOT_LEAVE_UNREDUCED):  # A fault in `loss` shows again below.
            return planned(unreduced, lambda sums: sums.sum(0))
    return planned(whole, lambda sums: sums)


def _data_axes(batch: Tree) -> Axes:
    """The explicit mesh axes over which the examples are spread."""
    return max(
        (devices.sharded_axes(leaf, 1) for leaf in jax.tree.leaves(batch)), key=len, default=()
    )


def _marked(param: jax.Array, axes: Axes) -> jax.Array:
    devices.require_unreduced()
    sharding = jax.typeof(param).sharding
    return devices.reshard(
        param, NamedSharding(sharding.mesh, sharding.spec.update(reduced=frozenset(axes)))
    )
