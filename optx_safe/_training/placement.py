"""Where a step runs: as it was traced, or on the shards of each device of a mesh."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax

from optx_safe._engine import passes
from optx_safe._engine.gradient import Gradient
from optx_safe._engine.on_a_mesh import Shards
from optx_safe._engine.schedule import Step
from optx_safe._ir import evaluation
from optx_safe._ir.program import Program, Var
from optx_safe._spmd import running

Result = TypeVar("Result")
Values = Mapping[Var, Any]


class AsTraced:
    """On one device, or on a mesh where XLA partitions it, for the reason `why`."""

    def __init__(self, gradient: Gradient, step: Step, why: str | None = None) -> None:
        self.gradient, self.step, self.why = passes.for_a_device(gradient), step, why

    def shard(self, var: Var) -> Var:
        """What stands in its `gradient` and its `step` for an input of the traced ones."""
        return var

    def inside(self, function: Callable[[], Result]) -> Result:
        """Whatever traces a part of those must be called through this."""
        return function()

    def run(self, schedule: Program, values: Values, is_jitted: bool) -> Sequence[Any]:
        arrays = evaluation.read(schedule.inputs, values)
        if is_jitted:
            return evaluation.jitted(schedule)(*arrays)
        return evaluation.evaluate(schedule, *arrays)

    def run_apart(self, schedule: Program, values: Values) -> Sequence[Any]:
        return evaluation.evaluate_apart(schedule, *evaluation.read(schedule.inputs, values))


class OnShards(AsTraced):
    """`specs` are those of the arrays that the step is given."""

    def __init__(
        self, gradient: Gradient, step: Step, mesh: running.Mesh, specs: Mapping[Var, jax.P]
    ) -> None:
        for holds_gradients in (False, True):  # They are traced on whole arrays, so not inside.
            step.update(holds_gradients)
        self._mesh = mesh
        self._shards = shards = self.inside(lambda: Shards(gradient, step, specs))
        self.inside(lambda: AsTraced.__init__(self, shards.gradient, shards.step))

    def shard(self, var: Var) -> Var:
        return self._shards.of(var)

    def inside(self, function: Callable[[], Result]) -> Result:
        return running.inside(self._mesh, function)

    def run(self, schedule: Program, values: Values, is_jitted: bool) -> Sequence[Any]:
        return running.run(self._mesh, schedule, *self._given(schedule, values))

    def run_apart(self, schedule: Program, values: Values) -> Sequence[Any]:
        return running.run_apart(self._mesh, schedule, *self._given(schedule, values))

    def _given(self, schedule: Program, values: Values) -> tuple[Mapping[Var, jax.P], list[Any]]:
        originals = [self._shards.originals.get(var, var) for var in schedule.inputs]
        specs = self.inside(lambda: self._shards.specs_of(schedule))
        return specs, evaluation.read(originals, values)
