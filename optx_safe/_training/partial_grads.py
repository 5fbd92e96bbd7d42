"""Gradients of one micro-batch that devices need not add up yet."""

import contextlib
from collections.abc import Callable

import jax
from jax.sharding import NamedSharding

from optx_safe._base.trees import Tree
from optx_safe._numerics import devices
from optx_safe._numerics.devices import Axes
from optx_safe._training.loss import Layouts
from optx_safe._training.micro_batches import data_axes

Summed = tuple[Tree, Tree, dict[int, jax.Array]]  # The losses, `aux` and the sums of the gradients.
_CANNOT_LEAVE_UNREDUCED = (
    NotImplementedError,
    TypeError,
    ValueError,
    # JAX's type checker has errors of its own, which it does not export.
    *(kind for kind in Exception.__subclasses__() if kind.__module__ == jax.typeof.__module__),
)


def with_sums_on_each_device(
    summed: Callable[[Layouts], Summed], weights: Tree, batch: Tree
) -> Summed:
    """On an explicit mesh, each device keeps its own sum if JAX can leave the gradients unreduced.

    It can for matrix products and lookups, but not for a bias. Both ways give the same result.
    """
    axes = data_axes(batch)
    sharded = {axis for leaf in jax.tree.leaves(weights) for axis in devices.sharded_axes(leaf)}
    if axes and sharded.isdisjoint(axes):
        with contextlib.suppress(
            *_CANNOT_LEAVE_UNREDUCED
        ):  # A fault in the loss shows again below.
            losses, aux, sums = summed(_Unreduced(axes))
            return losses, aux, {i: total.sum(0) for i, total in sums.items()}
    return summed(Layouts())


class _Unreduced(Layouts):
    def __init__(self, axes: Axes) -> None:
        self._axes = axes

    def weight(self, weight: jax.Array) -> jax.Array:
        devices.require_unreduced()
        sharding = jax.typeof(weight).sharding
        spec = sharding.spec.update(reduced=frozenset(self._axes))
        return devices.reshard(weight, NamedSharding(sharding.mesh, spec))

    def gradient(self, gradient: jax.Array) -> jax.Array:
        if set(devices.unreduced_axes(gradient)) != set(self._axes):
            raise NotImplementedError
        return devices.partial_sums(gradient, self._axes)
