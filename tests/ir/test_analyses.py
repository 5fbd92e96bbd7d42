"""Liveness, fingerprints and contexts. Nothing here is compiled."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from optx_safe._ir.building import Builder
from optx_safe._ir.evaluation import evaluate
from optx_safe._ir.fingerprint import Fingerprints
from optx_safe._ir.program import Program, last_uses
from optx_safe._ir.pruning import can_run_again, without_dead_code
from optx_safe._ir.tracing import trace

X = jax.ShapeDtypeStruct((3,), "float32")


def names(ops):
    return [op.name for op in ops]


def forked(x):
    a = lax.sin(x)
    jax.debug.callback(print, lax.exp(a))
    lax.tan(a)
    return lax.cos(a)


def test_what_is_live():
    program, result = trace(forked, X)
    sine = program.ops[0].outputs[0]
    assert names(program.live([result])) == ["sin", "cos"]
    assert names(program.live([result], is_known=lambda var: var is sine)) == ["cos"]
    assert names(program.live([], program.effects)) == ["sin", "exp", "debug_callback"]
    assert names(without_dead_code(program).ops) == ["sin", "exp", "debug_callback", "cos"]
    assert program.sources(result) == {result, sine, *program.inputs}
    assert last_uses(op.inputs for op in program.ops)[sine] == 4


def test_an_operation_is_narrowed_once_when_all_its_readers_are_known():
    def halves(x):
        a, b = jax.jit(lambda x: (lax.sin(x), lax.cos(x)))(x)
        return lax.exp(a), lax.log(lax.neg(b))

    program, results = trace(halves, X)
    seen = []
    program.live(results, narrowed=lambda op, needed: seen.append((op.name, len(needed))) or op)
    assert seen == [("log", 1), ("neg", 1), ("exp", 1), ("jit", 2)]


def test_a_print_can_be_left_out_and_a_callback_cannot():
    (printing,) = trace(jax.jit(forked), X)[0].ops
    (calling,) = trace(jax.jit(lambda x: jax.pure_callback(abs, X, x)), X)[0].ops
    assert can_run_again(printing) and not can_run_again(calling)


def tagged(x, tag):
    with set_xla_metadata(tag=tag):
        return lax.sin(x)


FAMILIES = {
    "literal": lambda x, k: x * float(k),
    "sign of zero": lambda x, k: x.at[jnp.arange(2)].get(
        mode="fill", fill_value=0.0 * (1 - k / 2 * 3)
    ),
    "attribute": lambda x, k: lax.composite(lambda x, *, k: -x, name="own.op")(x, k=k),
    "inside a call": lambda x, k: jax.jit(lambda x: lax.integer_pow(x, 2 + k))(x),
    "test of a loop": lambda x, k: lax.while_loop(lambda x: x[0] < float(k), lax.exp, x),
    "context": tagged,
}


@pytest.mark.parametrize("name", FAMILIES)
def test_programs_are_shared_only_if_they_are_equal(name):
    fingerprints = Fingerprints()
    first, same, other = (trace(lambda x, k=k: FAMILIES[name](x, k), X)[0] for k in (0, 0, 1))
    assert [*map(fingerprints.shared, (first, same, other))] == [first, first, other]


def test_what_is_written_in_the_place_of_an_operation_gets_its_context():
    program, result = trace(lambda x: tagged(x, "own"), X)
    builder = Builder()
    with builder.in_place_of(program.ops[0]):
        half = builder.cast(result, jnp.bfloat16)
    wide = builder.cast(half, jnp.float32)
    longer = Program(program.inputs, [*program.ops, *builder.ops], [wide])
    equations = jax.make_jaxpr(lambda x: evaluate(longer, x))(X).eqns
    assert [bool(equation.ctx.xla_metadata) for equation in equations] == [True, True, False]


def test_zeros_live_in_the_memory_of_their_type():
    _, result = trace(lambda x: jax.device_put(x, jax.memory.Space.Host), X)
    builder = Builder()
    zeros = Program([], builder.ops, [builder.zeros(result)])
    assert trace(lambda: evaluate(zeros))[1][0].memory_space == jax.memory.Space.Host
