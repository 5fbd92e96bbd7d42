"""When an attention runs in blocks, and in which."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optx_safe._attention import blocks, masks, scoring
from optx_safe._attention.block_operands import BlockOperands
from optx_safe._attention.blocks import Blocks, Multiplier
from optx_safe._attention.layouts import Layout, arranged, size_of
from optx_safe._attention.pairs import Grid, Pairs
from optx_safe._attention.refusal import RefusedError
from optx_safe._attention.site import Site
from optx_safe._base.dtypes import FLOAT32, widened
from optx_safe._ir.program import Op, Var
from optx_safe._numerics import devices

_SMALLEST_BLOCK = 128
_ROWS_FOR_THREADS = 512  # Some CPU compilers run a product with fewer on one thread.
_MOST_SCORES = 2**23  # In a pair of blocks, unless those are the smallest. So few are fast whole.


class _Platform(NamedTuple):
    shortest: int  # Tokens. With fewer, blocks are no faster.
    largest_block: int
    branches_cheaply: bool  # Whether it pays to skip blocks by a mask that is not constant.
    most_pairs: float  # The share of them that blocks may need, and still be faster than tiles.


# A CPU wants a pair's scores in its cache. A GPU wants few kernels, and waits at each branch.
_PLATFORMS = {"cpu": _Platform(768, 256, True, 1), "tpu": _Platform(2048, 1024, True, 1)}
_GPU = _Platform(2048, 1024, False, 2 / 3)


def write(site: Site) -> tuple[Var, str]:
    """The new result, and how it runs."""
    platform, roles = _PLATFORMS.get(site.platform, _GPU), site.roles
    if min(roles.lengths) < platform.shortest:
        raise RefusedError("it is too short for blocks")
    own = blocks_for(site)
    needed, whole = len(own.pairs.numbers), own.pairs.whole
    is_small = site.matrices * math.prod(roles.lengths) <= _MOST_SCORES
    if needed > platform.most_pairs * whole or (is_small and needed == whole):
        raise RefusedError("no constant mask spares enough blocks")
    result = site.new_result(functools.partial(attend, site, own), own.pairs.operands.sources)
    bound = "at most " if own.pairs.reads_the_mask else ""
    sizes = f"{own.pairs.queries.size} x {own.pairs.keys.size}"
    return result, f"blocks of {sizes}, {bound}{needed:,} of {whole:,} pairs"


def blocks_for(site: Site, only_some_rows: bool = False) -> Blocks:
    attention, lengths, changes = site.attention, site.roles.lengths, site.changes
    platform, zeroes = _PLATFORMS.get(site.platform, _GPU), attention.zeroes_keyless_rows
    band, keyless = masks.mask_of(site.builder, site.constants, changes, lengths, zeroes)
    # Where a mask is added, the scores of a row with no key still get a gradient.
    spares_keyless_rows = keyless not in ("unknown", "moving mean")
    if not spares_keyless_rows:  # Only a row whose scores are all infinite is then left over.
        keyless = "zeros" if zeroes else "nan"

    queries, keys = _grids(site, platform)
    sizes = queries.size, keys.size
    pairs = Pairs(
        queries,
        keys,
        changes,
        BlockOperands(scoring.operands_of(changes), site.constants.makers, lengths, sizes),
        band[:2] if spares_keyless_rows else (-math.inf, math.inf),
        reads_the_mask=only_some_rows or (platform.branches_cheaply and not band.is_exact),
        spares_keyless_rows=spares_keyless_rows,
    )
    mixing = _multiplier(attention.mixing.op, site.platform)
    return Blocks(
        pairs,
        _multiplier(attention.scoring.op, site.platform),
        mixing,
        wide=jnp.result_type(FLOAT32, changes[-1].dtype, mixing.dtype),
        dtype=attention.result.var.dtype,
        keyless_weight=masks.WEIGHTS_OF_THE_MEAN.get(keyless),
    )


def attend(
    site: Site, own: Blocks, target: Layout, qkv: Any, sources: Any, only: Any = None
) -> jax.Array:
    rows, heads, groups, queries, keys, width, value_width = site.roles
    layouts = (
        (rows, heads, groups, queries, width),
        (rows, heads, keys, width),
        (rows, heads, keys, value_width),
    )
    qkv = devices.varying_alike(site.arranged(qkv, layouts), sources)
    result = blocks.attend(own, qkv, sources, only)
    return arranged(result, (rows, heads, groups, queries, value_width), target)


def _grids(site: Site, platform: _Platform) -> tuple[Grid, Grid]:
    roles = site.roles
    fitting = max(math.isqrt(_MOST_SCORES // site.matrices) // _SMALLEST_BLOCK, 1) * _SMALLEST_BLOCK
    tallest = max(platform.largest_block, _ROWS_FOR_THREADS // size_of(roles.groups))
    queries, keys = roles.lengths
    return Grid.even(queries, min(fitting, tallest)), Grid.even(
        keys, min(fitting, platform.largest_block)
    )


def _multiplier(product: Op, platform: str) -> Multiplier:
    dtype = jnp.result_type(*(var.dtype for var in product.inputs))
    if platform == "cpu":  # It is faster in float32, and no less exact.
        return Multiplier(widened(dtype), lax.Precision.HIGHEST)
    return Multiplier(dtype, product.params["precision"])
