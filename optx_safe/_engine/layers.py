"""Writing a stack's loop with the micro-batches inside it.

Each turn then finishes the gradient of one layer, and can step that layer at once.
"""

from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp

from optx_safe._base.dtypes import widened
from optx_safe._engine import rows
from optx_safe._engine.micro_batches import Scope
from optx_safe._engine.pieces import Stage
from optx_safe._engine.update import Job
from optx_safe._ir.building import Builder, renamed
from optx_safe._ir.loops import Body, In, Out, body_of, carries, with_body
from optx_safe._ir.program import Op, Program, Reduction, Rows, Task, Var, closed


class LayerLoop:
    """Building it writes one turn's work on all micro-batches. `close` adds it to the `scope`."""

    def __init__(
        self, scope: Scope, stage: Stage, summed: Collection[Var], body_number: int
    ) -> None:
        stack = _in_its_own_variables(stage)
        self._scope, self._stack = scope, stack.replace(bodies=[stack.bodies[body_number]])
        self._turn = Scope(scope.batching, scope.fingerprints)
        self._ins: list[In] = []
        self._outs: list[Out] = []
        self._after = Builder()
        self._sums: dict[Var, Out] = {}  # Of the weights whose terms each turn adds up.

        body = body_of(self._stack)
        ports = {port: self._take(port, port in carries(body)) for port in body.ins}
        for var in scope.batching.weighing:
            self._turn.bind(var, *scope.read([var]), is_batched=True)

        outs = {out.outer: out._replace(inner=out.inner.fresh()) for out in body.outs}
        inside: dict[Var, Out] = {}
        self._later_terms = []
        for weight, term in stage.terms:
            if weight in summed and weight not in inside and outs[term].how is not None:
                inside[weight] = self._start_a_sum(weight, outs[term])
            elif weight in summed:
                self._later_terms.append((weight, term))

        reads, writes = [port.inner for port in body.ins], [out.inner for out in outs.values()]
        terms = [(weight, out.inner) for weight, out in inside.items()]
        carried = {out.inner: out.overwrites.inner for out in outs.values() if out.overwrites}
        layer = Stage(self._stack.bodies[0], reads, writes, terms, stage.piece)
        self._turn.run([layer], inside, carried)
        self._turn.make_a_task(0, Task())

        for out in outs.values():
            self._hand_out(out._replace(overwrites=out.overwrites and ports[out.overwrites]))
        for weight, out in inside.items():
            total = self._turn.sums[weight]
            scope.sums[weight] = out.outer.with_dtype(total.dtype)
            self._sums[weight] = out._replace(outer=scope.sums[weight], inner=total)

    def has_rows_of(self, weight: Var) -> bool:
        """Whether each turn completes some rows of its sum."""
        is_by_rows = weight in self._sums and isinstance(self._sums[weight].how, Rows)
        return is_by_rows and weight not in dict(self._later_terms)

    def finish(self, weight: Var, job: Job, gradient: Var) -> bool:
        """Has each turn run `job` on its own rows of `weight`, if the job allows that."""
        if not self.has_rows_of(weight):
            return False
        out = self._sums[weight]
        assert isinstance(out.how, Rows)
        size = out.inner.shape[out.how.axis]
        own = rows.in_turns(job.program, rows.Access.of(job, gradient), out.how, size)
        if own is None:
            return False
        names = dict(zip(job.program.inputs, self._scope.read(job.reads), strict=True))

        def call(builder: Builder, program: Program) -> Sequence[Var]:
            results = builder.call(program, renamed(program.inputs, names))
            names.update(zip(program.outputs, results, strict=True))
            return results

        call(self._scope, own.before)
        ports = {}
        for port in own.ins:
            names[port.inner] = port.inner.fresh()
            ports[port] = In(names.get(port.outer, port.outer), names[port.inner], port.rows)
        self._ins += ports.values()

        start = len(self._turn.ops)
        names[own.gradient] = self._turn.cast(out.inner, own.gradient.dtype)
        results = call(self._turn, own.turn)
        self._turn.make_a_task(start, Task(is_update=True))
        for old, result in zip(own.outs, results, strict=True):
            names[old.outer] = old.outer.fresh()
            self._outs.append(Out(names[old.outer], result, old.how, ports.get(old.overwrites)))
        writes = self._after.inline(own.after, renamed(own.after.inputs, names))
        self._scope.values.update(zip(job.writes, writes, strict=True))
        return True

    def close(self, last_turn: Op | None) -> Op:
        """`last_turn` is the same loop, written for the rows that are left."""
        ops = self._turn.ops
        if len(ops) == 1:  # A task alone needs no fence.
            ops = [ops[0].replace(name="call", task=None)]
        body = Body(self._ins, ops, [*self._outs, *self._sums.values()])
        op = with_body(self._stack, body)
        if last_turn:
            op = op.replace(bodies=[*op.bodies, *last_turn.bodies])
        self._scope.ops += [op, *self._after.ops]
        if self._later_terms:
            terms = [term for _, term in self._later_terms]
            stage = Stage(closed([], terms), [*dict.fromkeys(terms)], terms, self._later_terms, 0)
            self._scope.run([stage], dict(self._later_terms))
        return op

    def _take(self, port: In, is_carry: bool) -> In:
        scope, count = self._scope, self._scope.batching.count
        (outer,) = scope.read([port.outer])
        is_batched = port.outer in scope.batched
        if is_carry and count > 1 and not is_batched:
            (outer,) = scope.add(
                Op("repeat", [outer], [port.inner.stacked(count)], function=_repeat)
            )
            is_batched = True
        if port.rows is None and not is_carry:
            self._turn.bind(port.inner, outer, is_batched)
            return port
        inner = port.inner.stacked(count) if is_batched else port.inner.fresh()
        self._turn.bind(port.inner, inner, is_batched)
        self._ins.append(In(outer, inner, port.rows and _shifted(port.rows, is_batched)))
        return self._ins[-1]

    def _start_a_sum(self, weight: Var, out: Out) -> Out:
        """It goes on from the weight's earlier terms."""
        scope, dtype = self._scope, widened(weight.dtype)
        total = scope.sums.get(weight)
        rows = out.how if isinstance(out.how, Rows) else None
        if total is None and rows:
            return out
        if total is not None and rows and total.dtype != dtype:
            # It is widened turn by turn, since the next job may be the last to need it.
            self._ins.append(In(total, out.inner.with_dtype(total.dtype), rows))
            self._turn.sums[weight] = self._ins[-1].inner
            return out
        total = scope.cast(total or scope.new_sum(weight, out.outer), dtype)
        self._ins.append(In(total, out.inner.with_dtype(dtype), rows))
        self._turn.sums[weight] = self._ins[-1].inner
        return out._replace(how=rows, overwrites=self._ins[-1])

    def _hand_out(self, out: Out) -> None:
        count = self._scope.batching.count
        outer = out.outer.stacked(count) if count > 1 else out.outer.fresh()
        how: Rows | Reduction | None = out.how
        if isinstance(how, Rows):
            how = _shifted(how, count > 1)
        self._scope.bind(out.outer, outer, is_batched=True)
        self._outs.append(Out(outer, self._turn.values[out.inner], how, out.overwrites))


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
