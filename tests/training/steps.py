"""The ordinary step, in plain JAX and Optax, for `train_step` to be compared with."""

import jax
import jax.numpy as jnp
import optax
from jax import lax

import optx_safe as ox
from tests.helpers import assert_close, random_like

WIDTH = 72  # A matrix then has more weights than the engine takes for small.
TX = optax.sgd(0.1, 0.9)
DESCENT = optax.sgd(1.0)
X = random_like(jnp.zeros((4, WIDTH)), 0)
LIST = random_like([jnp.zeros((WIDTH, WIDTH))] * 3, 1, 0.1)
STACK = random_like(jnp.zeros((6, WIDTH, WIDTH)), 2, 0.1)


def layer(x, w):
    return x + jnp.tanh(x @ w)


def blocks(ws, x):
    for w in ws:
        x = layer(x, w)
    return x


def scanned(ws, x, **settings):
    return lax.scan(lambda x, w: (layer(x, w), None), x, ws, **settings)[0]


def rms_norm(x):
    return x * lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)


def error(x):
    return jnp.mean(x**2)


def l2(params):
    return 0.01 * sum(jnp.sum(w**2) for w in jax.tree.leaves(params))


def ordinary(*arguments, **settings):
    return jax.jit(uncompiled(*arguments, **settings))


def uncompiled(tx, loss, count=1, max_norm=None, **_):
    """At large sizes only this is a reference: XLA's own fusions have given wrong gradients."""

    def step(params, state, batch, *args):
        parts = [jax.tree.map(lambda x, i=i: x[i::count], batch) for i in range(count)]
        each = [jax.value_and_grad(loss)(params, part, *args) for part in parts]
        value, grads = jax.tree.map(lambda *terms: sum(terms) / count, *each)
        info = {"loss": value, "norm": optax.tree.norm(grads), "skipped": jnp.asarray(False)}
        if max_norm:
            grads = optax.clip_by_global_norm(max_norm).update(grads, ())[0]
        updates, state = optax.with_extra_args_support(tx).update(grads, state, params, value=value)
        return optax.apply_updates(params, updates), state, info

    return step


def run(step, tx, params, *inputs, steps=2):
    state = tx.init(params)
    for _ in range(steps):
        params, state, info = step(params, state, *inputs)
    return params, state, info


def assert_ordinary(tx, loss, params, *inputs, call=jax.jit, **settings):
    found = run(call(ox.train_step(tx, loss, **settings)), tx, params, *inputs)
    expected = run(ordinary(tx, loss, **settings), tx, params, *inputs)
    assert_close(found, expected, rtol=2e-4, atol=1e-5)


def plan_of(tx, loss, params, *inputs, **settings):
    step = ox.train_step(tx, loss, **settings)
    return step.plan(params, jax.eval_shape(tx.init, params), *inputs)


def compiled_peak(step, *arguments):
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*arguments).compile()
    memory = compiled.memory_analysis()
    fresh = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + fresh + memory.temp_size_in_bytes


def gradient_of(step, params, *inputs):
    """For a `step` of `DESCENT`."""
    return optax.tree.sub(params, step(params, DESCENT.init(params), *inputs)[0])


def on_a_mesh(kind):
    return jax.set_mesh(jax.make_mesh((4,), ("data",), (getattr(jax.sharding.AxisType, kind),)))


def looked_up(table, ids):
    """An explicit mesh has to be told where the rows go."""
    if not jax.sharding.get_abstract_mesh().explicit_axes:
        return table[ids]
    return table.at[ids].get(out_sharding=jax.P(*jax.typeof(ids).sharding.spec))


def directly(step):
    return step


def shape(*sizes, dtype="float32"):
    return jax.ShapeDtypeStruct(sizes, dtype)
