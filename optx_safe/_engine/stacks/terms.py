"""Having a backward stack hand out each weight's gradient one layer at a time."""

from collections.abc import Mapping, Sequence

from optx_safe._base.dtypes import widened
from optx_safe._engine.gradient import Gradient
from optx_safe._ir.building import Builder, addition, reshaping
from optx_safe._ir.loops import Body, Out, as_a_stack, body_of, with_body
from optx_safe._ir.program import SCANNED, Program, Rows, Var
from optx_safe._ir.pruning import part
from optx_safe._ir.rewriting import in_order
from optx_safe._ir.rules import rule_of
from optx_safe._ir.slicing import Axis, Slicing, Tile, first_row, first_rows


def with_terms_by_rows(gradient: Gradient, outputs: Sequence[Var]) -> Gradient:
    """Moves what lies between a backward stack and its weights' terms into the stack."""
    program = gradient.program
    op = program.maker_of_any(outputs)
    assert op.loop
    body, terms = body_of(op), dict(gradient.terms)
    stacked = {out.outer: out.inner for out in body.outs if out.how == SCANNED}
    later = program.reached(op.outputs)
    starts = first_rows(first_row(), 1, op.loop.turns)
    body.ins.append(starts)

    for weight, own in gradient.terms.items():
        finder = _TermsByRows(program, weight, op.loop.turns, starts.inner, stacked, later)
        terms[weight] = finder.moved(own, body)

    new = with_body(op, body)
    ops = in_order([new if old is op else old for old in program.ops])
    gradient = gradient.with_terms(ops, terms)
    return _unless_it_stacks_more(gradient, new.outputs)


class _TermsByRows:
    def __init__(
        self,
        program: Program,
        weight: Var,
        layers: int,
        start: Var,
        stacked: Mapping[Var, Var],
        later: set[Var],
    ) -> None:
        self._program, self._weight, self._layers = program, weight, layers
        self._start, self._stacked, self._later = start, stacked, later

    def moved(self, terms: Sequence[Var], body: Body) -> list[Var]:
        """Adds to `body`, and returns the weight's new terms."""
        rest, found = list(terms), None
        for term in terms:
            if found is None and term in self._later and (found := self._rows(term, None, body)):
                rest.remove(term)
        if found is None:
            return rest
        axis, rows = found
        # An L2 term goes along, or the stack's whole gradient would have to wait for it.
        for term in list(rest):
            if more := self._rows(term, axis, body):
                builder, dtype = Builder(), widened(self._weight.dtype)
                left, right = builder.cast(rows, dtype), builder.cast(more[1], dtype)
                (rows,) = builder.add(addition(left, right, left.fresh()))
                body.ops.extend(builder.ops)
                rest.remove(term)
        whole = rows.with_length(axis.position, self._weight.shape[axis.position])
        body.outs.append(Out(whole, rows, axis.rows(1)))
        return [whole, *rest]

    def _rows(self, term: Var, axis: Axis | None, body: Body) -> tuple[Axis, Var] | None:
        def is_large(var: Var) -> bool:
            return var.size >= self._weight.size

        def is_given(var: Var) -> bool:
            maker = self._program.makers[var]
            return not is_large(var) or bool(maker.bodies or rule_of(maker).flops(maker))

        chain = part(self._program, [term], is_given)
        start = {var: Axis(0) for var in chain.inputs if var in self._stacked}
        slicing = Slicing(chain, self._layers, is_large).follow(start)
        own = slicing.axes.get(term) if start else axis
        if own is None or own.outer > 1 or axis not in (None, own) or term.is_sharded(own.position):
            return None

        tile = Tile(slicing, 1, self._start)
        for var in start:
            inner = self._stacked[var]
            tile.give(var, Axis(0), tile.add(reshaping(inner, inner.stacked(1)))[0])
        rows = tile.of(term, own)
        for var, axes in tile.reads.items():
            is_computed_whole = var in self._program.makers and is_large(var)
            if var in self._later or is_computed_whole or (None in axes and is_large(var)):
                return None
        body.ins.extend(tile.ins(1))
        body.ops.extend(tile.ops)
        return own, rows


def _unless_it_stacks_more(gradient: Gradient, outputs: Sequence[Var]) -> Gradient:
    """It is no stack if most of what it hands out would have to be kept for each micro-batch."""
    program = gradient.program
    op = program.maker_of_any(outputs)
    by_rows = [out.outer for out in body_of(op).outs if isinstance(out.how, Rows)]
    terms = sum(var.size for var in by_rows if var in program.outputs)
    if 2 * terms >= sum(var.size for var in by_rows):
        return gradient
    ops = [as_a_stack(own, False) if own is op else own for own in program.ops]
    return gradient.with_program(Program(program.inputs, ops, program.outputs))
