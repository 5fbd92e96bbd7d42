"""One of two processes. Run as `python two_hosts_worker.py PORT PROCESS_ID`."""

import hashlib
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import optx_safe as ox

# By step, device and weight. One device overflows once.
GRADS = np.random.default_rng(0).normal(size=(5, 4, 3)).astype(np.float32)
GRADS[1, 2, 0] = np.inf
WEIGHTS = np.arange(20, dtype=np.float32).reshape(5, 4) % 7


def run():
    tx = ox.skip_nonfinite(ox.accumulate(ox.adadelta(), 2, axis_name="data"))

    def local_step(w, state, grads, weight):
        updates, state = tx.update(grads[0], state, w, weight=weight[0])
        return ox.apply_updates(w, updates), state

    with jax.set_mesh(jax.make_mesh((4,), ("data",))):
        w = jax.device_put(np.zeros(3, np.float32), P())
        state = tx.init(w)
        specs = jax.tree.map(lambda leaf: leaf.sharding.spec, state)
        step = jax.jit(
            jax.shard_map(
                local_step, in_specs=(P(), specs, P("data"), P("data")), out_specs=(P(), specs)
            )
        )
        for batch in zip(GRADS, WEIGHTS, strict=True):
            w, state = step(w, state, *jax.device_put(batch, P("data")))
    return {"w": np.asarray(w).tolist(), "skipped": int(np.asarray(state.total_notfinite))}


def train():
    """Steps a model with FSDP and tensor parallelism. Also returns a digest of the program."""

    def loss(params, x):
        for up, down in params:
            x += jnp.tanh(x @ up) @ down
        return jnp.mean(x**2)

    rng, tx = np.random.default_rng(1), optax.adam(0.01, eps=1e-3)
    params = [[np.float32(rng.normal(0, 0.1, (96, 96))) for _ in "ud"] for _ in range(3)]
    specs, settings = [[P("data", "model"), P("model", "data")]] * 3, {"count": 2, "max_norm": 0.1}
    step = ox.train_step(tx, loss, **settings)
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2)):
        params = jax.device_put(params, specs)
        arguments = (
            params,
            tx.init(params),
            jax.device_put(rng.random((8, 96), "float32"), P("data")),
        )
        shardings = jax.tree.map(lambda x: x.sharding, arguments)
        jitted = jax.jit(ox.train_step(tx, loss, in_shardings=shardings, **settings))
        program = jitted.lower(*arguments).as_text()
        params, state, _ = step(*arguments)
        info = step(params, state, arguments[2])[2]
    return {"loss": float(info["loss"]), "program": hashlib.sha256(program.encode()).hexdigest()}


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{sys.argv[1]}"
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(sys.argv[2]),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        initialization_timeout=120,
    )
    print("result", json.dumps(run() | train()))
    jax.distributed.shutdown()
