"""Calling a step with no `jit` around it. It is traced once, and then run piece by piece."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from optx_safe._base.by_value import frozen_leaf
from optx_safe._base.dtypes import is_array, is_traced
from optx_safe._base.trees import Path, Tree, TreeDef
from optx_safe._ir.call_by_call import CallByCall, Kinds
from optx_safe._ir.program import Var, trace
from optx_safe._training import micro_batches

_PARAMS, _STATE, _BATCH = range(3)  # Positions among the arguments.


@dataclasses.dataclass(frozen=True)
class _Form:
    """A call's arguments, less the arrays."""

    treedef: TreeDef
    key: tuple[Hashable, ...]
    constants: dict[int, Any] = dataclasses.field(compare=False)

    def filled(self, arrays: Sequence[Any]) -> Tree:
        rest = iter(arrays)
        leaves = range(self.treedef.num_leaves)
        return self.treedef.unflatten(
            self.constants[i] if i in self.constants else next(rest) for i in leaves
        )


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Prepared:
    calls: CallByCall
    result: _Form
    kept_from: dict[Var, int]  # For each new weight or array of state, the position of the old one.


class DirectCall:
    """For a `step` whose first two results take the place of its first two arguments."""

    def __init__(self, step: Callable[..., Tree], donate: bool) -> None:
        self._step, self._donate = step, donate
        self._kinds = Kinds()
        self._traces_numbers = True
        # `jit` knows best when to trace again. This one compiles nothing, and returns the trace.
        self._prepared = jax.jit(self._prepare, static_argnums=0)

    def __call__(self, *arguments: Tree) -> Tree:
        prepared, arrays = self._prepared_for(arguments)
        own = sorted(prepared.kept_from.values())
        shardings = {}
        for var, i in prepared.kept_from.items():
            if isinstance(sharding := getattr(arrays[i], "sharding", None), jax.NamedSharding):
                shardings[var] = sharding
        return prepared.result.filled(
            prepared.calls(arrays, own if self._donate else (), shardings)
        )

    def _prepared_for(self, arguments: Tree) -> tuple[_Prepared, list[Any]]:
        """Python's numbers are traced, as under `jit`, unless the loss has needed their values."""
        form, arrays = _split(
            arguments, _is_traced_argument if self._traces_numbers else _is_array_argument
        )
        try:
            return self._prepared(form, arrays), arrays
        except (TypeError, IndexError):
            if len(_split(arguments, _is_array_argument)[1]) == len(arrays):
                raise
        form, arrays = _split(arguments, _is_array_argument)
        prepared = self._prepared(form, arrays)
        self._traces_numbers = False
        return prepared, arrays

    def _prepare(self, form: _Form, arrays: list[Any]) -> _Prepared:
        forms = []

        def flat(arrays: list[Any]) -> list[Any]:
            result = self._step(*form.filled(arrays))
            own, results = _split(result, lambda _, leaf: isinstance(leaf, jax.Array))
            forms.append(own)
            return results

        program, results = trace(flat, arrays, is_shallow=True)
        old = jax.tree.leaves(form.filled(program.inputs)[:_BATCH])
        new = jax.tree.leaves(forms[0].filled(results)[:_BATCH])
        kept_from = {
            b: program.positions[a] for a, b in zip(old, new, strict=True) if isinstance(a, Var)
        }
        return _Prepared(CallByCall(program, self._kinds), forms[0], kept_from)


def abstractly(function: Callable[..., Any], *arguments: Tree) -> Any:
    """What `function` returns while it is traced, for arguments that may be shapes."""
    form, arrays = _split(arguments, _is_array_argument)
    results = []
    jax.eval_shape(lambda arrays: results.append(function(*form.filled(arrays))), arrays)
    return results[0]


def is_under_a_transformation(arguments: Tree) -> bool:
    # Under `jit`, even a constant becomes a tracer in the first operation.
    return any(map(is_traced, jax.tree.leaves(arguments))) or is_traced(jax.lax.neg(0))


def _is_array_argument(path: Path, leaf: Any) -> bool:
    if isinstance(leaf, bool | int | float) and path[0].idx > _BATCH:
        return False
    return _is_traced_argument(path, leaf)


def _is_traced_argument(path: Path, leaf: Any) -> bool:
    if path[0].idx == _STATE:
        return is_array(leaf)
    return not (isinstance(leaf, bool) or micro_batches.is_setting(path, leaf))


def _split(tree: Tree, is_dynamic: Callable[[Path, Any], bool]) -> tuple[_Form, list[Any]]:
    leaves, treedef = jax.tree.flatten_with_path(tree)
    arrays, constants = [], {}
    for i, (path, leaf) in enumerate(leaves):
        if is_dynamic(path, leaf):
            arrays.append(leaf)
        else:
            constants[i] = leaf
    key = tuple((i, type(leaf), frozen_leaf(leaf)) for i, leaf in constants.items())
    return _Form(treedef, key, constants), arrays
