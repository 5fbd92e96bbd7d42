"""Having a backward stack hand out each weight's gradient one layer at a time."""

from collections.abc import Sequence

from optx_safe._engine.gradient import Gradient
from optx_safe._ir.building import reshaping
from optx_safe._ir.loops import as_a_stack, body_of, with_body
from optx_safe._ir.program import SCANNED, Op, Program, Rows, Var
from optx_safe._ir.pruning import part
from optx_safe._ir.rewriting import in_order
from optx_safe._ir.row_loops import Turn
from optx_safe._ir.rules import rule_of
from optx_safe._ir.slicing import Axis, Slicing


def with_terms_by_rows(gradient: Gradient) -> Gradient:
    """Moves what lies between each backward stack and its weights' terms into the stack."""
    for op in gradient.stacks(backward=True):
        program = gradient.program
        stack = program.maker_of_any(op.outputs)
        mover = _TermMover(program, stack)
        terms = {weight: mover.moved(weight, own) for weight, own in gradient.terms.items()}
        new = with_body(stack, mover.body)
        ops = in_order([new if old is stack else old for old in program.ops])
        gradient = _unless_it_stacks_more(gradient.with_terms(ops, terms), new.outputs)
    return gradient


class _TermMover:
    """Its `body` is that of the stack, with all that has been moved so far."""

    def __init__(self, program: Program, stack: Op) -> None:
        assert stack.loop
        self.body, self._program, self._layers = body_of(stack), program, stack.loop.turns
        self._stacked = {out.outer: out.inner for out in self.body.outs if out.how == SCANNED}
        self._later = program.reached(stack.outputs)

    def moved(self, weight: Var, terms: Sequence[Var]) -> list[Var]:
        """Returns the weight's new terms."""
        rest, found = list(terms), None
        for term in terms:
            if term in self._later and (found := self._rows(weight, term, None)):
                rest.remove(term)
                break
        if found is None:
            return rest
        turn, axis, rows = found
        # An L2 term goes along, or the stack's whole gradient would have to wait for it.
        for term in list(rest):
            if more := self._rows(weight, term, axis):
                self.body = self.body.then(turn.body)
                turn, _, other_rows = more
                rows = turn.wide_sum(rows, other_rows)
                rest.remove(term)
        whole = rows.with_length(axis.position, weight.shape[axis.position])
        turn.hand_out(whole, rows, axis)
        self.body = self.body.then(turn.body)
        return [whole, *rest]

    def _rows(self, weight: Var, term: Var, axis: Axis | None) -> tuple[Turn, Axis, Var] | None:
        """One layer's rows of `term`, along `axis` if there is one."""

        def is_large(var: Var) -> bool:
            return var.size >= weight.size

        def is_given(var: Var) -> bool:
            maker = self._program.makers[var]
            return not is_large(var) or bool(maker.bodies or rule_of(maker).flops(maker))

        chain = part(self._program, [term], is_given)
        start = {var: Axis(0) for var in chain.inputs if var in self._stacked}
        slicing = Slicing(chain, self._layers, is_large).follow(start)
        own = slicing.axes.get(term) if start else axis
        if own is None or own.outer > 1 or axis not in (None, own) or term.is_sharded(own.position):
            return None

        turn = Turn(slicing)
        for var in start:
            inner = self._stacked[var]
            turn.give(var, Axis(0), turn.add(reshaping(inner, inner.stacked(1)))[0])
        rows = turn.of(term, own)
        for var, axes in turn.reads.items():
            is_computed_whole = var in self._program.makers and is_large(var)
            if var in self._later or is_computed_whole or (None in axes and is_large(var)):
                return None
        return turn, own, rows


def _unless_it_stacks_more(gradient: Gradient, outputs: Sequence[Var]) -> Gradient:
    """It is no stack if most of what it hands out would have to be kept for each micro-batch."""
    program = gradient.program
    op = program.maker_of_any(outputs)
    by_rows = [out.outer for out in body_of(op).outs if isinstance(out.how, Rows)]
    terms = sum(var.size for var in by_rows if var in program.outputs)
    if 2 * terms >= sum(var.size for var in by_rows):
        return gradient
    return gradient.with_ops([as_a_stack(op, False) if own is op else own for own in program.ops])
