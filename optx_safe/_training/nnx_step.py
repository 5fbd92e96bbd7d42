"""`train_step` for an NNX model and its optimizer, which change in place."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, Literal

import jax
import optax

from optx_safe._base.by_value import public_path
from optx_safe._base.dtypes import is_concrete
from optx_safe._base.trees import Tree
from optx_safe._inner.inner import Inner
from optx_safe._numerics.replicas import Replicas
from optx_safe._training import direct_call, interrupts, shardings
from optx_safe._training.plan import Plan
from optx_safe._training.traced_step import Settings
from optx_safe._training.train_step import TrainStep
from optx_safe._transforms.optimizers.sgd import sgd

if TYPE_CHECKING:
    from optx_safe._training.nnx_model import SplitModel

_WHO = "nnx_step"


@public_path
class NnxStep:
    """What `nnx_step` returns."""

    def __init__(self, settings: Settings, donate: bool | None) -> None:
        self.__name__, self._settings, self._donate = _WHO, settings, donate
        self._step_of = functools.lru_cache(8)(self._new_step)
        TrainStep(settings, False if donate is None else donate)  # It checks them.

    def __reduce__(self) -> tuple[Any, ...]:
        return NnxStep, (self._settings, self._donate)

    def __call__(
        self, model: Any, optimizer: Any, batch: Any, *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        """Takes one step, and returns `info`."""
        split = _split(model, optimizer, args, kwargs)
        arguments = split.params, optimizer.opt_state, batch, *split.inputs
        if direct_call.is_under_a_transformation(arguments):
            given = *split.states, batch, *args
            told = split.annotations() | dict(
                shardings.said(_WHO, given, self._settings.in_shardings)
            )
            step = self._new_step(optimizer.tx, jax.tree.map(lambda x: told.get(id(x)), arguments))
            return self._written_back(split, *step(*arguments))

        spared = _held_elsewhere(arguments[:2]) if self._donate is None else ()
        old, direct = jax.tree.leaves(arguments[:2]), self._step_of(optimizer.tx)._direct
        with interrupts.held_back(
            while_=lambda: any(is_concrete(x) and x.is_deleted() for x in old)
        ):
            try:
                results = direct(*arguments[:3], arguments[3:], {}, spared=spared)
            except BaseException as error:
                if "params" in vars(error):  # Some of the old arrays are gone.
                    split.update(vars(error)["params"], vars(error)["state"])
                raise
            return self._written_back(split, *results)

    def plan(self, model: Any, optimizer: Any, batch: Any, *args: Any, **kwargs: Any) -> Plan:
        """As `TrainStep.plan`. It takes what `nnx.eval_shape` gives, and runs nothing."""
        split, step = _split(model, optimizer, args, kwargs), self._step_of(optimizer.tx)
        return step.plan(split.params, optimizer.opt_state, batch, *split.inputs)

    def _new_step(self, tx: optax.GradientTransformation, in_shardings: Any = None) -> TrainStep:
        from optx_safe._training.nnx_model import loss

        own = self._settings
        carrying = functools.partial(loss, _WHO, own.loss_fn, own.has_aux)
        changes = {"loss_fn": carrying, "has_aux": True, "in_shardings": in_shardings}
        settings = dataclasses.replace(own, inner=Inner(_WHO, tx), **changes)
        return TrainStep(settings, self._donate is not False)

    def _written_back(
        self, split: "SplitModel", params: Tree, state: Tree, info: dict[str, Any]
    ) -> dict[str, Any]:
        split.update(params, state)
        aux, _, changed = info.pop("aux")
        split.move_on(changed, info["skipped"])
        return info | {"aux": aux} if self._settings.has_aux else info


def _split(model: Any, optimizer: Any, args: Any, kwargs: Any) -> "SplitModel":
    from optx_safe._training.nnx_model import SplitModel  # Flax is optional.

    return SplitModel(_WHO, model, optimizer, args, kwargs)


def _held_elsewhere(variables: Tree) -> set[int]:
    """The `id` of each array to which anything but its own variable refers, as a clone does."""
    alone = [object()]
    leaves = [*alone, *jax.tree.leaves(variables)]
    usual, *counts = map(sys.getrefcount, leaves)
    return {id(leaf) for leaf, count in zip(leaves[1:], counts, strict=True) if count > usual}


@public_path
def nnx_step(
    loss_fn: Callable[..., Any],
    *,
    count: int = 1,
    weight: Callable[[Any], jax.typing.ArrayLike] | None = None,
    max_norm: jax.typing.ArrayLike | None = None,
    has_aux: bool = False,
    axis_name: Hashable | None = None,
    donate: bool | None = None,
    memory: int | Literal["least"] | None = None,
    skip_nonfinite: bool = True,
    attention: Callable[..., jax.Array] | Literal[False] | None = None,
    in_shardings: Any = None,
) -> NnxStep:
    """`train_step` for an NNX model and its `nnx.Optimizer`, which both change in place.

    Call it as `info = step(model, optimizer, batch, *args, **kwargs)`, directly or under `nnx.jit`.
    It trains what `optimizer.wrt` selects, and adds 1 to `optimizer.step`. Batch statistics and
    random streams go on from one micro-batch to the next, also in modules among the arguments.
    A skipped step is counted and uses up its random numbers, and changes nothing else.

    Args:
        loss_fn: `loss_fn(model, micro_batch, *args, **kwargs)` returns its examples' mean loss.
        count: As for `train_step`.
        weight: As for `train_step`.
        max_norm: As for `train_step`.
        has_aux: As for `train_step`.
        axis_name: As for `train_step`.
        donate: Whether a direct call may use up the old arrays. By default it uses up those to
            which nothing else refers. Under `nnx.jit`, pass `donate_argnums=(0, 1)` to that.
        memory: As for `train_step`.
        skip_nonfinite: As for `train_step`.
        attention: As for `train_step`.
        in_shardings: Those of `(nnx.state(model), nnx.state(optimizer), batch)`. Only under
            `nnx.jit` on an automatic mesh does it need them, and only where no variable says.

    Raises:
        ValueError: From the step, if the loss changes trained weights or adds variables. With
            several micro-batches, also if it reads state that it changes by the batch.
            Otherwise it refuses what `train_step` refuses.

    Examples:
        >>> from flax import nnx
        >>> model = nnx.Linear(1, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
        >>> optimizer = nnx.Optimizer(model, optax.sgd(0.25), wrt=nnx.Param)
        >>> step = optx_safe.nnx_step(lambda model, x: model(x).mean())
        >>> info = step(model, optimizer, jnp.array([[1.0], [3.0]]))
        >>> print(model.kernel[...], optimizer.step[...], info["loss"])
        [[0.5]] 1 2.0
    """
    replicas = None if axis_name is None else Replicas(_WHO, axis_name)
    settings = Settings(
        Inner(_WHO, sgd(0.0)),  # Each call brings its own.
        loss_fn,
        count,
        weight,
        max_norm,
        has_aux,
        replicas,
        memory,
        skip_nonfinite,
        attention,
        in_shardings,
    )
    return NnxStep(settings, donate)
