"""Each property of `check_transformation` fails for a transformation that breaks it."""

import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import optax
import pytest

import optx_safe as ox
from optx_safe.testing import check_transformation

PARAMS = {"w": jnp.ones(3)}


def broken(updates=lambda g: g, init=lambda p: (), state=lambda s: s):
    return optax.GradientTransformation(
        init, lambda g, s, p=None: (jax.tree.map(updates, g), state(s))
    )


def is_traced(x):
    return isinstance(x, jax.core.Tracer)


def wrong_when_batched(g):
    identity = jax.custom_batching.custom_vmap(lambda x: x)
    identity.def_vmap(lambda size, batched, x: (x[::-1], True))
    return identity(g)


def wrong_on_second_trace():
    """Python state that leaks into traces: jit sees the first, scan the second."""
    traces = []

    def updates(g):
        traces.extend([1] * is_traced(g))
        return g * max(len(traces), 1)

    return broken(updates)


def with_one_cached_array():
    cached = jnp.zeros(3)
    return broken(init=lambda p: {"m": cached})


@pytest.mark.parametrize(
    ("tx", "name", "leaf"),
    [
        (broken(init=lambda p: jnp.int32(0), state=lambda s: s + 0.5), "stable state", "state"),
        (broken(lambda g: g.astype("float16")), "matching updates", "w"),
        (
            broken(init=lambda p: {"t": 0.0}, state=lambda s: {"t": jnp.float32(1)}),
            "one trace",
            "state/t",
        ),
        (broken(lambda g: g * (1.001 if is_traced(g) else 1)), "eager equals jit", "updates/w"),
        (wrong_on_second_trace(), "scan", "updates/w"),
        (broken(wrong_when_batched), "vmap", "updates/w"),
        (broken(init=lambda p: {"copy": p}), "donation", "state/copy/w"),
        (broken(init=lambda p: [jnp.zeros(3)] * 2), "donation", "state/1"),
        (broken(lambda g: g / jnp.abs(g)), "zero gradients", "updates/w"),
    ],
)
def test_a_failure_names_the_property_and_the_leaf(tx, name, leaf):
    with pytest.raises(AssertionError, match=f"'{name}' fails\n  {leaf} "):
        check_transformation(tx, PARAMS)
    assert not PARAMS["w"].is_deleted()


def test_an_exception_is_given_its_property():
    with pytest.raises(AssertionError, match="'eager equals jit' fails with TracerBool"):
        check_transformation(broken(lambda g: g if g[0] > 0 else -g), PARAMS)
    with pytest.raises(AssertionError, match=r"'donation' fails\n  state/m "):
        check_transformation(with_one_cached_array(), PARAMS)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "tx",
    [
        optax.adamw(1e-3),
        optax.lion(1e-3),
        pytest.param(
            optax.noisy_sgd(0.1, key=0),
            marks=pytest.mark.skipif(optax.__version__ == "0.2.6", reason="it reuses its key"),
        ),
        ox.mixed_precision(optax.adam(1e-3)),
        ox.mixed_precision(optax.adam(1e-3), rounding="stochastic"),
    ],
)
def test_sound_optimizers_pass_on_large_leaves(tx, dtype):
    check_transformation(tx, {"w": jnp.linspace(-1, 1, 300_000).astype(dtype)})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tx", "dtype"),
    [
        (ox.quantize_state(ox.sgd(0.3, 0.9), bits=16, min_size=1), "float32"),
        (ox.mixed_precision(optax.adamw(0.1), residual_dtype="int16"), "bfloat16"),
        (
            ox.mixed_precision(ox.quantize_state(optax.adamw(0.1)), residual_dtype="int8"),
            "bfloat16",
        ),
    ],
)
def test_a_flipped_code_or_count_is_no_failure(tx, dtype):
    check_transformation(tx, {"w": jax.random.normal(jax.random.key(0), (64, 128), dtype)}, steps=8)


@pytest.mark.parametrize(
    ("new_state", "new_update", "failure"),
    [
        (
            lambda g: g * (2 if is_traced(g) else 1),
            lambda g: g,
            "jit' fails\n  state/inner_state/w ",
        ),
        (lambda g: g, lambda g: g * (1.001 if is_traced(g) else 1), "jit' fails\n  updates/w "),
        (lambda g: g / jnp.abs(g), lambda g: g, "gradients' fails\n  state/inner_state/w "),
    ],
)
def test_faults_show_through_codes(new_state, new_update, failure):
    tx = optax.GradientTransformation(
        optax.tree.zeros_like,
        lambda g, s, p=None: (jax.tree.map(new_update, g), jax.tree.map(new_state, g)),
    )
    with pytest.raises(AssertionError, match=failure):
        check_transformation(ox.quantize_state(tx, min_size=1), PARAMS)


class TestWithChexVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_a_variant_of_update(self):
        tx = optax.adam(0.1)
        check_transformation(optax.GradientTransformation(tx.init, self.variant(tx.update)), PARAMS)


@pytest.mark.slow
def test_importing_the_package_does_not_load_it():
    code = "import sys, optx_safe; sys.exit('optx_safe.testing' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
