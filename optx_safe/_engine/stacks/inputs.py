"""Moving into a stack what JAX computes from all its layers at once, before or beside it."""

from collections.abc import Iterator

from optx_safe._base.dtypes import is_half
from optx_safe._engine.gradient import Gradient
from optx_safe._ir.building import Builder, reshaping
from optx_safe._ir.loops import Body, In, body_of, carries, with_body
from optx_safe._ir.program import SMALL, Op, Program, Var
from optx_safe._ir.pruning import part
from optx_safe._ir.rewriting import in_order
from optx_safe._ir.row_loops import Turn
from optx_safe._ir.rules import rule_of
from optx_safe._ir.slicing import Axis, Slicing


def with_views_inside(gradient: Gradient) -> Gradient:
    """Moves into each stack what would be large outside: casts and transposes, and masks."""
    program = gradient.program
    varying = program.reached([gradient.number, gradient.seed, *gradient.batch])
    residuals = {var for op in program.ops if op.loop for var in op.outputs}

    def is_view(var: Var) -> bool:
        return _is_fused(var, program) and var not in varying

    ops = []
    for op in program.ops:
        if op.is_stack and op.loop:
            body, kept = body_of(op), []
            turn = Turn(Slicing(program, op.loop.turns, is_view))
            large = max([SMALL, *(port.inner.size for port in carries(body))])
            for port in body.ins:
                if port.rows and port.outer in residuals:
                    kept.append(port)
                elif port.rows and not port.outer.is_sharded(0):
                    turn.add(reshaping(turn.of(port.outer, Axis(0)), port.inner))
                elif port in carries(body) or not _compute(port, program, turn, large):
                    kept.append(port)
            op = with_body(op, Body(kept, [], []).then(turn.body).then(body._replace(ins=[])))
        ops.append(op)
    return gradient.with_terms(ops, gradient.terms)


def _compute(port: In, program: Program, builder: Builder, large: int) -> bool:
    """Computes a large value inside the loop, if it comes cheaply from much smaller ones.

    JAX takes such values, an attention mask among them, out of the loop.
    """
    if port.rows or port.outer.size <= large:
        return False

    def is_given(var: Var) -> bool:
        return var.size <= SMALL or not rule_of(program.makers[var]).fuses

    own = part(program, [port.outer], is_given)
    if 2 * sum(var.size for var in own.inputs) > port.outer.size:
        return False
    builder.add(reshaping(builder.inline(own, own.inputs)[0], port.inner))
    return True


def with_totals_inside(gradient: Gradient) -> Gradient:
    """Has each forward stack add up an L2 term of its weights. A CPU would square them whole."""
    for op in gradient.stacks(backward=False):
        gradient = _with_totals_inside(gradient, gradient.program.maker_of_any(op.outputs))
    return gradient


def _with_totals_inside(gradient: Gradient, stack: Op) -> Gradient:
    assert stack.loop
    program, body, moved = gradient.program, body_of(stack), set()
    sooner = program.sources(stack.inputs)
    layered = {(port.outer, port.rows) for port in body.ins if port.outer in gradient.weights}
    slicing = Slicing(program, stack.loop.turns, lambda var: _is_fused(var, program))
    for total in filter(_is_a_total, program.ops):
        turns = () if total.outputs[0] in sooner else _ways_to_add_up(total, slicing)
        for turn in turns:
            reads = {(port.outer, port.rows) for port in turn.rows_read}
            if reads and reads <= layered and len(reads) == len(turn.reads):
                body = body.then(turn.body)
                moved.add(total)
                break
    if not moved:
        return gradient
    ops = [with_body(op, body) if op is stack else op for op in program.ops if op not in moved]
    return gradient.with_terms(in_order(ops), gradient.terms)


def _is_a_total(op: Op) -> bool:
    return op.name == "reduce_sum" and not op.outputs[0].shape and not is_half(op.outputs[0].dtype)


def _ways_to_add_up(total: Op, slicing: Slicing) -> Iterator[Turn]:
    """One for each axis that may be that of the layers."""
    (view,), (result,) = total.inputs, total.outputs
    for axis, length in enumerate(view.shape):
        if length == slicing.length and not view.is_sharded(axis):
            turn = Turn(slicing)
            own = total.replace(inputs=[turn.of(view, Axis(axis))], outputs=[result.fresh()])
            turn.hand_out(result, turn.add(own)[0], "sum")
            yield turn


def _is_fused(var: Var, program: Program) -> bool:
    return var in program.makers and rule_of(program.makers[var]).fuses
