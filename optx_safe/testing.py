"""A one-line test for any Optax transformation. `import optx_safe` does not load it."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optx_safe._base.boxes import unboxed
from optx_safe._base.coded import is_codes
from optx_safe._base.differences import Row, tree_rows
from optx_safe._base.dtypes import dtype_of, is_half, is_key, is_trainable, widened
from optx_safe._base.errors import message
from optx_safe._base.trees import Tree, flatten, path_name, path_names, trainable
from optx_safe._inner.inner import Inner
from optx_safe._inspection.expected_grads import abstract_grads
from optx_safe._numerics import codes
from optx_safe._stages import walk

__all__ = ["check_transformation"]

# Fusion reorders and skips roundings, so runs agree only to some units in the last place. Float64
# gets float32's tolerance, in which Optax computes schedules.
_WIDE_TOLERANCE = 256 * 2.0**-23
_HALF_UNITS = 8
# In a large leaf, a last-place difference flips the odd sign or rounding decision.
_OUTLIER_SHARE = 1e-3


class _PropertyError(AssertionError):
    pass


class _Value(NamedTuple):
    path: str
    dtype: Any
    data: np.ndarray[Any, Any]
    code_step: float  # How far one code may be from the next, as a share. 0 if it was not coded.


def check_transformation(
    tx: optax.GradientTransformation, params: Tree, *, steps: int = 4, **extra_args: Any
) -> None:
    """Runs `tx` on seeded gradients, and fails with the name of the property and the leaf.

    | Property | What must hold |
    |---|---|
    | `stable state` | The state keeps its structure, dtypes and shapes |
    | `matching updates` | Updates have their parameters' structure, dtypes and shapes |
    | `one trace` | `jit` traces the step once |
    | `eager equals jit` | Both give the same updates and state, up to rounding |
    | `scan` | The state fits a carry, with the same results |
    | `vmap` | A batch of runs equals the runs one by one |
    | `donation` | Parameters and state can be donated, with the same results |
    | `zero gradients` | They leave no NaN in the updates or the state |

    With `quantize_state`, two runs are compared up to the first step in which a code differs.

    Args:
        tx: Any Optax transformation.
        params: Parameters to test with. They are not changed or donated.
        steps: The number of steps, at least 2. Make it cover a whole window of accumulation.
        **extra_args: Passed on to `tx.update`.

    Raises:
        AssertionError: If a property does not hold.

    Examples:
        >>> from optx_safe.testing import check_transformation
        >>> check_transformation(optax.adam(1e-3), {"w": jnp.ones(3)})
        >>> check_transformation(optax.scale_by_rms(eps=0.0), {"w": jnp.ones(3)})
        Traceback (most recent call last):
        AssertionError: check_transformation: 'zero gradients' fails
          updates/w   NaN in step 1
    """
    __tracebackhide__ = True
    if steps < 2:
        raise ValueError(f"check_transformation: `steps` must be at least 2, got {steps}.")
    # A surrounding `chex.fake_jit` or `jax.disable_jit` would turn every call into a trace.
    with jax.disable_jit(False):
        try:
            _Run(Inner("check_transformation", tx).tx, trainable(params), steps, extra_args).check()
        except _PropertyError as error:
            raise AssertionError(str(error)) from error.__cause__


class _Run:
    """Each result is a list with one `{"updates": ..., "state": ...}` for each step."""

    def __init__(self, tx: Any, params: Tree, steps: int, extra_args: dict[str, Any]) -> None:
        self.tx, self.params, self.extra_args = tx, params, extra_args
        self.like = abstract_grads(jax.eval_shape(tx.init, params), params)
        self.steps = steps
        self.grads = self.random_grads(seed=0)
        self.traces = 0
        self.jitted = jax.jit(self.counted_step)

    def check(self) -> None:
        eager = self.check_eager()
        with _property("eager equals jit"):
            jitted = self.run(self.jitted, self.grads)
        self.check_one_trace(jitted)
        _require("eager equals jit", _unequal(jitted, eager))
        with _property("scan"):
            _require("scan", _unequal(self.scanned(), jitted))
        with _property("vmap"):
            other = self.random_grads(seed=1)
            first, second = self.batched(self.grads, other)
            alone = self.run(self.jitted, other)
            _require("vmap", _unequal(first, jitted) or _unequal(second, alone))
        with _property("donation"):
            _require("donation", _unequal(self.donated(), jitted))
        with _property("zero gradients"):
            zeros = jax.tree.map(jnp.zeros_like, self.grads)
            _require("zero gradients", _nans(self.run(self.jitted, zeros), self.fresh_result()))

    def random_grads(self, seed: int) -> list[Tree]:
        rng = np.random.default_rng(seed)

        def draw(like: jax.ShapeDtypeStruct) -> jax.Array:
            real, imaginary = rng.normal(scale=0.25, size=(2, *like.shape))
            values = real + 1j * imaginary if like.dtype.kind == "c" else real
            return jnp.asarray(np.asarray(values).astype(like.dtype))

        return [jax.tree.map(draw, self.like) for _ in range(self.steps)]

    def step(self, state: Tree, grads: Tree, params: Tree) -> dict[str, Tree]:
        updates, state = self.tx.update(grads, state, params, **self.extra_args)
        return {"updates": updates, "state": state}

    def counted_step(self, state: Tree, grads: Tree, params: Tree) -> dict[str, Tree]:
        self.traces += 1
        return self.step(state, grads, params)

    def fresh_result(self) -> dict[str, Tree]:
        return {"updates": self.params, "state": self.tx.init(self.params)}

    def run(self, step: Any, grads: Sequence[Tree]) -> list[Tree]:
        # The parameters stay put, so that a rounding difference cannot grow from step to step.
        results = [self.fresh_result()]
        for one in grads:
            results.append(step(results[-1]["state"], one, self.params))
        return results[1:]

    def check_eager(self) -> list[Tree]:
        results = [self.fresh_result()]
        for grads in self.grads:
            state = results[-1]["state"]
            result = self.step(state, grads, self.params)
            _require("stable state", tree_rows({"state": result["state"]}, {"state": state}, "was"))
            _require("matching updates", tree_rows(result["updates"], self.params, "parameter is"))
            results.append(result)
        return results[1:]

    def check_one_trace(self, results: Sequence[Tree]) -> None:
        if self.traces == 1:
            return
        old, new = {"state": self.tx.init(self.params)}, {"state": results[0]["state"]}
        rows = [
            (path, f"{after}, was {before}")
            for path, before, after in zip(path_names(old), _types(old), _types(new), strict=False)
            if before != after
        ]
        _require("one trace", rows or [("state", f"traced {self.traces} times")])

    def scanned(self) -> list[Tree]:
        def body(state: Tree, grads: Tree) -> tuple[Tree, Tree]:
            result = self.step(state, grads, self.params)
            return result["state"], result

        state = self.tx.init(self.params)
        results = jax.lax.scan(body, state, _stack(self.grads), length=self.steps)[1]
        return [_pick(results, i) for i in range(self.steps)]

    def batched(self, *runs: Sequence[Tree]) -> list[list[Tree]]:
        params = _stack([self.params] * len(runs))
        state = jax.vmap(self.tx.init, axis_size=len(runs))(params)
        step = jax.jit(jax.vmap(self.step, axis_size=len(runs)))
        results = []
        for grads in zip(*runs, strict=True):
            results.append(step(state, _stack(grads), params))
            state = results[-1]["state"]
        return [[_pick(result, i) for result in results] for i in range(len(runs))]

    def donated(self) -> list[Tree]:
        """The updates take the place of the donated parameters."""
        step = jax.jit(self.step, donate_argnums=(0, 2), keep_unused=True)
        params = jax.tree.map(jnp.copy, self.params)
        result = {"state": self.tx.init(params)}
        _require("donation", _shared_buffers({"params": params, **result}))
        results = []
        for grads in self.grads:
            result = step(result["state"], grads, params)
            results.append(jax.tree.map(jnp.copy, result))
            params = jax.tree.map(jnp.copy, self.params)
        again = {"state": self.tx.init(self.params)}
        pairs = zip(path_names(again), flatten(again)[0], strict=True)
        gone = [path for path, leaf in pairs if isinstance(leaf, jax.Array) and leaf.is_deleted()]
        _require("donation", [(path, "`init` returns a donated array again") for path in gone])
        return results


def _require(name: str, rows: Sequence[Row]) -> None:
    if rows:
        raise _PropertyError(message(f"check_transformation: {name!r} fails", rows))


@contextlib.contextmanager
def _property(name: str) -> Iterator[None]:
    try:
        yield
    except _PropertyError:
        raise
    except Exception as error:
        detail = f"{type(error).__name__}: {error}"
        raise _PropertyError(f"check_transformation: {name!r} fails with {detail}") from error


def _stack(trees: Sequence[Tree]) -> Tree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def _pick(tree: Tree, index: int) -> Tree:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def _types(tree: Tree) -> list[str]:
    types = (None if leaf is None else jax.typeof(leaf) for leaf in flatten(tree)[0])
    return [f"{'weak ' * kind.weak_type}{kind.dtype}" if kind else "None" for kind in types]


def _with_float_residuals(node: walk.Node) -> Any:
    """An integer residual is a rounded value, where other integers are exact."""
    if not node.stage.rounding:
        return node.state
    floats = jax.tree.map(lambda x: x if is_trainable(x.dtype) else x.astype(float), node.residuals)
    return node.state._replace(**{node.stage.rounding.residuals: floats})


def _values(result: Tree) -> Iterator[_Value]:
    result = unboxed(walk.map_nodes(_with_float_residuals, result))
    for path, leaf in jax.tree.leaves_with_path(result, is_leaf=is_codes):
        step = 0.0
        if is_codes(leaf):
            leaf, step = codes.decode(leaf), codes.widest_step(leaf)
        data = jax.random.key_data(leaf) if is_key(dtype_of(leaf)) else leaf
        dtype = dtype_of(data)
        yield _Value(path_name(path), dtype, np.asarray(data).astype(widened(dtype)), step)


def _unequal(found: Sequence[Tree], expected: Sequence[Tree]) -> list[Row]:
    """The leaves that differ, in the first step in which any does."""
    for step, (one, other) in enumerate(zip(found, expected, strict=True), 1):
        if rows := tree_rows(one, other, "expected"):
            return rows
        pairs, parted = list(zip(_values(one), _values(other), strict=True)), False
        coarsest = max((_tolerance(value.dtype) for _, value in pairs), default=0.0)
        for (path, dtype, a, code_step), (_, _, b, _) in pairs:
            tolerance = coarsest + code_step if is_trainable(dtype) else 0.0
            scale = np.abs(b[np.isfinite(b)]).max(initial=0) if tolerance else 0
            wrong = ~np.isclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=True)
            if wrong.sum() > _OUTLIER_SHARE * wrong.size:
                rows.append((path, f"{a[wrong][0]!s}, expected {b[wrong][0]!s}, in step {step}"))
            # A last-place difference can flip a code, and the next steps then start far apart.
            parted |= code_step > 0 and not np.array_equal(a, b, equal_nan=True)
        if rows or parted:
            return rows
    return []


def _tolerance(dtype: Any) -> float:
    return _HALF_UNITS * float(jnp.finfo(dtype).eps) if is_half(dtype) else _WIDE_TOLERANCE


def _nans(results: Sequence[Tree], fresh: Tree) -> list[Row]:
    """A leaf that `init` fills with NaN uses it as a marker, and does not count."""
    marked = {value.path for value in _values(fresh) if np.isnan(value.data).any()}
    for step, result in enumerate(results, 1):
        paths = [value.path for value in _values(result) if np.isnan(value.data).any()]
        if rows := [(path, f"NaN in step {step}") for path in paths if path not in marked]:
            return rows
    return []


def _shared_buffers(tree: Tree) -> list[Row]:
    first_seen: dict[int, str] = {}
    rows = []
    for path, leaf in zip(path_names(tree), flatten(tree)[0], strict=True):
        if isinstance(leaf, jax.Array) and first_seen.setdefault(id(leaf), path) != path:
            rows.append((path, f"is the same array as {first_seen[id(leaf)]}"))
    return rows
