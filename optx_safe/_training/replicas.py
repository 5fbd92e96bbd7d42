"""Data-parallel replicas, inside `shard_map`, `pmap` or `vmap`.

The step follows the gradient of the mean of the replicas' losses. A loss that has already been
averaged over an axis is that mean, and a weight that is sharded along an axis has one copy in all.
"""

from collections.abc import Hashable, Mapping

import jax
from jax import lax

from optx_safe._ir.program import Program, Var
from optx_safe._ir.rules import first_operand, rule_of
from optx_safe._numerics import devices
from optx_safe._numerics.devices import Axes
from optx_safe._training.loss import Layouts


class ReplicaLayouts(Layouts):
    """Each replica has its own copy of the weights, and so its own gradient.

    Attributes:
        losses: How many distinct losses the replicas have. It is known once the loss is traced.
    """

    def __init__(self, axes: Axes) -> None:
        self.axes, self.losses = axes, 1

    def weight(self, weight: jax.Array) -> jax.Array:
        """Otherwise JAX would add up the replicas' gradients for each micro-batch."""
        return devices.varying(weight, self.axes)

    def seed(self, seed: jax.Array, loss: jax.Array) -> jax.Array:
        typed = devices.varying_axes(devices.varying(loss, self.axes))
        averaged = tuple(typed - devices.varying_axes(loss))
        if distinct := tuple(axis for axis in self.axes if axis not in averaged):
            self.losses = lax.axis_size(distinct)
        if averaged:
            seed = lax.pmean(devices.varying(seed, averaged), averaged)
        return super().seed(seed, loss)


def gathered_axes(program: Program, owners: Mapping[Var, Var]) -> dict[Var, set[Hashable]]:
    """The axes along which the loss gathers each weight. Under `pmap` no type says so."""
    owners, found = dict(owners), {}
    for op in program.ops:
        own = [owners[var] for var in op.inputs if var in owners]
        if op.name.startswith("all_gather") and own:
            found.setdefault(own[0], set()).update(jax.tree.leaves(op.params["axis_name"]))
        elif len(op.inputs) == len(own) == 1 and rule_of(op).fuses:
            owners.update(dict.fromkeys(op.outputs, own[0]))
        for body in op.bodies if own else ():
            operands = zip(body.inputs, op.inputs[first_operand(op) :], strict=True)
            inside = {inner: owners[outer] for inner, outer in operands if outer in owners}
            for weight, axes in gathered_axes(body, inside).items():
                found.setdefault(weight, set()).update(axes)
    return found
