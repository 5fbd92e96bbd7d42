"""Running an optimizer on some leaves, or on one layer of them, with the state of the whole."""

from typing import Any

import jax
import jax.numpy as jnp

from optx_safe._base.coded import is_codes
from optx_safe._base.dtypes import cast, dtype_of, is_array, is_key, shape_of
from optx_safe._base.errors import ShapeError, message
from optx_safe._base.trees import Tree, abstract_call, record_of
from optx_safe._contract.check_state import check_state
from optx_safe._contract.expected_grads import check_wrapped_step, grad_dtypes
from optx_safe._contract.step import Step
from optx_safe._inner import joins
from optx_safe._inner.inner import Inner
from optx_safe._numerics import devices, noise
from optx_safe._stages import ownership, walk
from optx_safe._states import GuardState
from optx_safe._transforms.gradients.stacked_params import Arrays, StackedParams

_ORDINARY = "use the ordinary step, with microbatched_grad."


class PartialUpdate:
    """`weights` and `grads` are indexed like the leaves of the parameters; `held`, of the state."""

    def __init__(self, inner: Inner, params: StackedParams, state: Tree) -> None:
        self._inner, self._params = inner, params
        self.held, self._whole_def = jax.tree.flatten(state)
        self._owners = ownership.owners(params.whole({}), state)
        self._hidden: Arrays = {}
        self._shown, self._shown_def = list(range(len(self.held))), self._whole_def
        if not inner.is_ours:
            self._hide_untrained(state)
        self._dtypes = grad_dtypes(self._state({}), params.whole(self._hidden))

        everything = {i: jnp.zeros_like(params.leaves[i]) for i in params.trained}
        found = joins.find(inner, self._step(everything, {}, self._state({})), self._state({}))
        self._refuse(found)
        self.differentiated = params.trained - found.ignored
        self.stepped = params.trained - found.still
        self.by_layer = self._sliceable(self.stepped & set(params.stack), state)

    def held_by(self, leaves: set[int]) -> Arrays:
        return {j: jnp.asarray(x) for j, x in enumerate(self.held) if self._owners[j] in leaves}

    def shared(self) -> Arrays:
        """The state that belongs to no parameter, such as counts."""
        return {j: self.held[j] for j in self._shown if self._owners[j] is None}

    def shared_in_layer(self, layer: jax.Array) -> Arrays:
        seeds = []
        for own, stage in walk.nodes(self._whole_def.unflatten(range(len(self.held)))):
            seeds += jax.tree.leaves(getattr(own, stage.noise)) if stage.noise else []
        shared = self.shared()
        for j, leaf in shared.items():
            raw_key = dtype_of(leaf) == jnp.uint32 and shape_of(leaf) == (2,)
            if j in seeds or raw_key or is_key(dtype_of(leaf)):
                shared[j] = noise.for_layer(leaf, layer)
        return shared

    def run(self, weights: Arrays, held: Arrays, grads: Arrays) -> tuple[Arrays, Arrays]:
        """Steps `weights`. `held` has their state and what is shared. It returns both anew."""
        state = self._state(held)
        grads = {i: grads[i] if i in grads else jnp.zeros_like(w) for i, w in weights.items()}
        updates, state = self._inner.update(self._step(grads, weights, state), state)
        new = {}
        for i, weight in weights.items():
            update = devices.resharded_like(updates[i], weight)
            new[i] = (weight.astype(update.dtype) + update).astype(weight.dtype)
        state = dict(zip(self._shown, jax.tree.leaves(state), strict=True))
        return new, {j: devices.resharded_like(state[j], old) for j, old in held.items()}

    def whole_state(self, held: Arrays) -> Tree:
        return self._whole_def.unflatten(held.get(j, x) for j, x in enumerate(self.held))

    def _state(self, held: Arrays) -> Tree:
        """Zeros stand in for what is not `held`, so that this call keeps none of it alive."""
        leaves = (held[j] if j in held else _zeros(self.held[j]) for j in self._shown)
        return self._shown_def.unflatten(leaves)

    def _step(self, grads: Arrays, weights: Arrays, state: Tree) -> Step:
        params, absent = self._params, dict.fromkeys(range(len(self._params.leaves)))
        others = {i: _zeros(params.leaves[i]) for i in params.trained if i not in weights}
        shown = params.whole(self._hidden | others | weights)
        grads = params.whole(absent | {i: cast(g, self._dtypes[i]) for i, g in grads.items()})
        return check_wrapped_step(
            self._inner.who, grads, GuardState(state, record_of(shown)), shown, {}
        )

    def _hide_untrained(self, state: Tree) -> None:
        """Optax gives even an integer leaf state, and then cannot step it. Ours hide them."""
        params = self._params
        self._hidden = {i: None for i in range(len(params.leaves)) if i not in params.trained}
        if all(params.leaves[i] is None for i in self._hidden):
            return
        self._shown = [j for j in self._shown if self._owners[j] not in self._hidden]
        like = abstract_call(self._inner.tx.init, params.whole(self._hidden))
        self._shown_def = jax.tree.structure(like)
        if self._shown_def.num_leaves != len(self._shown):
            check_state(self._inner.tx, state, params.whole(self._hidden))

    def _refuse(self, found: joins.Joins) -> None:
        problems = [
            (
                found.steps,
                "it gathers gradients over several steps, and no whole gradient ever exists here",
                f"For micro-batches pass count=. Otherwise {_ORDINARY}",
            ),
            (
                found.leaves,
                "it joins leaves, which would silently happen layer by layer",
                "For clip_by_global_norm or a skip, pass max_norm= instead; info has the norm. "
                f"Otherwise {_ORDINARY}",
            ),
        ]
        for leaves, problem, remedy in problems:
            if rows := [(self._params.names[i], "is concerned") for i in sorted(leaves)]:
                raise ValueError(message(f"{self._inner.label}: {problem}", rows, remedy, limit=3))

    def _sliceable(self, leaves: set[int], state: Tree) -> set[int]:
        """All but those whose layers are so small that they share the header of their codes."""
        length, shared, rows = self._params.length, set(), []

        def inspect(i: int, part: Tree) -> None:
            for node in jax.tree.leaves(part, is_leaf=is_codes) if i in leaves else ():
                shape, whole = shape_of(node), shape_of(self._params.leaves[i])
                if is_codes(node):
                    if shape_of(jax.tree.leaves(node.header)[0])[0] != length:
                        shared.add(i)
                elif len(shape) != len(whole) or shape[0] != length:
                    rows.append((self._params.names[i], f"state {shape}, weights {whole}"))

        ownership.map_owned(inspect, self._params.whole({}), state)
        if rows:
            headline = f"{self._inner.label}: this state is not element-wise, so it has no layers"
            raise ShapeError(message(headline, rows, f"Use one such as Adam, or {_ORDINARY}"))
        return leaves - shared


def _zeros(leaf: Any) -> Any:
    return jnp.zeros_like(leaf) if is_array(leaf) and not is_key(dtype_of(leaf)) else leaf
