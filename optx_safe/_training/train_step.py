"""A whole training step for any loss, which updates each weight during the backward pass."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import optax

from optx_safe._base import hyperparams as hyper
from optx_safe._base.by_value import public_path
from optx_safe._base.trees import Tree
from optx_safe._inner.inner import Inner
from optx_safe._numerics.replicas import Replicas
from optx_safe._training import direct_call, micro_batches
from optx_safe._training.engine.plan import Plan
from optx_safe._training.traced_step import Settings, TracedStep

_WHO = "train_step"
_ABOVE_ZERO = hyper.Range("above 0", lambda x: x > 0)


class TrainStep:
    """What `train_step` and `layerwise_step` return."""

    def __init__(self, settings: Settings, donate: bool) -> None:
        who = self.__name__ = settings.inner.who
        micro_batches.check_arguments(
            who, settings.count, settings.weight, loss_fn=settings.loss_fn
        )
        if settings.max_norm is not None:
            hyper.check_number(who, "max_norm", settings.max_norm, _ABOVE_ZERO)
        hyper.check_flag(who, "donate", donate)
        self._settings = settings
        self._direct = direct_call.DirectCall(self._pure, donate)

    def __call__(
        self, params: Any, state: Any, batch: Any, *args: Any
    ) -> tuple[Any, Any, dict[str, Any]]:
        """Takes one step, and returns `(params, state, info)`."""
        arguments = params, state, batch, *args
        if direct_call.is_under_a_transformation(arguments):
            return self._pure(*arguments)
        return self._direct(*arguments)

    def plan(self, params: Any, state: Any, batch: Any, *args: Any) -> Plan:
        """How this call would be cut, and its expected peak. It takes shapes, and runs nothing.

        The result prints as a table, and shows as a picture in a notebook.
        """
        return direct_call.abstractly(
            lambda *arguments: TracedStep(self._settings, *arguments).plan(),
            params,
            state,
            batch,
            *args,
        )

    def _pure(self, *arguments: Tree) -> tuple[Tree, Tree, dict[str, Any]]:
        return TracedStep(self._settings, *arguments).run()


@public_path
def train_step(
    tx: optax.GradientTransformation,
    loss_fn: Callable[..., Any],
    *,
    count: int = 1,
    weight: Callable[[Any], jax.typing.ArrayLike] | None = None,
    max_norm: jax.typing.ArrayLike | None = None,
    has_aux: bool = False,
    axis_name: Hashable | None = None,
    donate: bool = False,
) -> TrainStep:
    """A training step that never holds the whole gradient, for any loss over any pytree.

    It cuts the loss into pieces, and steps each weight as soon as its gradient is known. The result
    is that of the ordinary step with the same `tx`, `count` and clipping.

    Call it as `step(params, state, batch, *args)`, where `state` is `tx.init(params)`. It returns
    `(params, state, info)`. `info` holds `"loss"`, `"norm"` (of the whole gradient, before
    clipping), `"skipped"` and, with `has_aux`, `"aux"`. Under your own `jit` it is a pure function.
    Called directly, it compiles each distinct piece once.
    `step.plan(params, state, batch, *args)` shows the pieces and the expected peak.

    Nothing that is not finite is ever written: the step ends there, and `info["skipped"]` is true.
    Weights that it has stepped by then stay so. With `max_norm`, it has seen every gradient first.

    Args:
        tx: An Optax transformation that works leaf by leaf. The gradients of a frozen group are not
            computed, and enter no norm.
        loss_fn: `loss_fn(params, micro_batch, *args)` returns the mean loss of its examples.
        count: The number of micro-batches, as for `microbatched_grad`.
        weight: The weight of a micro-batch, as for `microbatched_grad`.
        max_norm: Clips the global norm to this, exactly. That takes a second backward pass.
        has_aux: Whether `loss_fn` returns `(loss, aux)`. Each leaf of `aux` comes back with a
            leading axis of size `count`.
        axis_name: The mapped axis of data-parallel replicas, or a tuple of them. The loss and the
            gradients are averaged over the replicas, which clip and skip together.
        donate: Whether a direct call may use up `params` and `state`, which it must to save memory.
            Under your own `jit`, pass `donate_argnums=(0, 1)` to that instead.

    Raises:
        ValueError: From the step, if `tx` joins leaves or steps, as a global clip, a skip or a
            window does. Otherwise it refuses what `microbatched_grad` refuses.

    Examples:
        >>> tx, params = optax.sgd(0.25), [1.0, 1.0]
        >>> step = optx_safe.train_step(tx, lambda w, x: jnp.mean(w[1] * (w[0] * x)))
        >>> params, state, info = step(params, tx.init(params), jnp.array([1.0, 3.0]))
        >>> print(*params, info["loss"])
        0.5 0.5 2.0
    """
    replicas = None if axis_name is None else Replicas(_WHO, axis_name)
    return TrainStep(
        Settings(Inner(_WHO, tx), loss_fn, count, weight, max_norm, has_aux, replicas), donate
    )
