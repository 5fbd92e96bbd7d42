"""The runs in `released/3`. Each was saved after four steps, and then took two more."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import optx_safe as ox

ADAM, MOMENTUM = optax.adam(0.01), ox.sgd(0.1, 0.9)
CLIP = optax.clip_by_global_norm(1.0)
SAVED_AFTER, STEPS = 4, 6


def coded(inner, **settings):
    return ox.mixed_precision(
        ox.quantize_state(inner, min_size=64, **settings), residual_dtype=jnp.int8
    )


def scaled(inner):
    return ox.loss_scaling(inner, init_scale=4.0, growth_interval=3)


def weight_average():
    def update(updates, average, params):
        mixed = jax.tree.map(lambda s, p, u: 0.9 * s + 0.1 * p + 0.1 * u, average, params, updates)
        return updates, mixed

    return optax.GradientTransformation(optax.tree.zeros_like, update)


def with_gain():
    def update(updates, state, params=None, *, gain, **_):
        return optax.tree.scale(gain, updates), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


def aggregated():
    from optax.experimental import aggregating

    return aggregating.process(optax.identity(), aggregating.accumulate_avg_updates(3), ADAM)


# They go on as they are.
UNCHANGED = {
    "plain": lambda: coded(ADAM),
    "16_bits": lambda: coded(ADAM, bits=16),
    "partitioned": lambda: coded(ADAM),
    "variables": lambda: coded(ADAM),
    "belief": lambda: coded(optax.adabelief(0.01)),
    "keyword": lambda: coded(optax.chain(with_gain(), ADAM)),
    "window": lambda: ox.mixed_precision(
        scaled(ox.accumulate(ox.skip_spikes(ox.quantize_state(ADAM, min_size=64)), 3))
    ),
    "dampened": lambda: ox.mixed_precision(ox.sgd(0.1, 0.9, dampening=0.5)),
}
# More of their state stays wide. Each takes the settings of `quantize_state`.
WIDENED = {
    "average": lambda **settings: coded(optax.chain(ADAM, weight_average()), **settings),
    "aggregated": lambda **settings: coded(aggregated(), **settings),
}
CENTERED = optax.chain(with_gain(), optax.rmsprop(0.01, centered=True))
# `update` refuses the first of each pair, and the second takes its place.
REFUSED = {
    "spikes_outside": lambda: (
        ox.mixed_precision(ox.skip_spikes(scaled(ox.accumulate(MOMENTUM, 3)))),
        ox.mixed_precision(scaled(ox.skip_spikes(ox.accumulate(MOMENTUM, 3)))),
    ),
    "finite_outside": lambda: (
        ox.mixed_precision(optax.apply_if_finite(scaled(MOMENTUM), 100)),
        ox.mixed_precision(scaled(optax.apply_if_finite(MOMENTUM, 100))),
    ),
    "clip_before": lambda: (
        ox.mixed_precision(optax.chain(CLIP, scaled(MOMENTUM))),
        ox.mixed_precision(scaled(optax.chain(CLIP, MOMENTUM))),
    ),
    "steps_outside": lambda: (
        ox.guard(optax.MultiSteps(ox.mixed_precision(MOMENTUM), 3)),
        ox.guard(ox.mixed_precision(optax.MultiSteps(MOMENTUM, 3))),
    ),
    "centered": lambda: (coded(CENTERED), coded(CENTERED, keep=lambda path: True)),
    "rows": lambda: (
        ox.row_sparse(ox.mixed_precision(optax.lamb(0.01))),
        ox.mixed_precision(optax.lamb(0.01)),
    ),
}
NAMES = [*UNCHANGED, *WIDENED, *REFUSED]


def params(name):
    weight = jnp.linspace(-1, 1, 128).reshape(4, 32).astype(jnp.bfloat16)
    if name == "variables":
        from flax import nnx

        return {"w": nnx.Param(weight)}
    return {"w": nn.Partitioned(weight, (None, "b")) if name == "partitioned" else weight}


def gradients(name, step):
    values = jnp.asarray(np.random.default_rng(step).normal(size=(4, 32)), jnp.bfloat16)
    if name == "rows":
        return {"w": ox.Rows(np.array([0, 2]), values[:2])}
    return jax.tree.map(lambda _: values, params(name))


def keywords(name):
    return {"gain": 0.5} if name in ("keyword", "centered") else {}
