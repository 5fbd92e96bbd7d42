"""Writing a stack's loop with the micro-batches inside it.

Each turn then finishes the gradient of one layer, and can step that layer at once.
"""

import dataclasses
import functools
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp

from optx_safe._base.dtypes import widened
from optx_safe._engine import rows
from optx_safe._engine.micro_batches import Scope
from optx_safe._engine.pieces import Stage
from optx_safe._engine.sums import over_devices
from optx_safe._engine.update import Job
from optx_safe._ir.building import Builder, renamed
from optx_safe._ir.loops import Body, In, Out, bodies_of, carries, in_two_parts, with_body
from optx_safe._ir.program import Op, Program, Rows, Task, Var, closed
from optx_safe._numerics.devices import Axes


@dataclasses.dataclass
class HeldLayers:
    """The turns that a backward stack runs last. Later passes read their sums from the first."""

    turns: int
    sums: dict[Var, Var] | None = None


class _Turn(Scope):
    """The body of one part of the loop.

    Attributes:
        totals: For each weight whose terms it adds up, how it hands out that sum.
    """

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope.batching, scope.fingerprints)
        self.ins: list[In] = []
        self.outs: list[Out] = []
        self.totals: dict[Var, Out] = {}

    @property
    def body(self) -> Body:
        ops = self.ops
        if len(ops) == 1:  # A task alone needs no fence.
            ops = [ops[0].replace(name="call", task=None)]
        return Body(self.ins, ops, [*self.outs, *self.totals.values()])


class LayerLoop:
    """Building it writes each turn's work on all micro-batches. `close` adds it to the `scope`."""

    def __init__(
        self, scope: Scope, stage: Stage, summed: Collection[Var], held: HeldLayers | None
    ) -> None:
        self._scope, self._stage, self._after = scope, stage, Builder()
        self._stack = stack = _in_its_own_variables(stage)
        assert stack.loop
        # The parts share what is outside the loop.
        self._repeated = functools.cache(self._repeated_for_each_micro_batch)
        self._earlier_sum = functools.cache(self._widened_sum)
        self._results: dict[Var, Var] = {}
        self._sums: dict[Var, Var] = {}

        self._recalled = held.sums if held else None
        hows = dict(zip(stack.outputs, stack.loop.writes, strict=True))
        self._inside: dict[Var, Var] = {}  # From a weight to the term that each turn adds up.
        self._later_terms = []
        for weight, term in stage.terms:
            can_add = hows[term] is not None and (
                self._recalled is None or weight in self._recalled
            )
            if weight in summed and weight not in self._inside and can_add:
                self._inside[weight] = term
            elif weight in summed:
                self._later_terms.append((weight, term))

        if held is None:
            self._turns = [*map(self._working, bodies_of(stack))]
            return
        last = 0 if stack.loop.reverse else 1
        self._stack = in_two_parts(stack, stack.loop.turns - held.turns if last else held.turns)
        (body,) = bodies_of(stack)
        working = self._working(body)
        other = self._holding(body, held, last) if held.sums is None else self._idle(working, last)
        self._turns = [working, other] if last else [other, working]

    def has_rows_of(self, weight: Var) -> bool:
        """Whether each turn completes some rows of its sum."""
        totals = self._turns[0].totals
        is_by_rows = weight in totals and isinstance(totals[weight].how, Rows)
        return is_by_rows and weight not in dict(self._later_terms)

    def finish(self, weight: Var, job: Job, gradient: Var, copies: Axes) -> bool:
        """Has each turn run `job` on its own rows of `weight`, if the job allows that.

        The devices along `copies` first add up their sums of those rows.
        """
        if not self.has_rows_of(weight):
            return False
        parts = []
        for turn in self._turns:
            _, total, how, _ = turn.totals[weight]
            assert isinstance(how, Rows)
            own = rows.in_turns(
                job.program, rows.Access.of(job, gradient), how, total.shape[how.axis]
            )
            if own is None:
                return False
            parts.append(own)
        names = dict(zip(job.program.inputs, self._scope.read(job.reads), strict=True))
        _call(self._scope, parts[0].before, names)
        results = {out.outer: out.outer.fresh() for out in parts[0].outs}
        for turn, own in zip(self._turns, parts, strict=True):
            ports = {x: In(names.get(x.outer) or x.outer, x.inner.fresh(), x.rows) for x in own.ins}
            turn.ins += ports.values()
            start, inner = len(turn.ops), {old.inner: new.inner for old, new in ports.items()}
            total = turn.totals[weight].inner
            if copies:
                (total,) = turn.inline(over_devices(total.aval, copies), [total])
            inner[own.gradient] = turn.cast(total, own.gradient.dtype)
            new = _call(turn, own.turn, names | inner)
            turn.make_a_task(start, Task(is_update=True))
            for old, var in zip(own.outs, new, strict=True):
                turn.outs.append(Out(results[old.outer], var, old.how, ports.get(old.overwrites)))
        after = parts[0].after
        writes = self._after.inline(after, renamed(after.inputs, names | results))
        self._scope.values.update(zip(job.writes, writes, strict=True))
        return True

    def close(self) -> None:
        scope = self._scope
        loop = with_body(self._stack, *(turn.body for turn in self._turns))
        loop.bodies = [*map(scope.fingerprints.shared, loop.bodies)]
        scope.ops += [loop, *self._after.ops]
        scope.sums |= self._sums
        if self._recalled is None:  # Otherwise some turns were idle, and the first pass has these.
            for var, result in self._results.items():
                scope.bind(var, result, is_batched=True)
        if self._later_terms:
            terms = [term for _, term in self._later_terms]
            stage = Stage(closed([], terms), [*dict.fromkeys(terms)], terms, self._later_terms, 0)
            scope.run([stage], dict(self._later_terms))

    def _working(self, body: Body) -> _Turn:
        scope, turn = self._scope, _Turn(self._scope)
        ports = {port: self._take(turn, port, port in carries(body)) for port in body.ins}
        for var in scope.batching.weighing:
            turn.bind(var, *scope.read([var]), is_batched=True)
        outs = {out.outer: out._replace(inner=out.inner.fresh()) for out in body.outs}
        totals = {x: self._start_a_sum(turn, x, outs[term]) for x, term in self._inside.items()}

        reads, writes = [port.inner for port in body.ins], [out.inner for out in outs.values()]
        program = Program(reads, body.ops, [out.inner for out in body.outs])
        terms = [(weight, out.inner) for weight, out in totals.items()]
        layer = Stage(scope.fingerprints.shared(program), reads, writes, terms, self._stage.piece)
        carried = {out.inner: out.overwrites.inner for out in outs.values() if out.overwrites}
        turn.run([layer], totals, carried)
        turn.make_a_task(0, Task())

        for out in outs.values():
            if self._recalled is None or out.how is None:
                self._hand_out(
                    turn, out._replace(overwrites=out.overwrites and ports[out.overwrites])
                )
        for weight, out in totals.items():
            total = turn.sums[weight]
            outer = self._sums.setdefault(weight, out.outer.with_dtype(total.dtype))
            turn.totals[weight] = out._replace(outer=outer, inner=total)
        return turn

    def _holding(self, body: Body, held: HeldLayers, part: int) -> _Turn:
        turn, held.sums = self._working(body), {}
        for weight, (outer, total, how, _) in turn.totals.items():
            if isinstance(how, Rows):
                held.sums[weight] = outer.with_length(how.axis, held.turns * how.step)
                turn.outs.append(Out(held.sums[weight], total, how._replace(only_in=part)))
        return turn

    def _idle(self, working: _Turn, part: int) -> _Turn:
        """It passes the carries on, and reads the sums that were held."""
        assert self._recalled is not None
        turn = _Turn(self._scope)
        for out in working.outs:
            assert out.overwrites
            turn.ins.append(out.overwrites)
            turn.outs.append(out._replace(inner=out.overwrites.inner))
        for weight, (outer, total, how, _) in working.totals.items():
            assert isinstance(how, Rows)
            turn.ins.append(In(self._recalled[weight], total.fresh(), how._replace(only_in=part)))
            turn.totals[weight] = Out(outer, turn.ins[-1].inner, how)
        return turn

    def _take(self, turn: _Turn, port: In, is_carry: bool) -> In:
        scope, count = self._scope, self._scope.batching.count
        (outer,) = scope.read([port.outer])
        is_batched = port.outer in scope.batched
        if is_carry and count > 1 and not is_batched:
            outer, is_batched = self._repeated(outer), True
        if port.rows is None and not is_carry:
            turn.bind(port.inner, outer, is_batched)
            return port
        inner = port.inner.stacked(count) if is_batched else port.inner.fresh()
        turn.bind(port.inner, inner, is_batched)
        turn.ins.append(In(outer, inner, port.rows and _shifted(port.rows, is_batched)))
        return turn.ins[-1]

    def _repeated_for_each_micro_batch(self, var: Var) -> Var:
        repeated = var.stacked(self._scope.batching.count)
        return self._scope.add(Op("repeat", [var], [repeated], function=_repeat))[0]

    def _start_a_sum(self, turn: _Turn, weight: Var, out: Out) -> Out:
        """It goes on from the weight's earlier terms."""
        total, dtype = self._scope.sums.get(weight), widened(weight.dtype)
        rows = out.how if isinstance(out.how, Rows) else None
        if total is None and rows:
            return out
        if total is not None and rows and total.dtype != dtype:
            # It is widened turn by turn, since the next job may be the last to need it.
            turn.ins.append(In(total, out.inner.with_dtype(total.dtype), rows))
            turn.sums[weight] = turn.ins[-1].inner
            return out
        turn.ins.append(In(self._earlier_sum(weight, out.outer), out.inner.with_dtype(dtype), rows))
        turn.sums[weight] = turn.ins[-1].inner
        return out._replace(how=rows, overwrites=turn.ins[-1])

    def _widened_sum(self, weight: Var, term: Var) -> Var:
        total = self._scope.sums.get(weight) or self._scope.new_sum(weight, term)
        return self._scope.cast(total, widened(weight.dtype))

    def _hand_out(self, turn: _Turn, out: Out) -> None:
        count = self._scope.batching.count
        outer = out.outer.stacked(count) if count > 1 else out.outer.fresh()
        how = _shifted(out.how, count > 1) if isinstance(out.how, Rows) else out.how
        outer = self._results.setdefault(out.outer, outer)
        turn.outs.append(Out(outer, turn.values[out.inner], how, out.overwrites))


def _call(builder: Builder, program: Program, names: dict[Var, Var]) -> Sequence[Var]:
    results = builder.call(program, renamed(program.inputs, names))
    names.update(zip(program.outputs, results, strict=True))
    return results


def _in_its_own_variables(stage: Stage) -> Op:
    """The program of a stage may be that of a like piece."""
    program = stage.program
    (stack,) = program.ops
    writes = dict(zip(program.outputs, stage.writes, strict=True))
    return stack.replace(
        inputs=renamed(stack.inputs, dict(zip(program.inputs, stage.reads, strict=True))),
        outputs=[writes.get(var) or var.fresh() for var in stack.outputs],
    )


def _shifted(rows: Rows, is_batched: bool) -> Rows:
    return rows._replace(axis=rows.axis + is_batched)


def _repeat(op: Op, array: jax.Array) -> list[jax.Array]:
    return [jnp.broadcast_to(array, op.outputs[0].shape)]
