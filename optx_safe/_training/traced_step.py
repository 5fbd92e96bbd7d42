"""One call of a training step, from the user's trees to the engine and back."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optx_safe._base.dtypes import FLOAT32, as_array, dtype_of, is_array, strong
from optx_safe._base.errors import DtypeError, message
from optx_safe._base.trees import Tree, is_none, path_name
from optx_safe._engine import passes
from optx_safe._engine.micro_batches import Batching
from optx_safe._engine.schedule import Step
from optx_safe._inner.inner import Inner
from optx_safe._ir import cost, evaluation
from optx_safe._ir.fingerprint import Fingerprints
from optx_safe._ir.platforms import platform_of
from optx_safe._ir.printing import listing
from optx_safe._ir.program import SMALL, Program, Var
from optx_safe._numerics.replicas import Replicas
from optx_safe._planning import budget
from optx_safe._planning.drafts import Costed
from optx_safe._planning.search import Planner
from optx_safe._readers.scale_loss import scale_loss
from optx_safe._stages import walk
from optx_safe._training import leaves, loss, micro_batches, too_little_memory
from optx_safe._training.attention import Setting
from optx_safe._training.micro_batches import Shares
from optx_safe._training.optimizer import Optimizer
from optx_safe._training.plan import Plan, plan_of
from optx_safe._training.replicas import ReplicaLayouts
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


class TracedStep:
    """Building it traces the optimizer and the loss, and chooses a schedule."""

    def __init__(
        self,
        settings: Settings,
        arguments: loss.Arguments,
        state: Tree,
        fingerprints: Fingerprints,
        keeps_arguments: bool,
    ) -> None:
        self._settings, self._state = settings, state
        self._who, count = settings.inner.who, settings.count
        self._leaves, self._treedef = jax.tree.flatten_with_path(arguments.params, is_leaf=is_none)
        weights = leaves.weights_of(arguments.params)
        state = jax.tree.map(_strong, state)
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
        own = loss.Loss(
            self._who, settings.loss_fn, settings.has_aux, count, attention=settings.attention
        )
        seed = shares.scalar_like(shares.seeds)
        self._traced = loss.differentiated(
            own, arguments, weights, optimizer.differentiated, seed, layouts
        )
        has_one_term = count == 1 and settings.weight is None
        self._gradient = passes.prepared(
            self._traced.gradient, self._who, self._traced.fresh_sources, has_one_term
        )
        self._values: dict[Var, Any] = dict(self._traced.values)
        self._step = self._whole_step(shares, layouts, fingerprints)

        given = {*self._values, *self._gradient.program.constants, *optimizer.program.constants}
        self._given_bytes = sum(map(cost.device_bytes, given))
        self._chosen = self._planned(arguments.batch, keeps_arguments)

    @property
    def schedule(self) -> Program:
        return self._chosen.schedule.program

    def listings(self) -> tuple[str, str]:
        gradient = self._gradient
        names = {var: f"w{i}" for i, var in self._traced.weights.items()}
        names |= dict.fromkeys(gradient.batch, "batch")
        names |= dict.fromkeys([gradient.seed, self._step.batched[gradient.seed]], "seed")
        return listing(gradient.program, names), listing(self.schedule, names)

    def run(self, is_direct: bool) -> tuple[Tree, Tree, dict[str, Any]]:
        program = passes.runnable(self.schedule)
        evaluate = functools.partial(evaluation.evaluate, program)
        if is_direct and self._is_one_call():
            evaluate = evaluation.jitted(program)
        elif is_direct:
            evaluate = functools.partial(evaluation.evaluate_apart, program)
        results = iter(evaluate(*evaluation.read(program.inputs, self._values)))
        params = [leaf for _, leaf in self._leaves]
        for i in self._traced.weights:
            params[i] = next(results)
        state, state_def = jax.tree.flatten(self._state)
        for j in self._optimizer.shown:
            state[j] = next(results)
        info = {name: next(results) for name in ("loss", "norm", "skipped")}
        if self._settings.has_aux:
            aux = results if self._settings.count > 1 else _with_a_leading_axis(list(results))
            info["aux"] = self._traced.aux.unflatten(aux)
        return self._treedef.unflatten(params), state_def.unflatten(state), info

    def plan(self) -> Plan:
        return self._plan_of(self._chosen)

    def _plan_of(self, costed: Costed) -> Plan:
        names = {var: path_name(self._leaves[i][0]) for i, var in self._traced.weights.items()}
        differentiated = {self._traced.weights[i] for i in self._optimizer.differentiated}
        plain_flops = self._settings.count * cost.flops_without_replays(self._gradient.program)
        return plan_of(
            costed,
            self._step,
            names,
            differentiated,
            self._given_bytes,
            plain_flops,
            self._traced.attention,
        )

    def _whole_step(
        self, shares: Shares, layouts: ReplicaLayouts, fingerprints: Fingerprints
    ) -> Step:
        settings, gradient, count = self._settings, self._gradient, self._settings.count
        value = gradient.results[0]
        inputs = Inputs(
            weights=self._traced.weights,
            state=[*map(self._input, self._optimizer.state_values)],
            losses=value.stacked(count) if count > 1 else value.fresh(),
            shares=jax.tree.map(self._input, shares),
        )
        terms = layouts.losses * (count if settings.weight is None else 1)
        policy = Policy(settings.max_norm, settings.skip_nonfinite, layouts.axes, terms)
        update = WholeUpdate(self._optimizer, gradient, inputs, policy, fingerprints).update

        batched = {gradient.number: inputs.shares.numbers, gradient.seed: inputs.shares.seeds}
        weighing = []
        if settings.weight is not None:
            fraction = shares.scalar_like(shares.fractions)
            batched[fraction] = inputs.shares.fractions
            weighing = [fraction, gradient.seed]
        batching = Batching(count, weighing)
        donated = frozenset([*inputs.weights.values(), *inputs.state])
        return Step(update, inputs.losses, batching, batched, donated, fingerprints)

    def _is_one_call(self) -> bool:
        """The tasks of small leaves take less time than it does to call them."""
        tasks = self.schedule.ops
        are_small = all(weight.size <= SMALL for weight in self._gradient.weights)
        return (
            are_small
            and len(tasks) <= _MOST_TASKS_IN_A_CALL
            and not any(x.runs_once for x in tasks)
        )

    def _planned(self, batch: Tree, keeps_arguments: bool) -> Costed:
        settings, step = self._settings, self._step
        planner = Planner(self._gradient, step, self._given_bytes)
        copies = sum(map(cost.device_bytes, step.donated)) if keeps_arguments else 0
        platform = platform_of(self._gradient.program.inputs)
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
