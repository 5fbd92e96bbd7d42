"""Real models on real batches, really run on an accelerator: `python -m benchmarks.device_batches`.

The weights are random, so it downloads nothing.
"""

import json
import statistics
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import clock, device, pages
from benchmarks.real_cases import CASES, CONTESTANTS

_MODULE = "benchmarks.device_batches"
_CASES = "Llama 3.2 3B, 2 x 4,096", "Llama 3.1 8B, 1 x 8,192"
_CALLS = 4


def _random_weights(shapes: Any) -> Any:
    """The same values in bfloat16 and in float32."""
    keys = iter(jax.random.split(jax.random.key(0), len(jax.tree.leaves(shapes))))

    def random(path: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
        values = ("norm" in path[-1].key) + 0.02 * jax.random.normal(next(keys), like.shape)
        return jax.lax.reduce_precision(values, 8, 7).astype(like.dtype)

    return jax.tree.map_with_path(random, shapes)


def _measure(case_name: str, step_name: str) -> dict[str, Any]:
    case, card = CASES[case_name], jax.devices()[0]
    step, shapes, tx = case.contestant(step_name, card.platform)
    step = jax.jit(step, donate_argnums=(0, 1)).lower(*shapes).compile()
    model = next((own for name, own in clock.CARDS.items() if name in card.device_kind), None)
    estimate = model and clock.seconds(step.as_text() or "", model).total()

    params = jax.jit(lambda: _random_weights(shapes[0]))()
    state = jax.jit(tx.init)(params)
    tokens = np.random.default_rng(0).integers(0, case.config.vocab_size, shapes[2].shape)
    rows, seconds, losses = jnp.asarray(tokens), [], []
    for _ in range(_CALLS):
        start = time.perf_counter()
        params, state, info = jax.block_until_ready(step(params, state, rows))
        seconds.append(time.perf_counter() - start)
        losses.append(float(info["loss"]))
    real = statistics.median(seconds[1:])
    return {"peak": device.peak(card), "step": real, "clock": estimate, "losses": losses}


def main() -> None:
    rows = []
    for case in _CASES:
        for step in CONTESTANTS:
            found = device.in_own_process(case, step, module=_MODULE)
            if failure := found.get("failure"):
                cells = [failure, "-", "-", "-"]
            else:
                losses = ", ".join(f"{loss:.2f}" for loss in found["losses"])
                estimate = f"{found['clock']:.2f}" if found["clock"] else "-"
                cells = [f"{found['peak'] / 1e9:.1f}", f"{found['step']:.2f}", estimate, losses]
            rows.append([case, step, *cells])
            print(rows[-1], file=sys.stderr, flush=True)
    header = (
        "Model, rows x tokens",
        "Step",
        "Real peak, GB",
        "A step, s",
        "By the clock",
        "The losses",
    )
    print(f"{pages.table(header, rows, 2)}\n\n{device.in_own_process('machine')['name']}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(_measure(*sys.argv[1:])))
    else:
        main()
