"""Holds the code to what has been released. The files in `released/` are never regenerated."""

import inspect
import json
import pickle
import subprocess
import sys

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import optx_safe as ox
import optx_safe.testing
from tests.helpers import ROOT, assert_close, train

RELEASED = ROOT / "tests/released"
SNAPSHOTS = [json.loads(path.read_text()) for path in RELEASED.rglob("signatures.json")]
STATES = {name: fields for one in SNAPSHOTS for name, fields in one["states"].items()}
FUNCTIONS = [pair for one in SNAPSHOTS for pair in one["functions"].items()]

# What the checkpoints hold: each of these after the first four gradients.
PARAMS = {"half": jnp.array([1.0, -2.0], jnp.bfloat16), "steps": jnp.int32(7), "wide": jnp.ones(3)}
GRADS = [
    {"half": jnp.array([g, 1], jnp.bfloat16), "steps": None, "wide": jnp.array([g, -1, 0.5])}
    for g in (0.25, -0.5, 2.0, 1.0, 0.75, -1.0)
]
OPTIMIZERS = {
    "adadelta": ox.adadelta(),
    "scale_by_adadelta": ox.scale_by_adadelta(),
    "sgd": ox.sgd(0.1),
    "momentum": ox.sgd(0.1, 0.9),
    "accumulate": ox.accumulate(ox.adadelta(), 3),
    "replicas": ox.accumulate(ox.sgd(0.1), 3, axis_name="data"),
    "compensated": ox.mixed_precision(ox.sgd(1e-3)),
    "half_residual": ox.mixed_precision(ox.sgd(1e-3), residual_dtype=jnp.float16),
    "stochastic": ox.mixed_precision(ox.sgd(1e-2), rounding="stochastic", key=5),
    "nearest": ox.mixed_precision(ox.adadelta(), rounding="nearest"),
    "skip_nonfinite": ox.skip_nonfinite(ox.adadelta()),
    "loss_scaling": ox.loss_scaling(ox.sgd(0.1), init_scale=4.0, growth_interval=3),
    "guard": ox.guard(ox.sgd(0.1, 0.9)),
}


# Each release adds a folder, and saves there the optimizers that it adds.
SAVED_IN = {
    RELEASED: OPTIMIZERS,
    RELEASED / "2": {
        "int8_residual": ox.mixed_precision(ox.sgd(1e-3), residual_dtype=jnp.int8),
        "int16_residual": ox.mixed_precision(ox.sgd(1e-3), residual_dtype=jnp.int16),
        "codes8": ox.quantize_state(ox.adadelta(), min_size=1),
        "codes16": ox.quantize_state(ox.sgd(0.1, 0.9), bits=16, min_size=3, key=5),
        "skip_spikes": ox.skip_spikes(ox.sgd(0.1, 0.9), window=2),
        "row_sparse": ox.row_sparse(ox.adadelta()),
    },
    RELEASED / "4": {
        "tapered": ox.quantize_state(ox.sgd(0.1, 0.9), min_size=1),
        "marked": ox.quantize_state(ox.accumulate(ox.sgd(0.1, 0.9, dampening=0.5), 5), min_size=1),
    },
}
ALL_SAVED = {name: tx for group in SAVED_IN.values() for name, tx in group.items()}


def fresh(folder):
    states = {name: (PARAMS, tx.init(PARAMS)) for name, tx in SAVED_IN[folder].items()}
    return states | ({"accumulator": ox.accumulator().init(PARAMS)} if folder == RELEASED else {})


def from_pickle(folder):
    return pickle.loads((folder / "states.pickle").read_bytes())


def from_flax(folder):
    return flax.serialization.from_bytes(fresh(folder), (folder / "states.msgpack").read_bytes())


def from_orbax(folder):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(folder / "orbax", fresh(folder))


@pytest.fixture(scope="module", params=[from_pickle, from_flax, from_orbax])
def saved(request):
    return {name: state for folder in SAVED_IN for name, state in request.param(folder).items()}


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL_SAVED)
def test_a_released_state_opens_and_the_run_goes_on(saved, name):
    tx, (params, state) = ALL_SAVED[name], saved[name]
    ox.check_state(tx, state, PARAMS)
    assert_close(train(tx, params, GRADS[4:], state=state), train(tx, PARAMS, GRADS))


def test_tapered_codes_mean_what_they_did():
    """The top of 2 is code 125. Below it come 32 codes for four binades, then four for each."""
    header = np.uint16([2**15 | 512 << 4 | 1])
    codes = {"float32_in_8_bits": np.uint8([125, 124, 128 + 117, 93, 92, 89, 1, 0])}
    state = ox.QuantizedState(0, 0, ox.Codes(codes, header), {"float32*1": ()})
    assert ox.plain_state(state).tolist() == [2, 1.875, -1, 2**-3, 0.875 / 8, 2**-4, 2**-26, 0]


def test_a_released_accumulator_opens(saved):
    mean, _ = ox.accumulator().take(saved["accumulator"])
    assert_close(mean["wide"], np.array([2.75 / 4, -1, 0.5]))


def test_released_transformations_and_reports_unpickle():
    saved = pickle.loads((RELEASED / "transformations.pickle").read_bytes())
    accumulator = ox.accumulator("sum", shape=[None])
    assert saved["transformations"] == OPTIMIZERS | {"accumulator": accumulator}
    assert saved["functions"] == {name: getattr(ox, name) for name in saved["functions"]}
    assert saved["report"] == ox.audit(ox.sgd(0.1), PARAMS)
    assert saved["updates"]["n"].tolist() == [0, 0]


def test_those_of_the_second_release_unpickle():
    saved = pickle.loads((RELEASED / "2/transformations.pickle").read_bytes())
    assert saved["accumulator"] == ox.accumulator()
    assert saved["stack"] == ox.mixed_precision(ox.skip_spikes(ox.quantize_state(ox.adadelta())))
    assert saved["report"] == ox.audit(ox.sgd(0.1), np.ones(2, "float32"))
    assert ox.apply_updates(jnp.zeros((2, 2)), saved["rows"]).tolist() == [[0, 0], [1, 1]]


def test_released_steps_unpickle_with_their_settings():
    """Each has `sgd(0.5)`, and the loss `w @ x`, whose gradient is `x`."""
    steps = pickle.loads((RELEASED / "5/steps.pickle").read_bytes())

    def stepped(step, x):
        return step(jnp.zeros(2), ox.sgd(0.5).init(jnp.zeros(2)), x)[0]

    x = jnp.array([3.0, 4.0])
    assert stepped(steps["plain"], x).tolist() == [-1.5, -2]
    assert stepped(steps["with settings"], x).tolist() == [-0.75, -1]  # Clipped to 2.5.
    each = jax.vmap(lambda x: stepped(steps["replicas"], x), axis_name="i")(jnp.stack([x, 3 * x]))
    assert each.tolist() == [[-3, -4]] * 2


def test_a_run_that_skip_spikes_had_stalled_goes_on():
    state = pickle.loads((RELEASED / "2/stalled_skip_spikes.pickle").read_bytes())
    assert train(ox.skip_spikes(ox.sgd(1.0)), 0.0, [1.0, 0.0, 0.0] * 10, state=state)[0] == -10


@pytest.mark.slow
def test_they_unpickle_before_the_package_is_imported():
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer)['transformations']['sgd'])"
    pickled = (RELEASED / "transformations.pickle").read_bytes()
    result = subprocess.run([sys.executable, "-c", code], input=pickled, capture_output=True)
    assert result.stdout.strip() == b"sgd(learning_rate=0.1)", result.stderr


def test_every_kind_of_state_is_saved_with_its_fields_in_order():
    # Pickle and Equinox's serialiser go by position, so the order is part of the format.
    kinds = [name for name in ox.__all__ if name.endswith(("State", "Codes"))]
    assert {name: list(getattr(ox, name)._fields) for name in kinds} == STATES
    spelled = str(jax.tree.structure([*map(from_pickle, SAVED_IN)]))
    assert all(f"[{name}]" in spelled for name in STATES)


def public_functions():
    functions = {name: getattr(ox, name) for name in ox.__all__}
    return {name: f for name, f in functions.items() if inspect.isfunction(f)} | {
        "testing.check_transformation": optx_safe.testing.check_transformation,
        "Report": ox.Report,
        **{f"{name}.update": tx.update for name, tx in ALL_SAVED.items()},
        **{f"accumulator.{name}": f for name, f in ox.accumulator()._asdict().items()},
    }


def parameters(function):
    def shown(p):
        if p.default is p.empty:
            return "required"
        return "<function>" if callable(p.default) else repr(p.default)

    return [
        [p.name, p.kind.name, shown(p)] for p in inspect.signature(function).parameters.values()
    ]


@pytest.mark.parametrize(("name", "released"), FUNCTIONS)
def test_released_calls_still_work(name, released):
    current = parameters(public_functions()[name])
    positional = [p for p in released if p[1] == "POSITIONAL_OR_KEYWORD"]
    assert current[: len(positional)] == positional
    assert all(p in current for p in released)
    assert all(p[2] != "required" or p[1].startswith("VAR") for p in current if p not in released)


def test_the_snapshot_covers_the_public_names():
    assert set(ox.__all__) == {name for one in SNAPSHOTS for name in one["names"]}
    assert public_functions().keys() == dict(FUNCTIONS).keys()


@pytest.mark.parametrize("residual", ["float32", "bfloat16", "float16"])
def test_a_flagged_residual_opens_and_only_an_oversized_one_is_dropped(residual):
    # Weights of -100 and 1, after updates of 100.2 and 2**-10.
    params, state = pickle.loads((RELEASED / "flagged_residuals.pickle").read_bytes())[residual]
    tx = ox.mixed_precision(optax.identity(), grad_dtype="float32", residual_dtype=residual)
    ox.check_state(tx, state, params)
    found, _ = train(tx, params, [jnp.array([2.0**-20, 3.5 * 2.0**-10])], state=state)
    assert found.tolist() == [2.0**-20, 1 + 2.0**-7]


def test_injected_loss_scaling_keeps_the_hyperparameters_that_were_saved():
    state = optax.inject_hyperparams(ox.loss_scaling)(ox.sgd(0.1)).init(1.0)
    assert state.hyperparams.keys() == {"init_scale", "growth_interval", "factor"}
