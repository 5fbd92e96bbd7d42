"""Leaves that have no gradient in a step: they enter no norm, and nothing of theirs changes.

Many of Optax's stages fail on a `None` gradient, and whether a window holds a gradient is known
only at run time. So a stage sees zeros as such a leaf's gradient, state and weight, and afterwards
its state is put back.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optx_safe._base import keywords
from optx_safe._base.trees import Leaves, Tree, key_paths
from optx_safe._contract.step import LeafStep, Step
from optx_safe._inspection import ownership
from optx_safe._numerics import devices, marks
from optx_safe._numerics.kernels import idle_update
from optx_safe._stages import walk
from optx_safe._stages.buffers import buffers


def is_empty(total: jax.Array, filled: jax.Array, has_marks: bool = True) -> jax.Array:
    """Whether no call of the open window has brought a gradient for this sum."""
    holds = (filled != 0) & ~jnp.all(marks.is_marked(total) if has_marks else total == 0)
    return ~devices.on_any(holds, devices.replica_axes(holds, filled, ()))


class SittingOut:
    """One call of an inner stage. Each flag is `False`, `True` or a boolean array."""

    def __init__(self, step: Step, state: Tree, takes_none: bool) -> None:
        self._step, self._takes_none = step, takes_none
        self._old, self._treedef = jax.tree.flatten(state)
        self._owners = ownership.owners(step.tree(step.grads), state)
        self._sums: set[int] = set()
        # For each parameter, whether it stays still. For each leaf of the state, whether it stays.
        self._still = [(leaf.left_out and not takes_none) or leaf.absent for leaf in step.leaves]
        self._stays = [i is not None and self._still[i] for i in self._owners]
        self._let_windows_release(state)

    @staticmethod
    def is_needed(step: Step, takes_none: bool) -> bool:
        if any(leaf.absent is not False for leaf in step.leaves):
            return True
        return not takes_none and any(leaf.left_out for leaf in step.leaves)

    def shown(self) -> tuple[Step, Tree]:
        """The step and the state to hand to the stage."""
        leaves = list(self._old)
        for j, stays in enumerate(self._stays):
            if j not in self._sums:
                leaves[j] = _zeros_if(stays, leaves[j])
        state = self._treedef.unflatten(leaves)

        step = self._step
        shown = step.with_leaves(map(self._shown_leaf, range(len(step.leaves)), step.leaves))
        if not self._takes_none and any(stage.dtypes is not None for _, stage in walk.nodes(state)):
            pairs = zip(key_paths(step.tree(step.grads)), step.leaves, strict=True)
            left_out = keywords.LeftOut(frozenset(path for path, leaf in pairs if leaf.left_out))
            shown = shown.with_keywords(**{keywords.LEFT_OUT: left_out})
        return shown, state

    def put_back(self, updates: Leaves, state: Tree) -> tuple[Leaves, Tree]:
        def kept(leaf: LeafStep, update: jax.Array, still: Any) -> jax.Array:
            return update if still is False else _either(still, idle_update(update), update)

        leaves = jax.tree.leaves(state)
        for j, stays in enumerate(self._stays):
            if stays is not False:
                # An old sum may hold a closed window. Minus zero marks the new one as empty.
                was = idle_update(leaves[j]) if j in self._sums else self._old[j]
                leaves[j] = _either(stays, was, leaves[j])
        return self._step.map(kept, updates, self._still), self._treedef.unflatten(leaves)

    def _let_windows_release(self, state: Tree) -> None:
        """A leaf takes part after all wherever a window may release an earlier gradient of it."""
        indices = self._treedef.unflatten(range(len(self._old)))
        for buffer, places in zip(buffers(state), buffers(indices), strict=True):
            fed = jax.tree.leaves(places.fed)
            for j in jax.tree.leaves(places.sums):
                self._sums.add(j)
                i = self._owners[j]
                if i is None or self._step.leaves[i].absent is False:
                    continue
                empty = is_empty(self._old[j], buffer.filled, buffer.has_marks)
                self._still[i] &= empty
                for k in fed:
                    if self._owners[k] == i:
                        self._stays[k] &= empty
        for node in walk.nodes(indices):  # A residual changes whenever its weight does.
            for j in jax.tree.leaves(node.residuals):
                if (i := self._owners[j]) is not None:
                    self._stays[j] = self._still[i]

    def _shown_leaf(self, i: int, leaf: LeafStep) -> LeafStep:
        if self._still[i] is False:
            return leaf
        if leaf.left_out:
            own = [old for old, owner in zip(self._old, self._owners, strict=True) if owner == i]
            like = max(own, key=jnp.size, default=None) if leaf.param is None else leaf.param
            if like is None:
                return leaf
            zeros = jnp.zeros_like(like, leaf.grad_dtype)
            leaf = dataclasses.replace(leaf, grad=zeros, shape=zeros.shape)
            if leaf.param is None and self._step.has_params:  # Equinox hides it there too.
                return dataclasses.replace(leaf, param=zeros.astype(leaf.dtype))
        # A function among the keywords, as for a line search, may evaluate the weights.
        if leaf.param is None or any(map(callable, self._step.keywords.values())):
            return leaf
        return dataclasses.replace(leaf, param=_zeros_if(self._still[i], leaf.param))


def _either(flag: Any, if_so: Any, otherwise: Any) -> Any:
    return if_so if flag is True else jnp.where(flag, if_so, otherwise)


def _zeros_if(flag: Any, leaf: Any) -> Any:
    return leaf if flag is False else _either(flag, optax.tree.zeros_like(leaf), leaf)
