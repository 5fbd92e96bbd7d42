"""The order of wrappers: what is refused, and what `audit` finds."""

import jax.numpy as jnp
import optax
import pytest

import optx_safe as ox
from tests.helpers import train

SCALING = ox.loss_scaling(ox.sgd(1.0))
CLIP = optax.clip_by_global_norm(1.0)
HALF = jnp.ones(2, jnp.bfloat16)
AROUND_SCALING = [
    (ox.skip_spikes(SCALING), "skip_spikes: loss_scaling is inside it"),
    (ox.skip_nonfinite(ox.accumulate(SCALING, 1)), "skip_nonfinite: loss_scaling is inside it"),
    (optax.apply_if_finite(SCALING, 100), "apply_if_finite: loss_scaling is inside it"),
    (ox.skip_spikes(optax.chain(ox.guard(SCALING))), "skip_spikes: loss_scaling is inside it"),
    (optax.chain(CLIP, SCALING), "loss_scaling: a stage before it"),
    (optax.named_chain(("clip", CLIP), ("rest", SCALING)), "loss_scaling: a stage before it"),
    (
        optax.chain(optax.add_decayed_weights(0.1), ox.guard(SCALING)),
        "loss_scaling: a stage before",
    ),
]
MULTI_STEPS = optax.MultiSteps(ox.mixed_precision(ox.sgd(0.1)), 2), "MultiSteps: mixed_precision"


@pytest.mark.parametrize(("tx", "problem"), [*AROUND_SCALING, MULTI_STEPS])
def test_init_builds_a_state_that_may_have_been_saved_and_update_refuses_it(tx, problem):
    state = ox.guard(tx).init(HALF)
    with pytest.raises(ValueError, match=f"(?s){problem}.*from_plain_state"):
        ox.guard(tx).update(HALF, state, HALF)
    (found,) = (one for one in ox.audit(ox.guard(tx), HALF).findings if one.kind == "wrong-order")
    assert found.summary.startswith(problem)


@pytest.mark.parametrize(("tx", "problem"), AROUND_SCALING)
def test_scale_loss_refuses_it_with_no_wrapper_outside(tx, problem):
    with pytest.raises(ValueError, match=f"^scale_loss: {problem}"):
        ox.scale_loss(1.0, tx.init(HALF))


def test_scale_loss_refuses_a_group_that_nothing_would_unscale():
    def state(other):
        return optax.partition({0: SCALING, 1: other}, [0, 1]).init([1.0, 1.0])

    assert ox.scale_loss(1.0, state(optax.set_to_zero())) == 2**15
    with pytest.raises(ValueError, match=r"^scale_loss: only one group"):
        ox.scale_loss(1.0, state(optax.adam(0.1)))


def test_clipping_inside_and_a_measurement_before_are_fine():
    inner = ox.loss_scaling(optax.chain(CLIP, ox.sgd(1.0)))
    tx = ox.mixed_precision(optax.chain(optax.snapshot("norm", optax.tree.norm), inner))
    w = jnp.float16(0)
    assert train(tx, w, [ox.scale_loss(0.5, tx.init(w)).astype(w.dtype)])[0] == -0.5


@pytest.mark.slow
def test_the_manuals_order_and_stages_side_by_side_raise_no_alarm():
    inner = ox.accumulate(ox.skip_spikes(ox.quantize_state(optax.adam(0.1))), 2)
    groups = {0: ox.mixed_precision(ox.loss_scaling(inner)), 1: ox.skip_nonfinite(ox.sgd(0.1))}
    assert not ox.audit(groups[0], HALF).findings
    tx, params = ox.guard(optax.partition(groups, [0, 1])), [HALF, jnp.ones(2)]
    assert not ox.has_updated(tx.init(params))
    # The order is sound. Nothing unscales the second group's gradients, though.
    assert [one.kind for one in ox.audit(tx, params).findings] == ["depends-on-loss-scale"]


SCHEDULE = optax.linear_schedule(1.0, 0.1, 10)


@pytest.mark.parametrize(
    ("tx", "too_fast"),
    [
        (optax.chain(ox.accumulate(optax.identity(), 3), ox.sgd(SCHEDULE)), True),
        (optax.chain(optax.apply_every(3), optax.sgd(SCHEDULE)), True),
        (optax.chain(optax.scale_by_schedule(SCHEDULE), ox.accumulate(ox.sgd(1.0), 3)), True),
        (optax.chain(ox.accumulate(optax.identity(), 3), ox.sgd(0.1)), False),
        (ox.skip_nonfinite(ox.accumulate(ox.sgd(SCHEDULE), 3)), False),
    ],
)
def test_audit_finds_a_schedule_that_counts_micro_batches(tx, too_fast):
    kinds = [finding.kind for finding in ox.audit(tx, jnp.ones(2)).findings]
    assert kinds == ["schedule-counts-calls"] * too_fast
