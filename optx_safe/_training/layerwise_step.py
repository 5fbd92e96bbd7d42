"""`train_step` for a model that is given as one stack of layers, and what comes around it."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import optax

from optx_safe._base.by_value import public_path
from optx_safe._base.dtypes import strong
from optx_safe._base.trees import Tree
from optx_safe._contract import checks
from optx_safe._contract.checks import ErrorWording
from optx_safe._inner.inner import Inner
from optx_safe._numerics import devices
from optx_safe._training import micro_batches, nnx_state
from optx_safe._training.stacked_params import Arrays, StackedParams
from optx_safe._training.traced_step import Settings
from optx_safe._training.train_step import TrainStep

_WHO = "layerwise_step"
_CARRY = ErrorWording(
    "the carry that `layer` returns",
    "leaves of the carry that `layer` returns",
    "the carry that it was given",
    "was",
    "Every layer must hand on what it got. Cast its result, or what `before` returns.",
    always=True,
)


def _under_layers(params: Any) -> Any:
    return params["layers"]


@public_path
def layerwise_step(
    tx: optax.GradientTransformation,
    before: Callable[..., Any],
    layer: Callable[..., Any],
    after: Callable[..., Any],
    *,
    layers: Callable[[Any], Any] = _under_layers,
    count: int = 1,
    weight: Callable[[Any], jax.typing.ArrayLike] | None = None,
    max_norm: jax.typing.ArrayLike | None = None,
    has_aux: bool = False,
    memory: int | Literal["least"] | None = None,
    skip_nonfinite: bool = True,
    attention: Callable[..., jax.Array] | Literal[False] | None = None,
    in_shardings: Any = None,
) -> TrainStep:
    """`train_step` for the loss that runs `before`, then `layer` over a stack, and then `after`.

    Jit the result, and donate its first two arguments.

    Args:
        tx: As for `train_step`.
        before: `before(params, batch, *args)` returns the first carry, any pytree of arrays. It
            sees `None` in the place of the stack.
        layer: `layer(one_layer, carry, batch, *args)` returns the next carry, of the same type.
        after: `after(params, carry, batch, *args)` returns the mean loss. It sees what `before`
            sees, so the two may share weights.
        layers: `layers(params)` is the subtree whose arrays have a leading axis of layers. By
            default it is `params["layers"]`.
        count: As for `train_step`.
        weight: As for `train_step`.
        max_norm: As for `train_step`.
        has_aux: Whether `after` returns `(loss, aux)`.
        memory: As for `train_step`.
        skip_nonfinite: As for `train_step`.
        attention: As for `train_step`.
        in_shardings: As for `train_step`.

    Raises:
        MismatchError: From the step, if the stack's arrays differ in length, or the carry changes
            type. Otherwise it refuses what `train_step` refuses.

    Examples:
        >>> params = {"layers": jnp.ones(2), "head": jnp.ones(())}
        >>> tx = optax.sgd(0.25)
        >>> step = optx_safe.layerwise_step(
        ...     tx,
        ...     before=lambda params, x: x,
        ...     layer=lambda w, h, x: w * h,
        ...     after=lambda params, h, x: jnp.mean(params["head"] * h),
        ... )
        >>> params, state, info = step(params, tx.init(params), jnp.array([1.0, 3.0]))
        >>> print(params["layers"], params["head"], info["loss"])
        [0.5 0.5] 0.5 2.0
    """
    micro_batches.check_arguments(
        _WHO, count, weight, before=before, layer=layer, after=after, layers=layers
    )

    def loss_fn(params: Tree, batch: Tree, *args: Any) -> Any:
        split = StackedParams(_WHO, params, layers)
        rest = split.rest()

        def one_layer(carry: Tree, rows: Arrays) -> tuple[Tree, None]:
            own = split.layer(rows)
            watch = nnx_state.Watch(own)
            new = layer(own, carry, batch, *args)
            nnx_state.refuse_lost_changes(_WHO, (path for path, _ in watch.changes()))
            checks.require_alike(_WHO, _CARRY, new, carry)
            return jax.tree.map(devices.resharded_like, jax.tree.map(strong, new), carry), None

        watch = nnx_state.Watch(rest)
        first = jax.tree.map(strong, before(rest, batch, *args))
        carry, _ = jax.lax.scan(one_layer, first, split.stack)
        result = after(rest, carry, batch, *args)
        if not has_aux:
            nnx_state.refuse_lost_changes(_WHO, (path for path, _ in watch.changes()))
        return result

    settings = Settings(
        Inner(_WHO, tx),
        loss_fn,
        count,
        weight,
        max_norm,
        has_aux,
        replicas=None,
        memory=memory,
        skip_nonfinite=skip_nonfinite,
        attention=attention,
        in_shardings=in_shardings,
    )
    return TrainStep(settings, donate=False)
