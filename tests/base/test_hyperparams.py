import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx_safe as ox
from tests.helpers import assert_close, train

SGD = ox.sgd(1.0)
BAD = {
    ox.adadelta: {
        "rho": [1.5, -0.1, np.nan, "0.9", jnp.ones(2), np.float32(2), jnp.array(2.0)],
        "eps": [-1, 0, np.inf],
        "learning_rate": [np.nan, -0.1, None, 1j],
        "weight_decay": [-1.0],
    },
    ox.scale_by_adadelta: {"rho": [2], "eps": [0.0]},
    lambda **k: ox.sgd(1.0, **k): {
        "momentum": [-0.1, 9, True],
        "nesterov": [True, "yes"],
        "dampening": [1.5],
        "accumulator_dtype": [jnp.int32, "nonsense"],
    },
    lambda every_k=2, **k: ox.accumulate(SGD, every_k, **k): {
        "every_k": [0, -1, 2.5, True, None],
        "reduction": ["average"],
        "max_staleness": [-1],
    },
    lambda **k: ox.mixed_precision(SGD, **k): {
        "rounding": ["kahan"],
        "grad_dtype": [jnp.int8],
        "residual_dtype": [jnp.float8_e4m3fn],
        "key": [0.5, "seed"],
    },
    lambda **k: ox.loss_scaling(SGD, **k): {
        "init_scale": [0, np.inf, 2.0**128],
        "growth_interval": [0],
        "factor": [1.0],
    },
    ox.accumulator: {"reduction": ["max"], "dtype": [bool], "shape": [3, (-1,), (1.5,)]},
}


@pytest.mark.parametrize(
    ("build", "name", "value"),
    [(b, name, v) for b, bad in BAD.items() for name, values in bad.items() for v in values],
)
def test_refused_at_construction(build, name, value):
    with pytest.raises(ValueError, match=f"`{name}`"):
        build(**{name: value})


@pytest.mark.parametrize("settings", [{"momentum": 0.0}, {"momentum": 0.9, "dampening": 0.1}])
def test_nesterov_needs_plain_momentum(settings):
    with pytest.raises(ValueError, match="`nesterov` needs"):
        ox.sgd(0.1, nesterov=True, **settings)


def test_half_precision_rho_is_refused_and_the_remedy_works():
    params = jnp.zeros(1, jnp.bfloat16)
    with pytest.raises(ox.DtypeError, match=r"(?s)`rho` is bfloat16.*hyperparam_dtype=jnp.float32"):
        optax.inject_hyperparams(ox.adadelta)(rho=0.999).init(params)
    tx = optax.inject_hyperparams(ox.adadelta, hyperparam_dtype=jnp.float32)(rho=0.999)
    assert_close(train(tx, params, [params + 1])[0], -np.sqrt(1e-6 / 1.001e-3), rtol=0.01)


@pytest.mark.parametrize("rate", [1, np.float64(1), jnp.bfloat16(1), np.float16(1), lambda _: 1])
def test_any_kind_of_rate_keeps_the_dtype(x64, rate):
    params = [jnp.zeros(1, dtype) for dtype in ("float16", "float32", "float64")]
    ones = optax.tree.ones_like(params)
    assert_close(train(ox.sgd(rate, 0.5), params, [ones])[0], [-1, -1, -1])


def test_wrappers_want_a_transformation():
    with pytest.raises(TypeError, match="Call it first"):
        ox.guard(optax.adam)


def test_a_mask_of_the_wrong_structure():
    tx = ox.sgd(1.0, weight_decay=0.1, weight_decay_mask={"other": True})
    with pytest.raises(ox.StructureError, match="weight_decay_mask"):
        train(tx, {"w": 1.0}, [{"w": 1.0}])


def test_a_mask_of_arrays():
    tx = ox.sgd(1.0, weight_decay=0.1, weight_decay_mask=jnp.array([True, False]))
    with pytest.raises(ValueError, match="True or False for each leaf"):
        train(tx, jnp.ones(2), [jnp.ones(2)])
