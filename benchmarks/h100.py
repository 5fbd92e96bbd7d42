"""Compiling for an H100 that need not be present."""

import pkgutil
import sys
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.topologies import get_topology_desc

from benchmarks import clock
from benchmarks.timing import peak_bytes

# The H100 SXM's published figures, as a GpuTargetConfigProto.
_TARGET = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 12 }
runtime_version { major: 13 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  device_memory_size: 85000000000  memory_bandwidth: 3352320000000
}
"""
_LIMIT = 63_750_000_000  # JAX takes three quarters of a card by default.
_CUDNN_CALLS = "jax._src.cudnn.fused_attention_stablehlo._custom_name_maps"


class Figures(NamedTuple):
    peak: int
    seconds: float  # By the clock.
    sent: float = 0  # The bytes over each device's links.

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.peak / 1e9:.1f} GB"


def default_budget(least: int) -> int:
    """A compiler has no device to ask, so it is worked out here."""
    return least + max(_LIMIT - least, 0) // 2


def cards(count: int) -> np.ndarray:
    """Of one host."""
    topology = get_topology_desc("h100", "cuda", target_config=_TARGET, topology=f"1x1x{count}")
    return np.array(topology.devices)


class H100Compiler:
    """cuDNN builds its kernels only beside a driver. Under another name, its calls stay opaque."""

    def __init__(self) -> None:
        mesh = jax.sharding.Mesh(cards(1), "x")
        self.sharding = jax.NamedSharding(mesh, jax.P())
        self.options: dict[str, Any] = {
            "xla_gpu_autotune_level": 0,
            "xla_gpu_mock_custom_calls": True,
        }
        self._tasks: dict[str, Figures] = {}
        names = pkgutil.resolve_name(_CUDNN_CALLS)
        names |= {kind: name.removeprefix("__cudnn$") for kind, name in names.items()}

    def placed(self, shapes: Any) -> Any:
        def place(x: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding or self.sharding)

        return jax.tree.map(place, shapes)

    def figures(self, step: Any, shapes: Any, card: clock.Card = clock.H100) -> Figures:
        """With the parameters and the state donated."""
        traced = jax.jit(step, donate_argnums=(0, 1)).trace(*self.placed(shapes))
        compiled = traced.lower(lowering_platforms=("cuda",)).compile(self.options)
        text = compiled.as_text() or ""
        seconds, peak = clock.seconds(text, card), peak_bytes(compiled.memory_analysis())
        found = Figures(peak, seconds.total(), clock.bytes_sent(text))
        parts = ", ".join(f"{limit} {amount:.3g}" for limit, amount in seconds.items())
        print(f"{found}: {parts}", file=sys.stderr, flush=True)
        return found

    def direct_figures(self, step: Any, shapes: Any) -> tuple[Figures, int]:
        """Of a direct call, with the number of programs that it compiles. Python takes no time.

        The peak is the most that is alive between two calls, plus that call's own peak.
        """
        arguments = self.placed(shapes)
        calls = step._direct.prepared(*arguments[:3], arguments[3:], {}).calls
        alive, peak, seconds = {var: var.nbytes for var in calls.inputs}, 0, 0.0
        borrowed = set(calls.inputs) - set(calls.successors)
        programs: dict[Any, Figures] = {}
        for call in calls.calls:
            dead = {var for var in call.last_used - borrowed if var in alive}
            key = id(call.kind), call.reusable(dead, calls.successors)
            if key not in programs:
                task: Any = call.kind.compiled(key[1], ())
                programs[key] = self._of_a_task(
                    task.lower(
                        *self.placed([jax.ShapeDtypeStruct(x.shape, x.dtype) for x in call.inputs])
                    )
                )
            peak = max(peak, sum(alive.values()) + programs[key].peak)
            seconds += programs[key].seconds
            alive |= {var: var.nbytes for var in call.outputs}
            for var in call.last_used - borrowed:
                alive.pop(var, None)
        return Figures(peak, seconds), len(programs)

    def _of_a_task(self, lowered: Any) -> Figures:
        """Less its arguments. Steps with the same leaves share the optimizer's programs."""
        if (text := lowered.as_text()) not in self._tasks:
            compiled = lowered.compile(self.options)
            memory = compiled.memory_analysis()
            more = peak_bytes(memory) - memory.argument_size_in_bytes
            self._tasks[text] = Figures(more, clock.seconds(compiled.as_text()).total())
        return self._tasks[text]
