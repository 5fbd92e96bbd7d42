"""What each pass makes of a gradient. Nothing here is compiled."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from optx_safe._engine import passes
from optx_safe._engine.decisions import Form
from optx_safe._engine.forward import Forward
from optx_safe._engine.gradient import Gradient
from optx_safe._engine.pieces import Pieces
from optx_safe._engine.tables import Table
from optx_safe._ir import tiling
from optx_safe._ir.building import task_op
from optx_safe._ir.fingerprint import Fingerprints
from optx_safe._ir.loops import body_of
from optx_safe._ir.program import Rows, Task, all_ops
from optx_safe._ir.tracing import trace
from optx_safe._ir.verify import InvalidProgramError
from tests.training.steps import blocks, error, l2, scanned, shape

X, LIST, STACK = shape(4, 80), [shape(80, 80)] * 3, shape(6, 80, 80)


def traced(loss, params, x=X):
    def with_gradients(params, x, number, seed):
        value, pull = jax.vjp(lambda params: loss(params, x), params)
        return value, pull(seed)

    program, _ = trace(with_gradients, params, x, shape(dtype="int32"), shape())
    *weights, batch, number, seed = program.inputs
    return Gradient(program, weights, [batch], number, seed, weights)


def prepared(*arguments):
    gradient = passes.prepared(traced(*arguments), "test", frozenset(), has_one_term=False)
    return passes.for_a_device(gradient)


def in_form(gradient, **form):
    return passes.in_form(passes.in_stacks(gradient), Form(**form), count=1)


def results_of(name, program):
    return [var for op in all_ops(program) if op.name == name for var in op.outputs]


def test_calls_are_opened_and_what_a_checkpoint_repeats_is_merged():
    gradient = prepared(jax.jit(lambda ws, x: error(jax.checkpoint(blocks)(ws, x))), LIST)
    assert not any(op.bodies for op in gradient.program.ops)
    assert len(results_of("tanh", gradient.program)) == 3


def test_each_use_of_a_weight_gives_a_term():
    gradient = prepared(lambda ws, x: error(blocks([ws[0], ws[1], ws[0]], x)), LIST)
    assert [len(gradient.terms.get(weight, ())) for weight in gradient.weights] == [2, 1, 0]


def test_the_term_of_a_lookup_is_not_rounded():
    table, ids = shape(9, 4, dtype="bfloat16"), shape(5, dtype="int32")
    gradient = prepared(lambda table, ids: table[ids].astype("float32").sum(), table, ids)
    assert [term.dtype for (term,) in gradient.terms.values()] == ["float32"]


def test_only_a_carry_that_is_a_running_sum_is_widened():
    def loss(w, x):
        def turn(carry, _):
            w, h = carry
            return (jnp.where(h[0, 0] > 0, w, 0), jnp.tanh(h @ w)), None

        return error(lax.scan(turn, (w, x), length=3)[0][1].astype("float32"))

    gradient = prepared(loss, shape(80, 80, dtype="bfloat16"), shape(4, 80, dtype="bfloat16"))
    backward = [op for op in gradient.program.ops if op.loop][-1]
    carries = {backward.outputs[i].shape: backward.outputs[i].dtype for i in backward.overwrites}
    assert carries == {(80, 80): "float32", (4, 80): "bfloat16"}


def stacked_shapes(stack):
    return [out.outer.shape for out in body_of(stack).outs if isinstance(out.how, Rows)]


def test_a_stack_keeps_only_its_carries_and_hands_out_one_term_by_rows():
    def loss(stack, x):
        return error(scanned(stack.swapaxes(0, 1), x)) + l2(stack)

    gradient = in_form(prepared(loss, shape(80, 6, 80)))
    (forward,), (backward,) = gradient.stacks(backward=False), gradient.stacks(backward=True)
    assert stacked_shapes(forward) == [(6, 4, 80)]
    (out,) = (out for out in body_of(backward).outs if isinstance(out.how, Rows))
    assert [[out.outer]] == list(gradient.terms.values()) and out.how.axis == 1


def test_groups_keep_only_the_carries_between_them():
    gradient = in_form(prepared(lambda *xs: error(scanned(*xs)), STACK), layer_groups=2)
    (forward,) = gradient.stacks(backward=False)
    assert forward.loop.turns == 2 and stacked_shapes(forward) == [(2, 4, 80)]


def test_a_table_in_blocks_is_a_stack_with_a_last_turn():
    def tied(table, ids):
        return jax.nn.logsumexp(table[ids] @ table.T, -1).sum()

    gradient = prepared(tied, shape(601, 8), shape(5, dtype="int32"))
    (stack,) = in_form(gradient, tables=(Table(gradient.weights[0], 0, 32),)).stacks(backward=True)
    assert [var.shape for var in stack.outputs] == [(601, 8)] and len(stack.bodies) == 2


def test_like_pieces_share_one_program_and_keep_only_what_crosses_a_cut():
    forward = Forward(prepared(lambda *xs: error(blocks(*xs)), LIST * 2))
    cuts = [op.outputs[0] for op in forward.ops if op.name == "add"][:-1]
    pieces = Pieces(forward, cuts, Fingerprints())
    assert [var.shape for var in pieces.checkpoints] == [(4, 80)] * 5
    assert (
        len({pieces.backward_stages(piece, True, frozenset())[0].program for piece in range(1, 5)})
        == 1
    )


@pytest.mark.parametrize(("change", "readers"), [(jnp.tanh, []), (jnp.fft.rfft, ["fft"])])
def test_a_finished_schedule_has_tiles_or_says_why_not(change, readers):
    body = trace(lambda x: jnp.abs(change(x @ x.T)).sum(), shape(512, 4))[0]
    task = task_op(Task(), body, body.inputs, body.outputs)
    sizes = tiling.Sizes(large=2**12, tile=2**12)
    schedule, whole = passes.finished(task, sizes)
    assert [one.reader for one in whole] == readers
    largest = max(var.size for var in results_of("dot_general", schedule))
    assert largest == (512**2 if readers else 2**12)


def test_a_pass_that_breaks_the_program_is_named(monkeypatch):
    def backwards(gradient):
        return gradient.with_ops(gradient.program.ops[::-1])

    monkeypatch.setattr(passes, "with_wide_sums", backwards)
    with pytest.raises(InvalidProgramError) as caught:
        prepared(lambda *xs: error(blocks(*xs)), LIST)
    assert "after the pass `backwards`" in caught.value.__notes__
