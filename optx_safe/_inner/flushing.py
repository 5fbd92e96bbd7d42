"""Letting a call flush the windows in a state, and change nothing else."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp

from optx_safe._base.trees import Leaves, Path, Tree, by_path, key_paths
from optx_safe._contract.step import Step
from optx_safe._numerics.kernels import idle_unless
from optx_safe._stages import walk


def windows_only_unless(
    sound: jax.Array, step: Step, updates: Leaves, new: Tree, old: Tree, heard: Any = True
) -> tuple[Leaves, Tree]:
    """Unless the call is `sound`, keeps only what windows released, and what passed that on.

    Unless the windows have `heard` of the call, their counters are put back too.
    """
    released = _released(new)

    def kept(_: Any, update: jax.Array, path: Path) -> jax.Array:
        return idle_unless(sound | released.get(path, False), update)

    updates = step.map(kept, updates, key_paths(step.tree(step.grads)))
    return updates, _put_back(new, old, sound, heard)


def any_window_ran(state: Tree) -> Any:
    flags = (stage.ran() for _, stage in walk.windows(state) if stage.ran)
    return functools.reduce(operator.or_, flags, False)


def select(keep: Any, new: Tree, old: Tree) -> Tree:
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(keep, a, b), new, old)


def _released(state: Tree) -> dict[Path, Any]:
    """For each parameter that has a window, whether that has just run its inner stage."""
    released = {}
    for node in walk.windows(state):
        released |= dict.fromkeys(by_path(node.sums), any_window_ran(node.state))
    return released


def _put_back(new: Tree, old: Tree, sound: jax.Array, heard: Any) -> Tree:
    def on_node(node: walk.Node, before: Any) -> Any:
        released, stage = _released(node.state), node.stage
        if not walk.windows(node.state):
            return select(sound, node.state, before)

        def field(name: str, value: Tree, was: Tree) -> Tree:
            if stage.window and stage.window.obeys_keywords:
                own_care = name in (stage.inner, *stage.per_param)
                return value if own_care else select(heard, value, was)
            if name == stage.inner:
                return _put_back(value, was, sound, heard)
            if name in stage.per_param:
                return jax.tree.map_with_path(
                    lambda path, a, b: select(sound | released.get(path, False), a, b), value, was
                )
            return select(sound | any_window_ran(node.state), value, was)

        return node.state._make(map(field, node.state._fields, node.state, before))

    return walk.map_outermost(on_node, functools.partial(select, sound), new, old)
