"""Runs the one use that is named on the command line, with nothing imported that a user would not.

With no name it runs each in a process of its own. `make test-wheel` does that on a built wheel.
"""

import subprocess
import sys

import optx_safe as ox


def moved(tx, grad=lambda w: w, dtype="float32"):
    import jax
    import jax.numpy as jnp

    def step(w, state):
        updates, state = tx.update(grad(jnp.ones_like(w)), state, w)
        return ox.apply_updates(w, updates), state

    w = jnp.zeros((64, 64), dtype)
    w, state = jax.jit(step)(*step(w, tx.init(w)))
    return ox.full_precision(w, state)[0, 0]


def accumulated():
    gradients = ox.accumulator()
    return gradients.take(gradients.add(gradients.init(0.0), -2.0))[0]


def in_parts():
    import jax.numpy as jnp

    return ox.microbatched_grad(lambda w, x: -w * x.sum(), 2)(0.0, jnp.ones(4))[1]


def whole_step(build, params):
    import jax.numpy as jnp

    step, params = build(ox.sgd(2.0)), {"layers": jnp.zeros(params)}
    return step(params, ox.sgd(2.0).init(params), jnp.ones(2))[0]["layers"][0]


def by_layer(tx):
    return ox.layerwise_step(tx, lambda p, x: x, lambda w, h, x: w + h, lambda p, h, x: h.mean())


SGD = ox.sgd(1.0)
# Each gives -2.
USES = {
    "adadelta": lambda: moved(ox.adadelta(1.0, rho=1.0)),
    "scale_by_adadelta": lambda: -moved(ox.scale_by_adadelta(rho=1.0)),
    "sgd": lambda: moved(SGD),
    "accumulate": lambda: moved(ox.accumulate(SGD, 2, reduction="sum")),
    "accumulator": accumulated,
    "guard": lambda: moved(ox.guard(SGD)),
    "mixed_precision": lambda: moved(ox.mixed_precision(SGD), dtype="bfloat16"),
    "quantize_state": lambda: moved(ox.quantize_state(ox.sgd(0.8, 0.5))),
    "loss_scaling": lambda: moved(ox.loss_scaling(SGD, init_scale=4.0), lambda g: 4 * g),
    "skip_nonfinite": lambda: moved(ox.skip_nonfinite(SGD)),
    "skip_spikes": lambda: moved(ox.skip_spikes(SGD)),
    "row_sparse": lambda: moved(
        ox.row_sparse(SGD), lambda g: ox.Rows(g[:1, 0].astype(int) - 1, g[:1])
    ),
    "microbatched_grad": in_parts,
    "train_step": lambda: whole_step(
        lambda tx: ox.train_step(tx, lambda p, x: p["layers"].sum()), 2
    ),
    "layerwise_step": lambda: whole_step(by_layer, 2),
}

if __name__ == "__main__":
    for name in sys.argv[1:]:
        found = USES[name]()
        assert abs(found + 2) < 1e-4, (name, found)
        print(f"{name} works in {ox.__version__}, from {ox.__path__[0]}")
    for name in () if sys.argv[1:] else USES:
        subprocess.run([sys.executable, "-P", __file__, name], check=True)
