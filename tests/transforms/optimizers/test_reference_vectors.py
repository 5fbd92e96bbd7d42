"""Runs recorded from TensorFlow, Keras, PyTorch, Paddle and Optax."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx_safe as ox
from tests.helpers import cases, enable_x64, make_step


def like_the_peer(case):
    hyper = dict(case["hyper"])
    rates = hyper.pop("learning_rate")
    rate = (lambda count: jnp.asarray(rates)[count]) if isinstance(rates, list) else rates
    maximize = [optax.scale(-1.0)] if hyper.pop("maximize", False) else []
    if "keras" not in case["peer"]:
        return optax.chain(*maximize, getattr(ox, case["kind"])(rate, **hyper))
    decay = hyper.pop("weight_decay", 0.0)
    if case["kind"] == "adadelta":
        return optax.chain(
            ox.scale_by_adadelta(**hyper), optax.add_decayed_weights(decay), ox.sgd(rate)
        )
    velocity = [optax.scale_by_learning_rate(rate, flip_sign=False), ox.sgd(1.0, **hyper)]
    return optax.chain(*velocity, *([optax.add_decayed_weights(-rate * decay)] if decay else []))


@pytest.mark.parametrize("case", cases("adadelta", "sgd"), ids=lambda case: case["id"])
def test_optimizer(case, variant):
    with enable_x64(case["dtype"] == "float64"):
        tx = like_the_peer(case)
        params = jnp.asarray(case["params"], case["dtype"])
        state, step = tx.init(params), variant(make_step(tx))
        for grad, expected in zip(case["grads"], case["expected"], strict=True):
            params, state = step(params, state, jnp.asarray(grad, case["dtype"]))
            np.testing.assert_allclose(params, expected, rtol=case["rtol"], atol=case["atol"])


@pytest.mark.slow
@pytest.mark.parametrize("case", cases("accumulator"), ids=lambda case: case["id"])
def test_accumulator(case, variant):
    with enable_x64(case["dtype"] == "float64"):
        acc = ox.accumulator(case["reduction"].lower(), dtype=case["dtype"], shape=case["shape"])
        first = next(op["grad"] for op in case["ops"] if op["op"] == "apply")
        state = acc.init(jnp.asarray(first, case["dtype"]))
        for op in case["ops"]:
            if op["op"] == "set_global_step":
                state = state._replace(global_step=op["step"])
            elif op["op"] == "apply":
                state = replay_apply(acc, variant(acc.add), state, op, case["dtype"])
            elif "error" in op:
                # Nothing blocks here: the caller compares `count` with what it requires.
                assert not 1 <= op["num_required"] <= state.count
            else:
                result, state = variant(acc.take)(state)
                np.testing.assert_allclose(result, op["expected"], case["rtol"], case["atol"])
            assert state.count == op["num_accumulated"]


def replay_apply(acc, add, state, op, dtype):
    grad = jnp.asarray(op["grad"], dtype)

    def apply():
        current = state
        if state.count == 0 and grad.shape != state.acc_grads.shape:
            current = acc.init(grad)._replace(global_step=state.global_step)
        return add(current, grad, local_step=op["local_step"])

    # TensorFlow drops a stale gradient unseen. Shapes are static here, so it is refused.
    if "error" in op or (state.count > 0 and grad.shape != state.acc_grads.shape):
        assert "error" in op or op["local_step"] < state.global_step
        with pytest.raises(ox.ShapeError):
            apply()
        return state
    return apply()
