"""One call of a user's loss on a micro-batch: checked, and with random numbers of its own."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optx_safe._base.dtypes import is_traced, is_trainable
from optx_safe._base.trees import Path, Tree
from optx_safe._ir import flow
from optx_safe._ir.program import Program, Var, trace
from optx_safe._training import fresh_noise, micro_batches, nnx_state

_ARGUMENT = "argument"  # The label of what may seed a key, other than NNX's streams.


class Arguments(NamedTuple):
    params: Tree
    batch: Tree
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


class _Seen(NamedTuple):
    """What NNX's variables showed while the loss was traced."""

    streams: dict[int, Path]  # By their position among the inputs.
    counts: list[Path]
    changes: list[Path]


def call(
    who: str,
    loss_fn: Callable[..., Any],
    has_aux: bool,
    arguments: Arguments,
    index: jax.Array | None,
) -> tuple[jax.Array, Tree]:
    """The loss and `aux`. `index` is the number of the micro-batch, if there are several."""
    with_paths, treedef = jax.tree.flatten_with_path(arguments)
    arrays = {i: leaf for i, (_, leaf) in enumerate(with_paths) if _is_input(leaf)}
    seen = _Seen({}, [], [])

    def traced(inputs: list[Any]) -> Tree:
        given = dict(zip(arrays, inputs, strict=True))
        own = treedef.unflatten(given.get(i, leaf) for i, (_, leaf) in enumerate(with_paths))
        watch = nnx_state.Watch(own.params, own.args, own.kwargs)
        result = loss_fn(own.params, own.batch, *own.args, **own.kwargs)
        positions = {id(value): i for i, value in enumerate(inputs)}
        seen.streams.update({positions[id(x)]: p for p, x in watch.streams() if id(x) in positions})
        counts, changes = watch.counts(), watch.changes()
        seen.counts.extend(path for path, _ in counts)
        seen.changes.extend(path for path, _ in changes)
        loss, aux = micro_batches.checked_loss(who, result, has_aux)
        return loss, aux, [x for _, x in counts], [x for _, x in changes]

    program, (loss, aux, counts, changes) = trace(traced, [*arrays.values()])
    nnx_state.refuse_lost_changes(who, _not_returned(program, aux, seen.changes, changes))

    sources = _sources(program, [with_paths[i][0][0].name for i in arrays], seen.streams)
    stale = fresh_noise.stale_sources(program, sources)
    lost = _not_returned(program, aux, seen.counts, counts)
    nnx_state.refuse_lost_counts(who, [path for path in lost if path in stale])

    outputs, result_def = jax.tree.flatten((loss, aux))
    program = Program(program.inputs, program.ops, outputs)
    if stale and index is not None:
        program = fresh_noise.refreshed(who, program, sources, index)
    return result_def.unflatten(map(jnp.asarray, program(*arrays.values())))


def _is_input(leaf: Any) -> bool:
    """The loss gets the rest as it is. NumPy's integers may be a raw key."""
    return isinstance(leaf, jax.Array) or (isinstance(leaf, np.ndarray) and leaf.dtype == np.uint32)


def _sources(program: Program, fields: list[str], streams: dict[int, Path]) -> fresh_noise.Sources:
    """A key among the parameters is a constant of the model, and one that is traced is not."""
    sources: dict[Var, frozenset[Hashable]] = {}
    for i, (var, field) in enumerate(zip(program.inputs, fields, strict=True)):
        if i in streams:
            sources[var] = frozenset([streams[i]])
        elif field == "batch":
            sources[var] = frozenset([fresh_noise.BATCH])
        elif field != "params" and not is_trainable(var.dtype):
            sources[var] = frozenset([_ARGUMENT])
    for var in program.constants:
        if is_traced(var.value) and not is_trainable(var.dtype):
            sources[var] = frozenset([_ARGUMENT])
    return sources


def _not_returned(program: Program, aux: Tree, paths: list[Path], values: list[Var]) -> list[Path]:
    """The paths of those `values` from which nothing in `aux` is computed."""
    if not values:
        return []
    returned = flow.sources(program.ops, jax.tree.leaves(aux))
    return [path for path, value in zip(paths, values, strict=True) if value not in returned]
