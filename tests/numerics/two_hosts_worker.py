"""One of two processes. Run as `python two_hosts_worker.py PORT PROCESS_ID`."""

import json
import sys

import jax
import numpy as np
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
    print("result", json.dumps(run()))
    jax.distributed.shutdown()
