"""Choosing how one attention runs, and writing that: in a kernel, in blocks, or as it stands."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optx_safe._attention import axes, blocks, cudnn, kernels, masks, scoring
from optx_safe._attention.block_operands import BlockOperands
from optx_safe._attention.blocks import Blocks, Grid, Multiplier
from optx_safe._attention.constants import COPIES, Constants
from optx_safe._attention.finding import Attention
from optx_safe._attention.kernels import Kernel
from optx_safe._attention.layouts import arranged, size_of
from optx_safe._attention.masks import Reading
from optx_safe._base.dtypes import Dtype, is_half, widened
from optx_safe._base.errors import ShapeError
from optx_safe._ir.building import Builder
from optx_safe._ir.contexts import reshard
from optx_safe._ir.platforms import platform_of
from optx_safe._ir.program import Op, Var
from optx_safe._ir.rules import rule_of
from optx_safe._numerics import devices

AS_WRITTEN = "as written"
# Tokens. A CPU wants a pair's scores in its cache. An accelerator wants few, large kernels.
_LARGEST_BLOCK = {"cpu": 256}
_LARGEST_BLOCK_ELSEWHERE = 1024
_SMALLEST_BLOCK = 128
_SCORES_IN_A_PAIR = 2**23  # At most, unless the blocks are the smallest.
_SHORTEST_FOR_BLOCKS = 768  # Tokens. Fewer are faster whole.
_MOST_SCORES_WHOLE = 2**23  # So few are faster whole too, unless a constant mask spares blocks.


class Summary(NamedTuple):
    what: str
    how: str
    why: str = ""  # It is not in a kernel.


def described(queries: int, keys: int, matrices: int) -> str:
    return f"{matrices:,} x {queries:,} queries x {keys:,} keys"


class Writer:
    """Adds the operations of one attention to `builder`, whose makers `constants` must see.

    `result_dtype` is the one in which the model goes on with the result.
    """

    def __init__(
        self, attention: Attention, result_dtype: Dtype, builder: Builder, constants: Constants
    ) -> None:
        self._attention, self._builder, self._constants = attention, builder, constants
        self._result_dtype = result_dtype
        self._roles = axes.roles_of(attention)
        self._qkv = axes.query_key_value(attention)
        self._inputs = [one.var for one in self._qkv]
        self._platform = platform_of(self._inputs)
        self.what = described(*self._roles.lengths, self._roles.matrices)

    def write(self, kernel: Kernel | None) -> tuple[Var | None, Summary]:
        """The new result, if there is one."""
        if axes.is_split_across_devices(self._attention, self._roles):
            return None, Summary(self.what, AS_WRITTEN, "the mesh splits its tokens or its heads")
        reading = self._reading(kernel)
        if isinstance(reading, Reading):
            try:
                return self._in_a_kernel(kernel, reading)
            except cudnn.RefusedError as refusal:
                reading = str(refusal)
        if min(self._roles.lengths) < _SHORTEST_FOR_BLOCKS:
            return None, Summary(
                self.what, AS_WRITTEN, f"{reading}, and it is too short for blocks"
            )
        if self._holds_a_product():
            return None, Summary(self.what, AS_WRITTEN, "a second product goes into its scores")
        own = self._blocks(self._band)
        is_small = self._roles.matrices * math.prod(self._roles.lengths) <= _MOST_SCORES_WHOLE
        if is_small and len(own.pairs()) == own.queries.blocks * own.keys.blocks:
            return None, Summary(self.what, AS_WRITTEN, f"{reading}, and it is faster whole")
        result = self._applied(functools.partial(self._in_blocks, own), own.operands.sources)
        return result, Summary(self.what, _in_words(own), reading)

    @functools.cached_property
    def _changes(self) -> Sequence[scoring.Change]:
        move = functools.partial(axes.with_five_axes, self._builder, self._constants)
        return [move(change, self._roles) for change in self._attention.changes]

    def _reading(self, kernel: Kernel | None) -> Reading | str:
        roles = self._roles
        if kernel is None and self._platform != "cuda":
            return f"there is no kernel for a {self._platform.upper()}"
        if kernel is None and min(roles.lengths) < cudnn.SHORTEST:
            return "it is too short for cuDNN"
        mesh = self._inputs[0].aval.sharding.mesh
        if kernel is None and any(
            mesh.shape[x] > 1 for x in (*mesh.auto_axes, *mesh.explicit_axes)
        ):
            return "on a mesh, cuDNN is used only inside `shard_map`"
        if kernel is not None and size_of(roles.width) != size_of(roles.value_width):
            return "its keys and its values differ in width"
        if self._holds_a_product():
            return "a second product goes into its scores"
        zeroes = self._attention.zeroes_keyless_rows
        return masks.read(self._builder, self._constants, self._changes, roles.lengths, zeroes)

    def _holds_a_product(self) -> bool:
        """Whether a bias is a product as large as the scores. Tiles would spare that, too."""
        waiting, seen = scoring.operands_of(self._attention.changes), set()
        while waiting:
            op = self._constants.makers.get(var := waiting.pop())
            if op is not None and op not in seen and var.size >= math.prod(self._roles.lengths):
                if rule_of(op).flops(op) and var.size > max(x.size for x in op.inputs):
                    return True
                seen.add(op)
                waiting += op.inputs if not rule_of(op).flops(op) else ()
        return False

    def _applied(self, function: Callable[..., Any], *more: Any) -> Var:
        """`function` returns the result and its layout."""
        result = self._attention.result

        def in_place(*arguments: Any) -> jax.Array:
            array = arranged(*function(*arguments), result.layout).astype(result.var.dtype)
            sharding = result.var.aval.sharding
            return reshard(array, sharding) if sharding.mesh.explicit_axes else array

        return self._builder.apply(in_place, self._inputs, *more)

    @property
    def _band(self) -> tuple[int, int] | None:
        offsets = masks.offsets_of(self._builder, self._changes)
        band = masks.band_of(offsets, self._constants, self._roles.lengths)
        return band[:2] if band.is_exact else None

    def _blocks(self, band: tuple[int, int] | None) -> Blocks:
        attention, lengths = self._attention, self._roles.lengths
        largest = _LARGEST_BLOCK.get(self._platform, _LARGEST_BLOCK_ELSEWHERE)
        while largest > _SMALLEST_BLOCK and self._roles.matrices * largest**2 > _SCORES_IN_A_PAIR:
            largest //= 2
        queries, keys = (Grid.even(length, largest) for length in lengths)
        operands = scoring.operands_of(self._changes)
        return Blocks(
            queries,
            keys,
            self._changes,
            BlockOperands(operands, self._constants.makers, lengths, (queries.size, keys.size)),
            band,
            scoring=self._multiplier(attention.scoring.op),
            mixing=self._multiplier(attention.mixing.op),
            zeroes_keyless_rows=attention.zeroes_keyless_rows,
        )

    def _multiplier(self, product: Op) -> Multiplier:
        dtype = jnp.result_type(*(var.dtype for var in product.inputs))
        if self._platform == "cpu":  # It is faster in float32, and no less exact.
            return Multiplier(widened(dtype), lax.Precision.HIGHEST)
        return Multiplier(dtype, product.params["precision"])

    def _in_blocks(self, own: Blocks, qkv: Any, sources: Any, only: Any = None) -> Any:
        rows, heads, groups, queries, keys, width, value_width = self._roles
        targets = (
            (rows, heads, groups, queries, width),
            (rows, heads, keys, width),
            (rows, heads, keys, value_width),
        )
        qkv = devices.varying_alike(self._arranged(qkv, targets), sources)
        return blocks.attend(own, *qkv, sources, only), (*targets[0][:4], value_width)

    def _in_a_kernel(self, kernel: Kernel | None, reading: Reading) -> tuple[Var, Summary]:
        rows, heads, groups, queries, keys, width, value_width = self._roles
        targets = (
            (rows, queries, heads + groups, width),
            (rows, keys, heads, width),
            (rows, keys, heads, value_width),
        )
        layout, dtype = (*targets[0][:3], value_width), self._kernel_dtype()
        operands = scoring.operands_of(self._changes)
        own = self._blocks(None) if reading.keyless == "unknown" else None
        call = cudnn.attend if kernel is None else functools.partial(_checked, kernel)

        def attend(qkv: Any, values: Any, sources: Any) -> Any:
            def in_blocks(only: jax.Array) -> jax.Array:
                assert own is not None
                return arranged(*self._in_blocks(own, qkv, sources, only), layout)

            q, k, v = (array.astype(dtype) for array in self._arranged(qkv, targets))
            values = dict(zip(operands, values, strict=True))
            return kernels.attend(call, reading, values, (q, k, v), in_blocks), layout

        result = self._applied(attend, operands, own.operands.sources if own else [])
        name = "cuDNN" if kernel is None else "your kernel"
        return result, Summary(
            self.what, ", ".join([name, *_features(reading, self._roles.lengths)])
        )

    def _arranged(self, qkv: Any, targets: Any) -> list[jax.Array]:
        each = zip(qkv, self._qkv, targets, strict=True)
        return [arranged(array, own.layout, target) for array, own, target in each]

    def _kernel_dtype(self) -> Dtype:
        """The widest in which the model has its inputs, its probabilities or its result."""
        inputs = [*self._inputs, self._attention.mixing.operands[0].var]
        return jnp.result_type(self._result_dtype, *map(self._narrowest, inputs))

    def _narrowest(self, var: Var) -> Dtype:
        """What has only been widened loses nothing by going back."""
        dtype = var.dtype
        while not is_half(var.dtype) and (op := self._constants.makers.get(var)):
            if op.name not in COPIES:
                break
            (var,) = op.inputs
        return var.dtype if var.dtype in (jnp.bfloat16, jnp.float16) else dtype


def _checked(kernel: Kernel, q: jax.Array, *arrays: jax.Array, **settings: Any) -> jax.Array:
    result = kernel(q, *arrays, **settings)
    if (shape := getattr(result, "shape", type(result).__name__)) != q.shape:
        raise ShapeError(
            f"train_step: `attention` returned {shape} for queries of shape {q.shape}.\n"
            "It must return one array of their shape, as jax.nn.dot_product_attention does."
        )
    return result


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


def _in_words(own: Blocks) -> str:
    blocks, pairs = f"blocks of {own.queries.size}", own.queries.blocks * own.keys.blocks
    if own.band is None:
        return f"{blocks}, those of {pairs:,} pairs that the mask leaves"
    return f"{blocks}, {len(own.pairs()):,} of {pairs:,} pairs"
