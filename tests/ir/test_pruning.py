import jax
import jax.numpy as jnp
from jax import lax

from optx_safe._ir.evaluation import evaluate
from optx_safe._ir.pruning import part
from optx_safe._ir.tracing import trace


def test_a_part_of_a_scan_keeps_the_carries_that_it_needs_and_no_print():
    def counting(a, b, c, xs):
        def turn(carry, x):
            a, b, c = carry
            jax.debug.print("{}", c)
            return (a + b, b * x, c + 1), None

        return lax.scan(turn, (a, b, c), xs, reverse=True)[0]

    xs = jnp.array([5.0, 3.0, 2.0])
    program, (a, _, _) = trace(counting, 0.0, 1.0, 0.0, xs)
    own = part(program, [a])
    given = dict(zip(program.inputs, (0.0, 1.0, 0.0, xs), strict=True))
    assert program.inputs[2] not in own.inputs and not own.has_effects
    assert evaluate(own, *map(given.get, own.inputs)) == [1 + 2 + 2 * 3]
