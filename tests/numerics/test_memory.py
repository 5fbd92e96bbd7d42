"""Compiled temporaries on the CPU. Speed depends on them, and small edits lose it."""

import math

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import AxisType

import optx_safe as ox
from tests.helpers import assert_same_bits, make_step, needs_jax

pytestmark = needs_jax("0.10.2")
SHAPES = [(512, 512), (512, 512), (256, 1024), (1024, 256), (512,)]


def temporaries(tx, dtype=jnp.float32, shapes=SHAPES, sharding=None, **extra):
    """In bytes per weight, for update and apply with donation."""
    params = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    step = jax.jit(make_step(tx), donate_argnums=(0, 1))
    arguments = params, jax.eval_shape(tx.init, params), params
    arguments = jax.tree.map(lambda x: x.update(sharding=sharding), arguments)
    compiled = step.lower(*arguments, **extra).compile()
    return round(compiled.memory_analysis().temp_size_in_bytes / sum(map(math.prod, shapes)), 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "tx",
    [
        ox.adadelta(),
        ox.adadelta(optax.cosine_decay_schedule(1.0, 100), weight_decay=0.1),
        optax.inject_hyperparams(ox.adadelta)(),
        optax.chain(ox.scale_by_adadelta(), optax.scale(-1.0)),
        ox.sgd(0.1, 0.9),
        ox.sgd(0.1, 0.9, nesterov=True, weight_decay=0.1),
        ox.sgd(0.1, 0.9, dampening=0.1, weight_decay=0.1),
        ox.accumulate(ox.adadelta(), 8),
        ox.accumulate(ox.sgd(0.1, 0.9), 8),
        ox.accumulate(optax.adam(0.1), 8),
        ox.mixed_precision(ox.adadelta()),
    ],
)
def test_no_temporaries(tx):
    assert temporaries(tx) == 0


def test_the_measure_sees_those_of_optax():
    assert temporaries(optax.adadelta(1.0)) >= 4


def test_traced_weight_and_flush_cost_no_memory():
    assert temporaries(ox.accumulate(ox.adadelta(), 8), weight=2.0, flush=False) == 0


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_compensation_needs_two_bytes_for_one_leaf_at_a_time(dtype):
    tx = ox.mixed_precision(ox.adadelta())
    assert temporaries(tx, dtype, SHAPES[:1]) <= 2
    assert temporaries(tx, dtype) <= 2 / 4


@pytest.mark.parametrize("rounding", ["stochastic", "nearest"])
def test_other_roundings_need_none(rounding):
    assert temporaries(ox.mixed_precision(ox.adadelta(), rounding=rounding), jnp.bfloat16) == 0


@pytest.mark.slow
def test_skipping_around_accumulation_needs_only_the_finiteness_test():
    tx = ox.mixed_precision(ox.loss_scaling(ox.accumulate(ox.adadelta(), 8)))
    assert temporaries(tx, jnp.float16) <= 2


def test_skipping_needs_no_more_than_optax():
    theirs = temporaries(optax.apply_if_finite(optax.adadelta(1.0), 5))
    assert temporaries(ox.skip_nonfinite(ox.adadelta())) <= theirs


@pytest.mark.slow
@pytest.mark.parametrize("between", [ox.guard, optax.chain, lambda tx: optax.chain(ox.guard(tx))])
def test_guards_and_chains_add_none(between):
    def stack(between):
        window = between(ox.accumulate(between(ox.adadelta()), 8))
        return between(ox.mixed_precision(between(ox.loss_scaling(window))))

    for extra in ({}, {"weight": 1.0, "flush": False}):
        found = temporaries(stack(between), jnp.float16, **extra)
        assert found == temporaries(stack(lambda tx: tx), jnp.float16, **extra) <= 2


@pytest.mark.slow
@pytest.mark.parametrize("residual", [jnp.bfloat16, jnp.int8])
def test_a_narrow_residual_needs_six_bytes_for_one_leaf_at_a_time(residual):
    tx = ox.mixed_precision(optax.adamw(0.1), residual_dtype=residual)
    assert temporaries(tx, jnp.bfloat16) <= 6 / 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "peak"), [({"rounding": "stochastic"}, 7.5), ({"residual_dtype": "int8"}, 8.5)]
)
def test_the_peak_of_8_bit_adamw(settings, peak):
    tx, shapes = (
        ox.mixed_precision(ox.quantize_state(optax.adamw(0.1)), **settings),
        SHAPES[:1] * 20,
    )
    state = ox.audit(tx, jax.ShapeDtypeStruct(shapes[0], jnp.bfloat16)).state_bytes_per_weight
    assert 2 + 2 + state + temporaries(tx, jnp.bfloat16, shapes) <= peak - 0.5


@pytest.mark.slow
@pytest.mark.parametrize("skip", [ox.skip_nonfinite, ox.loss_scaling, ox.skip_spikes])
def test_a_skip_around_8_bit_state_adds_under_a_byte(skip):
    def measured(skip):
        tx = ox.mixed_precision(skip(ox.quantize_state(optax.adamw(0.1))), residual_dtype="int8")
        return temporaries(tx, jnp.bfloat16, SHAPES[:1] * 10)

    assert measured(skip) < measured(lambda tx: tx) + 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_mesh_of_one_device_takes_turns_too(kind):
    tx = ox.mixed_precision(ox.quantize_state(optax.adamw(0.1)), residual_dtype="int8")
    sharding = jax.NamedSharding(jax.make_mesh((1,), ("x",), (kind,)), jax.P())
    assert temporaries(tx, jnp.bfloat16, [(256, 256)] * 9, sharding) <= 2


def test_a_large_eager_init_holds_no_float32_copy_of_the_model(monkeypatch):
    tx = ox.mixed_precision(ox.quantize_state(optax.adamw(0.1)), residual_dtype="int8")
    params, peaks, wait = [jnp.ones((2048, 2048), jnp.bfloat16)] * 4, [], jax.block_until_ready

    def wide_arrays():
        return sum(x.shape == (2048, 2048) and x.dtype == "float32" for x in jax.live_arrays())

    monkeypatch.setattr(jax, "block_until_ready", lambda x: peaks.append(wide_arrays()) or wait(x))
    state = tx.init(params)
    assert peaks and max(peaks) <= 1
    assert_same_bits(state, jax.jit(tx.init)(params))
