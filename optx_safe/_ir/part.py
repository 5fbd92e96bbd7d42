"""Computing some results of a program, or some rows of them, with only the work that they need."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jax import lax

from optx_safe._ir import flow, slicing
from optx_safe._ir.fingerprint import Fingerprints
from optx_safe._ir.program import CUSTOM_RULES, Op, Program, Var
from optx_safe._ir.slicing import WHOLE, Span

SMALL = 4096  # Elements. So few are not worth slicing, or computing twice.
_NO_SPAN = Span(0, 0)


class Request(NamedTuple):
    """A variable, or its rows along one axis."""

    var: Var
    axis: int = WHOLE


class _Task(NamedTuple):
    inputs: Sequence[Request]
    outputs: Sequence[Request]
    run: Callable[[Span, Sequence[Any]], Sequence[Any]]
    fingerprint: Callable[[Fingerprints], Hashable]


class Part:
    """It works back from what is `wanted`, as far as the program's inputs or what `is_known`.

    Attributes:
        needs: What it has to be given.
        wastes: Whether it computes a large array whole, only to take some rows of it.
    """

    def __init__(
        self,
        program: Program,
        wanted: Iterable[Request],
        is_known: Callable[[Var], bool] = lambda _: False,
        *,
        effects: Iterable[int] = (),
        keeps_rules: bool = True,
    ) -> None:
        """`effects` are the positions of operations that must run. Gradients need `keeps_rules`."""
        self.wanted, self.wastes = list(wanted), False
        self.needs: list[Request] = []
        self._tasks: list[_Task] = []
        self._keeps_rules = keeps_rules
        asked: dict[int, list[Request]] = {position: [] for position in effects}
        seen: set[Request] = set()

        def ask(requests: Iterable[Request]) -> None:
            for request in requests:
                if request in seen or request.var.is_literal:
                    continue
                seen.add(request)
                if request.var in program.makers and not is_known(request.var):
                    asked.setdefault(program.makers[request.var], []).append(request)
                else:
                    self.needs.append(request)

        ask(self.wanted)
        while asked:
            position = max(asked)
            for task in self._tasks_for(program.ops[position], asked.pop(position)):
                self._tasks.append(task)
                ask(task.inputs)
        self._tasks.reverse()

    def __call__(self, given: Mapping[Request, Any], span: Span = _NO_SPAN) -> list[Any]:
        """An array may be `given` whole where only its rows are needed."""
        values = dict(given)

        def read(request: Request) -> Any:
            if request not in values:
                whole = values.get(Request(request.var), request.var.value)
                values[request] = span.of(whole, request.axis)
            return values[request]

        for task in self._tasks:
            results = task.run(span, [*map(read, task.inputs)])
            values.update(zip(task.outputs, results, strict=True))
        return [*map(read, self.wanted)]

    def fingerprint(self, fingerprints: Fingerprints, given: Sequence[Var]) -> Hashable:
        """It is equal for parts that compute the same from the variables `given`, in this order."""
        numbers = {var: i for i, var in enumerate(given)}

        def name(request: Request) -> Hashable:
            var = request.var
            if var.value is not None and var not in numbers:
                return request.axis, var.aval, fingerprints.of_constant(var.value)
            return request.axis, numbers.setdefault(var, len(numbers))

        tasks = tuple(
            (task.fingerprint(fingerprints), *map(name, (*task.inputs, *task.outputs)))
            for task in self._tasks
        )
        return tasks, tuple(map(name, self.wanted))

    def _tasks_for(self, op: Op, asked: list[Request]) -> list[_Task]:
        if op.name == "optimization_barrier":
            inputs = [Request(op.inputs[op.outputs.index(var)], axis) for var, axis in asked]
            return [
                _Task(inputs, asked, lambda _, xs: lax.optimization_barrier(xs), lambda _: op.name)
            ]
        if self._is_worth_opening(op, asked):
            return [self._through_bodies(op, asked)]

        def fingerprint(fingerprints: Fingerprints) -> Hashable:
            return fingerprints.of(op.equation) if op.equation else op.name

        tasks, needs_whole = [], not asked
        for axis in sorted({request.axis for request in asked}):
            axes = None if axis == WHOLE else slicing.input_axes(op, axis)
            if axes is None:
                needs_whole = True
                self.wastes |= axis != WHOLE and any(var.size > SMALL for var, _ in asked)
            else:
                inputs = [*map(Request, op.inputs, axes)]
                outputs = [Request(var, axis) for var in op.outputs]
                tasks.append(
                    _Task(
                        inputs,
                        outputs,
                        functools.partial(slicing.run_on_rows, op, axis),
                        fingerprint,
                    )
                )
        if needs_whole:
            inputs, outputs = [*map(Request, op.inputs)], [*map(Request, op.outputs)]
            tasks.append(_Task(inputs, outputs, lambda _, values: op.run(*values), fingerprint))
        return tasks

    def _is_worth_opening(self, op: Op, asked: list[Request]) -> bool:
        can_open = op.name in ("jit", "closed_call", "cond")
        can_open |= op.name in CUSTOM_RULES and not self._keeps_rules
        if not can_open or op.has_effects:
            return False
        if len(asked) != len(op.outputs) or any(axis != WHOLE for _, axis in asked):
            return True
        return len(frozenset().union(*flow.dependencies(op))) < len(op.inputs)

    def _through_bodies(self, op: Op, asked: list[Request]) -> _Task:
        places = tuple((op.outputs.index(var), axis) for var, axis in asked)
        parts = [self._part_of(body, places) for body in op.bodies]
        self.wastes |= any(part.wastes for part in parts)

        # For each body, what it needs inside, and what that is outside.
        operands: list[dict[Request, Request]] = []
        for body, part in zip(op.bodies, parts, strict=True):
            operands.append({})
            for var, axis in part.needs:
                if var in body.positions:
                    outside = op.inputs[op.first_operand + body.positions[var]]
                    operands[-1][Request(var, axis)] = Request(outside, axis)
        inputs = [*map(Request, op.inputs[: op.first_operand])]
        inputs += dict.fromkeys(outside for own in operands for outside in own.values())

        def run(span: Span, values: Sequence[Any]) -> Sequence[Any]:
            known, branches = dict(zip(inputs, values, strict=True)), []
            for part, own in zip(parts, operands, strict=True):
                given = {inside: known[outside] for inside, outside in own.items()}
                branches.append(functools.partial(part, given, span))
            return _chosen(op, values[0], branches) if op.name == "cond" else branches[0]()

        def fingerprint(fingerprints: Fingerprints) -> Hashable:
            bodies = []
            for part, own in zip(parts, operands, strict=True):
                inside = part.fingerprint(fingerprints, [request.var for request in own])
                bodies.append((inside, tuple(map(inputs.index, own.values()))))
            return op.name, op.params.get("branches_platforms"), tuple(bodies)

        return _Task(inputs, asked, run, fingerprint)

    def _part_of(self, body: Program, places: tuple[tuple[int, int], ...]) -> "Part":
        key = "part", places, self._keeps_rules
        if key not in body.findings:
            wanted = [Request(body.outputs[i], axis) for i, axis in places]
            body.findings[key] = Part(body, wanted, keeps_rules=self._keeps_rules)
        return body.findings[key]


def _chosen(cond: Op, index: Any, branches: Sequence[Callable[[], Any]]) -> Sequence[Any]:
    if not (platforms := cond.params.get("branches_platforms")):
        return lax.switch(index, branches)
    by_platform = {}
    for names, branch in zip(platforms, branches, strict=True):
        by_platform |= dict.fromkeys(names or ["default"], branch)
    return lax.platform_dependent(**by_platform)
