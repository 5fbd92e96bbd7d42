"""Calling a step with no `jit` around it. It is traced once, and then run task by task."""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax

from optx_safe._base.dtypes import is_concrete, is_traced
from optx_safe._base.trees import Tree, TreeDef, flatten
from optx_safe._ir import platforms
from optx_safe._ir.call_by_call import CallByCall, Kinds, Setting
from optx_safe._ir.program import Var
from optx_safe._ir.tracing import trace
from optx_safe._training import forms, interrupts, leaves
from optx_safe._training.failures import hand_back
from optx_safe._training.forms import Form
from optx_safe._training.shardings import Seen, on_a_mesh

_BATCH = 2  # Its position among the arguments, after the parameters and the state.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Prepared:
    calls: CallByCall
    result: Form


class DirectCall:
    """For a `step` whose first two results take the place of its first two arguments.

    Before those it takes what is `Seen` of their shardings.
    `loss` takes the same, and fails if one of the arguments must not be traced.
    """

    def __init__(
        self, who: str, step: Callable[..., Tree], loss: Callable[..., None], donate: bool
    ) -> None:
        self._who, self._step, self._loss, self._donate = who, step, loss, donate
        self._kinds = Kinds()
        self._needed_values: dict[TreeDef, set[int]] = collections.defaultdict(set)
        # `jit` knows best when to trace again. This one compiles nothing, and returns the trace.
        self._prepare_once = jax.jit(self._prepare, static_argnums=(0, 1, 2))

    def __call__(self, *arguments: Tree, spared: Collection[int] = ()) -> Tree:
        """It does not use up an array whose `id` is `spared`."""
        platform = platforms.platform_of_arrays(jax.tree.leaves(arguments))

        def prepare(form: Form, arrays: list[Any]) -> Prepared:
            return self._prepare_once(platform, tuple(map(on_a_mesh, arrays)), form, arrays)

        prepared, form, arrays = self._with_numbers_traced(prepare, arguments)
        calls = prepared.calls
        given = dict(zip(calls.inputs, arrays, strict=True))
        shardings = tuple((var, own) for var, array in given.items() if (own := on_a_mesh(array)))
        donated = self._not_in_use_elsewhere(calls, given) if self._donate else frozenset()
        donated -= {var for var, array in given.items() if id(array) in spared} if spared else set()

        def has_used_any_up() -> bool:
            return any(given[old].is_deleted() for old in donated)

        values = dict(given)
        with interrupts.held_back(while_=has_used_any_up):
            try:
                calls.run(values, Setting(platform, shardings, donated))
            except BaseException as error:
                if has_used_any_up():
                    now = [(values.get(calls.successors.get(x)), given[x]) for x in given]
                    hand_back(self._who, error, form, now)
                raise
            return prepared.result.filled([values.get(var, var.value) for var in calls.outputs])

    def prepared(self, *arguments: Tree) -> Prepared:
        """The arguments may be shapes."""
        platform = platforms.platform_of_arrays(jax.tree.leaves(arguments))

        def prepare(seen: Seen, *own: Tree) -> Prepared:
            form, arrays = forms.split(own, _traced(own))
            return self._prepare(platform, [seen[id(array)] for array in arrays], form, arrays)

        return self.abstractly(prepare, arguments)

    def abstractly(self, function: Callable[..., Any], arguments: Tree) -> Any:
        """What `function` returns while it is traced, for arguments that may be shapes."""
        with platforms.assumed(platforms.platform_of_arrays(jax.tree.leaves(arguments))):
            traced = functools.partial(_while_traced, function)
            return self._with_numbers_traced(traced, arguments)[0]

    def _with_numbers_traced(
        self, function: Callable[[Form, list[Any]], Any], arguments: Tree
    ) -> tuple[Any, Form, list[Any]]:
        """Python's numbers are traced, as under `jit`, unless the loss needs their values."""
        given, treedef = flatten(arguments)
        if all(map(is_concrete, given)):  # The usual case, which each step meets.
            form = Form(treedef, (), {})
            return function(form, given), form, given
        needed = self._needed_values[treedef]
        indices = [i for i in leaves.arrays_in(arguments) if i not in needed]
        form, arrays = forms.split(arguments, indices)
        try:
            return function(form, arrays), form, arrays
        except Exception:
            first = len(flatten(arguments[: _BATCH + 1])[0])
            numbers = [i for i in indices if i >= first and leaves.is_number(given[i])]
            if not (found := self._values_needed_among(numbers, indices, arguments)):
                raise
        needed.update(found)
        return self._with_numbers_traced(function, arguments)

    def _values_needed_among(
        self, numbers: Sequence[int], indices: Sequence[int], arguments: Tree
    ) -> set[int]:
        needed = set(numbers)
        for i in numbers:
            with contextlib.suppress(Exception):  # Any other fault shows when the step is traced.
                traced = [j for j in indices if j == i or j not in needed]
                _while_traced(self._loss, *forms.split(arguments, traced))
                needed.remove(i)
        return needed

    def _prepare(
        self, platform: str, shardings: Sequence[Any], form: Form, arrays: list[Any]
    ) -> Prepared:
        results = []

        def flat(arrays: list[Any]) -> list[Any]:
            result = self._step(_seen(arrays, shardings), *form.filled(arrays))
            own, arrays = forms.split(result, _traced(result))
            results.append(own)
            return arrays

        with platforms.assumed(platform):
            program, outputs = trace(flat, arrays, is_shallow=True)
        old = flatten(form.filled(program.inputs)[:_BATCH])[0]
        new = flatten(results[0].filled(outputs)[:_BATCH])[0]
        successors = {a: b for a, b in zip(old, new, strict=True) if isinstance(a, Var)}
        return Prepared(CallByCall(program, successors, self._kinds), results[0])

    def _not_in_use_elsewhere(self, calls: CallByCall, given: Mapping[Var, Any]) -> frozenset[Var]:
        """An array may be passed twice, or share its buffer with one that the loss closed over."""
        constants = [*calls.constants.values(), *self._kinds.constants]
        buffers = {var: _buffers(array) for var, array in given.items()}
        uses = collections.Counter(itertools.chain(*buffers.values(), *map(_buffers, constants)))
        shared = {buffer for buffer, count in uses.items() if count > 1}
        return frozenset(
            x for x in calls.successors if buffers[x] and shared.isdisjoint(buffers[x])
        )


def is_under_a_transformation(arguments: Tree) -> bool:
    if any(map(is_traced, jax.tree.leaves(arguments))):
        return True
    with jax.transfer_guard("allow"):
        return is_traced(jax.lax.neg(0))  # Under `jit`, even a constant becomes a tracer.


def _while_traced(function: Callable[..., Any], form: Form, arrays: list[Any]) -> Any:
    results, shardings = [], [*map(on_a_mesh, arrays)]
    jax.eval_shape(
        lambda own: results.append(function(_seen(own, shardings), *form.filled(own))), arrays
    )
    return results[0]


def _seen(tracers: Sequence[Any], shardings: Sequence[Any]) -> Seen:
    return dict(zip(map(id, tracers), shardings, strict=True))


def _traced(tree: Tree) -> list[int]:
    return [i for i, leaf in enumerate(flatten(tree)[0]) if isinstance(leaf, jax.Array)]


def _buffers(array: Any) -> list[int]:
    if not is_concrete(array) or array.is_deleted():
        return []
    if array.sharding.num_devices == 1:
        return [array.unsafe_buffer_pointer()]
    return [shard.data.unsafe_buffer_pointer() for shard in array.addressable_shards]
