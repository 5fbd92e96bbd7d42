"""Everything in a state that is worth logging."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optx_safe._base.boxes import unboxed
from optx_safe._base.dtypes import shape_of
from optx_safe._base.trees import Tree, path_name
from optx_safe._readers.live_state import require_live
from optx_safe._stages import walk

_ADDED_UP = ("skipped", "dropped")


def metrics(state: optax.OptState) -> dict[str, jax.Array]:
    """A flat dict of scalars about the stages in `state`, for any logger. It works under `jit`.

    | Key | Value | Present with |
    |---|---|---|
    | `updated` | `has_updated(state)` | Any optimizer |
    | `steps` | Steps of the innermost optimizer | One that counts, or a window |
    | `loss_scale` | The scale | `loss_scaling` |
    | `skipped` | Steps skipped so far, for any reason | A wrapper that skips |
    | `window_fill` | Micro-batches in the open window | `accumulate`, `optax.MultiSteps` |
    | `window_weight`, `dropped` | Its weight; stale gradients so far | `accumulate` |
    | `learning_rate` and so on | Its current value | `optax.inject_hyperparams` |
    | A measurement's name | Its last value | `optax.snapshot`, `optax.monitor` |

    Keys from a group of `optax.partition` start with its label and a slash. A key that is taken
    gets `_2`, `_3` and so on, from the outside in. Values that are not scalars are left out.

    Examples:
        >>> tx = optx_safe.skip_nonfinite(optax.inject_hyperparams(optax.adam)(0.5))
        >>> _, state = tx.update(1.0, tx.init(0.0), 0.0)
        >>> found = optx_safe.metrics(state)
        >>> print(found["updated"], found["steps"], found["skipped"], found["learning_rate"])
        True 1 0 0.5
    """
    require_live("metrics", state)
    found: dict[str, jax.Array] = {}
    state = unboxed(state)
    _collect_group(found, "", state, walk.stepped(state))
    return found


def _collect_group(found: dict[str, jax.Array], prefix: str, state: Tree, updated: Any) -> None:
    found[f"{prefix}updated"] = jnp.asarray(updated)
    measured: list[tuple[str, Any]] = []
    counts: list[tuple[int, Any]] = []  # Each with its depth.

    def visit(state: Tree, depth: int, reached: Any, steps: Any) -> None:
        counts.extend((depth, count) for count in _optax_counts(state))
        for node, label in zip(walk.outermost(state), walk.labels(state), strict=True):
            if label is not None:
                if not walk.is_frozen_group(node):
                    inside = reached & walk.stepped(node.inner)
                    _collect_group(found, f"{prefix}{label}/", node.inner, inside)
                continue
            stage, own = node.stage, {k: jnp.asarray(v) for k, v in node.stage.metrics().items()}
            # A stage that only skips passes on the steps that reach it, less its skips.
            passed = steps - own["skipped"] if steps is not None and "skipped" in own else steps
            if (passed := own.pop("steps", passed)) is not None:
                counts.append((depth, passed))
            for name, value in own.items():
                if name in _ADDED_UP:
                    found[prefix + name] = found.get(prefix + name, 0) + value
                else:
                    _put(found, prefix + name, value)
            measured.extend(stage.measurements.items())
            visit(node.inner, depth + 1, reached & stage.ran() if stage.ran else reached, passed)

    visit(state, 0, updated, None)
    if counts:
        found[f"{prefix}steps"] = max(reversed(counts), key=lambda pair: pair[0])[1]
    for name, tree in measured:
        leaves = jax.tree.leaves_with_path(tree)
        for path, leaf in leaves:
            if not shape_of(leaf):
                suffix = f"/{path_name(path)}" if len(leaves) > 1 else ""
                _put(found, f"{prefix}{name}{suffix}", jnp.asarray(leaf))


def _put(found: dict[str, jax.Array], name: str, value: jax.Array) -> None:
    names = itertools.chain([name], (f"{name}_{i}" for i in itertools.count(2)))
    found[next(free for free in names if free not in found)] = value


def _optax_counts(state: Tree) -> list[jax.Array]:
    """The `count` of each of Optax's own states outside all nodes. No parameter has their class."""

    def counts(part: Any) -> bool:
        return type(part).__module__.startswith("optax.") and "count" in getattr(
            part, "_fields", ()
        )

    parts = jax.tree.leaves(state, is_leaf=lambda part: walk.is_node(part) or counts(part))
    return [jnp.asarray(part.count) for part in parts if counts(part)]
