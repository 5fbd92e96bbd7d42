"""cuDNN's attention: what it takes, and whether it works on this machine."""

import concurrent.futures
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optx_safe._attention.refusal import RefusedError
from optx_safe._base.dtypes import FLOAT32, Dtype, is_half
from optx_safe._numerics import devices

SHORTEST = 64  # Tokens.
_WIDTH_STEP = 8
_LENGTH_STEP = 128  # With a mask or a bias it refuses odd lengths, and may give NaN at 64 or 192.
_LARGEST_MASK = 2**30  # Elements. Blocks and tiles hold no mask, so a step must not lose much here.
_TRIAL_LENGTH = 256
_TOLERANCE = 0.03  # Of each result's norm. Rounding to bfloat16 alone gives under 0.01.


class _Kind(NamedTuple):
    """Of a call, apart from its sizes."""

    dtype: Dtype
    width: int
    has_groups: bool
    is_causal: bool
    has_window: bool
    has_mask: bool
    has_bias: bool


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    scale: float,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    is_causal: bool = False,
    local_window_size: tuple[int, int] | None = None,
) -> jax.Array:
    """It pads what cuDNN would refuse, and raises `RefusedError` where that is no help."""
    _check_types(q, bias, mask)
    (queries, heads), keys, width = q.shape[1:3], k.shape[1], v.shape[3]
    window = local_window_size
    if window and not (is_causal and bias is None):
        ones = jnp.ones((1, 1, queries, keys), bool)
        mask, window = jnp.triu(jnp.tril(ones, window[1]), -window[0]), None

    step = 1 if bias is None and mask is None else _LENGTH_STEP
    more_queries, more_keys = -queries % step, -keys % step
    if more_keys and mask is None and not is_causal:
        mask = jnp.ones((1, 1, queries, keys), bool)
    if mask is not None:  # A new query gets every key, and a new key no old query.
        mask = _padded(_padded(mask, 3, more_keys), 2, more_queries, True)
    if bias is not None:
        bias = jnp.broadcast_to(bias, (1, heads, queries, keys))
        bias = _padded(_padded(bias, 3, more_keys), 2, more_queries)
    if max((x.size for x in (mask, bias) if x is not None), default=0) > _LARGEST_MASK:
        raise RefusedError("cuDNN would need its mask or its bias whole, in over 2 GB")
    widest = -(-max(q.shape[3], width) // _WIDTH_STEP) * _WIDTH_STEP
    q, k, v = (
        _padded(_padded(x, 3, widest - x.shape[3]), 1, more)
        for x, more in ((q, more_queries), (k, more_keys), (v, more_keys))
    )

    given = (one is not None for one in (window, mask, bias))
    if problem := _problem(_Kind(q.dtype, widest, heads > k.shape[2], is_causal, *given)):
        raise RefusedError(problem)
    settings = {"scale": scale, "is_causal": is_causal, "local_window_size": window}
    q, k, v = devices.varying_alike((q, k, v), (bias, mask))
    bias = bias if bias is None else devices.varying_alike([bias], q)[0]
    result = _kernel(q, k, v, bias, mask, **settings)
    if devices.varying_axes(result) != devices.varying_axes(q):
        raise RefusedError("this JAX cannot call cuDNN inside `shard_map`")
    return result[:, :queries, :, :width]


def _kernel(*arrays: Any, **settings: Any) -> jax.Array:
    return jax.nn.dot_product_attention(*arrays, **settings, implementation="cudnn")


def _check_types(q: jax.Array, bias: jax.Array | None, mask: jax.Array | None) -> None:
    if not is_half(q.dtype):
        raise RefusedError(f"cuDNN takes half precision, and this is in {q.dtype}")
    if bias is None:
        return
    if bias.dtype != q.dtype:
        raise RefusedError(f"cuDNN takes a bias in {q.dtype}, and this one is in {bias.dtype}")
    # Some releases of JAX would give it a gradient of zero.
    if bias.shape[0] > 1 or (mask is not None and mask.shape[0] > 1):
        raise RefusedError("cuDNN takes a bias only if that and the mask are the same for all rows")


def _padded(array: jax.Array, axis: int, more: int, value: Any = 0) -> jax.Array:
    amounts = [(0, more * (own == axis)) for own in range(array.ndim)]
    return jnp.pad(array, amounts, constant_values=value) if more else array


@functools.cache
def _problem(kind: _Kind) -> str | None:
    """A new thread is outside the caller's traces and meshes."""
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        trial = thread.submit(_error_in_a_trial, kind)
    if failure := trial.exception():
        return f"cuDNN cannot run it: {str(failure).strip().partition(chr(10))[0]}"
    is_right = trial.result() <= _TOLERANCE
    return None if is_right else f"in a trial, cuDNN was {trial.result():.0%} off XLA's result"


def _gpu() -> Any:
    """There is none if a program is only being compiled for one."""
    return jax.local_devices()[0] if jax.default_backend() == "gpu" else None


def _error_in_a_trial(kind: _Kind) -> float:
    """The largest, in the result and the gradients of a small call. With no GPU it only traces."""
    rng, length = np.random.default_rng(0), _TRIAL_LENGTH
    of_q, of_k = ((2, length, heads, kind.width) for heads in (4, 2 if kind.has_groups else 4))
    shapes = of_q, of_q, of_k, of_k, *[(1, 4, length, length)] * kind.has_bias
    arrays = [rng.standard_normal(shape).astype(kind.dtype) for shape in shapes]
    mask = rng.random((1 if kind.has_bias else 2, 1, length, length)) < 0.5
    mask |= np.eye(length, dtype=bool)
    window = (length // 3, 0) if kind.has_window else None

    def results(kernel: Any, cotangent: Any, *inputs: Any) -> list[jax.Array]:
        def call(q: Any, k: Any, v: Any, bias: Any = None) -> jax.Array:
            own = mask if kind.has_mask else None
            return kernel(q, k, v, bias, own, is_causal=kind.is_causal, local_window_size=window)

        result, pull = jax.vjp(call, *inputs)
        return [result, *pull(cotangent)]

    fused = jax.jit(functools.partial(results, _kernel))
    if _gpu() is None:
        fused.eval_shape(*arrays)
        return 0.0
    plain = jax.jit(functools.partial(results, jax.nn.dot_product_attention))
    with jax.default_device(_gpu()), jax.transfer_guard("allow"):
        found, expected = jax.device_get(
            (fused(*arrays), plain(*(x.astype(FLOAT32) for x in arrays)))
        )
    errors = [
        np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(found, expected, strict=True)
    ]
    return float(np.max(errors))
