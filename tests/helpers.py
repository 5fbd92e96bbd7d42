import functools
import itertools
import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx_safe as ox

ROOT = Path(__file__).parent.parent
CASES = json.loads((ROOT / "tests/reference_vectors.json").read_text())["cases"]

# One of everything, for the suites that hold all transformations to one rule.
TRANSFORMATIONS = {
    "adadelta": ox.adadelta(),
    "adadelta-decay": ox.adadelta(optax.linear_schedule(1.0, 0.1, 5), weight_decay=0.1),
    "scale_by_adadelta": ox.scale_by_adadelta(),
    "sgd": ox.sgd(0.1),
    "sgd-nesterov": ox.sgd(0.1, 0.9, nesterov=True, weight_decay=0.1),
    "sgd-dampened": ox.sgd(0.1, 0.9, dampening=0.5),
    "accumulate": ox.accumulate(ox.adadelta(), 3),
    "compensated": ox.mixed_precision(ox.adadelta()),
    "stochastic": ox.mixed_precision(ox.sgd(0.1, 0.9), rounding="stochastic"),
    "nearest": ox.mixed_precision(ox.adadelta(), rounding="nearest"),
    "int8-residual": ox.mixed_precision(ox.sgd(0.1), residual_dtype=jnp.int8),
    "quantized": ox.quantize_state(ox.adadelta(), bits=16, min_size=1),
    "8-bit-stack": ox.mixed_precision(
        ox.quantize_state(optax.adamw(0.01), min_size=1), residual_dtype=jnp.int8
    ),
    "skip_nonfinite": ox.skip_nonfinite(ox.adadelta()),
    "skip_spikes": ox.skip_spikes(ox.adadelta(), window=2, sigmas=1e3),
    "row_sparse": ox.row_sparse(ox.sgd(0.1, 0.9)),
    "guard": ox.guard(ox.sgd(0.1, 0.9)),
    "stack": ox.mixed_precision(
        ox.loss_scaling(ox.accumulate(ox.adadelta(), 3), init_scale=4.0, growth_interval=2)
    ),
}


def needs_jax(version):
    wanted = tuple(map(int, version.split(".")))
    return pytest.mark.skipif(jax.__version_info__ < wanted, reason=f"needs JAX {version}")


def enable_x64(enabled=True):
    return (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(enabled)


def in_turn(names, options):
    """Each name with one of `options`, in place of their product. The 8-bit stack gets them all."""
    pairs = zip(names, itertools.cycle(options))
    return [(name, x) for name, one in pairs for x in (options if name == "8-bit-stack" else [one])]


def cases(*kinds):
    return [case for case in CASES if case["kind"] in kinds]


@functools.cache  # So that `jit` knows a step that it has traced before.
def make_step(tx):
    def step(params, state, grads, **extra):
        updates, state = tx.update(grads, state, params, **extra)
        return ox.apply_updates(params, updates), state

    return step


def train(tx, params, grads, variant=jax.jit, state=None, **per_step):
    """Takes one step for each of `grads`. Keyword arguments hold one value for each step."""
    step = variant(make_step(tx))
    state = tx.init(params) if state is None else state
    for i, grad in enumerate(grads):
        params, state = step(params, state, grad, **{k: v[i] for k, v in per_step.items()})
    return params, state


def scan(tx, params, grads):
    """`train` for gradients stacked along a leading axis."""
    step = make_step(tx)
    return jax.lax.scan(lambda c, g: (step(*c, g), None), (params, tx.init(params)), grads)[0]


def scalars(*values, dtype=jnp.float32):
    return [jnp.asarray(value, dtype) for value in values]


def random_like(tree, seed, scale=1.0):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: jnp.asarray(rng.normal(0, scale, x.shape), x.dtype), tree)


def assert_same_bits(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for (path, a), b in zip(
        jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True
    ):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes()), (path, a, b)


def assert_close(found, expected, rtol=1e-5, atol=1e-7):
    def check(a, b):
        a, b = (np.asarray(x).astype(np.complex128) for x in (a, b))
        np.testing.assert_allclose(a, b, rtol=rtol, atol=atol)

    jax.tree.map(check, found, expected)


COLLECTIVE = r" (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("


def collectives(compiled):
    """Returns `(operation, result type, runs on every step)` for each one."""
    return [
        (match[1], line.split(" = ")[1].split(match[0])[0], block.startswith("ENTRY"))
        for block in compiled.as_text().split("\n\n")
        for line in block.splitlines()
        if (match := re.search(COLLECTIVE, line))
    ]


def is_scalar(result_type):
    return re.fullmatch(r"\(?((/\*index=\d+\*/)?\w+\[\](, )?)+\)?", result_type)


def quick(cases, *chosen):
    """For `parametrize`. `make test` runs the `chosen` cases, and `make test-slow` the others."""
    assert set(chosen) <= set(cases)
    return [pytest.param(case, marks=() if case in chosen else pytest.mark.slow) for case in cases]
