"""Small stacks of wrappers, with results derived by hand."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx_safe as ox
from optx_safe._stages.stage import Stage
from tests.helpers import scalars, train

ZERO = jnp.zeros(())
PAIR = {"a": ZERO, "b": ZERO}
WRAPPERS = {
    "guard": ox.guard,
    "mixed": ox.mixed_precision,
    "skip": ox.skip_nonfinite,
    "scaling": lambda tx: ox.loss_scaling(tx, init_scale=1.0),
    "spikes": ox.skip_spikes,
    "quantized": lambda tx: ox.quantize_state(tx, min_size=1),
    "window": lambda tx: ox.accumulate(tx, 1),
    "chain": lambda tx: ox.guard(optax.chain(optax.clip(1e3), tx)),
    # Both of these fail on a `None` gradient, so zeros stand in for it.
    "strict": lambda tx: ox.guard(
        optax.chain(optax.stateless_with_tree_map(lambda g, p: g + 0 * p), tx)
    ),
    "labels": lambda tx: ox.guard(
        optax.partition({0: tx}, lambda tree: jax.tree.map(lambda _: 0, tree))
    ),
}
wrappers = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


def window(k, **settings):
    return ox.accumulate(ox.sgd(1.0), k, **settings)


@pytest.mark.slow
@wrappers
def test_none_does_not_revive_a_closed_window(wrap, variant):
    grads = [{"a": 1.0, "b": b} for b in (100.0, 100.0, None, 2.0)]
    assert train(wrap(window(2)), PAIR, grads, variant)[0]["b"] == -100 - 1


@pytest.mark.slow
@wrappers
def test_a_leaf_that_is_left_out_of_a_window_does_not_enter_the_norm(wrap, variant):
    tx = wrap(ox.accumulate(optax.chain(optax.clip_by_global_norm(1.0), ox.sgd(1.0)), 2))
    grads = [{"a": 0.0, "b": 200.0}] * 2 + [{"a": 1.0, "b": None}] * 2
    assert train(tx, PAIR, grads, variant)[0] == {"a": -1, "b": -1}


def test_nor_does_its_momentum():
    tx = ox.guard(optax.chain(optax.trace(0.5), optax.clip_by_global_norm(1.0)))
    found, _ = train(tx, PAIR, [{"a": 0.0, "b": 200.0}, {"a": 1.0, "b": None}])
    assert found == {"a": 1, "b": 1}


class Named(eqx.Module):
    scale: jax.Array | None
    count: jax.Array | None
    w: jax.Array


@pytest.mark.parametrize("outer", [ox.guard, ox.mixed_precision])
def test_a_parameters_name_changes_nothing(outer):
    tx, params = outer(ox.loss_scaling(optax.adam(0.1))), Named(ZERO, ZERO, ZERO)
    grads = [Named(None, None, ZERO + g) for g in [np.inf] * 5 + [1, 1]]
    state = train(tx, params, grads)[1].inner_state
    assert (state.scale, state.inner_state[0].count) == (1024, 2)


def test_state_is_found_when_init_needs_real_leaves():
    probed = optax.chain(optax.snapshot("b", lambda g: g["b"] * 2), optax.trace(0.5))
    grads = [{"a": 1.0, "b": 1.0}, {"a": 1.0, "b": None}]
    state = train(ox.guard(probed), PAIR, grads)[1].inner_state
    assert (state[1].trace, state[0].measurement) == ({"a": 1.5, "b": 1}, {"b": 0})


@pytest.mark.parametrize("between", [optax.chain, lambda tx: tx])
def test_padding_is_no_overflow(between, variant):
    tx = ox.mixed_precision(ox.loss_scaling(between(window(2)), init_scale=1024.0))
    grads = scalars(*[1024, np.nan] * 4, dtype=jnp.float16)
    found, state = train(tx, jnp.float16(0), grads, variant, weight=[2, 0] * 4)
    assert (found, state.inner_state.scale, state.inner_state.total_notfinite) == (-4, 1024, 0)


@pytest.mark.parametrize("weight", [1.0, 0.0])
def test_a_flush_on_a_bad_step_closes_only_the_window(weight, variant):
    groups = optax.partition({0: window(4), 1: ox.sgd(1.0, 0.9)}, {"a": 0, "b": 1})
    tx, grads = ox.skip_nonfinite(groups), [dict.fromkeys("ab", g) for g in (1.0, np.nan)]
    found, state = train(tx, PAIR, grads, variant, flush=[False, True], weight=[1.0, weight])
    assert found == {"a": -1, "b": -1}
    assert optax.tree.get(state.inner_state.inner_states[1], "trace")["b"] == 1


@pytest.mark.parametrize("flush", [True, np.True_])
def test_a_jitted_window_still_hears_the_flush_of_a_skipped_step(flush, variant):
    jitted = optax.GradientTransformationExtraArgs(window(4).init, jax.jit(window(4).update))
    found, state = train(
        ox.skip_nonfinite(jitted), ZERO, scalars(1, np.nan), variant, flush=[False, flush]
    )
    assert (found, state.inner_state.mini_step) == (-1, 0)


def test_a_stage_that_lists_its_keywords_works_and_a_lost_flush_is_refused():
    def update(grads, state, params=None, *, flush=False):
        return window(2).update(grads, state, params, flush=flush)

    tx = ox.skip_nonfinite(optax.GradientTransformationExtraArgs(window(2).init, update))
    assert train(tx, ZERO, scalars(1, np.nan, 3))[0] == -2
    with pytest.raises(ValueError, match="`flush=True` would be lost on a skipped step"):
        tx.update(ZERO, tx.init(ZERO), flush=True)


@pytest.mark.parametrize("axis_name", [None, "replicas"])
def test_an_empty_flush_moves_only_what_an_inner_window_held(axis_name, variant):
    groups = optax.partition({0: window(4), 1: ox.sgd(1.0, 0.9)}, {"a": 0, "b": 1})
    tx, calls = (
        ox.accumulate(groups, 1, axis_name=axis_name),
        {"weight": [1, 0, 0], "flush": [False, True, True]},
    )
    found, state = train(tx, PAIR, [dict.fromkeys("ab", 1.0)] * 3, variant, **calls)
    assert found == {"a": -1, "b": -1} and not ox.has_updated(state)
    assert optax.tree.get(state.inner_opt_state.inner_states[1], "trace")["b"] == 1


def test_neither_momentum_nor_decay_enters_the_norm_of_a_stage_that_needs_every_leaf():
    strict = optax.stateless_with_tree_map(lambda g, p: g + p)
    tx = ox.guard(optax.chain(strict, optax.trace(0.5), optax.clip_by_global_norm(1.0)))
    assert train(tx, PAIR, [{"a": 0.0, "b": 200.0}, {"a": 1.0, "b": None}])[0] == {"a": 1, "b": 1}


def test_has_updated_when_apply_if_finite_gives_up(variant):
    tx, grads = optax.apply_if_finite(optax.adam(0.1), 1), scalars(1, np.nan, np.nan)
    found = [bool(variant(ox.has_updated)(train(tx, ZERO, grads[:n])[1])) for n in (1, 2, 3)]
    assert found == [True, False, True]


def test_residuals_follow_only_what_was_released(variant):
    groups = optax.partition({0: window(4), 1: ox.sgd(1.0, 0.9)}, {"a": 0, "b": 1})
    tx, ones = ox.skip_nonfinite(ox.mixed_precision(groups)), dict.fromkeys("ab", jnp.bfloat16(1))
    grads = [dict.fromkeys("ab", jnp.bfloat16(g)) for g in (2.0**-12, np.nan)]
    _, state = train(tx, ones, grads, variant, flush=[False, True])
    assert state.inner_state.residual == {"a": -(2.0**-12), "b": -(2.0**-12)}


@pytest.mark.parametrize(
    ("grads", "weight", "settings", "expected"),
    [
        ([1e35, 1, 3], [4096, 1, 1], {}, -2),
        ([3e38, 3e38, -3e38], [1, 1, 1], {}, 0),
        ([6e4, 6e4, -6e4], [1, 1, 1], {"accumulator_dtype": jnp.float16}, 0),
    ],
)
def test_a_sum_that_would_overflow_is_a_counted_skip(grads, weight, settings, expected, variant):
    tx = ox.skip_nonfinite(window(2, **settings))
    found, state = train(tx, ZERO, scalars(*grads), variant, weight=weight)
    assert (found, state.total_notfinite) == (expected, 1)


def test_large_gradients_that_fit_are_not_skipped():
    found, _ = train(ox.skip_nonfinite(window(2)), ZERO, scalars(*[2.0**126] * 4))
    assert found == -(2.0**127)


def test_a_wrapper_that_drops_keywords_still_gets_no_nan(variant):
    inner = window(2)
    deaf = optax.GradientTransformation(inner.init, lambda g, s, p=None: inner.update(g, s, p))
    assert train(ox.skip_nonfinite(deaf), ZERO, scalars(1, np.nan, 3), variant)[0] == -2


@pytest.mark.parametrize("name", ["guard", "skip", "scaling", "chain"])
def test_a_discarded_call_does_not_count_but_may_flush(name, variant):
    tx, grads = WRAPPERS[name](window(2)), scalars(1, 3, 9, 5, 9)
    calls = {"discard": [False, False, True, False, True], "flush": [False] * 4 + [True]}
    assert not ox.has_updated(train(tx, ZERO, grads[:3], variant, **calls)[1])
    assert train(tx, ZERO, grads, variant, **calls)[0] == -2 - 5


@pytest.mark.parametrize(
    ("typo", "meant"),
    [("weights", "weight"), ("flsuh", "flush"), ("Weight", "weight"), ("localstep", "local_step")],
)
def test_a_misspelt_keyword_is_refused(typo, meant):
    tx = ox.mixed_precision(ox.skip_nonfinite(window(2)))
    with pytest.raises(TypeError, match=f"would ignore `{typo}=`. Did you mean `{meant}=`"):
        tx.update(ZERO, tx.init(ZERO), ZERO, **{typo: 1})


def test_other_keywords_pass():
    def update(grads, state, params=None, *, weights, **_):
        return grads * weights, state

    tx = ox.accumulate(optax.GradientTransformationExtraArgs(lambda _: (), update), 1)
    others = dict.fromkeys(["value", "weight_decay", "height", "global_step", "step"], 1)
    assert tx.update(ZERO + 1, tx.init(ZERO), weights=3.0, **others)[0] == 3


class EveryOtherState(NamedTuple):
    ran: jax.Array
    inner: optax.OptState

    def stage(self):
        return Stage("every_other", inner="inner", ran=lambda: self.ran)


def every_other(inner):
    def update(grads, state, params=None, **extra):
        updates, new = inner.update(grads, state.inner, params, **extra)
        return jax.tree.map(lambda u: u * ~state.ran, updates), EveryOtherState(~state.ran, new)

    return optax.GradientTransformationExtraArgs(
        lambda params: EveryOtherState(jnp.asarray(False), inner.init(params)), update
    )


def test_a_new_wrapper_is_understood_through_its_state_alone():
    tx = every_other(ox.sgd(1.0))
    assert [bool(ox.has_updated(train(tx, ZERO, [1.0] * n)[1])) for n in (1, 2)] == [True, False]
    report = ox.audit(optax.chain(tx, optax.trace(0.9)), ZERO)
    assert [finding.kind for finding in report.findings] == ["moves-while-idle"]
    with pytest.raises(ValueError, match="Swap the two"):
        ox.accumulate(every_other(ox.mixed_precision(ox.sgd(1.0))), 2).init(jnp.float16(0))
