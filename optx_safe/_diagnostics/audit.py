"""Explaining an optimizer before a run."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optx_safe._base.by_value import describe
from optx_safe._base.differences import tree_rows
from optx_safe._base.dtypes import dtype_of, is_array, is_half, is_trainable, shape_of
from optx_safe._base.errors import MismatchError
from optx_safe._base.sizes import bytes_of
from optx_safe._base.trees import (
    Leaves,
    Tree,
    abstract_call,
    by_path,
    flatten,
    key_paths,
    path_name,
    path_names,
    trainable,
)
from optx_safe._contract import sparse
from optx_safe._contract.step import is_absent
from optx_safe._diagnostics import findings as wording
from optx_safe._diagnostics import measure
from optx_safe._diagnostics.entries import Finding, Leaf
from optx_safe._diagnostics.report import Report
from optx_safe._inner.inner import Inner
from optx_safe._inspection import dry_run, ownership, schedules
from optx_safe._inspection.expected_grads import abstract_grads, differentiated
from optx_safe._stages import order, walk

_WORTH_NARROWING = 4096


def audit(
    tx: optax.GradientTransformation, params: Tree, grads: Tree | None = None, **extra_args: Any
) -> Report:
    """Reports an optimizer's dtypes, its memory and what will go wrong, each with a remedy.

    It needs only shapes, and finds a wrong order of stages by running a few steps on a tiny copy
    of the model. With real `params` and `grads` it also runs the first real step, to measure lost
    updates and non-finite or underflowed gradients. A mismatch is a finding, not an exception.
    What it could not check is in `report.unchecked`.

    Args:
        tx: Any Optax transformation.
        params: The parameters, or `jax.ShapeDtypeStruct`s for them.
        grads: Gradients, or `jax.ShapeDtypeStruct`s for them. By default, well-formed ones.
        **extra_args: Passed on to `tx.update`.

    Examples:
        >>> params = {"w": jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)}
        >>> report = optx_safe.audit(optax.adam(1e-3), params)
        >>> [finding.kind for finding in report.findings]
        ['half-precision-state', 'half-precision-weights']
        >>> optx_safe.audit(optx_safe.mixed_precision(optax.adam(1e-3)), params).findings
        ()
    """
    runnable = Inner("audit", tx).tx
    visible = trainable(params)
    findings: list[Finding] = []
    state = updates = None
    try:
        state = abstract_call(runnable.init, visible)
    except Exception as error:
        findings.append(wording.failure("init", error))

    for problem, remedy, _ in order.wrong_orders(state):
        findings.append(Finding("wrong-order", problem, (), remedy))

    expected = abstract_grads(state, visible)
    if grads is not None and walk.takes_rows(state):
        with contextlib.suppress(MismatchError):  # The checks below report it.
            grads = sparse.as_dense("audit", grads, params)
    given = expected if grads is None else _without_absent(grads)
    mismatches = tree_rows(given, _where_given(expected, given), "expected")
    findings += wording.about("gradient-mismatch", mismatches)
    if flatten(given)[1] != flatten(expected)[1]:
        given = expected
    if state is not None:
        updates, step_findings = _trace_step(runnable, given, state, visible, extra_args)
        findings += step_findings

    weights = differentiated(visible)
    owned = ownership.owned_leaves(weights, state)
    leaves = _describe_leaves(differentiated(params), given, differentiated(updates), owned)
    kept = _keeps_small_updates(state, weights)
    seen = dry_run.not_checked("the optimizer does not run")
    if updates is not None:
        seen = _dry_run(runnable, state, visible, extra_args)
    findings += wording.about("not-narrowed", _not_narrowed(state, owned))
    findings += wording.about("half-precision-state", _half_precision_averages(state, owned))
    lossy = [
        (leaf.path, leaf.dtype)
        for leaf, path, safe in zip(leaves, key_paths(weights), kept, strict=True)
        if leaf
        and leaf.grad_dtype
        and is_half(jnp.dtype(leaf.dtype))
        and not safe
        and path not in seen.frozen
    ]
    findings += wording.about("half-precision-weights", lossy)
    problems = dict(seen.problems)
    # Momentum after a window has a count too, and the same remedy.
    if updates is not None and not problems.get("moves-while-idle"):
        problems["schedule-counts-calls"] = schedules.too_fast(
            runnable, given, state, visible, extra_args
        )
    if problems.get("depends-on-loss-scale"):  # It says the same, and names the leaves.
        findings = [one for one in findings if one.summary != order.STAGE_BEFORE_SCALING.problem]
    for kind, paths in problems.items():
        rows = [(path_name(p), str(dtype_of(x))) for p, x in by_path(visible).items() if p in paths]
        findings += wording.about(kind, rows)
    if _is_real(given):
        can_step = updates is not None and not mismatches and _is_real(visible)
        lost = measure.lost_shares(runnable, visible, given, kept, extra_args) if can_step else None
        leaves = measure.with_shares(leaves, flatten(given)[0], lost or [None] * len(leaves))
        findings += measure.findings([leaf for leaf in leaves if leaf])

    return Report(
        optimizer=describe(tx),
        weights=sum(math.prod(shape_of(leaf)) for leaf in jax.tree.leaves(weights)),
        param_bytes=bytes_of(params),
        state_bytes=bytes_of(state),
        leaves=tuple(leaf for leaf in leaves if leaf),
        findings=tuple(findings),
        unchecked=tuple(seen.unchecked),
    )


def _dry_run(tx: Any, state: Tree, params: Tree, extra_args: dict[str, Any]) -> dry_run.Seen:
    try:
        return dry_run.run(tx, state, params, extra_args)
    except Exception as error:  # Extra arguments, or the optimizer, may need the real shapes.
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        return dry_run.not_checked(f"a run on tiny leaves raises {reason:.200}")


def _is_real(tree: Tree) -> bool:
    return not any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(tree))


def _without_absent(tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: None if is_absent(leaf) else leaf, tree)


def _where_given(expected: Tree, given: Tree) -> Tree:
    """`expected`, less the leaves that `given` freezes."""
    leaves, treedef = flatten(expected)
    if flatten(given)[1] != treedef:
        return expected
    pairs = zip(leaves, flatten(given)[0], strict=True)
    return treedef.unflatten(None if own is None else leaf for leaf, own in pairs)


def _trace_step(
    tx: Any, grads: Tree, state: Tree, params: Tree, extra_args: dict[str, Any]
) -> tuple[Tree, list[Finding]]:
    try:
        updates, new_state = abstract_call(
            lambda grads, state, params, extra: tx.update(grads, state, params, **extra),
            *(grads, state, params, extra_args),
        )
    except Exception as error:
        return None, [wording.failure("update", error)]
    wrong = tree_rows(updates, _where_given(params, updates), "parameter is")
    findings = wording.about("state-drift", tree_rows(new_state, state, "was"))
    findings += wording.about("update-mismatch", wrong)
    return updates if flatten(updates)[1] == flatten(params)[1] else None, findings


def _describe_leaves(
    params: Tree, grads: Tree, updates: Tree, owned: Sequence[Leaves]
) -> list[Leaf | None]:
    weights = flatten(params)[0]
    steps = [None] * len(weights) if updates is None else flatten(updates)[0]
    columns = zip(path_names(params), weights, flatten(grads)[0], steps, owned, strict=True)
    return [
        Leaf(
            path=path,
            size=math.prod(shape_of(weight)),
            dtype=str(dtype_of(weight)),
            grad_dtype=None if grad is None else str(dtype_of(grad)),
            update_dtype=None if step is None else str(dtype_of(step)),
            state_dtypes=tuple(str(leaf.dtype) for leaf in own),
            state_bytes=bytes_of(own),
        )
        if is_array(weight)
        else None
        for path, weight, grad, step, own in columns
    ]


def _keeps_small_updates(state: Tree, params: Tree) -> list[bool]:
    """For each parameter, whether some stage compensates it or rounds it at random."""
    stages = ownership.params_seen(state, params)
    kept = {path for node, seen in stages if node.stage.keeps_small_updates for path in seen}
    return [path in kept and is_half(dtype_of(leaf)) for path, leaf in by_path(params).items()]


def _not_narrowed(state: Tree, owned: Sequence[Leaves]) -> list[tuple[str, str]]:
    """The large arrays inside `quantize_state` that belong to no one parameter."""
    inside = [node.inner for node in walk.nodes(state) if node.stage.view == "decoded"]
    stray = {*map(id, jax.tree.leaves(inside))} - {*map(id, jax.tree.leaves(owned))}
    rows = []
    for path, leaf in by_path(state).items():
        if id(leaf) in stray and is_trainable(leaf.dtype) and leaf.size >= _WORTH_NARROWING:
            rows.append((path_name(path), f"{leaf.dtype} {leaf.shape}"))
    return rows


def _half_precision_averages(state: Tree, owned: Sequence[Leaves]) -> list[tuple[str, str]]:
    per_param = {id(leaf) for leaves in owned for leaf in leaves}
    for own, stage in walk.nodes(state):
        if stage.keeps_small_updates:  # Its residuals are narrow on purpose.
            fields = [getattr(own, field) for field in stage.per_param]
            per_param -= {*map(id, jax.tree.leaves(fields))}
    return [
        (path_name(path), str(leaf.dtype))
        for path, leaf in by_path(state).items()
        if id(leaf) in per_param and is_half(dtype_of(leaf))
    ]
