"""States of format 2 whose structure has since changed open through the manual's migration."""

import pickle

import equinox as eqx
import flax.serialization
import jax
import orbax.checkpoint as ocp
import pytest

import optx_safe as ox
from tests.compatibility import layouts
from tests.helpers import ROOT, assert_close, assert_same_bits, train

FOLDER = ROOT / "tests/released/2/layouts"
UNCHANGED = ["plain", "embedding"]


def like(names=layouts.CASES):
    """Those that are unchanged restore into what `init` builds today."""
    runs = {}
    for name in names:
        tx = layouts.optimizer(name, layout=None if name in UNCHANGED else "format_2")
        runs[name] = layouts.params(name), tx.init(layouts.params(name))
    return runs


def from_pickle():
    if jax.__version_info__ < (0, 10):
        pytest.skip("the Flax that runs here cannot unpickle the variables of a later one")
    return pickle.loads((FOLDER / "states.pickle").read_bytes())


def from_flax():
    saved = (FOLDER / "states.msgpack").read_bytes()
    return flax.serialization.from_bytes(like(layouts.FLAX_SERIALIZES), saved)


def from_equinox():
    return eqx.tree_deserialise_leaves(FOLDER / "states.eqx", like())


def from_orbax():
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(FOLDER / "orbax", like())


@pytest.mark.slow
@pytest.mark.parametrize("restore", [from_pickle, from_flax, from_equinox, from_orbax])
def test_the_migration_keeps_every_value(nnx, restore):
    decoded = pickle.loads((FOLDER / "decoded.pickle").read_bytes())
    for name, (params, old) in restore().items():
        tx = layouts.optimizer(name)
        fresh = tx.init(params)
        assert (jax.tree.structure(old) == jax.tree.structure(fresh)) == (name in UNCHANGED)
        state = ox.from_plain_state(old, fresh)
        ox.check_state(tx, state, params)
        assert_same_bits(jax.tree.leaves(ox.plain_state(state)), decoded[name])
        assert_same_bits(ox.full_precision(params, state), ox.full_precision(params, old))
        assert_same_bits(state.inner_state[:2], old.inner_state[:2])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["partitioned", "belief"])
def test_a_pickled_state_also_runs_as_it_is(nnx, name):
    (params, old), tx = from_pickle()[name], layouts.optimizer(name)
    grads = [layouts.gradients(params, 3)]
    migrated = ox.from_plain_state(old, tx.init(params))
    assert_close(
        *(train(tx, params, grads, state=state)[0] for state in (old, migrated)), rtol=2**-7
    )
