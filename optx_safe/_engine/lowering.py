"""From `Decisions` to a schedule. What several of them have in common is worked out once."""

import functools

from optx_safe._engine import passes
from optx_safe._engine.decisions import Cuts, Decisions, Form
from optx_safe._engine.forward import Forward
from optx_safe._engine.gradient import Gradient
from optx_safe._engine.pieces import Pieces
from optx_safe._engine.schedule import Schedule, Step, schedule_of


class Lowering:
    def __init__(self, gradient: Gradient, step: Step) -> None:
        self.gradient, self.step = gradient, step
        self.pairing = passes.in_stacks(gradient)
        self.forward = functools.cache(self._forward)
        self.pieces = functools.cache(self._pieces)

    def schedule(self, decisions: Decisions) -> Schedule:
        return schedule_of(self.step, decisions, self.pieces(decisions.form, decisions.cuts))

    def _forward(self, form: Form) -> Forward:
        if not form.has_stacks:
            return Forward(self.gradient)
        return Forward(passes.in_form(self.pairing, form, self.step.batching.count))

    def _pieces(self, form: Form, cuts: Cuts) -> Pieces:
        return Pieces(self.forward(form), cuts, self.step.fingerprints)
