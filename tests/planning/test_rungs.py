"""Each rung of a ladder gives the ordinary step, also where it splits a stack into two loops."""

import math

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import optx_safe as ox
from optx_safe._engine.decisions import Decisions, Form
from optx_safe._ir.program import all_ops
from optx_safe._planning import budget
from optx_safe._planning.ladders import ladder
from tests.helpers import assert_close, quick, random_like
from tests.training.steps import TX, WIDTH, directly, error, l2, ordinary, run

MATRIX = jnp.zeros((WIDTH, WIDTH))
LAYERS = {
    "up": jnp.zeros((5, WIDTH, WIDTH)),
    "down": jnp.zeros((5, WIDTH, WIDTH)),
    "gain": jnp.zeros((5, WIDTH)),
}
PARAMS = random_like({"first": MATRIX, "shared": MATRIX, "last": MATRIX, "layers": LAYERS}, 0, 0.1)
X = random_like(jnp.zeros((192, WIDTH)), 1)


def model(reverse=False, wrap=lambda layer: layer, penalty=0):
    """The layers share a weight, read rows that an earlier piece makes, and hand out statistics."""

    def loss(params, x):
        def layer(x, own):
            w, shift = own
            h = jnp.tanh((x * w["gain"] + shift) @ w["up"])
            return x + jnp.sin(h @ w["down"] + x @ params["shared"]), h.mean()

        x = jnp.tanh(x @ params["first"])
        shifts = x[:5] / 2
        x, means = lax.scan(wrap(layer), x, (params["layers"], shifts), reverse=reverse)
        extra = penalty and penalty * l2(params)
        return error(x @ params["last"]) + means @ jnp.arange(5.0) + extra

    return loss


LAMB = optax.chain(optax.trace(0.9), optax.scale_by_trust_ratio(), optax.scale(-0.01))
CASES = {
    "plain": (TX, model(), {}, jax.jit),
    "called directly": (TX, model(), {}, directly),
    "in reverse, with a checkpoint": (TX, model(True, jax.checkpoint), {}, jax.jit),
    "micro-batches": (TX, model(), {"count": 2}, jax.jit),
    "micro-batches, called directly": (TX, model(), {"count": 2}, directly),
    "an L2 term": (TX, model(penalty=1), {}, jax.jit),
    "an optimizer of whole leaves": (LAMB, model(), {}, jax.jit),
    "a third pass": (optax.chain(TX, optax.clip_by_global_norm(0.01)), model(), {}, jax.jit),
}


def splits(plan):
    return [op.loop.split for op in all_ops(plan.schedule.program) if op.loop and op.loop.split]


def force_a_split(holds_all, pick, monkeypatch):
    def chosen(planner, *_):
        groups = 1 if holds_all and planner.lowering.step.batching.count > 1 else None
        start = planner.draft(Decisions(Form(), frozenset(), groups, 0 if holds_all else None))
        rungs = [rung.decisions for rung in ladder(planner.lowering, start)]
        if holds_all:
            rungs = [own for own in rungs if any(x.last_turns for x in own.form.keepings)]
        else:
            rungs = [own for own in rungs if own.held_layers]
        plan = planner.draft(rungs[pick]).within(math.inf)
        assert splits(plan)
        return plan

    monkeypatch.setattr(budget, "chosen", chosen)


@pytest.mark.parametrize("holds_all", [False, True], ids=["gradients", "residuals"])
@pytest.mark.parametrize("name", quick(CASES, "plain"))
def test_a_stack_in_two_loops_gives_the_ordinary_step(name, holds_all, monkeypatch):
    tx, loss, settings, call = CASES[name]
    force_a_split(holds_all, [1, 0, -1][list(CASES).index(name) % 3], monkeypatch)
    step = call(ox.train_step(tx, loss, max_norm=0.5, **settings))
    expected = run(ordinary(tx, loss, max_norm=0.5, **settings), tx, PARAMS, X)
    assert_close(run(step, tx, PARAMS, X), expected, rtol=2e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("holds_all", [False, True], ids=["gradients", "residuals"])
def test_two_loops_step_8_bit_state_as_one_loop_does(holds_all, monkeypatch):
    tx = ox.mixed_precision(ox.quantize_state(optax.sgd(0.1, 0.9)), residual_dtype="int8")
    half, x = optax.tree.cast((PARAMS, X), "bfloat16")

    def loss(params, x):
        return model()(*optax.tree.cast((params, x), "float32"))

    def moved():
        params, state, _ = run(jax.jit(ox.train_step(tx, loss, max_norm=0.5)), tx, half, x)
        return optax.tree.sub(ox.full_precision(params, state), optax.tree.cast(half, "float32"))

    expected = moved()
    force_a_split(holds_all, 1, monkeypatch)
    # A gradient that differs in its last bit may get the next code, which is some percent away.
    assert optax.tree.norm(optax.tree.sub(moved(), expected)) < 0.02 * optax.tree.norm(expected)
