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
from optx_safe._attention.blocks import Blocks, Multiplier
from optx_safe._attention.constants import COPIES, Constants
from optx_safe._attention.finding import Attention
from optx_safe._attention.kernels import Kernel
from optx_safe._attention.layouts import Layout, arranged, size_of
from optx_safe._attention.masks import Reading
from optx_safe._attention.pairs import Grid, Pairs
from optx_safe._base.dtypes import FLOAT32, Dtype, is_half, widened
from optx_safe._base.errors import ShapeError
from optx_safe._ir.building import Builder
from optx_safe._ir.contexts import reshard
from optx_safe._ir.platforms import platform_of
from optx_safe._ir.program import Op, Var
from optx_safe._ir.rules import rule_of
from optx_safe._numerics import devices

AS_WRITTEN = "as written"
_SMALLEST_BLOCK = 128
_MOST_SCORES = 2**23  # In a pair of blocks, unless those are the smallest.


class _Platform(NamedTuple):
    shortest: int  # Tokens. With fewer, blocks are no faster.
    largest_block: int
    branches_cheaply: bool  # Whether it pays to skip blocks by a mask that is not constant.
    most_pairs: float  # The share of them that blocks may need, and still be faster than tiles.


# A CPU wants a pair's scores in its cache. A GPU wants few kernels, and waits at each branch.
_PLATFORMS = {"cpu": _Platform(768, 256, True, 1), "tpu": _Platform(2048, 1024, True, 1)}
_GPU = _Platform(2048, 1024, False, 2 / 3)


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
        self._traits = _PLATFORMS.get(self._platform, _GPU)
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
        if min(self._roles.lengths) < self._traits.shortest:
            return None, Summary(
                self.what, AS_WRITTEN, f"{reading}, and it is too short for blocks"
            )
        if self._holds_a_product():
            return None, Summary(self.what, AS_WRITTEN, "a second product goes into its scores")
        own = self._blocks()
        if not self._is_faster(own.pairs):
            why = f"{reading}, and no constant mask spares enough blocks"
            return None, Summary(self.what, AS_WRITTEN, why)
        result = self._applied(functools.partial(self._in_blocks, own), own.pairs.operands.sources)
        return result, Summary(self.what, _in_words(own.pairs), reading)

    @functools.cached_property
    def _changes(self) -> Sequence[scoring.Change]:
        move = functools.partial(axes.with_five_axes, self._builder, self._constants)
        changes = [move(change, self._roles) for change in self._attention.changes]
        return [x for x in changes if not (x.adds and self._constants.number(x.operands[0]) == 0)]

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
        """`function` takes the layout that it is to return, and the queries, keys and values."""
        result, gains = self._attention.result, self._attention.gains

        def in_place(values: Any, *arguments: Any) -> jax.Array:
            array = function(result.layout, *arguments)
            for value, gain in zip(values, gains, strict=True):
                array = array * arranged(value, gain.layout, result.layout)
            varying = tuple(devices.varying_axes_of(result.var.aval))
            array = devices.varying(array.astype(result.var.dtype), varying)
            sharding = result.var.aval.sharding
            return reshard(array, sharding) if sharding.mesh.explicit_axes else array

        return self._builder.apply(in_place, [gain.var for gain in gains], self._inputs, *more)

    def _is_faster(self, pairs: Pairs) -> bool:
        """Than the model as it is written, whole or in tiles."""
        share = len(pairs.numbers) / pairs.whole
        is_large = self._roles.matrices * math.prod(self._roles.lengths) > _MOST_SCORES
        return share <= self._traits.most_pairs and (is_large or share < 1)

    def _blocks(self, for_odd_rows: bool = False) -> Blocks:
        attention, lengths, changes = self._attention, self._roles.lengths, self._changes
        zeroes = attention.zeroes_keyless_rows
        band, keyless = masks.mask_of(self._builder, self._constants, changes, lengths, zeroes)
        # Where a mask is added, the scores of a row with no key still get a gradient.
        is_known = keyless not in ("unknown", "moving mean")
        fitting = math.isqrt(_MOST_SCORES // self._roles.matrices) // _SMALLEST_BLOCK
        largest = min(self._traits.largest_block, max(fitting, 1) * _SMALLEST_BLOCK)
        queries, keys = (Grid.even(length, largest) for length in lengths)
        sizes, makers = (queries.size, keys.size), self._constants.makers
        pairs = Pairs(
            queries,
            keys,
            changes,
            BlockOperands(scoring.operands_of(changes), makers, lengths, sizes),
            band[:2] if is_known else (-math.inf, math.inf),
            reads_the_mask=for_odd_rows or (self._traits.branches_cheaply and not band.is_exact),
            spares_keyless_rows=is_known,
        )
        if not is_known:  # Only a row whose scores are all infinite is left over.
            keyless = "zeros" if zeroes else "nan"
        multipliers = self._multiplier(attention.scoring.op), self._multiplier(attention.mixing.op)
        weight = masks.WEIGHTS_OF_THE_MEAN.get(keyless)
        wide = jnp.result_type(FLOAT32, changes[-1].dtype, multipliers[1].dtype)
        return Blocks(pairs, *multipliers, wide, attention.result.var.dtype, weight)

    def _multiplier(self, product: Op) -> Multiplier:
        dtype = jnp.result_type(*(var.dtype for var in product.inputs))
        if self._platform == "cpu":  # It is faster in float32, and no less exact.
            return Multiplier(widened(dtype), lax.Precision.HIGHEST)
        return Multiplier(dtype, product.params["precision"])

    def _in_blocks(
        self, own: Blocks, target: Layout, qkv: Any, sources: Any, only: Any = None
    ) -> jax.Array:
        rows, heads, groups, queries, keys, width, value_width = self._roles
        targets = (
            (rows, heads, groups, queries, width),
            (rows, heads, keys, width),
            (rows, heads, keys, value_width),
        )
        qkv = devices.varying_alike(self._arranged(qkv, targets), sources)
        result = blocks.attend(own, qkv, sources, only)
        return arranged(result, (*targets[0][:4], value_width), target)

    def _in_a_kernel(self, kernel: Kernel | None, reading: Reading) -> tuple[Var, Summary]:
        rows, heads, groups, queries, keys, width, value_width = self._roles
        targets = (
            (rows, queries, heads + groups, width),
            (rows, keys, heads, width),
            (rows, keys, heads, value_width),
        )
        layout, dtype = (*targets[0][:3], value_width), self._kernel_dtype()
        operands = scoring.operands_of(self._changes)
        own = self._blocks(for_odd_rows=True) if reading.keyless == "unknown" else None
        call = cudnn.attend if kernel is None else functools.partial(_checked, kernel)

        def attend(target: Layout, qkv: Any, values: Any, sources: Any) -> jax.Array:
            def in_blocks(only: jax.Array) -> jax.Array:
                assert own is not None
                return self._in_blocks(own, layout, qkv, sources, only)

            q, k, v = (array.astype(dtype) for array in self._arranged(qkv, targets))
            values = dict(zip(operands, values, strict=True))
            result = kernels.attend(call, reading, values, (q, k, v), in_blocks)
            return arranged(result, layout, target)

        result = self._applied(attend, operands, own.pairs.operands.sources if own else [])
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


def _in_words(pairs: Pairs) -> str:
    bound = "at most " if pairs.reads_the_mask else ""
    return f"blocks of {pairs.queries.size}, {bound}{len(pairs.numbers):,} of {pairs.whole:,} pairs"
