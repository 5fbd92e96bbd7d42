"""Attention in pairs of blocks, with a running softmax and a backward rule of its own.

This is the algorithm of FlashAttention (Dao et al., 2022), on only the pairs that a mask leaves.
Each pair gets the model's own changes to its scores, so a row with no key comes out as in JAX.

Queries are `[rows, heads, groups, queries, width]`. Keys and values have no groups.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx_safe._attention import scoring
from optx_safe._attention.block_operands import BlockOperands, Starts
from optx_safe._attention.scoring import MASKED, Change
from optx_safe._base.dtypes import FLOAT32, Dtype, is_trainable, widened
from optx_safe._base.trees import Tree
from optx_safe._numerics import devices

Arrays = Sequence[jax.Array]
_ALIGNMENT = 16  # Tokens.


class Grid(NamedTuple):
    """The blocks of the queries, or of the keys. The last one overlaps the one before."""

    length: int
    size: int

    @classmethod
    def even(cls, length: int, largest: int) -> "Grid":
        """With as little overlap as aligned blocks allow."""
        blocks = cls(length, largest).blocks
        return cls(length, min(length, -(-length // (blocks * _ALIGNMENT)) * _ALIGNMENT))

    @property
    def blocks(self) -> int:
        return -(-self.length // self.size)

    def start(self, number: jax.Array) -> jax.Array:
        return jnp.minimum(number * self.size, self.length - self.size)

    def is_new(self, number: jax.Array) -> jax.Array:
        return self.start(number) + jnp.arange(self.size, dtype=number.dtype) >= number * self.size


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
    queries: Grid
    keys: Grid
    changes: Sequence[Change]
    operands: BlockOperands
    # The lowest and highest `key - query` that are not masked. With none, the operands tell.
    band: tuple[int, int] | None
    scoring: Multiplier
    mixing: Multiplier
    zeroes_keyless_rows: bool

    def pairs(self) -> np.ndarray:
        """The numbers of a block of queries and a block of keys, for each turn."""
        queries, keys = np.indices((self.queries.blocks, self.keys.blocks), np.int32)
        lowest, highest = self.band or (-np.inf, np.inf)
        corner = keys * self.keys.size - queries * self.queries.size
        is_needed = (corner + self.keys.size > lowest) & (corner - self.queries.size < highest)
        return np.stack([queries[is_needed], keys[is_needed]], 1)


class _Rows(NamedTuple):
    """Kept apart, since a top of -1e9 would swallow the logarithm of its total."""

    top: jax.Array
    total: jax.Array


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def attend(
    blocks: Blocks, q: jax.Array, k: jax.Array, v: jax.Array, sources: Arrays, only: Any = None
) -> jax.Array:
    """`sources` are those of the operands. Rows that `only` does not flag may come out as zeros."""
    return _forward(blocks, q, k, v, sources, only)[0]


def _forward(
    blocks: Blocks, q: jax.Array, k: jax.Array, v: jax.Array, sources: Arrays, only: Any
) -> tuple[jax.Array, Tree]:
    wide = jnp.result_type(FLOAT32, blocks.changes[-1].dtype, blocks.mixing.dtype)

    def turn(state: tuple[_Rows, jax.Array], pair: jax.Array) -> tuple[_Rows, jax.Array]:
        starts = _starts(blocks, pair)
        (top, total), sums = _taken(state, starts[0], blocks.queries)
        own_k, own_v = _taken((k, v), starts[1], blocks.keys)
        products = _products(blocks, _taken(q, starts[0], blocks.queries), own_k)
        scores = _scores(blocks, pair, products, blocks.operands.taken(sources, starts)).astype(
            wide
        )
        new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
        exps, fading = jnp.exp(scores - new_top), jnp.exp(top - new_top)
        total = fading * total + exps.sum(-1, keepdims=True)
        mixed = blocks.mixing("bhgqk,bhkd->bhgqd", exps, own_v)
        return _put(state, (_Rows(new_top, total), fading * sums + mixed), starts[0])

    zeros = jnp.zeros_like(q[..., :1], wide)
    start = _Rows(zeros + jnp.finfo(wide).min, zeros), jnp.repeat(zeros, v.shape[-1], -1)
    is_needed = _needed_pairs(blocks, sources, only)
    (top, total), sums = _over_pairs(blocks, turn, start, is_needed)
    if blocks.zeroes_keyless_rows:
        total = jnp.where(total == 0, 1, total)
    if only is not None:
        total = jnp.where(only, total, 1)
    result = sums / total
    return result, (q, k, v, sources, is_needed, _Rows(top, total), result)


def _backward(blocks: Blocks, residuals: Tree, cotangent: jax.Array) -> Tree:
    q, k, v, sources, is_needed, rows, result = residuals
    mean = jnp.sum(cotangent * result, -1, keepdims=True)
    cotangent = cotangent.astype(blocks.mixing.dtype)
    moving = [i for i, source in enumerate(sources) if is_trainable(source.dtype)]

    def turn(sums: Tree, pair: jax.Array) -> Tree:
        starts = _starts(blocks, pair)
        own_q, own_cotangent, (top, total), own_mean = _taken(
            (q, cotangent, rows, mean), starts[0], blocks.queries
        )
        own_k, own_v = _taken((k, v), starts[1], blocks.keys)
        tiles = blocks.operands.taken(sources, starts)

        def scores_of(products: jax.Array, moved: dict[int, jax.Array]) -> jax.Array:
            own = [moved.get(i, tile) for i, tile in enumerate(tiles)]
            return _scores(blocks, pair, products, own).astype(top.dtype)

        products = _products(blocks, own_q, own_k)
        scores, pull = jax.vjp(scores_of, products, {i: tiles[i] for i in moving})
        weights = jnp.exp(scores - top) * (1 / total)
        of_weights = blocks.mixing("bhgqd,bhkd->bhgqk", own_cotangent, own_v)
        of_products, of_tiles = pull(weights * (of_weights - own_mean))
        of_q = blocks.scoring("bhgqk,bhkd->bhgqd", of_products, own_k)
        # In this order a CPU transposes the narrow arrays, and not the scores.
        of_k = blocks.scoring("bhgqd,bhgqk->bhdk", own_q, of_products).mT
        of_v = blocks.mixing("bhgqd,bhgqk->bhdk", own_cotangent, weights).mT
        return (
            _added(sums[0], of_q, starts[0]),
            _added(sums[1], of_k, starts[1]),
            _added(sums[2], of_v, starts[1]),
            {i: blocks.operands.added(i, sums[3][i], of_tiles[i], starts) for i in moving},
        )

    given = q, k, v, {i: sources[i] for i in moving}
    start = jax.tree.map(lambda x: jnp.zeros_like(x, widened(x.dtype)), given)
    sums = _over_pairs(blocks, turn, start, is_needed)
    *of_qkv, of_sources = jax.tree.map(lambda own, x: own.astype(x.dtype), sums, given)
    return *of_qkv, [of_sources.get(i) for i in range(len(sources))], None


attend.defvjp(_forward, _backward)


def _needed_pairs(blocks: Blocks, sources: Arrays, only: Any) -> jax.Array | None:
    """A pair is not needed if, in each of its rows, all its offsets are far below the highest."""
    if blocks.band is not None:
        return None

    def for_some_queries(queries: jax.Array) -> jax.Array:
        def highest(keys: jax.Array) -> jax.Array:
            starts = _starts(blocks, (queries, keys))
            operands = blocks.operands.computed(blocks.operands.taken(sources, starts), starts)
            return scoring.offsets(blocks.changes, operands).max(-1, keepdims=True)

        each = lax.map(highest, jnp.arange(blocks.keys.blocks, dtype=jnp.int32))
        each = each.astype(widened(each.dtype))
        is_needed = ~(each < each.max(0, keepdims=True) + MASKED)
        if only is not None:
            is_needed &= _taken(only, blocks.queries.start(queries), blocks.queries)[None]
        return is_needed.any(range(1, is_needed.ndim))

    found = lax.map(for_some_queries, jnp.arange(blocks.queries.blocks, dtype=jnp.int32)).ravel()
    # A pair may hold a collective, so all devices must run the same ones.
    return devices.on_any(found, tuple(devices.varying_axes(found)))


def _over_pairs(
    blocks: Blocks, turn: Callable[..., Tree], start: Tree, is_needed: jax.Array | None
) -> Tree:
    def turn_if_needed(state: Tree, own: tuple[jax.Array, jax.Array | None]) -> tuple[Tree, None]:
        pair, flag = own
        if flag is None:
            return turn(state, pair), None
        return lax.cond(flag, turn, lambda state, _: state, state, pair), None

    return lax.scan(turn_if_needed, start, (blocks.pairs(), is_needed))[0]


def _starts(blocks: Blocks, pair: Any) -> Starts:
    return blocks.queries.start(pair[0]), blocks.keys.start(pair[1])


def _products(blocks: Blocks, q: jax.Array, k: jax.Array) -> jax.Array:
    return blocks.scoring("bhgqd,bhkd->bhgqk", q, k)


def _scores(blocks: Blocks, pair: jax.Array, products: jax.Array, tiles: Arrays) -> jax.Array:
    operands = blocks.operands.computed(tiles, _starts(blocks, pair))
    scores = scoring.changed(products, blocks.changes, operands)
    for grid, number, axis in ((blocks.queries, pair[0], 3), (blocks.keys, pair[1], 4)):
        if grid.length % grid.size:
            is_new = jnp.expand_dims(grid.is_new(number), [i for i in range(5) if i != axis])
            scores = jnp.where(is_new, scores, -jnp.inf)
    return scores


def _taken(arrays: Tree, start: jax.Array, grid: Grid) -> Tree:
    return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, grid.size, -2), arrays)


def _put(arrays: Tree, blocks: Tree, start: jax.Array) -> Tree:
    def put(array: jax.Array, block: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(array, block.astype(array.dtype), start, -2)

    return jax.tree.map(put, arrays, blocks)


def _added(total: jax.Array, block: jax.Array, start: jax.Array) -> jax.Array:
    old = lax.dynamic_slice_in_dim(total, start, block.shape[-2], -2)
    return _put(total, old + block.astype(total.dtype), start)
