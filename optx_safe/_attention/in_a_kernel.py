"""When an attention runs in a fused kernel: the user's own, or else cuDNN."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from optx_safe._attention import cudnn, in_blocks, kernels, masks, on_a_mesh, scoring
from optx_safe._attention.constants import COPIES
from optx_safe._attention.kernels import Kernel
from optx_safe._attention.layouts import Layout, arranged, size_of
from optx_safe._attention.masks import Reading
from optx_safe._attention.refusal import RefusedError
from optx_safe._attention.site import Site
from optx_safe._base.dtypes import Dtype
from optx_safe._base.errors import ShapeError
from optx_safe._ir.program import Var


def write(site: Site, users_kernel: Kernel | None) -> tuple[Var, str]:
    """The new result, and how it runs."""
    name, kernel = _cudnn(site) if users_kernel is None else _users(site, users_kernel)
    zeroes = site.attention.zeroes_keyless_rows
    reading = masks.read(site.builder, site.constants, site.changes, site.roles.lengths, zeroes)
    blocks = None
    if reading.keyless == "unknown":
        blocks = in_blocks.blocks_for(site, only_some_rows=True)

    rows, heads, groups, queries, keys, width, value_width = site.roles
    layouts = (
        (rows, queries, heads + groups, width),
        (rows, keys, heads, width),
        (rows, keys, heads, value_width),
    )
    layout = rows, queries, heads + groups, value_width
    operands, dtype = scoring.operands_of(site.changes), _widest_dtype(site)

    def attend(target: Layout, qkv: Any, values: Any, sources: Any) -> jax.Array:
        def odd_rows(flags: jax.Array) -> jax.Array:
            assert blocks is not None
            return in_blocks.attend(site, blocks, layout, qkv, sources, flags)

        q, k, v = (array.astype(dtype) for array in site.arranged(qkv, layouts))
        values = dict(zip(operands, values, strict=True))
        return arranged(
            kernels.attend(kernel, reading, values, (q, k, v), odd_rows), layout, target
        )

    result = site.new_result(attend, operands, blocks.pairs.operands.sources if blocks else [])
    return result, ", ".join([name, *_features(reading, site.roles.lengths)])


def _cudnn(site: Site) -> tuple[str, Kernel]:
    if site.platform != "cuda":
        raise RefusedError(f"there is no kernel for a {site.platform.upper()}")
    if min(site.roles.lengths) < cudnn.SHORTEST:
        raise RefusedError("it is too short for cuDNN")
    if site.spread:
        return "cuDNN", functools.partial(on_a_mesh.in_each_shard, site.spread, cudnn.attend)
    if site.inputs[0].devices > 1:  # It fails on tokens that are sharded.
        raise RefusedError("the `shard_map` round it leaves some axes of its mesh to XLA")
    return "cuDNN", cudnn.attend


def _users(site: Site, kernel: Kernel) -> tuple[str, Kernel]:
    if size_of(site.roles.width) != size_of(site.roles.value_width):
        raise RefusedError("its keys and its values differ in width")
    kernel = functools.partial(_checked, kernel)
    if site.spread:
        kernel = functools.partial(on_a_mesh.unless_it_shards_itself, site.spread, kernel)
    return "your kernel", kernel


def _checked(kernel: Kernel, q: jax.Array, *arrays: jax.Array, **settings: Any) -> jax.Array:
    result = kernel(q, *arrays, **settings)
    if (shape := getattr(result, "shape", type(result).__name__)) != q.shape:
        raise ShapeError(
            f"`attention` returned {shape} for queries of shape {q.shape}.\n"
            "It must return one array of their shape, as jax.nn.dot_product_attention does."
        )
    return result


def _widest_dtype(site: Site) -> Dtype:
    """In which the model has its inputs, its probabilities or its result."""

    def before_widening(var: Var) -> Dtype:
        source = var
        while source.dtype not in (jnp.bfloat16, jnp.float16):
            op = site.constants.makers.get(source)
            if op is None or op.name not in COPIES:
                return var.dtype
            (source,) = op.inputs
        return source.dtype

    arrays = *site.inputs, site.attention.mixing.operands[0].var
    return jnp.result_type(site.next_dtype, *map(before_widening, arrays))


def _features(reading: Reading, lengths: tuple[int, int]) -> list[str]:
    settings = kernels.settings_of(reading, lengths)
    features = {
        "causal": "is_causal" in settings,
        "in a window": "local_window_size" in settings,
        "with a dense mask": kernels.has_a_dense_mask(reading, lengths),
        "with a bias": reading.biases,
        "and blocks for rows with no key": reading.keyless == "unknown",
    }
    return [name for name, has_it in features.items() if has_it]
