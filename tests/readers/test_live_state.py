"""A state that has lost its classes is refused by every reader."""

import flax.serialization
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest

import optx_safe as ox
from tests.helpers import train

TX = optax.chain(ox.mixed_precision(ox.loss_scaling(ox.sgd(2.0**-10), init_scale=1.0)))
ONE = {"w": jnp.ones(1, jnp.bfloat16)}
READERS = {
    "full_precision": lambda state: ox.full_precision(ONE, state),
    "from_full_precision": lambda state: ox.from_full_precision(ONE, state),
    "plain_state": ox.plain_state,
    "from_plain_state": lambda state: ox.from_plain_state(state, TX.init(ONE)),
    "metrics": ox.metrics,
    "has_updated": ox.has_updated,
    "scale_loss": lambda state: ox.scale_loss(1.0, state),
}


def refused_by_all(state):
    for name, read in READERS.items():
        with pytest.raises(ox.StructureError, match=f"(?s)^{name}: .*Restore into tx.init"):
            read(state)


def test_after_restoring_with_no_target(tmp_path):
    state = train(TX, ONE, [ONE])[1]
    refused_by_all(flax.serialization.msgpack_restore(flax.serialization.to_bytes(state)))
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        with pytest.warns():
            restored = checkpointer.restore(tmp_path / "state")
    refused_by_all(restored)


def test_the_state_of_an_nnx_optimizer(nnx):
    model = nnx.Linear(1, 1, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    refused_by_all(nnx.state(nnx.Optimizer(model, TX, wrt=nnx.Param)))


def test_parameters_may_be_named_like_a_states_fields():
    params = {"residual": jnp.bfloat16(1), "dtypes": jnp.bfloat16(1)}
    assert ox.full_precision(params, optax.adam(0.1).init(params))["residual"] == 1


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("rounding", ["stochastic", "nearest"])
def test_full_precision_in_the_same_jit_gives_the_weight_that_is_stored(dtype, rounding):
    tx = ox.mixed_precision(ox.sgd(0.37), rounding=rounding)

    @jax.jit
    def step(w):
        updates, state = tx.update(jnp.ones_like(w), tx.init(w), w)
        w = optax.apply_updates(w, updates)
        return w, ox.full_precision(w, state)

    stored, true = step(jnp.geomspace(1e-3, 30, 256).astype(dtype))
    assert (true == stored.astype(jnp.float32)).all()
