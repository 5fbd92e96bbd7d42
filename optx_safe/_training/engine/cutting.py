"""Choosing where to cut the ordered operations of a loss. No choice here changes a result.

Between each two uses of weights, the candidate is the place that the fewest bytes cross. All
candidates up to some size become cuts. The size is the one that gives the lowest expected peak.
"""

import bisect
import itertools
from collections.abc import Collection, Iterable, Sequence

from optx_safe._base.dtypes import widened
from optx_safe._ir.program import Op, Var
from optx_safe._training.engine.roles import Roles

Spans = dict[Var, tuple[int, int]]  # The positions of the first and the last operation.


def cut(ops: Sequence[Op], stacks: Collection[Op], roles: Roles, count: int) -> list[Sequence[Op]]:
    """Each stack is a piece of its own."""
    activations = spans(
        [var for var in (*op.inputs, *op.outputs) if var in roles.activations] for op in ops
    )
    gradients = spans(map(roles.differentiated_in, ops))
    # Scalars are left out, so that like layers have like candidates.
    sizes = {var: count * var.nbytes for var in activations if var.size > 1}
    crossing = _crossing(len(ops), activations | gradients, sizes | _gradient_sizes(gradients))

    allowed = set(range(len(ops))) - tied_by_refs(ops)
    uses = [i for i, op in enumerate(ops) if roles.weights_in(op)]
    candidates = []
    for use, next_use in itertools.pairwise(uses):
        places = [i for i in range(use + 1, next_use + 1) if i in allowed]
        if places and ops[use] not in stacks and ops[next_use] not in stacks:
            candidates.append(min(places, key=crossing.__getitem__))
    fixed = {
        0,
        len(ops),
        *(i + side for i, op in enumerate(ops) if op in stacks for side in (0, 1)),
    }

    def expected_peak(cuts: list[int]) -> int:
        kept = 0
        for var, size in sizes.items():
            first, last = activations[var]
            kept += size if bisect.bisect(cuts, first) != bisect.bisect(cuts, last) else 0
        pieces = [ops[start:end] for start, end in itertools.pairwise(cuts)]
        working = zip(pieces, working_bytes(pieces, roles), strict=True)
        return kept + max(size for piece, size in working if piece[0] not in stacks)

    options = [sorted(fixed)]
    for limit in sorted({crossing[i] for i in candidates}):
        options.append(sorted(fixed.union(i for i in candidates if crossing[i] <= limit)))
    return [ops[start:end] for start, end in itertools.pairwise(min(options, key=expected_peak))]


def tied_by_refs(ops: Sequence[Op]) -> set[int]:
    """The places that a mutable array crosses. A piece could not be computed again from there."""
    refs = spans([var for var in (*op.inputs, *op.outputs) if var.is_ref] for op in ops)
    return {i for first, last in refs.values() for i in range(first + 1, last + 1)}


def working_bytes(pieces: Sequence[Sequence[Op]], roles: Roles) -> list[int]:
    """For each piece's backward pass: the open sums, and one micro-batch's gradient and values."""
    own = [set().union(*map(roles.differentiated_in, piece)) for piece in pieces]
    gradients = spans(own)
    sizes = _gradient_sizes(gradients)
    found = [
        activation_bytes(ops, roles) + sum(map(sizes.__getitem__, weights))
        for ops, weights in zip(pieces, own, strict=True)
    ]
    for weight, (first, last) in gradients.items():
        for i in range(first, last + 1):
            found[i] += sizes[weight]
    return found


def activation_bytes(ops: Sequence[Op], roles: Roles) -> int:
    """About half of the values in a piece are needed for its gradient."""
    return sum(var.nbytes for op in ops for var in op.outputs if var in roles.differentiable) // 2


def gradient_bytes(weight: Var) -> int:
    return weight.size * widened(weight.dtype).itemsize


def spans(uses: Iterable[Iterable[Var]]) -> Spans:
    found: Spans = {}
    for i, variables in enumerate(uses):
        for var in variables:
            found[var] = found.get(var, (i, i))[0], i
    return found


def _gradient_sizes(weights: Iterable[Var]) -> dict[Var, int]:
    return {weight: gradient_bytes(weight) for weight in weights}


def _crossing(length: int, lives: Spans, sizes: dict[Var, int]) -> list[int]:
    """For each position, the bytes that a cut just before it would cross."""
    changes = [0] * (length + 1)
    for var, size in sizes.items():
        first, last = lives[var]
        changes[first + 1] += size
        changes[last + 1] -= size
    return list(itertools.accumulate(changes))
