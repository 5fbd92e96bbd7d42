"""Running the turns of a loop."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx_safe._base.dtypes import Dtype
from optx_safe._ir import contexts, fences
from optx_safe._ir.program import Op, Reduction, Rows, Var, takes_part
from optx_safe._ir.targets import widens_to_slice
from optx_safe._ir.zeros import zeros_of

Arrays = Sequence[Any]
_JOIN = {
    "sum": jnp.add,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
}


class PendingRows(NamedTuple):
    """A turn's rows of an array, which its body takes when it first needs them."""

    array: Any
    number: Any
    rows: Rows
    like: Var

    def taken(self, token: jax.Array | None = None) -> jax.Array:
        """After the task that gave `token`. Otherwise a GPU takes all rows in one early kernel."""
        number = self.number if token is None else lax.optimization_barrier((token, self.number))[1]
        with contexts.entered(None, [self.like]):
            number = contexts.on_this_mesh(number)
            return _restored(rows_of(self.array, number, self.rows, self.like), self.like)


def run_loop(
    op: Op, bodies: Sequence[Callable[..., Arrays]], inputs: Arrays, is_unrolled: bool = False
) -> Arrays:
    loop = op.loop
    assert loop is not None
    scanned_refs = [i for i, rows in enumerate(loop.reads) if rows and op.inputs[i].is_ref]
    inputs = list(inputs)
    for i, rows in enumerate(loop.reads):
        if rows and i not in scanned_refs:
            inputs[i] = _sliceable(inputs[i], op.inputs[i])
    carried = {position: output for output, position in op.overwrites.items()}

    def turn(part: int, state: Arrays, inputs: Arrays, number: Any) -> Arrays:
        def row(how: Rows | Reduction | None) -> Any:
            is_own = isinstance(how, Rows) and how.only_in
            return number - loop.parts[part].start if is_own else number

        arguments = []
        for i, (var, rows) in enumerate(zip(op.bodies[part].inputs, loop.reads, strict=True)):
            array = state[carried[i]] if i in carried else inputs[i]
            if rows is not None and var.is_ref:
                array = jax.new_ref(array[number])
            elif rows is not None and takes_part(rows, part):
                array = PendingRows(array, row(rows), rows, var)
                array = array.taken() if is_unrolled else array
            arguments.append(array)
        new, results = list(state), bodies[part](*arguments)
        for i, (var, how) in enumerate(zip(op.outputs, loop.writes, strict=True)):
            if takes_part(how, part):
                new[i] = _after_a_turn(var, how, state[i], results[i], row(how))
        for i in scanned_refs:
            inputs[i][number] = arguments[i][...]
        return new

    state = []
    for i, (var, how) in enumerate(zip(op.outputs, loop.writes, strict=True)):
        if i in op.overwrites:
            state.append(inputs[op.overwrites[i]])
        elif isinstance(how, Rows):
            state.append(_sliceable(zeros_of(var.aval), var))
        else:
            state.append(_neutral(var, how))

    inputs = [None if i in carried else array for i, array in enumerate(inputs)]
    direction = -1 if loop.reverse else 1
    for part, numbers in [*enumerate(loop.parts)][::direction]:
        own = functools.partial(turn, part)
        if is_unrolled:
            for number in numbers[::direction]:
                state = own(state, inputs, np.int32(number))
        elif len(numbers) == 1 and loop.split is not None:
            state = _in_a_fence(functools.partial(own, number=np.int32(numbers[0])), state, inputs)
        elif numbers:
            state, _ = lax.scan(
                lambda state, number, own=own: (own(state, inputs, number), None),
                state,
                jnp.arange(numbers.start, numbers.stop, dtype=jnp.int32),
                reverse=loop.reverse,
                unroll=loop.unroll,
            )
    return [*map(_restored, state, op.outputs)]


def _after_a_turn(
    var: Var, how: Rows | Reduction | None, old: Any, result: Any, number: Any
) -> Any:
    """The loop's output `var` so far."""
    if how is None:
        return result
    with contexts.entered(None, [var]):
        if isinstance(how, Rows):
            return with_rows(old, _sliceable(result, var), contexts.on_this_mesh(number), how)
        return _JOIN[how](old, jnp.asarray(result, old.dtype))


def _in_a_fence(turn: Callable[..., Arrays], state: Arrays, inputs: Arrays) -> Arrays:
    """Left alone, XLA would start the last turns of several loops at once, and hold all tiles."""
    arrays, tree = jax.tree.flatten((state, inputs))
    task = jax.jit(lambda *arrays: turn(*tree.unflatten(arrays)))
    fence = fences.fenced(task, {i: i for i in range(len(state))}, starts_buffers=False)
    return fence(fences.first_token(), *arrays)[1]


def rows_of(array: Any, number: Any, rows: Rows, like: Var) -> jax.Array:
    """Those of turn `number`."""
    if rows.drops_axis:
        return lax.dynamic_index_in_dim(array, number, rows.axis, keepdims=False)
    array, axis = _unflattened(array, rows)
    size = like.shape[rows.axis] // rows.outer
    found = lax.dynamic_slice_in_dim(array, number * rows.step, size, axis)
    return found.reshape(like.shape)


def with_rows(array: jax.Array, new: Any, number: Any, rows: Rows) -> jax.Array:
    if rows.drops_axis:
        return lax.dynamic_update_index_in_dim(array, new, number, rows.axis)
    (runs, axis), (new, _) = _unflattened(array, rows), _unflattened(new, rows)
    return lax.dynamic_update_slice_in_dim(runs, new, number * rows.step, axis).reshape(array.shape)


def _unflattened(array: Any, rows: Rows) -> tuple[jax.Array, int]:
    if rows.outer == 1:
        return array, rows.axis
    shape = *array.shape[: rows.axis], rows.outer, -1, *array.shape[rows.axis + 1 :]
    return array.reshape(shape), rows.axis + 1


def _neutral(var: Var, reduction: Reduction | None) -> jax.Array:
    zeros = zeros_of(var.aval)
    if reduction in ("sum", "or"):
        return zeros
    # A reduction over nothing gives the value that changes nothing.
    reduce = {"max": lax.reduce_max, "min": lax.reduce_min, "and": lax.reduce_and}[str(reduction)]
    with contexts.entered(None, [var]):
        return jnp.full_like(zeros, reduce(jnp.zeros(0, var.dtype), [0]))


def _sliceable(array: Any, var: Var) -> jax.Array:
    """A copy as integers is smaller than one in float32."""
    array = jnp.asarray(array) if not hasattr(array, "dtype") else array
    return _viewed(array, var, jnp.dtype("uint16")) if widens_to_slice(var) else array


def _restored(array: Any, var: Var) -> jax.Array:
    return array if array.dtype == var.dtype else _viewed(array, var, var.dtype)


def _viewed(array: Any, var: Var, dtype: Dtype) -> jax.Array:
    with contexts.entered(None, [var]):
        return lax.bitcast_convert_type(array, dtype)
