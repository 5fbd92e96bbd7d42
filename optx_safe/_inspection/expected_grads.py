"""What gradients someone else's state expects, where they are not just like the parameters."""

from typing import Any

import jax
import optax
import optax.contrib

from optx_safe._base.dtypes import Dtype, dtype_of, from_record, is_trainable, shape_of
from optx_safe._base.trees import Path, Tree, by_path, flatten
from optx_safe._inspection import ownership


def grad_dtypes(state: Tree, params: Tree, grads: Tree | None = None) -> list[Dtype]:
    """Each parameter's dtype, unless the first stage that declares one for it says otherwise."""
    dtypes = {path: dtype_of(leaf) for path, leaf in by_path(params).items()}
    given = by_path(grads)
    declared: dict[Path, Dtype] = {}
    for node, seen in ownership.params_seen(state, params):
        if node.stage.grad_dtypes is None:
            continue
        own, theirs = from_record(node.stage.grad_dtypes), from_record(node.stage.dtypes)
        if seen.certain and len(seen) == len(own):
            declared = dict(zip(seen, own, strict=True)) | declared
            continue
        # The state does not show which leaves are this stage's, and it will check them itself.
        options = set(zip(theirs, own, strict=True))
        for path in seen:
            for dtype, option in options:
                if dtype == dtypes[path] and (grads is None or option == dtype_of(given[path])):
                    declared.setdefault(path, option)
    return [*(dtypes | declared).values()]


def differentiated(params: Tree) -> Tree:
    """What the gradients belong to: `optax.lookahead` takes those of its fast weights."""
    return params.fast if isinstance(params, optax.LookaheadParams) else params


def is_per_example(state: Tree) -> bool:
    """Whether gradients have a leading batch axis, as `optax.contrib.dpsgd` wants."""

    def aggregates(node: Any) -> bool:
        return isinstance(node, optax.contrib.DifferentiallyPrivateAggregateState)

    return any(map(aggregates, jax.tree.leaves(state, is_leaf=aggregates)))


def abstract_grads(state: Tree, params: Tree) -> Tree:
    """The dtypes and shapes of well-formed gradients, with `None` for frozen leaves."""
    params = differentiated(params)
    leaves, treedef = flatten(params)
    batch = (2,) if is_per_example(state) else ()
    return treedef.unflatten(
        jax.ShapeDtypeStruct(batch + shape_of(leaf), dtype) if is_trainable(dtype) else None
        for leaf, dtype in zip(leaves, grad_dtypes(state, params), strict=True)
    )
