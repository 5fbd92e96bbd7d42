"""What is lowered for each platform runs here, on the CPU."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import export

import optx_safe as ox
from tests.helpers import TRANSFORMATIONS, assert_close, in_turn, make_step, random_like, train

# Large enough to take turns on the CPU.
PARAMS = random_like([jnp.ones((256, 256), dtype) for dtype in ("float16", "bfloat16")], 0)
GRADS = [random_like(PARAMS, seed, 0.1) for seed in range(1, 5)]


def exported_step(tx, platform, shapes=lambda leaves: leaves):
    leaves, treedef = jax.tree.flatten((PARAMS, tx.init(PARAMS), PARAMS))
    flat = jax.jit(lambda *leaves: jax.tree.leaves(make_step(tx)(*treedef.unflatten(leaves))))
    anywhere = [export.DisabledSafetyCheck.platform()]
    exported = export.export(flat, platforms=[platform], disabled_checks=anywhere)(*shapes(leaves))
    restored, results = export.deserialize(exported.serialize()), treedef.children()[:2]
    assert restored.platforms == (platform,)

    def step(*arguments):
        return jax.tree_util.treedef_tuple(results).unflatten(
            restored.call(*jax.tree.leaves(arguments))
        )

    return step, exported.mlir_module()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "platform"), in_turn(TRANSFORMATIONS, ["cuda", "tpu"]))
def test_each_platforms_program_gives_the_cpus_results(name, platform):
    tx = TRANSFORMATIONS[name]
    found = train(tx, PARAMS, GRADS, lambda _: jax.jit(exported_step(tx, platform)[0]))
    assert_close(found[0], train(tx, PARAMS, GRADS)[0], rtol=2**-7, atol=2**-14)
    assert all(
        (a != b).mean() < 1e-3 for a, b in zip(found[0], train(tx, PARAMS, GRADS)[0], strict=True)
    )


def test_rocm_gets_the_branch_order_of_cuda():
    def operations(platform):
        text = exported_step(TRANSFORMATIONS["accumulate"], platform)[1]
        return re.findall(r"stablehlo\.\w+|call @", text)

    assert operations("rocm") == operations("cuda") != operations("tpu")


@pytest.mark.slow
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_symbolic_shapes(name):
    tx, (rows,) = TRANSFORMATIONS[name], export.symbolic_shape("rows")

    def symbolic(leaves):
        return [
            jax.ShapeDtypeStruct((rows, x.shape[1]), x.dtype) if x.ndim == 2 else x for x in leaves
        ]

    found = train(tx, PARAMS, GRADS, lambda _: jax.jit(exported_step(tx, "cpu", symbolic)[0]))
    assert_close(found[0], train(tx, PARAMS, GRADS)[0], rtol=2**-7, atol=2**-14)


def test_a_symbolic_size_as_the_weight():
    tx = ox.skip_nonfinite(ox.accumulate(ox.sgd(1.0), 2))

    def both(x, y):
        state = tx.update(x.mean(), tx.init(0.0), weight=x.shape[0])[1]
        return tx.update(y.mean(), state, weight=y.shape[0])[0]

    shapes = [jax.ShapeDtypeStruct((size,), "float32") for size in export.symbolic_shape("a, b")]
    assert export.export(jax.jit(both))(*shapes).call(jnp.full(1, 4.0), jnp.zeros(3)) == -1
