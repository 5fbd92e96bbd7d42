"""A user's loss on one micro-batch: checked, differentiated, and with random numbers of its own."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optx_safe._attention.on_a_mesh import Spread
from optx_safe._attention.ways import Summary
from optx_safe._base.dtypes import is_array, is_traced, is_trainable
from optx_safe._base.trees import Path, Tree, TreeDef, is_none
from optx_safe._engine import fresh_noise
from optx_safe._engine.gradient import Gradient
from optx_safe._ir.program import Program, Var
from optx_safe._numerics import devices
from optx_safe._training import micro_batches, nnx_state
from optx_safe._training.attention import AttentionRewrite, Setting
from optx_safe._training.carried import Carrying


@dataclasses.dataclass(frozen=True)
class Loss:
    who: str
    function: Callable[..., Any]
    has_aux: bool
    count: int
    refreshes_closures: bool = False  # Whether a traced key in its closure is like an argument.
    attention: Setting = False
    spread: Spread | None = None


class Arguments(NamedTuple):
    params: Tree
    batch: Tree  # Of all micro-batches.
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


class Layouts:
    """How the weights, the seed and the gradients are typed. Replicas have their own answers."""

    def weight(self, weight: jax.Array) -> jax.Array:
        return weight

    def seed(self, seed: jax.Array, loss: jax.Array) -> jax.Array:
        return devices.varying(seed, tuple(devices.varying_axes(loss)))

    def gradient(self, gradient: jax.Array) -> jax.Array:
        return devices.reduced(gradient)


class Traced(NamedTuple):
    gradient: Gradient
    weights: Mapping[int, Var]  # By the index of their leaf, where `None` counts as one.
    values: Mapping[Var, Any]  # Of the inputs, but for the number and the seed.
    aux: TreeDef
    carrying: Carrying | None  # Its `new` variables are the last results, and no part of `aux`.
    fresh_sources: fresh_noise.Sources
    attention: Sequence[Summary]


class _Watched(NamedTuple):
    """What NNX's variables showed while the loss was traced."""

    streams: Sequence[Any]  # The keys and the counts of random streams, as they were.
    counts: Sequence[Any]  # As they have become.
    changes: Sequence[Any]


def differentiated(
    loss: Loss,
    arguments: Arguments,
    weights: Mapping[int, jax.Array],
    moving: Collection[int],
    seed: Any,
    layouts: Layouts,
) -> Traced:
    """The gradients of the `moving` ones among the `weights`, for a seed of the type of `seed`."""
    with_paths, treedef = jax.tree.flatten_with_path(arguments, is_leaf=is_none)
    leaves = [weights.get(i, leaf) for i, (_, leaf) in enumerate(with_paths)]
    fields = [path[0].name for path, _ in with_paths]
    arrays = {i: leaf for i, leaf in enumerate(leaves) if _is_input(leaf, fields[i])}
    paths: list[_Watched] = []

    def loss_of(moved: dict[int, Any], given: dict[int, Any], number: jax.Array) -> Tree:
        own = treedef.unflatten(moved.get(i, given.get(i, x)) for i, x in enumerate(leaves))
        batch = own.batch
        if loss.count > 1:
            batch = micro_batches.split(loss.who, batch, loss.count)(number)
        watch = nnx_state.Watch(own.params, own.args, own.kwargs)
        result = loss.function(own.params, batch, *own.args, **own.kwargs)
        value, aux = micro_batches.checked_loss(loss.who, result, loss.has_aux)
        seen = watch.streams(), watch.counts(), watch.changes()
        paths.append(_Watched(*([path for path, _ in pairs] for pairs in seen)))
        watched = _Watched(*([x for _, x in pairs] for pairs in seen))
        return value, (jax.tree.map(jnp.asarray, aux), watched)

    def with_gradients(given: dict[int, Any], number: jax.Array, seed: jax.Array) -> Tree:
        moved = {i: layouts.weight(given[i]) for i in moving}
        forward = attention.replaced(functools.partial(loss_of, given=given, number=number), moved)
        value, pull, rest = jax.vjp(forward, moved, has_aux=True)
        (grads,) = pull(layouts.seed(seed, value).astype(value.dtype))
        return value, rest, jax.tree.map(layouts.gradient, grads)

    number = jax.ShapeDtypeStruct((), jnp.int32)
    attention = AttentionRewrite(loss.attention, loss.spread)
    program, (value, (aux, watched), grads) = attention.trace(with_gradients, arrays, number, seed)
    *inputs, number, seed = program.inputs
    variables = dict(zip(arrays, inputs, strict=True))
    batch = [var for i, var in variables.items() if fields[i] == "batch"]

    # A key among the parameters is a constant of the model, unless it is one of NNX's streams.
    further = [var for i, var in variables.items() if fields[i] in ("args", "kwargs")]
    if loss.refreshes_closures:
        further += [var for var in program.constants if is_traced(var.value)]
    carrying, new = None, []
    if isinstance(aux, Carrying):  # Its streams are carried on, and so are fresh.
        carrying, aux, new = aux, aux.aux, jax.tree.leaves(aux.new)
        further = list(set(further).difference(carrying.old.values()))
    seeds = [var for var in (*further, *watched.streams) if not is_trainable(var.dtype)]
    stale = fresh_noise.stale_sources(program, seeds, batch)
    _refuse_lost_state(loss.who, program, aux, watched, paths[0], stale)

    results, aux_def = jax.tree.flatten(aux)
    program = Program(program.inputs, program.ops, [value, *results, *new, *grads.values()])
    own = {i: variables[i] for i in weights}
    gradient = Gradient(program, [*own.values()], batch, number, seed, [own[i] for i in grads])
    values = dict(zip(inputs, arrays.values(), strict=True))
    sources = stale if loss.count > 1 else frozenset()
    return Traced(gradient, own, values, aux_def, carrying, sources, attention.summaries)


def _is_input(leaf: Any, field: str) -> bool:
    """The loss gets the rest as it is. NumPy's integers may be a raw key."""
    if field == "batch":
        return is_array(leaf)
    return isinstance(leaf, jax.Array) or (isinstance(leaf, np.ndarray) and leaf.dtype == np.uint32)


def _refuse_lost_state(
    who: str,
    program: Program,
    aux: Tree,
    watched: _Watched,
    paths: _Watched,
    stale: Collection[Var],
) -> None:
    if not (watched.counts or watched.changes):
        return
    returned = program.sources(aux)

    def lost(own: Sequence[Path], values: Sequence[Var]) -> list[Path]:
        return [path for path, value in zip(own, values, strict=True) if value not in returned]

    nnx_state.refuse_lost_changes(who, lost(paths.changes, watched.changes))
    drawn = [path for path, var in zip(paths.streams, watched.streams, strict=True) if var in stale]
    nnx_state.refuse_lost_counts(who, [x for x in lost(paths.counts, watched.counts) if x in drawn])
