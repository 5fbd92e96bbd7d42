"""What only running an optimizer shows. It runs on a copy of the model with tiny leaves."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optx_safe._base import keywords
from optx_safe._base.dtypes import dtype_of, is_half, is_traced, is_trainable, shape_of, widened
from optx_safe._base.trees import Path, Tree, by_path
from optx_safe._inspection import ownership
from optx_safe._inspection.expected_grads import abstract_grads
from optx_safe._stages import walk
from optx_safe._stages.stage import Stage

_LARGE_SCALE = 2.0**15  # Gradients of at most 1 still fit float16.
_LONGEST_WAIT = 18  # Steps, for a stage that gathers gradients and cannot be flushed.


class Seen(NamedTuple):
    problems: Mapping[str, Collection[Path]]  # The parameters concerned, for each kind of finding.
    frozen: Collection[Path] = ()
    unchecked: Sequence[str] = ()


class _Outcome(NamedTuple):
    updates: dict[Path, Any]
    rounded: dict[Path, Any]  # As the stage that rounds them returned them, if that could be seen.
    state: Tree


def run(tx: Any, state: Tree, params: Tree, extra_args: dict[str, Any]) -> Seen:
    """Tries whatever the stages in the abstract `state` put at risk."""
    nodes = list(walk.nodes(state))
    stages = [node.stage for node in nodes]
    stateless = not jax.tree.leaves(state)
    may_freeze = stateless or any(map(walk.is_frozen_group, nodes))
    followed = any(node.stage.keeps_small_updates for node in _followed(state))
    gated, scaled = any(s.ran for s in stages), any(s.loss_scale for s in stages)
    if not (may_freeze or followed or gated):
        return Seen({})
    with jax.debug_nans(False), jax.ensure_compile_time_eval():
        trial = _DryRun(tx, params, extra_args)
        outcomes = trial.real_steps()
        if not outcomes:
            return not_checked(f"the optimizer did not step in {_LONGEST_WAIT} calls")
        found = {
            "rounding-not-last": _changed_after_rounding(outcomes),
            "depends-on-loss-scale": trial.scale_dependent(outcomes) if scaled else (),
            "moves-while-idle": trial.moved_while_idle(outcomes[-1].state) if gated else (),
        }
    frozen = frozenset(_never_moved(outcomes) if may_freeze else ())
    if frozen == set(outcomes[0].updates) and not stateless:
        frozen = frozenset()  # A schedule that starts at 0 is more likely.
    found["frozen-but-wrapped"] = frozen & _burdened(state, params)
    unchecked = []
    if followed and not outcomes[0].rounded:
        unchecked.append(
            "whether rounding comes last, since that stage is traced or gets no keywords"
        )
    return Seen(found, frozen, unchecked)


def _followed(state: Tree) -> list[walk.Node]:
    """The stages after which another may run. Our wrappers hand updates on as they are."""
    while (node := walk.node_of(state)) and node.stage.is_our_wrapper:
        if node.stage.keeps_small_updates:
            return []
        state = node.inner
    return list(walk.nodes(state))


def not_checked(reason: str) -> Seen:
    return Seen({}, unchecked=[f"the order of the stages, since {reason}"])


class _DryRun:
    def __init__(self, tx: Any, params: Tree, extra_args: dict[str, Any]) -> None:
        def tiny(leaf: Any) -> jax.Array:
            return jnp.ones([min(size, 2) for size in shape_of(leaf)], dtype_of(leaf))

        self.tx, self.extra_args = tx, extra_args
        self.params = jax.tree.map(tiny, params)
        self.start = tx.init(self.params)
        self.like = abstract_grads(self.start, self.params)
        self.listener = keywords.Listener(self.note_rounding)
        self.rounded: dict[Path, Any] = {}

    def note_rounding(self, stage: Stage, updates: Tree) -> None:
        if stage.keeps_small_updates and not any(map(is_traced, jax.tree.leaves(updates))):
            self.rounded.update(by_path(updates))

    def step(self, state: Tree, grad: float, weight: float = 1.0, flush: bool = False) -> _Outcome:
        def filled(tree: Tree, value: float) -> Tree:
            return jax.tree.map(lambda x: jnp.asarray(np.full(x.shape, value, x.dtype)), tree)

        self.rounded = {}
        extra_args = self.extra_args | {keywords.UPDATE_LISTENER: self.listener}
        if walk.windows(state):
            extra_args |= {"weight": 1.0, "flush": flush, "local_step": None}
        grads, params = filled(self.like, grad), filled(self.params, weight)
        updates, state = self.tx.update(grads, state, params, **extra_args)
        return _Outcome(by_path(updates), self.rounded, state)

    def real_steps(self, scale: float = 1.0) -> list[_Outcome]:
        """Three steps that reach the optimizer. At a weight of 0, no update rounds to nothing."""

        def with_scale(node: walk.Node) -> Any:
            field = node.stage.loss_scale
            return node.state._replace(**{field: jnp.float32(scale)}) if field else node.state

        state, outcomes = self.start, []
        for grad, weight in ((0.75, 0.0), (-0.5, 1.0), (0.625, 0.0)):
            for _ in range(_LONGEST_WAIT):
                outcome = self.step(walk.map_nodes(with_scale, state), grad * scale, weight, True)
                state = outcome.state
                if walk.stepped(state):
                    outcomes.append(outcome)
                    break
        return outcomes

    def scale_dependent(self, outcomes: Sequence[_Outcome]) -> set[Path]:
        scaled = self.real_steps(_LARGE_SCALE)
        paths = {
            path
            for one, other in zip(outcomes, scaled, strict=True)
            for path, update in one.updates.items()
            if _differ(update, other.updates[path])
        }

        def inside(state: Tree) -> list[Any]:
            nodes = walk.first(state, lambda stage: stage.loss_scale)
            return jax.tree.leaves([node.inner for node in nodes])

        # Adam hides a wrong scale from the first updates, but not from its averages.
        hidden = any(map(_differ, inside(outcomes[-1].state), inside(scaled[-1].state)))
        return paths or (set(outcomes[0].updates) if hidden else set())

    def moved_while_idle(self, state: Tree) -> set[Path]:
        paths = set()
        for grad in (0.5, np.nan):
            outcome = self.step(state, grad)
            idle = set() if walk.stepped(outcome.state) else set(outcome.updates)
            for node, seen in ownership.params_seen(outcome.state, self.params):
                if node.stage.ran and seen.certain and not node.stage.ran():
                    idle |= set(seen)
            paths |= {path for path in idle if _moves(outcome.updates.get(path))}
        return paths


def _values(leaf: Any) -> np.ndarray[Any, Any]:
    return np.asarray(leaf).astype(widened(dtype_of(leaf)))


def _moves(update: Any) -> bool:
    return is_trainable(dtype_of(update)) and bool((np.abs(_values(update)) > 0).any())


def _differ(one: Any, other: Any) -> bool:
    if not is_trainable(dtype_of(one)) or is_traced(one):
        return False
    return not np.allclose(_values(one), _values(other), rtol=1e-4, atol=0, equal_nan=True)


def _never_moved(outcomes: Sequence[_Outcome]) -> Iterable[Path]:
    return (
        p
        for p in outcomes[0].updates
        if not any(_moves(outcome.updates[p]) for outcome in outcomes)
    )


def _changed_after_rounding(outcomes: Sequence[_Outcome]) -> set[Path]:
    return {
        path
        for outcome in outcomes
        for path, rounded in outcome.rounded.items()
        if is_half(dtype_of(rounded))
        and _moves(outcome.updates[path])
        and _differ(rounded, outcome.updates[path])
    }


def _burdened(state: Tree, params: Tree) -> set[Path]:
    """The parameters for which a wrapper keeps state, or whose gradients it can skip for."""
    paths: set[Path] = set()
    for (own, stage), seen in ownership.params_seen(state, params):
        if stage.skipping and seen.certain:
            paths |= {path for path, leaf in by_path(params).items() if leaf is not None} & set(
                seen
            )
        for field in stage.per_param if stage.inner else ():
            paths |= {
                path for path, leaf in by_path(getattr(own, field)).items() if leaf is not None
            }
    return paths
