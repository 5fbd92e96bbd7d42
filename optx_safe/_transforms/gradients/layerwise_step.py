"""A whole training step that updates each layer during the backward pass."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optx_safe._base import hyperparams as hyper
from optx_safe._base.dtypes import FLOAT32
from optx_safe._base.trees import Tree
from optx_safe._inner.inner import Inner
from optx_safe._numerics import devices, norms
from optx_safe._numerics.kernels import apply_if, run_if
from optx_safe._transforms.gradients import micro_batches
from optx_safe._transforms.gradients.layer_slices import Stacked
from optx_safe._transforms.gradients.layerwise_passes import Passes
from optx_safe._transforms.gradients.partial_update import PartialUpdate
from optx_safe._transforms.gradients.stacked_params import Arrays, StackedParams

_WHO = "layerwise_step"


def _under_layers(params: Any) -> Any:
    return params["layers"]


def layerwise_step(
    tx: optax.GradientTransformation,
    before: Callable[..., Any],
    layer: Callable[..., Any],
    after: Callable[..., Any],
    *,
    layers: Callable[[Any], Any] = _under_layers,
    count: int = 1,
    weight: Callable[[Any], jax.typing.ArrayLike] | None = None,
    max_norm: jax.typing.ArrayLike | None = None,
    has_aux: bool = False,
) -> Callable[..., tuple[Any, Any, dict[str, Any]]]:
    """A training step that holds the gradient of one layer at a time.

    The result is called as `step(params, state, batch, *args)`, and returns `(params, state,
    info)`. Jit it, and donate the first two. `state` is `tx.init(params)`, as for the ordinary
    step. `info` holds `"loss"`, `"norm"` (of the whole gradient, before clipping), `"skipped"`
    and, with `has_aux`, `"aux"`.

    With `max_norm`, a step whose loss or gradient is not finite changes nothing. Without it only
    the loss is looked at, so a finite loss with a NaN gradient gets through.

    Args:
        tx: An element-wise Optax transformation. A statistic of one leaf, as in LAMB, is taken
            for each layer. The gradients of a frozen group are not computed, and enter no norm.
        before: `before(params, batch, *args)` returns the first carry, any pytree of arrays. It
            sees `None` in the place of the stack.
        layer: `layer(one_layer, carry, batch, *args)` returns the next carry, of the same type.
        after: `after(params, carry, batch, *args)` returns the mean loss. It sees what `before`
            sees, so the two may share weights.
        layers: `layers(params)` is the subtree whose arrays have a leading axis of layers. By
            default it is `params["layers"]`.
        count: The number of micro-batches, as for `microbatched_grad`.
        weight: The weight of a micro-batch, as for `microbatched_grad`.
        max_norm: Clips the global norm to this, exactly. That takes a second backward pass.
        has_aux: Whether `after` returns `(loss, aux)`. Each leaf of `aux` comes back with a
            leading axis of size `count`.

    Raises:
        ValueError: If `tx` joins leaves or steps, as a global clip, a skip or a window does.
        MismatchError: If the stack's arrays differ in length, the carry changes type, or the
            state is not element-wise.

    Examples:
        >>> params = {"layers": jnp.ones(2), "head": jnp.ones(())}
        >>> tx = optax.sgd(0.25)
        >>> step = optx_safe.layerwise_step(
        ...     tx,
        ...     before=lambda params, x: x,
        ...     layer=lambda w, h, x: w * h,
        ...     after=lambda params, h, x: jnp.mean(params["head"] * h),
        ... )
        >>> params, state, info = step(params, tx.init(params), jnp.array([1.0, 3.0]))
        >>> print(params["layers"], params["head"], info["loss"])
        [0.5 0.5] 0.5 2.0
    """
    inner = Inner(_WHO, tx)
    micro_batches.check_arguments(
        _WHO, count, weight, before=before, layer=layer, after=after, layers=layers
    )
    if max_norm is not None:
        hyper.check_number(_WHO, "max_norm", max_norm, hyper.Range("above 0", lambda x: x > 0))

    def one_layer_loss(batch: Tree, params: Tree, args: tuple[Any, ...]) -> Any:
        split = StackedParams(_WHO, params, layers)
        carry = layer(split.layer(split.stack), before(split.rest({}), batch, *args), batch, *args)
        return after(split.rest({}), carry, batch, *args)

    def step(
        params: Tree, state: Tree, batch: Tree, *args: Any
    ) -> tuple[Tree, Tree, dict[str, Any]]:
        split = StackedParams(_WHO, params, layers)
        update = PartialUpdate(inner, split, state)
        part = micro_batches.split(_WHO, batch, count) if count > 1 else lambda _: batch
        micro_batches.refuse_stale_nnx_streams(_WHO, one_layer_loss, part(0), params, args)
        passes = Passes(
            _WHO,
            before=lambda rest, batch: before(split.rest(rest), batch, *args),
            layer=lambda weights, carry, batch: layer(split.layer(weights), carry, batch, *args),
            after=lambda rest, carry, batch: micro_batches.checked_loss(
                _WHO, after(split.rest(rest), carry, batch, *args), has_aux
            ),
            part=part,
            shares=micro_batches.shares(_WHO, weight, part, count),
            weighs=weight is not None,
        )
        weights, held, info, aux = _Step(split, update, passes).run(max_norm)
        return (
            split.whole(weights),
            update.whole_state(held),
            info | ({"aux": aux} if has_aux else {}),
        )

    return step


class _Step:
    """One call. `late` are the few stacked leaves that have to be stepped whole, with the rest."""

    def __init__(self, params: StackedParams, update: PartialUpdate, passes: Passes) -> None:
        self.params, self.update, self.passes = params, update, passes
        self.rest = {i: params.leaves[i] for i in update.differentiated - set(params.stack)}
        self.late = update.differentiated & set(params.stack) - update.by_layer
        self.weights = Stacked(params.stack)
        self.held = Stacked(update.held_by(update.by_layer))

    def run(self, max_norm: Any) -> tuple[Arrays, Arrays, dict[str, Any], Tree]:
        passes, length = self.passes, self.params.length

        def forward(carries: Tree, index: jax.Array) -> tuple[Tree, Tree]:
            weights = self.weights.read(self.weights.carried, index)
            return passes.through_layer(weights, carries), carries

        carries, saved = lax.scan(forward, passes.first_carries(self.rest), jnp.arange(length))
        sums, (losses, aux, top) = passes.back_through_after(self.rest, carries)
        loss = micro_batches.weighted(passes.shares, losses).sum()
        sound, factor = jnp.isfinite(loss), None

        trips = jnp.where(sound, length, 0)  # A skipped step makes none, and so copies nothing.
        # With clipping, this pass only looks.
        stacks, bottom, squares, late = self._backward(saved, top, trips, steps=max_norm is None)

        def finish(sums: Arrays) -> tuple[Arrays, Arrays]:
            grads = passes.back_through_before(self.rest, sums, bottom)
            return {i: grads[i] for i in grads if i not in sums}, {i: grads[i] for i in sums}

        # Outside a conditional, XLA would make the buffers for this before the loop above.
        fresh, sums = run_if(sound, finish, sums)
        grads = fresh | sums | late
        norm = norms.norm_from(squares + norms.sums_of_squares(grads))
        norm = jnp.where(sound, norm, jnp.nan)
        if max_norm is not None:
            sound &= jnp.isfinite(norm)
            factor = jnp.where(norm < max_norm, 1, max_norm / norm).astype(FLOAT32)

        def step_the_rest(operand: tuple[Arrays, Arrays, jax.Array]) -> Any:
            return *self.update.run(*operand[:2], _scaled(grads, factor)), trips

        leaves = self.update.stepped - self.update.by_layer
        weights = {i: self.params.leaves[i] for i in leaves}
        held = self.update.held_by(leaves) | self.update.shared()
        # The second pass takes its length from here, so that these gradients are gone by then.
        weights, held, trips = apply_if(sound, step_the_rest, (weights, held, 0 * trips))
        if max_norm is not None:
            stacks = self._backward(saved, top, trips, steps=True, factor=factor)[0]

        stepped = self.weights.restored(stacks[0])
        weights |= {i: stepped[i] for i in self.update.by_layer}
        info = {"loss": loss, "norm": norm, "skipped": ~sound}
        return weights, held | self.held.restored(stacks[1]), info, aux

    def _backward(
        self, saved: Tree, top: Arrays, trips: jax.Array, steps: bool, factor: Any = None
    ) -> tuple[tuple[Arrays, Arrays], Arrays, jax.Array, Arrays]:
        """The stacks, the first carries' cotangents, sums of squares, and the late gradients."""
        start = self.weights.carried, self.held.carried

        def one_layer(done: jax.Array, loop: Any) -> Any:
            (stacks, cotangents, squares, late), index = loop, self.params.length - 1 - done
            weights = self.weights.read((stacks or start)[0], index)
            carries = jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, 0, False), saved)
            grads, cotangents = self.passes.back_through_layer(
                weights, self.update.differentiated, carries, cotangents
            )
            late = {
                i: lax.dynamic_update_slice_in_dim(late[i], grads.pop(i), index, 0) for i in late
            }
            if factor is None:
                squares += norms.sums_of_squares(grads)
            if steps:
                stacks = self._stepped(stacks, index, weights, _scaled(grads, factor), trips > 0)
            return stacks, cotangents, squares, late

        late = {i: devices.wide_zeros(self.params.stack[i]) for i in self.late}
        loop = start if steps else (), top, norms.sums_of_squares(()), late
        return lax.fori_loop(0, trips, one_layer, loop)

    def _stepped(
        self, stacks: Any, index: jax.Array, weights: Arrays, grads: Arrays, always: jax.Array
    ) -> tuple[Arrays, Arrays]:
        def step(slices: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
            moved, held = self.update.run(
                slices[0], slices[1] | self.update.shared_in_layer(index), grads
            )
            return moved, {j: held[j] for j in slices[1]}

        slices = {i: weights[i] for i in self.update.by_layer}, self.held.read(stacks[1], index)
        # XLA fuses nothing across a conditional. Otherwise it would read the stacks while it writes
        # them, and so copy them. JAX 0.10 sees through an optimization barrier.
        moved, held = apply_if(always, step, slices)
        return (
            self.weights.written(stacks[0], index, dict.fromkeys(weights) | moved),
            self.held.written(stacks[1], index, held),
        )


def _scaled(grads: Arrays, factor: jax.Array | None) -> Arrays:
    return grads if factor is None else {i: g * factor.astype(g.dtype) for i, g in grads.items()}
