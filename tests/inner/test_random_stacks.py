"""Random stacks of wrappers, through random events, against the float64 model."""

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import optx_safe as ox
from tests.helpers import assert_close, assert_same_bits, make_step
from tests.inner import stack_model as model

NAMES = ("a", "b", "c")
CORES = {
    "ours": (ox.sgd(0.5, 0.5), lambda: model.Momentum(0.5, 0.5)),
    "optax": (optax.sgd(0.5, 0.5), lambda: model.Momentum(0.5, 0.5)),
    "clipped": (
        optax.chain(optax.clip_by_global_norm(1.0), ox.sgd(0.5, 0.5)),
        lambda: model.Momentum(0.5, 0.5, clip=1.0),
    ),
}


def injected(tx):
    return optax.inject_hyperparams(lambda factor: optax.chain(optax.scale(factor), tx))(0.5)


LAYERS = {
    "guard": (ox.guard, model.Wrapper),
    "mixed": (ox.mixed_precision, model.Wrapper),
    "quantized": (lambda tx: ox.quantize_state(tx, bits=16, min_size=1), model.Wrapper),
    "skip": (ox.skip_nonfinite, model.Skip),
    # With so few steps it never has enough history, but it still skips a NaN.
    "spikes": (ox.skip_spikes, model.Skip),
    "scaling": (
        lambda tx: ox.loss_scaling(tx, init_scale=2.0, growth_interval=3),
        lambda inner: model.Skip(inner, 2.0),
    ),
    "mean": (lambda tx: ox.accumulate(tx, 2), lambda inner: model.Window(inner, 2, True)),
    "long": (lambda tx: ox.accumulate(tx, 3), lambda inner: model.Window(inner, 3, True)),
    "sum": (
        lambda tx: ox.accumulate(tx, 2, reduction="sum"),
        lambda inner: model.Window(inner, 2, False),
    ),
    "chain": (
        lambda tx: optax.chain(optax.trace(0.5), tx),
        lambda inner: model.After(inner, 1.0, 0.5),
    ),
    "inject": (injected, lambda inner: model.After(inner, 0.5)),
}
SIDE_GROUPS = {"partition": [], "two-windows": ["long"], "skipping-side": ["skip"]}


def build(layers, core, names=NAMES, between=lambda tx: tx, outer=()):
    """The stack and its model. A partition hands the last of `names` to a group of its own."""
    if not layers:
        return between(CORES[core][0]), CORES[core][1]()
    if layers[0] in SIDE_GROUPS and len(names) > 1:
        main, main_model = build(layers[1:], core, names[:-1], between, (*outer, layers[0]))
        side, side_model = build(SIDE_GROUPS[layers[0]], "optax", names[-1:], between)

        def labels(tree):
            # Labels made leaf by leaf fail on a `None` gradient, so that zeros must stand in.
            # A chain's momentum would turn those into a gradient.
            if "chain" in (*outer, *layers):
                return {name: "side" if name == names[-1] else "main" for name in tree}
            return jax.tree.map_with_path(
                lambda path, _: "side" if path[0].key == names[-1] else "main", tree
            )

        tx = optax.partition({"main": main, "side": side}, labels)
        return between(tx), model.Partition(names[:-1], main_model, side_model)
    wrap, wrap_model = LAYERS.get(layers[0], LAYERS["guard"])
    tx, inner_model = build(layers[1:], core, names, between, (*outer, layers[0]))
    return between(wrap(tx)), wrap_model(inner_model)


def events(seed, steps=12):
    rng = np.random.default_rng(seed)
    for _ in range(steps):
        grads = {name: rng.integers(-8, 9, 2).astype(np.float32) / 4 for name in NAMES}
        call = {
            "weight": float(rng.choice([0, 1, 1, 2, 3])),
            "flush": bool(rng.random() < 0.2),
            "local_step": int(rng.choice([0, 99, 99, 99, 99])),
        }
        if rng.random() < 0.25:
            grads[rng.choice(NAMES)][0] = np.nan
        if rng.random() < 0.2:
            grads["a"] = None
        yield grads, call


def counters(state):
    kinds = (ox.AccumulateState, ox.SkipNonfiniteState, ox.LossScalingState, ox.SkipSpikesState)
    found = []
    for node in jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kinds)):
        if isinstance(node, ox.AccumulateState):
            found += [node.mini_step, node.gradient_step, node.dropped]
            found += counters(node.inner_opt_state)
        elif isinstance(node, kinds):
            found += [
                getattr(node, "total_spikes" if "norms" in node._fields else "total_notfinite"),
                *counters(node.inner_state),
            ]
    return [int(count) for count in found]


def check_against_model(layers, core, seed, variant):
    tx, expected = build(["guard", *layers], core)
    params = dict.fromkeys(NAMES, jnp.zeros(2))
    state, update = tx.init(params), variant(tx.update)
    for i, (grads, call) in enumerate(events(seed)):
        if i == seed % 12:
            state = flax.serialization.from_bytes(
                tx.init(params), flax.serialization.to_bytes(state)
            )
        updates, state = update(grads, state, params, **call)
        given = {name: np.float64(grad) for name, grad in grads.items() if grad is not None}
        wanted = expected.update(given, **call)
        updates = {name: np.zeros(2) if u is None else u for name, u in updates.items()}
        assert_close(
            updates, model.zeros(NAMES) | wanted, atol=5e-3 if "quantized" in layers else 1e-5
        )
        assert (ox.has_updated(state), counters(state)) == (expected.updated(), expected.counters())


def in_order(layers):
    """A skip or another stage before `loss_scaling` is refused, and codes are made once."""
    if layers.count("quantized") > 1:
        return False
    refused = {"skip", "spikes", "chain", "inject"}
    return not any(refused & set(layers[:i]) for i, x in enumerate(layers) if x == "scaling")


stacks = st.lists(st.sampled_from([*LAYERS, *SIDE_GROUPS]), min_size=2, max_size=5).filter(in_order)
cores, seeds = st.sampled_from(list(CORES)), st.integers(0, 2**16)


def quick(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
    )


@pytest.mark.slow
@quick(80)
@given(stacks, cores, seeds)
def test_eager(layers, core, seed):
    check_against_model(layers, core, seed, lambda update: update)


@pytest.mark.slow
@quick(12)
@given(stacks, cores, seeds)
def test_jitted(layers, core, seed):
    check_against_model(layers, core, seed, jax.jit)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layers",
    [
        "skip partition mean",
        "scaling chain two-windows sum",
        "skip mixed skipping-side inject long",
        "scaling skip guard mean",
        "mean partition long",
        "sum skip long",
        "sum mean",
        "mean partition scaling sum",
    ],
)
def test_stacks_that_have_gone_wrong(layers):
    for seed in range(3):
        check_against_model(layers.split(), "clipped", seed, lambda update: update)


def final_params(layers, core, seed, names=NAMES, between=lambda tx: tx):
    tx = build(["guard", *layers], core, names, between)[0]
    params = dict.fromkeys(names, jnp.zeros(2))
    state, step = tx.init(params), make_step(tx)
    for grads, call in events(seed, 8):
        params, state = step(params, state, dict(zip(names, grads.values(), strict=True)), **call)
    return [np.nan_to_num(params[name], nan=7) for name in names]


@pytest.mark.slow
@quick(15)
@given(stacks, cores, seeds)
def test_guards_chains_and_names_change_no_bit(layers, core, seed):
    expected = final_params(layers, core, seed)
    for between in (ox.guard, optax.chain):
        assert_same_bits(final_params(layers, core, seed, between=between), expected)
    assert_same_bits(final_params(layers, core, seed, ("factor", "scale", "trace")), expected)
