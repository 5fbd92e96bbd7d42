"""Taking an update apart by leaf and by pass. Nothing here is compiled."""

import jax.numpy as jnp

from optx_safe._engine import rows
from optx_safe._engine.update import Ownership, Update
from optx_safe._ir.fingerprint import Fingerprints
from optx_safe._ir.rewriting import flattened
from optx_safe._ir.tracing import trace
from tests.training.steps import shape

LEAVES = [shape(80, 80)] * 2


def taken_apart(new_weights):
    program = flattened(trace(new_weights, LEAVES, LEAVES)[0])
    weights, grads = program.inputs[:2], program.inputs[2:]
    ownership = Ownership(dict(zip(program.inputs, weights * 2, strict=True)))
    for op in program.ops:
        ownership.see(op)
    sums = dict(zip(weights, grads, strict=True))
    overwrites = dict(zip(program.outputs, weights, strict=True))
    return Update(program, ownership, sums, overwrites, Fingerprints()), ownership


def descended(ws, gs):
    return [w - g for w, g in zip(ws, gs, strict=True)]


def normalised(gs):
    norm = jnp.sqrt(sum(jnp.sum(g**2) for g in gs))
    return [g / norm for g in gs]


def test_each_shared_value_that_needs_the_one_before_adds_a_pass():
    assert taken_apart(descended)[0].passes == 1
    assert taken_apart(lambda ws, gs: descended(ws, normalised(gs)))[0].passes == 2
    assert taken_apart(lambda ws, gs: descended(ws, normalised(normalised(gs))))[0].passes == 3


def test_only_the_last_pass_writes_and_like_leaves_share_its_program():
    update, _ = taken_apart(lambda ws, gs: descended(ws, normalised(gs)))
    first, second = update.leaves
    assert [var.shape for var in update.job(first, 0).writes] == [()]
    assert update.job(first, 1).overwrites
    assert update.job(first, 1).program is update.job(second, 1).program


def test_leaves_that_meet_whole_are_found():
    update, ownership = taken_apart(lambda ws, gs: descended(ws, gs[::-1]))
    assert ownership.joined == set(update.sums)


def test_a_job_goes_by_rows_along_the_axes_that_it_does_not_join():
    update, _ = taken_apart(lambda ws, gs: descended(ws, [g / g.max(1)[:, None] for g in gs]))
    weight = update.leaves[0]
    job = update.job(weight, 0)
    access = rows.Access.of(job, update.sums[weight])
    assert rows.by_rows(job.program, access, 0) and not rows.by_rows(job.program, access, 1)
