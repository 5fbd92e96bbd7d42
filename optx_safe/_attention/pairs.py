"""Which pairs of a block of queries and a block of keys a mask leaves."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx_safe._attention import scoring
from optx_safe._attention.block_operands import BlockOperands, Starts
from optx_safe._attention.scoring import MASKED, Change
from optx_safe._base.dtypes import widened
from optx_safe._base.trees import Tree
from optx_safe._numerics import devices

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

    def taken(self, arrays: Tree, start: jax.Array) -> Tree:
        return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, self.size, -2), arrays)


@dataclasses.dataclass(frozen=True, eq=False)
class Pairs:
    queries: Grid
    keys: Grid
    changes: Sequence[Change]
    operands: BlockOperands
    band: tuple[float, float]  # The lowest and the highest `key - query` that may be needed.
    reads_the_mask: bool  # Whether it also looks, as it runs, at what the mask leaves of those.
    spares_keyless_rows: bool  # Whether a row with no key can do without its scores.

    @property
    def whole(self) -> int:
        return self.queries.blocks * self.keys.blocks

    @functools.cached_property
    def numbers(self) -> np.ndarray:
        """Of the two blocks, for each turn.

        The last queries come first, so that the block before overwrites what they overlap.
        """
        queries, keys = np.indices((self.queries.blocks, self.keys.blocks), np.int32)[:, ::-1]
        corner = keys * self.keys.size - queries * self.queries.size
        lowest, highest = self.band
        is_needed = (corner + self.keys.size > lowest) & (corner - self.queries.size < highest)
        return np.stack([queries[is_needed], keys[is_needed]], 1)

    def starts(self, pair: Any) -> Starts:
        return self.queries.start(pair[0]), self.keys.start(pair[1])

    def needed(self, sources: Sequence[jax.Array], only: jax.Array | None) -> jax.Array | None:
        """For each turn, whether some row has an offset there that is not far below its highest."""
        if not self.reads_the_mask:
            return None

        def for_some_queries(queries: jax.Array) -> jax.Array:
            def highest(keys: jax.Array) -> jax.Array:
                starts = self.starts((queries, keys))
                operands = self.operands.computed(self.operands.taken(sources, starts), starts)
                return scoring.offsets(self.changes, operands).max(-1, keepdims=True)

            each = lax.map(highest, jnp.arange(self.keys.blocks, dtype=jnp.int32))
            each = each.astype(widened(each.dtype))
            if self.spares_keyless_rows:
                is_needed = each > MASKED
            else:
                is_needed = ~(each < each.max(0, keepdims=True) + MASKED)
            if only is not None:
                is_needed &= self.queries.taken(only, self.queries.start(queries))[None]
            return is_needed.any(range(1, is_needed.ndim))

        table = lax.map(for_some_queries, jnp.arange(self.queries.blocks, dtype=jnp.int32))
        found = table[*self.numbers.T]
        # A pair may hold a collective, so all devices must run the same ones.
        return devices.on_any(found, tuple(devices.varying_axes(found)))
