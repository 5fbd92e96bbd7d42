"""Makes what a factory returns compare, hash, print and pickle by the factory's arguments."""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optx_safe._base.dtypes import dtype_of, is_key, is_traced

P = ParamSpec("P")
Exported = TypeVar("Exported")
T = TypeVar("T", bound=tuple[Any, ...])


class Recipe:
    """One call of a factory."""

    def __init__(self, factory: Callable[..., Any], arguments: dict[str, Any]) -> None:
        self.factory = factory
        self.arguments = arguments
        self.key = (factory, *(_frozen(name, value) for name, value in arguments.items()))

    def __repr__(self) -> str:
        parameters = inspect.signature(self.factory).parameters
        shown = []
        for name, value in self.arguments.items():
            default = parameters[name].default
            if name == "inner":
                shown.append(describe(value))
            elif _frozen(name, value) != _frozen(name, default):
                shown.append(f"{name}={_show(value)}")
        return f"{self.factory.__name__}({', '.join(shown)})"


class _Method:
    """An `init` or `update` that is equal to its twin from an equal recipe.

    Equality lives here and not on the tuple, because Equinox and others take the tuple apart.
    """

    def __init__(self, function: Callable[..., Any], recipe: Recipe, field: str) -> None:
        functools.update_wrapper(self, function)
        self._function, self.recipe, self._field = function, recipe, field
        self._key = (field, recipe.key)
        self._hash = hash(self._key)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Method) and self._key == other._key

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"{self.recipe!r}.{self._field}"

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self.recipe.factory, self.recipe.arguments, self._field)


def _rebuild(factory: Callable[..., Any], arguments: dict[str, Any], field: str) -> _Method:
    return getattr(factory(**arguments), field)


def public_path(exported: Exported) -> Exported:
    """Makes pickles name the package, and not a private module that may move."""
    exported.__module__ = "optx_safe"
    return exported


@public_path
class Transformation(optax.GradientTransformationExtraArgs):
    """What each optimizer and wrapper here is: an `optax.GradientTransformationExtraArgs`.

    It prints as the call that built it. To a type checker its trees may be of any class, where
    Optax's annotations refuse a module, a `None` gradient and a state's fields.
    """

    if TYPE_CHECKING:

        def init(self, params: Any) -> Any: ...  # pyright: ignore[reportIncompatibleVariableOverride]

        def update(  # pyright: ignore[reportIncompatibleVariableOverride]
            self, updates: Any, state: Any, params: Any = None, **extra_args: Any
        ) -> tuple[Any, Any]: ...

    def __repr__(self) -> str:
        return describe(self)


def by_value(factory: Callable[P, T]) -> Callable[P, T]:
    """Decorates a factory that returns a named tuple of functions."""
    signature = inspect.signature(factory)

    @functools.wraps(factory)
    def build(*args: P.args, **kwargs: P.kwargs) -> T:
        args, kwargs = jax.tree.map(_snapshot, (args, kwargs))
        functions: Any = factory(*args, **kwargs)
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        recipe = Recipe(build, call.arguments)
        methods = (_Method(f, recipe, field) for field, f in functions._asdict().items())
        return type(functions)(*methods)

    return public_path(build)


def _snapshot(leaf: Any) -> Any:
    """Mapping copies the containers too, so a later edit to an argument changes nothing."""
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def recipe_of(tx: Any) -> Recipe | None:
    """The call that built `tx`, unless someone has since replaced one of its functions."""
    functions = tx if isinstance(tx, tuple) else (tx.init, tx.update)
    first, *others = (getattr(function, "recipe", None) for function in functions)
    return first if first and all(other and other.key == first.key for other in others) else None


def describe(tx: Any) -> str:
    """Our own call, or the name of the function that built anyone else's transformation."""
    if recipe := recipe_of(tx):
        return repr(recipe)
    name = getattr(tx.update, "__qualname__", type(tx).__name__)
    return f"{name.partition('.')[0]}(...)"


def _show(value: Any) -> str:
    if isinstance(value, type | np.dtype):
        return jnp.dtype(value).name
    if inspect.isfunction(value):
        return f"<{value.__qualname__.partition('.<locals>')[0].strip('<>')}>"
    text = " ".join(repr(value).split())
    return text if len(text) <= 60 else text[:57] + "..."


class _Same:
    """Compares by identity, and keeps the object alive so that its identity is not reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


def _frozen(name: str, value: Any) -> Hashable:
    if name.endswith("dtype"):
        value = jax.tree.map(lambda dtype: jnp.dtype(dtype).name, value)
    leaves, treedef = jax.tree.flatten(value)
    return treedef, tuple(map(frozen_leaf, leaves))


def frozen_leaf(leaf: Any) -> Hashable:
    if is_traced(leaf):
        return _Same(leaf)
    if isinstance(leaf, jax.Array | np.ndarray | np.generic):
        if not getattr(leaf, "is_fully_addressable", True):
            return _Same(leaf)
        data = jax.random.key_data(jnp.asarray(leaf)) if is_key(dtype_of(leaf)) else leaf
        return str(leaf.dtype), leaf.shape, np.asarray(data).tobytes()
    try:
        hash(leaf)
    except TypeError:
        return _Same(leaf)
    return leaf
