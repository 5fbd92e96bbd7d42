"""The states in `released/3` open with every library, and their runs go on."""

import pickle

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import optx_safe as ox
from tests.compatibility import format_3
from tests.compatibility.format_3 import REFUSED, UNCHANGED, WIDENED
from tests.helpers import ROOT, assert_close, assert_same_bits, make_step

FOLDER = ROOT / "tests/released/3"
pytestmark = pytest.mark.skipif(
    jax.__version_info__ < (0, 10) or optax.__version__ == "0.2.6",
    reason="they hold classes of a newer Flax and Optax",
)


def optimizers(name):
    """The one that builds the saved structure, and the one with which the run goes on."""
    if name in UNCHANGED:
        return (UNCHANGED[name](),) * 2
    if name in WIDENED:
        return WIDENED[name](layout="format_3"), WIDENED[name]()
    return REFUSED[name]()


@pytest.fixture(scope="module")
def saved():
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    return pickle.loads((FOLDER / "states.pickle").read_bytes())


@pytest.mark.slow
def test_flax_and_orbax_restore_what_pickle_does(saved):
    like = {}
    for name in format_3.NAMES:
        params = format_3.params(name)
        like[name] = params, jax.eval_shape(optimizers(name)[0].init, params)
    like = jax.tree.map(lambda x: jnp.asarray(np.zeros(x.shape, x.dtype)), like)
    with ocp.StandardCheckpointer() as checkpointer:
        assert_same_bits(checkpointer.restore(FOLDER / "orbax", like), saved)
    del like["variables"]
    found = flax.serialization.from_bytes(like, (FOLDER / "states.msgpack").read_bytes())
    assert_same_bits(found, {name: saved[name] for name in like})


@pytest.mark.slow
@pytest.mark.parametrize("name", format_3.NAMES)
def test_a_run_keeps_every_value_and_goes_on(saved, name):
    expected = pickle.loads((FOLDER / "expected.pickle").read_bytes())[name]
    (params, state), (old_tx, tx) = saved[name], optimizers(name)
    keywords = format_3.keywords(name)
    if name in REFUSED:
        with pytest.raises(ValueError):
            old_tx.update(format_3.gradients(name, 0), state, params, **keywords)
    if name == "rows":
        state = state.inner_state
    elif name not in UNCHANGED:
        state = ox.from_plain_state(state, tx.init(params))
    ox.check_state(tx, state, params)
    assert_same_bits(jax.tree.leaves(ox.full_precision(params, state)), expected["weights"])
    assert_close(jax.tree.leaves(ox.plain_state(state)), expected["plain"], rtol=0, atol=0)
    assert_close(ox.metrics(state), expected["metrics"], rtol=0, atol=0)

    for i in range(format_3.SAVED_AFTER, format_3.STEPS):
        grads = format_3.gradients("plain" if name == "rows" else name, i)
        params, state = jax.jit(make_step(tx))(params, state, grads, **keywords)
    later = jax.tree.leaves(ox.full_precision(params, state))
    assert np.isfinite(later[0]).all() and not np.array_equal(later, expected["weights"])
    if name not in REFUSED:
        assert_close(later, expected["later weights"], atol=2e-3)
