"""The ordinary step, in plain JAX and Optax, for `train_step` to be compared with."""

import jax
import jax.numpy as jnp
import optax

import optx_safe as ox
from tests.helpers import assert_close


def ordinary(tx, loss, count=1, max_norm=None):
    def step(params, state, batch, *args):
        parts = [jax.tree.map(lambda x, i=i: x[i::count], batch) for i in range(count)]
        each = [jax.value_and_grad(loss)(params, part, *args) for part in parts]
        value, grads = jax.tree.map(lambda *terms: sum(terms) / count, *each)
        info = {"loss": value, "norm": optax.tree.norm(grads), "skipped": jnp.asarray(False)}
        if max_norm:
            grads = optax.clip_by_global_norm(max_norm).update(grads, ())[0]
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, info

    return jax.jit(step)


def run(step, tx, params, *inputs, steps=2):
    state = tx.init(params)
    for _ in range(steps):
        params, state, info = step(params, state, *inputs)
    return params, state, info


def assert_ordinary(tx, loss, params, *inputs, call=jax.jit, **settings):
    """Returns the plan."""
    step = ox.train_step(tx, loss, **settings)
    found = run(call(step), tx, params, *inputs)
    expected = run(ordinary(tx, loss, **settings), tx, params, *inputs)
    assert_close(found, expected, rtol=2e-4, atol=1e-5)
    return step.plan(params, tx.init(params), *inputs)


def directly(step):
    return step
