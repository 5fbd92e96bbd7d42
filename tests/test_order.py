"""The order of wrappers: what `init` refuses or warns of, and `audit` finds."""

import jax
import jax.numpy as jnp
import optax
import pytest

import optx_safe as ox
from tests.helpers import assert_close, make_step

SCALING = ox.loss_scaling(ox.sgd(0.01))
HALF = jnp.ones(2, jnp.bfloat16)


@pytest.mark.parametrize("skip", [ox.skip_spikes, ox.skip_nonfinite])
@pytest.mark.parametrize("between", [lambda tx: tx, lambda tx: optax.chain(ox.accumulate(tx, 1))])
def test_a_skip_outside_loss_scaling_is_warned_of_and_an_overflow_reaches_the_scale(skip, between):
    tx, w = ox.mixed_precision(skip(between(SCALING))), jnp.float16(3)
    with pytest.warns(UserWarning, match=r"Swap the two: loss_scaling\(skip_"):
        state = tx.init(w)

    def step(_, carry):
        return make_step(tx)(*carry, jax.grad(lambda w: ox.scale_loss(w**2, carry[1]))(carry[0]))

    # The scale is halved twice, and each other step takes 2% off.
    found = ox.full_precision(*jax.lax.fori_loop(0, 500, step, (w, state)))
    assert_close(found, 3 * 0.98**498, rtol=0.01)


@pytest.mark.parametrize(
    ("tx", "names"),
    [
        (optax.apply_if_finite(SCALING, 3), "apply_if_finite: loss_scaling"),
        (ox.skip_spikes(optax.chain(ox.guard(SCALING))), "skip_spikes: loss_scaling"),
        (optax.MultiSteps(ox.mixed_precision(ox.sgd(0.1)), 2), "MultiSteps: mixed_precision"),
    ],
)
def test_audit_and_any_wrapper_of_ours_find_it(tx, names):
    with pytest.warns(UserWarning, match=f"{names} is inside it"):
        ox.guard(tx).init(HALF)
    (found,) = (one for one in ox.audit(tx, HALF).findings if one.kind == "wrong-order")
    assert found.summary.startswith(names) and found.remedy.startswith("Swap")


def test_the_manuals_order_and_stages_side_by_side_raise_no_alarm():
    inner = ox.accumulate(ox.skip_spikes(ox.quantize_state(optax.adam(0.1))), 2)
    groups = {0: ox.mixed_precision(ox.loss_scaling(inner)), 1: ox.skip_nonfinite(ox.sgd(0.1))}
    assert not ox.audit(groups[0], HALF).findings
    tx, params = ox.guard(optax.partition(groups, [0, 1])), [HALF, jnp.ones(2)]
    assert not ox.has_updated(tx.init(params))
    # The order is sound. Nothing unscales the second group's gradients, though.
    assert [one.kind for one in ox.audit(tx, params).findings] == ["depends-on-loss-scale"]
