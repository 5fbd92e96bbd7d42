"""The levels of residuals, against a search through all choices."""

import itertools

import jax
import jax.numpy as jnp
import pytest

from optx_safe._ir import cost
from optx_safe._ir.pruning import part
from optx_safe._ir.rewriting import flattened
from optx_safe._ir.tracing import trace
from optx_safe._planning.residuals import levels
from tests.training.steps import shape


def backward(x, narrow, wide, gate, cotangent):
    def layer(x):
        h = x @ narrow
        return jnp.tanh(h @ wide) * (h @ gate)

    return jax.vjp(layer, x)[1](cotangent)


@pytest.mark.parametrize("by_rows", [False, True])
def test_at_each_price_some_level_is_the_cheapest_of_all_choices(by_rows):
    shapes = shape(512, 900), shape(900, 64), shape(64, 700), shape(64, 700), shape(512, 700)
    program = flattened(trace(backward, *shapes)[0])
    program = part(program, program.outputs)
    cotangents = program.reached([var for var in program.inputs if var.shape == (512, 700)])
    residuals = tuple(var for var in program.makers if var not in cotangents)
    seconds = {op.outputs[0]: own for op, own in cost.seconds_by_op(program).items()}

    choices = []
    for count in range(len(residuals) + 1):
        for kept in itertools.combinations(residuals, count):
            again = part(program, program.outputs, kept.__contains__).makers.keys() & residuals
            time = sum(seconds[var] for var in again)
            time += sum(cost.seconds_to_keep(var, program, by_rows) for var in kept)
            choices.append((sum(var.nbytes for var in kept), time))

    found = levels(program, residuals, by_rows)
    assert len(found) >= 3 and [var.shape for var in found[1].kept] == [(512, 64)]
    for price in (0, *(10.0**-exponent for exponent in range(6, 12))):
        best = min(time + price * size for size, time in choices)
        assert min(x.seconds + price * x.size for x in found) == pytest.approx(best, rel=1e-4)
