"""Following scores roughly once their description has ended, only to say what ended it."""

from collections.abc import Iterable
from typing import NamedTuple

from optx_safe._base.dtypes import is_trainable
from optx_safe._ir.program import Op, Var
from optx_safe._ir.rules import rule_of

SOFTMAX = "exp", "div"


class LookAlike(NamedTuple):
    """Two products with a softmax between them, and with something else that is not covered."""

    scoring: Op
    obstacle: str  # Its primitive.
    passed: int = 0  # How many of the operations of `SOFTMAX`.


class LookAlikes:
    def __init__(self) -> None:
        self._found: dict[Var, LookAlike] = {}

    def follow(self, op: Op, new: Iterable[LookAlike]) -> None:
        """`new` are those that start at `op`. A result of another size is no longer scores."""
        (result,) = op.outputs
        given = [*self._of_inputs(op), *new]
        given = [one for one in given if 0.5 <= result.size / one.scoring.outputs[0].size <= 2]
        if given and is_trainable(result.dtype) and not rule_of(op).flops(op):
            one = max(given, key=lambda one: one.passed)
            is_next = (op.name,) == SOFTMAX[one.passed :][:1]
            self._found[result] = one._replace(passed=one.passed + is_next)

    def ended_by(self, product: Op) -> LookAlike | None:
        return next((x for x in self._of_inputs(product) if x.passed == len(SOFTMAX)), None)

    def _of_inputs(self, op: Op) -> list[LookAlike]:
        return [self._found[var] for var in op.inputs if var in self._found]
