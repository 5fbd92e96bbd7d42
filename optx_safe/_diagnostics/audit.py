"""Explaining an optimizer before a run."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import optax

from optx_safe._base.by_value import describe
from optx_safe._base.differences import Row, tree_rows
from optx_safe._base.dtypes import dtype_of, is_array, is_half, is_trainable, shape_of
from optx_safe._base.trees import Tree, abstract_call, find, flatten, key_paths, owners, path_names
from optx_safe._compose.inner import Inner, trainable
from optx_safe._contract.expected_grads import abstract_grads, differentiated
from optx_safe._contract.step import Leaves, is_absent
from optx_safe._diagnostics import findings as wording
from optx_safe._diagnostics import measure
from optx_safe._diagnostics.report import Finding, Leaf, Report
from optx_safe._states import MixedPrecisionState


def audit(
    tx: optax.GradientTransformation, params: Tree, grads: Tree | None = None, **extra_args: Any
) -> Report:
    """Reports an optimizer's dtypes, its memory and what will go wrong, each with a remedy.

    From shapes alone it allocates nothing. With real `params` and `grads` it also runs the first
    step, to measure lost updates and non-finite or underflowed gradients. A mismatch is a
    finding, not an exception.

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

    expected = abstract_grads(state, visible)
    given = expected if grads is None else _without_absent(grads)
    mismatches = tree_rows(given, _where_given(expected, given), "expected")
    findings += wording.about("gradient-mismatch", mismatches)
    if flatten(given)[1] != flatten(expected)[1]:
        given = expected
    if state is not None:
        updates, step_findings = _trace_step(runnable, given, state, visible, extra_args)
        findings += step_findings

    leaves = _describe_leaves(differentiated(params), given, differentiated(updates), state)
    kept = _keeps_small_updates(state, differentiated(visible))
    findings += _precision_findings(leaves, kept, state, differentiated(visible))
    if _is_real(given):
        can_step = updates is not None and not mismatches and _is_real(visible)
        lost = measure.lost_shares(runnable, visible, given, kept, extra_args) if can_step else None
        leaves = measure.with_shares(leaves, flatten(given)[0], lost or [None] * len(leaves))
        findings += measure.findings([leaf for leaf in leaves if leaf])

    return Report(
        optimizer=describe(tx),
        weights=sum(math.prod(shape_of(leaf)) for leaf in jax.tree.leaves(differentiated(visible))),
        param_bytes=_bytes(params),
        state_bytes=_bytes(state),
        leaves=tuple(leaf for leaf in leaves if leaf),
        findings=tuple(findings),
    )


def _bytes(tree: Tree) -> int:
    arrays = filter(is_array, jax.tree.leaves(tree))
    return sum(math.prod(shape_of(leaf)) * dtype_of(leaf).itemsize for leaf in arrays)


def _is_real(tree: Tree) -> bool:
    return not find(tree, jax.ShapeDtypeStruct)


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


def _describe_leaves(params: Tree, grads: Tree, updates: Tree, state: Tree) -> list[Leaf | None]:
    weights = flatten(params)[0]
    bare = is_array(params)
    owned: list[Leaves] = [[] for _ in weights]
    for leaf, owner in zip(flatten(state)[0], owners(state, params), strict=True):
        # Every path ends in that of a bare array, those of counters and keys too.
        if bare and not (is_trainable(dtype_of(leaf)) and (leaf.shape or not shape_of(params))):
            continue
        if owner is not None and leaf is not None:
            owned[owner].append(leaf)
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
            state_bytes=_bytes(own),
        )
        if is_array(weight)
        else None
        for path, weight, grad, step, own in columns
    ]


def _keeps_small_updates(state: Tree, params: Tree) -> list[bool]:
    """For each parameter, whether a `mixed_precision` compensates it or rounds it at random."""
    weights = flatten(params)[0]
    kept: set[int | None] = set()
    for found in find(state, MixedPrecisionState):
        if found.residual is None and found.rounding_key is None:
            continue
        mine = owners(found, params)
        # With no per-parameter state there is nothing to tell which leaves it covers.
        kept |= set(mine) if set(mine) - {None} else set(range(len(weights)))
    return [i in kept and is_half(dtype_of(weight)) for i, weight in enumerate(weights)]


def _precision_findings(
    leaves: Sequence[Leaf | None], kept: Sequence[bool], state: Tree, params: Tree
) -> list[Finding]:
    residual = jax.tree_util.GetAttrKey("residual")
    columns = zip(
        path_names(state), key_paths(state), flatten(state)[0], owners(state, params), strict=True
    )
    averages = [
        (name, str(leaf.dtype))
        for name, path, leaf, owner in columns
        if owner is not None and is_half(dtype_of(leaf)) and residual not in path
    ]
    lossy = [
        (leaf.path, leaf.dtype)
        for leaf, weight, safe in zip(leaves, flatten(params)[0], kept, strict=True)
        if leaf and leaf.grad_dtype and is_half(dtype_of(weight)) and not safe
    ]
    return [
        *wording.about("half-precision-state", averages),
        *wording.about("half-precision-weights", lossy),
        *wording.about("rounding-not-last", _stages_after_rounding(state) if any(kept) else []),
    ]


def _stages_after_rounding(state: Tree) -> list[Row]:
    """The state of `optax.chain` is a plain tuple, in the order of its stages."""
    chains = jax.tree.leaves(state, is_leaf=lambda node: type(node) is tuple)
    rows = []
    for chain in (node for node in chains if type(node) is tuple):
        for i, stage in enumerate(chain):
            if i < len(chain) - 1 and isinstance(stage, MixedPrecisionState):
                rows.append((f"stage {i + 1} of {len(chain)}", "mixed_precision"))
            rows += _stages_after_rounding(stage)
    return rows
