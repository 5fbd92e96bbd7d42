"""The cost model, against sums that are worked out by hand. Nothing here is compiled."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import pallas

from optx_safe._ir import cost, platforms
from optx_safe._ir.building import task_op
from optx_safe._ir.program import Task
from optx_safe._ir.rewriting import flattened
from optx_safe._ir.tracing import trace
from tests.training.steps import shape

N = 4096
MATRIX = shape(N, N, dtype="bfloat16")
BYTES, FLOPS = 2 * N * N, 2 * N**3
LAUNCH, BANDWIDTH, RATE = 3e-6, 2.8e12, 650e12  # Of an H100.


@pytest.fixture(autouse=True)
def _on_a_gpu():
    with platforms.assumed("cuda"):
        yield


def task(function, *arguments):
    body = flattened(trace(function, *arguments)[0])
    return task_op(Task(), body, body.inputs, body.outputs)


def test_a_product_waits_for_its_flops_or_else_for_its_operands():
    assert cost.seconds_of(task(lax.dot, MATRIX, MATRIX)) == pytest.approx(FLOPS / RATE + LAUNCH)
    narrow = task(lax.dot, shape(8, N, dtype="bfloat16"), MATRIX)
    assert cost.seconds_of(narrow) == pytest.approx((BYTES + 4 * 8 * N) / BANDWIDTH + LAUNCH)


def test_elementwise_operations_are_one_kernel():
    own = task(lambda x, y: jnp.tanh(x.astype("float32") * y).astype(x.dtype) + x, MATRIX, MATRIX)
    assert cost.seconds_of(own) == pytest.approx(3 * BYTES / BANDWIDTH + LAUNCH)
    assert cost.temporaries(own) == 0


def test_a_loop_copies_its_rows_in_each_turn():
    def layers(x, stack):
        return lax.scan(lambda x, w: (x @ w, None), x, stack)[0]

    turn = FLOPS / RATE + 2 * BYTES / BANDWIDTH + 3 * LAUNCH  # With the loop's own counter.
    found = cost.seconds_of(task(layers, MATRIX, shape(5, N, N, dtype="bfloat16")))
    assert found == pytest.approx(5 * turn)


def kernel(**settings):
    def body(x, y, result):
        result[...] = x[...] @ y[...]

    return pallas.pallas_call(body, MATRIX, **settings)


def test_a_kernel_counts_as_its_own_estimate_or_else_as_a_product():
    estimate = pallas.CostEstimate(flops=123, transcendentals=0, bytes_accessed=0)
    for call, expected in [
        (kernel(cost_estimate=estimate), 123),
        (kernel(), FLOPS),
        (jax.ffi.ffi_call("own_product", MATRIX), FLOPS),
    ]:
        assert cost.flops(trace(call, MATRIX, MATRIX)[0]) == expected


def test_what_a_checkpoint_repeats_is_no_part_of_the_plain_gradient():
    def loss(stack, x):
        layer = jax.checkpoint(lambda x, w: (jnp.tanh(x @ w), None))
        return lax.scan(layer, x, stack)[0].sum()

    program = flattened(trace(jax.grad(loss), shape(5, N, N), shape(N, N))[0])
    assert (cost.flops(program), cost.flops_without_replays(program)) == (20 * FLOPS, 15 * FLOPS)
