"""The verifier notices each kind of broken program. Nothing here is compiled."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from optx_safe._ir.loops import body_of, in_chunks, with_body
from optx_safe._ir.program import Program, Task, Var
from optx_safe._ir.row_loops import with_a_loop
from optx_safe._ir.slicing import Axis, Slicing
from optx_safe._ir.tracing import trace
from optx_safe._ir.verify import InvalidProgramError, verify

X = jax.ShapeDtypeStruct((24, 3), "float32")


def changed(program, position, **changes):
    ops = list(program.ops)
    ops[position] = ops[position].replace(**changes)
    return Program(program.inputs, ops, [*ops[-1].outputs])


def refused(program, text):
    with pytest.raises(InvalidProgramError, match=text):
        verify(program)


def plain():
    return trace(lambda x: lax.cos(lax.sin(x)), X)[0]


def in_a_loop(step=2, outer=1):
    program = plain()
    slicing = Slicing(program, 24 // outer, lambda _: False)
    slicing.follow({program.inputs[0]: Axis(0, outer)})
    return with_a_loop(slicing, step, {}, lambda body: body)


def test_values_are_made_once_and_before_they_are_read():
    program = plain()
    verify(program)
    refused(Program(program.inputs, program.ops[::-1], program.outputs), "read before")
    refused(Program(program.inputs, [*program.ops, program.ops[0]], program.outputs), "twice")
    refused(Program(program.inputs, program.ops[:1], program.outputs), "read before")


@pytest.mark.parametrize(
    "change",
    [
        lambda var: var.with_dtype(jnp.bfloat16),
        lambda var: var.with_length(0, 2),
        lambda var: Var(var.aval.update(memory_space=jax.memory.Space.Host)),
    ],
    ids=["dtype", "shape", "memory space"],
)
def test_an_operation_gives_the_type_that_it_claims(change):
    program = plain()
    refused(changed(program, 1, outputs=[change(program.outputs[0])]), "what it computes")


def test_the_error_shows_the_operation():
    with pytest.raises(InvalidProgramError) as caught:
        verify(changed(plain(), 1, task=Task()))
    assert caught.value.__notes__ == ["in float32[24,3] = cos float32[24,3]"]


@pytest.mark.parametrize("step", [2, 5])
def test_turns_cover_their_array(step):
    program = in_a_loop(step)
    verify(program)
    refused(changed(program, 0, loop=program.ops[0].loop._replace(turns=3)), "do not cover")


def test_chunks_of_a_loop_keep_the_outer_runs_of_its_rows():
    program = in_a_loop(step=1, outer=2)
    chunks = in_chunks(program.ops[0], 3)
    verify(Program(program.inputs, [chunks], program.outputs))
    reads = tuple(rows._replace(outer=1) for rows in chunks.loop.reads)
    wrong = chunks.replace(loop=chunks.loop._replace(reads=reads))
    refused(Program(program.inputs, [wrong], program.outputs), "do not cover")


def test_a_carry_keeps_its_type_and_has_a_start():
    program = trace(lambda x: lax.scan(lambda c, _: (lax.sin(c), None), x, length=2)[0], X)[0]
    (loop,) = program.ops
    verify(Program(program.inputs, [with_body(loop, body_of(loop))], program.outputs))
    refused(changed(program, 0, overwrites={}), "starts from nothing")
    refused(changed(program, 0, outputs=[loop.outputs[0].with_length(0, 2)]), "overwrites")


def test_a_body_is_verified_and_fits_its_call():
    program = trace(jax.jit(lax.sin), X)[0]
    (body,) = program.ops[0].bodies
    refused(changed(program, 0, bodies=[Program(body.inputs, [], body.outputs)]), "read before")
    other = trace(lax.sin, jax.ShapeDtypeStruct((2,), "float32"))[0]
    refused(changed(program, 0, bodies=[other]), "its body's inputs")
