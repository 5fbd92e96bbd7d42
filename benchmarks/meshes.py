"""`train_step` beside hand-tuned Optax, compiled for eight H100s."""

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
from jax.sharding import AxisType

from benchmarks import pages
from benchmarks.h100 import H100Compiler, cards, default_budget
from benchmarks.plain_llama import LLAMA_8B, Sharded
from benchmarks.real_cases import HAND_TUNED, Case
from examples.llama import Config

_LLAMA_70B = Config(128_256, 8192, 28_672, 80, 64, 8)
_FSDP, _BOTH = Sharded("data", "data"), Sharded("data", "data", "model")


class _Row(NamedTuple):
    config: Config
    sharded: Sharded
    kind: AxisType
    memory: float | None
    has_a_baseline: bool = True


ROWS = {
    "8B, FSDP, by default": _Row(LLAMA_8B, _FSDP, AxisType.Auto, None),
    "8B, FSDP, automatic": _Row(LLAMA_8B, _FSDP, AxisType.Auto, 13e9),
    "8B, FSDP, explicit": _Row(LLAMA_8B, _FSDP, AxisType.Explicit, 13e9),
    "8B, 4 x 2, automatic": _Row(LLAMA_8B, _BOTH, AxisType.Auto, 13e9),
    "8B, 4 x 2, explicit": _Row(LLAMA_8B, _BOTH, AxisType.Explicit, 13e9),
    "70B, FSDP, automatic": _Row(_LLAMA_70B, _FSDP, AxisType.Auto, 75e9, has_a_baseline=False),
}


def sharded_shapes(shapes: Any, case: Case, mesh: jax.sharding.Mesh) -> Any:
    """Each array of the state is split as its weight is, but for the axes that it lacks."""
    weights = dict(jax.tree.leaves_with_path(shapes[0]))
    specs = dict(jax.tree.leaves_with_path(case.model.specs()))

    def placed(like: Any, spec: Iterable[Any]) -> jax.ShapeDtypeStruct:
        sharding = jax.NamedSharding(mesh, jax.P(*spec))
        return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding)

    def as_its_weight(path: Any, like: Any) -> jax.ShapeDtypeStruct:
        name = jax.tree_util.keystr(path)
        own = [
            x for x in weights if jax.tree_util.keystr(x) in name and weights[x].ndim == like.ndim
        ]
        sizes = zip(specs[own[0]], weights[own[0]].shape, like.shape, strict=False) if own else ()
        return placed(like, (axis if whole == size else None for axis, whole, size in sizes))

    params, state = (jax.tree.map_with_path(as_its_weight, tree) for tree in shapes[:2])
    return params, state, placed(shapes[2], [case.model.sharded.rows])


def on_eight_h100s(compiler: H100Compiler, names: Iterable[str] = ()) -> str:
    rows = []
    for name in names or ROWS:
        config, sharded, kind, memory, has_a_baseline = ROWS[name]
        devices = cards(8).reshape(-1, 2 if sharded.heads else 1)
        mesh = jax.sharding.Mesh(devices, ("data", "model"), (kind, kind))
        case = Case(config, 8, 4096, written={"sharded": sharded})
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            step, shapes = case.ours(memory="least")
            shapes = sharded_shapes(shapes, case, mesh)
            memory = memory or default_budget(step.plan(*shapes).peak_bytes)
            step, _ = case.ours(
                memory=memory, in_shardings=jax.tree.map(lambda x: x.sharding, shapes)
            )
            planned, ours = step.plan(*shapes).peak_bytes, compiler.figures(step, shapes)
            beside = ["-"] * 3
            if has_a_baseline:
                step, shapes = case.hand_tuned()
                theirs = compiler.figures(step, sharded_shapes(shapes, case, mesh))
                ratios = ours.seconds / theirs.seconds, ours.sent / theirs.sent
                beside = [
                    f"{theirs}, {theirs.sent / 1e9:.0f} GB sent",
                    *(f"{x:.2f}" for x in ratios),
                ]
        own = (
            f"{memory / 1e9:.0f} GB",
            f"{planned / 1e9:.1f} GB",
            f"{ours}, {ours.sent / 1e9:.0f} GB sent",
        )
        rows.append([name, *own, *beside])
        print(rows[-1], file=sys.stderr, flush=True)
    columns = "`memory`", "`plan`", "`train_step`", HAND_TUNED, "Time, over that", "Sent"
    return pages.table(["Llama 3.1, mesh", *columns], rows)
