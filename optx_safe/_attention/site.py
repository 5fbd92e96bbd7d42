"""One attention in the program that is being written: what kernels and blocks both need of it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from optx_safe._attention import axes, scoring
from optx_safe._attention.constants import Constants
from optx_safe._attention.finding import Attention
from optx_safe._attention.layouts import Layout, arranged
from optx_safe._attention.on_a_mesh import Spread
from optx_safe._base.dtypes import Dtype
from optx_safe._ir.building import Builder
from optx_safe._ir.contexts import reshard, varying_axes_of
from optx_safe._ir.platforms import platform_of
from optx_safe._ir.program import Var
from optx_safe._ir.rules import rule_of
from optx_safe._numerics import devices


class Site:
    """`constants` must see what `builder` adds. The model uses the result in `next_dtype`."""

    def __init__(
        self,
        attention: Attention,
        next_dtype: Dtype,
        builder: Builder,
        constants: Constants,
        spread: Spread | None,
    ) -> None:
        self.attention, self.next_dtype = attention, next_dtype
        self.builder, self.constants = builder, constants
        self.roles = axes.roles_of(attention)
        self._qkv = axes.query_key_value(attention)
        self.inputs = [one.var for one in self._qkv]
        self.platform = platform_of(self.inputs)
        self.spread = None if jax.sharding.get_abstract_mesh().manual_axes else spread

    @property
    def matrices(self) -> int:
        """Of scores, on one device."""
        return max(self.roles.matrices // (self.spread.mesh.size if self.spread else 1), 1)

    @functools.cached_property
    def changes(self) -> Sequence[scoring.Change]:
        """On the five axes of `roles.scores`."""
        move = functools.partial(axes.with_five_axes, self.builder, self.constants)
        changes = [move(change, self.roles) for change in self.attention.changes]
        return [x for x in changes if not (x.adds and self.constants.number(x.operands[0]) == 0)]

    @property
    def has_a_second_product(self) -> bool:
        """Whether a bias is a product as large as the scores. Only tiles would spare that one."""
        waiting, seen = scoring.operands_of(self.attention.changes), set()
        while waiting:
            op = self.constants.makers.get(var := waiting.pop())
            if op is None or op in seen or var.size < math.prod(self.roles.lengths):
                continue
            seen.add(op)
            if not rule_of(op).flops(op):
                waiting += op.inputs
            elif var.size > max(source.size for source in op.inputs):
                return True
        return False

    def arranged(self, qkv: Sequence[jax.Array], targets: Sequence[Layout]) -> list[jax.Array]:
        each = zip(qkv, self._qkv, targets, strict=True)
        return [arranged(array, own.layout, target) for array, own, target in each]

    def new_result(self, function: Callable[..., jax.Array], *more: Any) -> Var:
        """`function` takes the layout that it is to return, the `inputs`, and any `more`."""
        result, gains = self.attention.result, self.attention.gains

        def in_its_place(values: Sequence[jax.Array], *arguments: Any) -> jax.Array:
            array = function(result.layout, *arguments)
            for value, gain in zip(values, gains, strict=True):
                array = array * arranged(value, gain.layout, result.layout)
            varying = tuple(varying_axes_of(result.var.aval))
            array = devices.varying(array.astype(result.var.dtype), varying)
            sharding = result.var.aval.sharding
            return reshard(array, sharding) if sharding.mesh.explicit_axes else array

        return self.builder.apply(in_its_place, [gain.var for gain in gains], self.inputs, *more)
