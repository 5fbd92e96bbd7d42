"""Attention in pairs of blocks, with a running softmax and a backward rule of its own.

This is the algorithm of FlashAttention, on only the pairs that a mask leaves.
Each pair gets the model's own changes to its scores, so caps and biases need nothing special.

Queries are `[rows, heads, groups, queries, width]`. Keys and values have no groups.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optx_safe._attention import scoring
from optx_safe._attention.pairs import Grid, Pairs
from optx_safe._attention.scoring import MASKED
from optx_safe._base.dtypes import Dtype, is_trainable, widened
from optx_safe._base.trees import Tree

Arrays = Sequence[jax.Array]
QueryKeyValue = Sequence[jax.Array]


class Multiplier(NamedTuple):
    """How one of the two products is computed, forward and backward."""

    dtype: Dtype  # Of its operands.
    precision: Any

    def __call__(self, subscripts: str, *operands: jax.Array) -> jax.Array:
        left, right = (array.astype(self.dtype) for array in operands)
        wide = widened(self.dtype)
        return jnp.einsum(
            subscripts, left, right, precision=self.precision, preferred_element_type=wide
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Blocks:
    pairs: Pairs
    scoring: Multiplier
    mixing: Multiplier
    wide: Dtype  # Of the softmax.
    dtype: Dtype  # Of the result.
    keyless_weight: float | None  # Of the values' mean, in a row with no key, if there may be one.


class _Rows(NamedTuple):
    """Kept apart, since a top of -1e9 would swallow the logarithm of its total."""

    top: jax.Array
    total: jax.Array


def attend(blocks: Blocks, qkv: QueryKeyValue, sources: Arrays, only: Any = None) -> jax.Array:
    """`sources` are those of the operands. Rows that `only` does not flag may come out as zeros."""
    is_needed = blocks.pairs.needed(lax.stop_gradient(sources), only)
    outputs: Any = _attend(blocks, list(qkv), list(sources), is_needed)
    result, (top, total) = outputs
    if blocks.keyless_weight is None:
        return result
    is_keyless = top <= MASKED / 2 if blocks.pairs.spares_keyless_rows else total == 0
    is_keyless = is_keyless if only is None else is_keyless & only
    mean = qkv[2].mean(2, top.dtype)[:, :, None, None]
    other = jnp.where(is_keyless, blocks.keyless_weight, 0) * mean
    return jnp.where(is_keyless, other.astype(result.dtype), result)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(blocks: Blocks, *inputs: Any) -> tuple[jax.Array, _Rows]:
    """The rows have no derivative."""
    return _forward(blocks, *inputs)[0]


def _forward(blocks: Blocks, qkv: QueryKeyValue, sources: Arrays, is_needed: Any) -> Tree:
    (q, k, v), pairs, wide = qkv, blocks.pairs, blocks.wide

    def turn(running: Tree, outputs: Tree, pair: jax.Array) -> Tree:
        (top, total), sums = running
        starts = pairs.starts(pair)
        own_k, own_v = pairs.keys.taken((k, v), starts[1])
        products = blocks.scoring("bhgqd,bhkd->bhgqk", pairs.queries.taken(q, starts[0]), own_k)
        scores = _scores(pairs, pair, products, pairs.operands.taken(sources, starts)).astype(wide)
        new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
        exps, fading = jnp.exp(scores - new_top), jnp.exp(top - new_top)
        rows = _Rows(new_top, fading * total + exps.sum(-1, keepdims=True))
        sums = fading * sums + blocks.mixing("bhgqk,bhkd->bhgqd", exps, own_v)
        return (rows, sums), _put(outputs, (rows, sums * _inverse(rows.total)), starts[0])

    def empty(like: jax.Array, dtype: Dtype) -> tuple[_Rows, jax.Array]:
        zeros = jnp.zeros_like(like[..., :1], wide)
        rows = _Rows(zeros + jnp.finfo(wide).min, zeros)
        return rows, jnp.zeros_like(like[..., :1], dtype).repeat(v.shape[-1], -1)

    # Without a checkpoint, a scan over layers would compute all pairs' masks first, and keep them.
    over_pairs = jax.checkpoint(functools.partial(_over_pairs, pairs, turn), prevent_cse=False)
    running = empty(q[..., : pairs.queries.size, :], wide)
    rows, result = over_pairs(running, empty(q, blocks.dtype), is_needed)
    # This changes nothing. But under a user's checkpoint JAX would prune the rows from the loop,
    # which no plan could then keep.
    result = jnp.where(jnp.isnan(rows.top + rows.total), jnp.nan, result)
    return (result, rows), (qkv, sources, is_needed, rows, result)


def _backward(blocks: Blocks, residuals: Tree, cotangents: Tree) -> Tree:
    ((q, k, v), sources, is_needed, rows, result), (cotangent, _) = residuals, cotangents
    pairs, wide = blocks.pairs, blocks.wide
    mean = jnp.sum(cotangent.astype(wide) * result.astype(wide), -1, keepdims=True)
    moving = {i: source for i, source in enumerate(sources) if is_trainable(source.dtype)}

    def turn(of_own_q: jax.Array, sums: Tree, pair: jax.Array) -> Tree:
        starts = pairs.starts(pair)
        by_query = q, cotangent, rows, mean
        own_q, own_cotangent, (top, total), own_mean = pairs.queries.taken(by_query, starts[0])
        own_k, own_v = pairs.keys.taken((k, v), starts[1])
        tiles = dict(enumerate(pairs.operands.taken(sources, starts)))

        def scores_of(products: jax.Array, moved: dict[int, jax.Array]) -> jax.Array:
            return _scores(pairs, pair, products, [*(tiles | moved).values()]).astype(wide)

        products = blocks.scoring("bhgqd,bhkd->bhgqk", own_q, own_k)
        scores, pull = jax.vjp(scores_of, products, {i: tiles[i] for i in moving})
        weights = jnp.exp(scores - top) * _inverse(total)
        of_weights = blocks.mixing("bhgqd,bhkd->bhgqk", own_cotangent, own_v)
        of_products, of_tiles = pull(weights * (of_weights - own_mean))
        of_own_q += blocks.scoring("bhgqk,bhkd->bhgqd", of_products, own_k)
        # In this order a CPU transposes the narrow arrays, and not the scores.
        of_own_k = blocks.scoring("bhgqd,bhgqk->bhdk", own_q, of_products).mT
        of_own_v = blocks.mixing("bhgqd,bhgqk->bhdk", own_cotangent, weights).mT
        of_q, of_k, of_v, of_sources = sums
        return of_own_q, (
            _put(of_q, of_own_q, starts[0]),
            _added(of_k, of_own_k, starts[1]),
            _added(of_v, of_own_v, starts[1]),
            {i: pairs.operands.added(i, of_sources[i], of_tiles[i], starts) for i in moving},
        )

    running = jnp.zeros_like(q[..., : pairs.queries.size, :], widened(blocks.scoring.dtype))
    zeros = jax.tree.map(lambda x: jnp.zeros_like(x, widened(x.dtype)), (k, v, moving))
    sums = _over_pairs(pairs, turn, running, (jnp.zeros_like(q), *zeros), is_needed)
    *of_qkv, of_sources = jax.tree.map(lambda own, x: own.astype(x.dtype), sums, (q, k, v, moving))
    return of_qkv, [of_sources.get(i) for i in range(len(sources))], None


_attend.defvjp(_forward, _backward)


def _over_pairs(
    pairs: Pairs, turn: Callable[..., Tree], empty: Tree, outputs: Tree, is_needed: Any
) -> Tree:
    """`turn` takes what runs along one block of queries, which starts `empty`, and the outputs."""

    def needed_turn(state: Tree, pair: jax.Array) -> Tree:
        queries, running, outputs = state
        running = jax.tree.map(functools.partial(jnp.where, queries == pair[0]), running, empty)
        return pair[0], *turn(running, outputs, pair)

    def any_turn(state: Tree, own: tuple[jax.Array, Any]) -> tuple[Tree, None]:
        pair, flag = own
        if flag is None:
            return needed_turn(state, pair), None
        return lax.cond(flag, needed_turn, lambda state, _: state, state, pair), None

    start = jnp.int32(-1), empty, outputs
    return lax.scan(any_turn, start, (jnp.asarray(pairs.numbers), is_needed))[0][2]


def _scores(pairs: Pairs, pair: jax.Array, products: jax.Array, tiles: Arrays) -> jax.Array:
    operands = pairs.operands.computed(tiles, pairs.starts(pair))
    scores = scoring.changed(products, pairs.changes, operands)
    scores = _without_overlap(scores, pairs.queries, pair[0], 3)
    return _without_overlap(scores, pairs.keys, pair[1], 4)


def _without_overlap(scores: jax.Array, grid: Grid, number: jax.Array, axis: int) -> jax.Array:
    if grid.length % grid.size == 0:
        return scores
    shape = [grid.size if own == axis else 1 for own in range(scores.ndim)]
    places = grid.start(number) + lax.broadcasted_iota(number.dtype, shape, axis)
    return jnp.where(places >= number * grid.size, scores, -jnp.inf)


def _inverse(total: jax.Array) -> jax.Array:
    return 1 / jnp.where(total == 0, 1, total)


def _put(arrays: Tree, blocks: Tree, start: jax.Array) -> Tree:
    def put(array: jax.Array, block: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(array, block.astype(array.dtype), start, -2)

    return jax.tree.map(put, arrays, blocks)


def _added(total: jax.Array, block: jax.Array, start: jax.Array) -> jax.Array:
    old = lax.dynamic_slice_in_dim(total, start, block.shape[-2], -2)
    return _put(total, old + block.astype(total.dtype), start)
