"""One call of a training step, from the user's trees to the engine and back."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optx_safe._base.dtypes import as_array, is_array, strong
from optx_safe._base.sizes import bytes_of
from optx_safe._base.trees import Tree, is_none, path_name, split_arrays
from optx_safe._inner.inner import Inner
from optx_safe._ir.program import trace
from optx_safe._numerics import devices
from optx_safe._numerics.replicas import Replicas
from optx_safe._training import loss_call, micro_batches
from optx_safe._training.engine import plan, roles
from optx_safe._training.engine.layout import Layout
from optx_safe._training.engine.passes import Passes
from optx_safe._training.engine.pieces import Pieces, Stack
from optx_safe._training.engine.schedule import Schedule
from optx_safe._training.engine.updates import Updates


@dataclasses.dataclass(frozen=True)
class Settings:
    inner: Inner
    loss_fn: Callable[..., Any]
    count: int
    weight: micro_batches.Weight | None
    max_norm: Any
    has_aux: bool
    replicas: Replicas | None


class TracedStep:
    """Building it traces the optimizer and the loss, and cuts the loss into pieces."""

    def __init__(
        self, settings: Settings, params: Tree, state: Tree, batch: Tree, *args: Any
    ) -> None:
        self._settings, self._params, self._state = settings, params, state
        self._axes = settings.replicas.bound_axes() if settings.replicas else ()
        self._leaves, self._treedef = jax.tree.flatten_with_path(params, is_leaf=is_none)
        weights = {
            i: _strong(leaf)
            for i, (path, leaf) in enumerate(self._leaves)
            if micro_batches.is_trained(path, leaf)
        }
        self._updates = Updates(
            settings.inner, self._treedef, weights, jax.tree.map(_strong, state)
        )
        self._batch, self._rebuild_batch = split_arrays(batch)

        def loss_of(weights: dict[int, Any], batch: list[Any], index: jax.Array) -> Tree:
            arguments = loss_call.Arguments(self._with(weights), self._part(batch, index), args, {})
            index_if_several = index if settings.count > 1 else None
            return loss_call.call(
                settings.inner.who, settings.loss_fn, settings.has_aux, arguments, index_if_several
            )

        local = jax.eval_shape(lambda weights: jax.tree.map(self._local, weights), weights)
        program, (_, aux) = trace(loss_of, local, self._batch, jax.ShapeDtypeStruct((), jnp.int32))
        self._aux_def = jax.tree.structure(aux)

        # The loss takes the optimizer's variables for the weights, so that both mean the same.
        variables = [*self._updates.weights.values()]
        *batch_variables, self._index = program.inputs[len(variables) :]
        program = roles.opened(program, [*variables, *batch_variables, self._index], variables)
        loss = roles.Loss(
            program, variables, self._updates.differentiated, batch_variables, self._index
        )
        self._layout = Layout(Pieces.of(loss, settings.count), self._updates)
        self._values = self._updates.values | dict(zip(batch_variables, self._batch, strict=True))
        self._values |= {var: var.value for var in program.constants}

    def run(self) -> tuple[Tree, Tree, dict[str, Any]]:
        settings, updates, loss = self._settings, self._updates, self._layout.loss
        carries = [
            var for piece in loss.pieces if isinstance(piece, Stack) for var in piece.carries
        ]
        passes = Passes(
            count=settings.count,
            is_weighted=settings.weight is not None,
            axes=self._axes,
            weights=set(updates.weights.values()),
            activations=loss.roles.activations.union(carries),
            screened=updates.screened if settings.max_norm is None else (),
        )
        values = self._values | {self._index: jnp.arange(settings.count, dtype=jnp.int32)}
        shares = jax.jit(self._shares)(self._batch)
        changed, aux, info = Schedule(self._layout, passes, values, shares).run(settings.max_norm)

        new = updates.values | changed
        leaves, state_def = jax.tree.flatten(self._state)
        for j, var in updates.state.items():
            leaves[j] = new[var]
        if settings.has_aux:
            info["aux"] = self._aux_def.unflatten(aux)
        params = self._with({i: new[var] for i, var in updates.weights.items()})
        return params, state_def.unflatten(leaves), info

    def plan(self) -> plan.Plan:
        names = {var: path_name(self._leaves[i][0]) for i, var in self._updates.weights.items()}
        held, clips = bytes_of((self._params, self._state)), self._settings.max_norm is not None
        return plan.plan(self._layout, names, held, self._settings.count, clips)

    def _with(self, weights: dict[int, Any]) -> Tree:
        return self._treedef.unflatten(weights.get(i, x) for i, (_, x) in enumerate(self._leaves))

    def _local(self, weight: jax.Array) -> jax.Array:
        return devices.varying(weight, self._axes)

    def _part(self, arrays: list[Any], index: jax.Array) -> Tree:
        batch, count = self._rebuild_batch(arrays), self._settings.count
        return (
            batch
            if count == 1
            else micro_batches.split(self._settings.inner.who, batch, count)(index)
        )

    def _shares(self, arrays: list[Any]) -> jax.Array:
        settings = self._settings
        return micro_batches.shares(
            settings.inner.who,
            settings.weight,
            lambda i: self._part(arrays, i),
            settings.count,
            self._axes,
        )


def _strong(leaf: Any) -> Any:
    return strong(as_array(leaf)) if is_array(leaf) else leaf
