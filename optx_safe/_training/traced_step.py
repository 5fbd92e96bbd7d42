"""One call of a training step, from the user's trees to the engine and back."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optx_safe._attention.on_a_mesh import Spread
from optx_safe._base.dtypes import FLOAT32, as_array, dtype_of, is_array, strong
from optx_safe._base.errors import DtypeError, message
from optx_safe._base.trees import Tree, is_none, path_name
from optx_safe._engine import passes
from optx_safe._engine.gradient import Gradient
from optx_safe._engine.micro_batches import Batching
from optx_safe._engine.schedule import Step
from optx_safe._inner.inner import Inner
from optx_safe._ir import cost
from optx_safe._ir.fingerprint import Fingerprints
from optx_safe._ir.platforms import platform_of
from optx_safe._ir.printing import listing
from optx_safe._ir.program import SMALL, Program, Var
from optx_safe._numerics.replicas import Replicas
from optx_safe._planning import budget
from optx_safe._planning.drafts import Costed
from optx_safe._planning.search import Planner
from optx_safe._readers.scale_loss import scale_loss
from optx_safe._spmd.splits import NotPartitionedError
from optx_safe._stages import walk
from optx_safe._training import leaves, loss, micro_batches, too_little_memory
from optx_safe._training.attention import Setting
from optx_safe._training.carried import Carried, Carrying
from optx_safe._training.micro_batches import Shares
from optx_safe._training.optimizer import Optimizer
from optx_safe._training.placement import AsTraced, OnShards
from optx_safe._training.plan import Plan, plan_of
from optx_safe._training.replicas import ReplicaLayouts
from optx_safe._training.shardings import Seen, Shardings
from optx_safe._training.whole_update import Inputs, Policy, WholeUpdate

_MOST_TASKS_IN_A_CALL = 1000  # Each one adds to the time that it takes to compile.


@dataclasses.dataclass(frozen=True)
class Settings:
    inner: Inner
    loss_fn: Callable[..., Any]
    count: int
    weight: micro_batches.Weight | None
    max_norm: Any
    has_aux: bool
    replicas: Replicas | None = None
    memory: budget.Memory = None
    skip_nonfinite: bool = True
    attention: Setting = None
    in_shardings: Any = None


class TracedStep:
    """Building it traces the optimizer and the loss, and chooses a schedule."""

    def __init__(
        self,
        settings: Settings,
        arguments: loss.Arguments,
        state: Tree,
        fingerprints: Fingerprints,
        keeps_arguments: bool,
        seen: Seen,
    ) -> None:
        self._settings, self._state = settings, state
        self._who, count = settings.inner.who, settings.count
        self._leaves, self._treedef = jax.tree.flatten_with_path(arguments.params, is_leaf=is_none)
        weights = leaves.weights_of(arguments.params)
        given = arguments.params, state, arguments.batch, *arguments.args
        shardings = Shardings(self._who, given, seen, settings.in_shardings)
        state = jax.tree.map(_strong, state)
        old = [*(self._leaves[i][1] for i in weights), *jax.tree.leaves(self._state)]
        shardings.carry_over(old, [*weights.values(), *jax.tree.leaves(state)])
        self._optimizer = optimizer = Optimizer(settings.inner, self._treedef, weights, state)

        layouts = ReplicaLayouts(settings.replicas.bound_axes() if settings.replicas else ())
        shares = micro_batches.shares(
            self._who,
            settings.weight,
            arguments.batch,
            count,
            layouts.axes,
            self._loss_scale(state),
        )
        seed = shares.scalar_like(shares.seeds)
        self._traced = loss.differentiated(
            self._loss(shardings), arguments, weights, optimizer.differentiated, seed, layouts
        )
        self._values: dict[Var, Any] = dict(self._traced.values)
        self._carried: Carried | None = None
        gradient = self._prepared()
        step = self._whole_step(gradient, shares, layouts, fingerprints)
        constants = *gradient.program.constants, *optimizer.program.constants
        self._values |= {var: var.value for var in constants}

        choose = functools.partial(self._choose, arguments.batch, keeps_arguments)
        if shardings.mesh is None or layouts.axes:
            choose(AsTraced(gradient, step))
            return
        try:
            arrays = {var: x for var, x in self._values.items() if isinstance(x, jax.Array)}
            specs = {var: shardings.spec_of(array) for var, array in arrays.items()}
            choose(OnShards(gradient, step, shardings.mesh, specs))
        except NotPartitionedError as reason:
            choose(AsTraced(gradient, step, str(reason)))

    @property
    def schedule(self) -> Program:
        return self._chosen.schedule.program

    def listings(self) -> tuple[str, str]:
        gradient, step = self._placed.gradient, self._placed.step
        names = {
            var: f"w{i}" for i, var in zip(self._traced.weights, gradient.weights, strict=True)
        }
        names |= dict.fromkeys(gradient.batch, "batch")
        names |= dict.fromkeys([gradient.seed, step.batched[gradient.seed]], "seed")
        return listing(gradient.program, names), listing(self.schedule, names)

    def run(self, is_direct: bool) -> tuple[Tree, Tree, dict[str, Any]]:
        placed = self._placed
        program = placed.inside(lambda: passes.runnable(self.schedule))
        if is_direct and not self._is_one_call():
            results = iter(placed.run_apart(program, self._values))
        else:
            results = iter(placed.run(program, self._values, is_jitted=is_direct))
        params = [leaf for _, leaf in self._leaves]
        for i in self._traced.weights:
            params[i] = next(results)
        state, state_def = jax.tree.flatten(self._state)
        for j in self._optimizer.shown:
            state[j] = next(results)
        info = {name: next(results) for name in ("loss", "norm", "skipped")}
        if self._settings.has_aux:
            info["aux"] = self._aux(list(results))
        return self._treedef.unflatten(params), state_def.unflatten(state), info

    def plan(self) -> Plan:
        return self._placed.inside(lambda: self._plan_of(self._chosen))

    def _loss(self, shardings: Shardings) -> loss.Loss:
        own, spread = self._settings, shardings.mesh and Spread(shardings.mesh, shardings.row_axes)
        return loss.Loss(
            self._who, own.loss_fn, own.has_aux, own.count, attention=own.attention, spread=spread
        )

    def _prepared(self) -> Gradient:
        settings, gradient = self._settings, self._traced.gradient
        if carrying := self._traced.carrying:
            self._carried = Carried(self._who, gradient, self._values, carrying, settings.count)
            gradient, self._values = self._carried.gradient, self._carried.values
        has_one_term = settings.count == 1 and settings.weight is None
        return passes.prepared(gradient, self._who, self._traced.fresh_sources, has_one_term)

    def _aux(self, results: list[Any]) -> Tree:
        treedef = self._traced.aux
        own, further = results[: treedef.num_leaves], results[treedef.num_leaves :]
        aux = treedef.unflatten(own if self._settings.count > 1 else _with_a_leading_axis(own))
        return Carrying(aux, {}, self._carried.new(further)) if self._carried else aux

    def _plan_of(self, costed: Costed) -> Plan:
        placed, weights = self._placed, self._traced.weights
        names = {placed.shard(var): path_name(self._leaves[i][0]) for i, var in weights.items()}
        differentiated = {placed.shard(weights[i]) for i in self._optimizer.differentiated}
        plain_flops = self._settings.count * cost.flops_without_replays(placed.gradient.program)
        return plan_of(
            costed,
            placed.step,
            names,
            differentiated,
            plain_flops,
            weights=sum(var.size for var in weights.values()),
            held_bytes=self._given_bytes(),
            attention=tuple(self._traced.attention),
            left_to_xla=placed.why,
        )

    def _whole_step(
        self,
        gradient: Gradient,
        shares: Shares,
        layouts: ReplicaLayouts,
        fingerprints: Fingerprints,
    ) -> Step:
        settings, count = self._settings, self._settings.count
        value = gradient.results[0]
        inputs = Inputs(
            weights=self._traced.weights,
            state=[*map(self._input, self._optimizer.state_values)],
            losses=value.stacked(count) if count > 1 else value.fresh(),
            shares=jax.tree.map(self._input, shares),
        )
        terms = layouts.losses * (count if settings.weight is None else 1)
        policy = Policy(settings.max_norm, settings.skip_nonfinite, layouts.axes, terms)
        whole = WholeUpdate(self._optimizer, gradient, inputs, policy, fingerprints)

        batched = {gradient.number: inputs.shares.numbers, gradient.seed: inputs.shares.seeds}
        weighing = []
        if settings.weight is not None:
            fraction = shares.scalar_like(shares.fractions)
            batched[fraction] = inputs.shares.fractions
            weighing = [fraction, gradient.seed]
        batching = Batching(count, weighing)
        donated = frozenset([*inputs.weights.values(), *inputs.state])
        return Step(
            whole.update, inputs.losses, batching, batched, donated, fingerprints, whole.copies
        )

    def _is_one_call(self) -> bool:
        """The tasks of small leaves take less time than it does to call them."""
        tasks = self.schedule.ops
        are_small = all(weight.size <= SMALL for weight in self._placed.gradient.weights)
        return (
            are_small
            and len(tasks) <= _MOST_TASKS_IN_A_CALL
            and not any(x.runs_once for x in tasks)
        )

    def _given_bytes(self) -> int:
        return sum(cost.device_bytes(self._placed.shard(var)) for var in self._values)

    def _choose(self, batch: Tree, keeps_arguments: bool, placed: AsTraced) -> None:
        self._placed = placed
        self._chosen = placed.inside(lambda: self._planned(batch, keeps_arguments))

    def _planned(self, batch: Tree, keeps_arguments: bool) -> Costed:
        settings, gradient, step = self._settings, self._placed.gradient, self._placed.step
        planner = Planner(gradient, step, self._given_bytes())
        copies = sum(map(cost.device_bytes, step.donated)) if keeps_arguments else 0
        platform = platform_of(gradient.program.inputs)
        if chosen := budget.chosen(planner, settings.memory, platform, copies):
            return chosen
        leanest = self._plan_of(planner.leanest.within(planner.leanest.fewest_bytes))
        raise too_little_memory.refusal(
            self._who, settings.memory, leanest, batch, settings.count, self._state
        )

    def _input(self, array: Any) -> Var:
        var = Var(jax.typeof(array))
        self._values[var] = array
        return var

    def _loss_scale(self, state: Tree) -> jax.Array | None:
        if walk.loss_scales(state):
            return scale_loss(jnp.ones((), FLOAT32), state)
        trained = [self._leaves[i] for i in self._optimizer.differentiated]
        rows = [(path_name(path), "is float16") for path, x in trained if dtype_of(x) == "float16"]
        if rows:
            headline = f"{self._who}: without loss scaling, small gradients would underflow to 0"
            remedy = "Wrap the optimizer: mixed_precision(loss_scaling(tx)). Or use bfloat16."
            raise DtypeError(message(headline, rows, remedy, limit=3))
        return None


def _strong(leaf: Any) -> Any:
    return strong(as_array(leaf)) if is_array(leaf) else leaf


@jax.jit
def _with_a_leading_axis(arrays: list[jax.Array]) -> list[jax.Array]:
    return [array[None] for array in arrays]
