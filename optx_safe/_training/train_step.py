"""A whole training step for any loss, which updates each weight during the backward pass."""

from collections.abc import Callable, Hashable
from typing import Any, Literal

import jax
import optax

from optx_safe._base import hyperparams as hyper
from optx_safe._base.by_value import public_path
from optx_safe._base.trees import Tree
from optx_safe._inner.inner import Inner
from optx_safe._ir.fingerprint import Fingerprints
from optx_safe._numerics.replicas import Replicas
from optx_safe._training import direct_call, micro_batches
from optx_safe._training.attention import check_attention
from optx_safe._training.loss import Arguments
from optx_safe._training.plan import Plan
from optx_safe._training.shardings import Seen, check_in_shardings
from optx_safe._training.traced_step import Settings, TracedStep

_WHO = "train_step"
_ABOVE_ZERO = hyper.Range("above 0", lambda x: x > 0)


@public_path
class TrainStep:
    """What `train_step` and `layerwise_step` return."""

    def __init__(self, settings: Settings, donate: bool) -> None:
        who = self.__name__ = settings.inner.who
        micro_batches.check_arguments(
            who, settings.count, settings.weight, loss_fn=settings.loss_fn
        )
        if settings.max_norm is not None:
            hyper.check_number(who, "max_norm", settings.max_norm, _ABOVE_ZERO)
        if isinstance(settings.memory, str) and settings.memory != "least":
            raise ValueError(
                f'{who}: `memory` must be a number of bytes or "least", not {settings.memory!r}'
            )
        if not isinstance(settings.memory, str | None):
            hyper.check_number(who, "memory", settings.memory, _ABOVE_ZERO)
        hyper.check_flag(who, "donate", donate)
        hyper.check_flag(who, "skip_nonfinite", settings.skip_nonfinite)
        check_attention(who, settings.attention)
        check_in_shardings(who, settings.in_shardings)
        self._settings, self._donate = settings, donate
        self._direct = direct_call.DirectCall(who, self._apart, self._only_the_loss, donate)

    def __reduce__(self) -> tuple[Any, ...]:
        """What it has compiled is left behind."""
        return TrainStep, (self._settings, self._donate)

    def __call__(
        self, params: Any, state: Any, batch: Any, *args: Any, **kwargs: Any
    ) -> tuple[Any, Any, dict[str, Any]]:
        """Takes one step, and returns `(params, state, info)`."""
        arguments = params, state, batch, args, kwargs
        if direct_call.is_under_a_transformation(arguments):
            return self._traced({}, *arguments, is_direct=False).run(is_direct=False)
        return self._direct(*arguments)

    def plan(self, params: Any, state: Any, batch: Any, *args: Any, **kwargs: Any) -> Plan:
        """How this call would be run, its peak and its time. It takes shapes, and runs nothing."""
        return self._direct.abstractly(
            lambda *arguments: self._traced(*arguments, is_direct=True).plan(),
            (params, state, batch, args, kwargs),
        )

    def _listings(self, params: Tree, state: Tree, batch: Tree, *args: Any) -> tuple[str, str]:
        """The gradient and the schedule as text, for people who work on the engine."""
        return self._direct.abstractly(
            lambda *arguments: self._traced(*arguments, is_direct=True).listings(),
            (params, state, batch, args, {}),
        )

    def _only_the_loss(self, _: Seen, *arguments: Tree) -> None:
        params, _, batch, args, kwargs = arguments
        who, count = self.__name__, self._settings.count
        first = batch if count == 1 else micro_batches.split(who, batch, count)(0)
        self._settings.loss_fn(params, first, *args, **kwargs)

    def _apart(self, *arguments: Any) -> tuple[Tree, Tree, dict[str, Any]]:
        traced = self._traced(*arguments, is_direct=True, keeps_arguments=not self._donate)
        return traced.run(is_direct=True)

    def _traced(
        self,
        seen: Seen,
        params: Tree,
        state: Tree,
        batch: Tree,
        args: Tree,
        kwargs: Tree,
        is_direct: bool,
        keeps_arguments: bool = False,
    ) -> TracedStep:
        # Under `jit` each layer is compiled anyway, so it may as well keep its name in a profile.
        fingerprints = Fingerprints(tells_scopes_apart=not is_direct)
        arguments = Arguments(params, batch, args, kwargs)
        return TracedStep(self._settings, arguments, state, fingerprints, keeps_arguments, seen)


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
    memory: int | Literal["least"] | None = None,
    skip_nonfinite: bool = True,
    attention: Callable[..., jax.Array] | Literal[False] | None = None,
    in_shardings: Any = None,
) -> TrainStep:
    """The fastest training step within a budget of memory, for any loss over any pytree.

    The loss's attention goes into a fused kernel or blocks, and JAX differentiates the whole.
    The step runs that program piece by piece. It can compute large values in tiles and step each
    weight as soon as its gradient is known. The result is that of the ordinary step with the same
    `tx`, `count` and clipping.

    Call it as `step(params, state, batch, *args, **kwargs)`, where `state` is `tx.init(params)`.
    It returns `(params, state, info)`. `info` holds `"loss"`, `"norm"` (of the whole gradient,
    before clipping), `"skipped"` and, with `has_aux`, `"aux"`. Under your own `jit` it is a pure
    function. Called directly, it compiles each distinct piece once.
    `step.plan` takes the same arguments, and shows the pieces, the peak and the time.

    If `info["skipped"]` is true, no weight and no state has changed, but for the counts of a
    wrapper that skips.

    Args:
        tx: An Optax transformation whose leaves meet only through small values, as in a global clip
            or a skip. Its `update` gets the loss as `value=`. With `loss_scaling` in it, the loss
            is scaled for you. The gradients of a frozen group are not computed, and enter no norm.
        loss_fn: `loss_fn(params, micro_batch, *args, **kwargs)` returns its examples' mean loss.
        count: The number of micro-batches, as for `microbatched_grad`.
        weight: The weight of a micro-batch, as for `microbatched_grad`. A batch that weighs
            nothing is skipped.
        max_norm: Clips the global norm to this, exactly.
        has_aux: Whether `loss_fn` returns `(loss, aux)`. Each leaf of `aux` comes back with a
            leading axis of size `count`.
        axis_name: The mapped axis of data-parallel replicas, or a tuple of them. The loss and the
            gradients are averaged over the replicas, which clip and skip together.
        donate: Whether a direct call may use up `params` and `state`, which it must to save memory.
            Under your own `jit`, pass `donate_argnums=(0, 1)` to that instead.
        memory: The bytes that the step may use on each device, its arguments included. It takes
            the fastest plan that fits. `"least"` is the fewest that will do. The default adds half
            of what those leave free, if the device reports its size, as a CPU does not.
        skip_nonfinite: Whether a step that is not finite is skipped. To tell takes a backward pass
            before the first write, which is shared with clipping. Without it, a NaN does what it
            does in Optax.
        attention: How the attention that is found in the loss runs. By default that is in cuDNN on
            an NVIDIA GPU, and otherwise in blocks. `False` leaves it as it is written. A function
            with the signature of `jax.nn.dot_product_attention` gets all that it can express.
        in_shardings: Those of `(params, state, batch)` and of any further arguments, as for
            `jax.jit`. Only under your own `jit` on an automatic mesh does the step need them.

    Raises:
        ValueError: From the step, if `tx` has a window or joins whole leaves, or if no plan fits
            in `memory`. Otherwise it refuses what `microbatched_grad` refuses.
        DtypeError: From the step, for float16 weights without `loss_scaling`.

    Examples:
        >>> tx, params = optax.sgd(0.25), [1.0, 1.0]
        >>> step = optx_safe.train_step(tx, lambda w, x: jnp.mean(w[1] * (w[0] * x)))
        >>> params, state, info = step(params, tx.init(params), jnp.array([1.0, 3.0]))
        >>> print(*params, info["loss"])
        0.5 0.5 2.0
    """
    replicas = None if axis_name is None else Replicas(_WHO, axis_name)
    settings = Settings(
        Inner(_WHO, tx),
        loss_fn,
        count,
        weight,
        max_norm,
        has_aux,
        replicas,
        memory=memory,
        skip_nonfinite=skip_nonfinite,
        attention=attention,
        in_shardings=in_shardings,
    )
    return TrainStep(settings, donate)
