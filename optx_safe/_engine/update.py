"""An optimizer's update, taken apart by leaf and by pass.

Each value belongs to one leaf, or is shared. Leaves may meet only through small values: a leaf's
statistic, such as its sum of squares, goes into a shared value, such as the factor of a clip. What
reads that factor must wait until every gradient has been seen once, and so for the next pass.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from optx_safe._ir.fingerprint import Fingerprints
from optx_safe._ir.program import SMALL, Op, Program, Var
from optx_safe._ir.pruning import part

_FOLDS = ("add", "and", "or", "max", "min")
_FOLDED_SIZE = 2  # Our own sums of squares come in pairs.


class Ownership:
    """Whose each value is, and in which pass it is known. It is shown each operation in turn.

    Attributes:
        owners: The weight that each value belongs to, unless the value is shared.
        statistics: The values of one leaf that another leaf, or a shared value, is computed from.
        joined: The weights of which large values meet.
    """

    def __init__(self, owners: Mapping[Var, Var]) -> None:
        self.owners = dict(owners)
        self.passes: dict[Var, int] = {}
        self.statistics: set[Var] = set()
        self.joined: set[Var] = set()
        self.places: dict[Op, tuple[Var | None, int]] = {}

    def pass_of(self, var: Var) -> int:
        return self.passes.get(var, 0)

    def owners_in(self, op: Op) -> set[Var]:
        return {self.owners[var] for var in op.inputs if var in self.owners}

    def see(self, op: Op, is_shared: bool = False) -> None:
        """With `is_shared`, its results are shared values even if they come from one leaf."""
        owner, number = None if is_shared else self._owner(op), 0
        for var in op.inputs:
            is_statistic = var in self.owners and self.owners[var] is not owner
            if is_statistic:
                self.statistics.add(var)
            number = max(number, self.pass_of(var) + is_statistic)
        self.places[op] = owner, number
        self.passes.update(dict.fromkeys(op.outputs, number))
        if owner is not None:
            self.owners.update(dict.fromkeys(op.outputs, owner))
            if op.runs_once:  # So its results are kept.
                self.statistics.update(op.outputs)

    def _owner(self, op: Op) -> Var | None:
        own = [var for var in op.inputs if var in self.owners]
        if large := {self.owners[var] for var in own if var.size > SMALL}:
            if len(large) > 1:
                self.joined |= large
            return min(large)
        if len(self.owners_in(op)) != 1 or self._folds_over_leaves(op, own[0]):
            return None
        return self.owners[own[0]]

    def _folds_over_leaves(self, op: Op, own: Var) -> bool:
        """Whether it starts a sum over the leaves from zero, or adds a leaf to such a sum."""
        if op.name not in _FOLDS or own.size > _FOLDED_SIZE:
            return False
        is_reduced = own.size < self.owners[own].size
        if op.name == "add" and is_reduced and np.array_equal(op.inputs[0].literal, 0):
            return True
        shared = [var for var in op.inputs if var not in self.owners]
        return any(self.pass_of(var) > self.pass_of(own) for var in shared)


class Job(NamedTuple):
    """What one leaf, or the shared values, need in one pass."""

    program: Program  # Like leaves have the very same one.
    reads: Sequence[Var]
    writes: Sequence[Var]
    overwrites: Mapping[int, int]


class Jobs(Protocol):
    """All that a schedule needs to know of an update. Only the last pass writes."""

    outputs: Sequence[Var]
    sums: Mapping[Var, Var]  # For each weight, the input that stands for the sum of its terms.
    overwrites: Mapping[Var, Var]  # From each new weight, and each new array of state, to the old.
    leaves: Sequence[Var]  # The weights that have anything to do.
    passes: int
    last_shared_pass: int
    job: Callable[[Var | None, int], Job | None]  # Of a weight, or else the shared one, in a pass.


class Update(Jobs):
    def __init__(
        self,
        program: Program,
        ownership: Ownership,
        sums: Mapping[Var, Var],
        overwrites: Mapping[Var, Var],
        fingerprints: Fingerprints,
    ) -> None:
        self._program, self.outputs = program, program.outputs
        self.sums, self.overwrites = sums, overwrites
        self._ownership, self._fingerprints = ownership, fingerprints
        owners, needed = ownership.owners, program.sources(program.outputs)
        needed |= program.sources([op.inputs for op in program.effects])
        statistics = sorted(ownership.statistics & needed)
        own_outputs = [var for var in program.outputs if var in owners and var in program.makers]
        self.passes = 1 + max(map(ownership.pass_of, statistics + own_outputs), default=0)

        self._wanted: dict[tuple[Var | None, int], list[Var]] = {}
        for var in statistics:
            self._wanted.setdefault((owners[var], ownership.pass_of(var)), []).append(var)
        for var in own_outputs:
            self._wanted.setdefault((owners[var], self.passes - 1), []).append(var)
        # A large shared value, such as an array of noise, is computed by the leaf that reads it.
        self._shared, results = set(), set(program.outputs)
        from_inputs = program.reached([*program.inputs, *program.constants])
        for op in program.ops:
            for var in op.outputs:
                is_kept = op.runs_once or (var.size <= SMALL and var in from_inputs)
                if var not in owners and (is_kept or var in overwrites or var in results):
                    self._shared.add(var)
                    self._wanted.setdefault((None, ownership.pass_of(var)), []).append(var)
        self._effects: dict[tuple[Var | None, int], list[Op]] = {}
        for op in program.effects:
            self._effects.setdefault(ownership.places[op], []).append(op)
        self.last_shared_pass = max(number for _, number in (*self._wanted, *self._effects))
        self.job = functools.cache(self._job)
        self.leaves = sorted({weight for weight, _ in (*self._wanted, *self._effects) if weight})

    def _job(self, owner: Var | None, number: int) -> Job | None:
        """Shared values of pass `number` are those that are known before it starts."""
        wanted = list(dict.fromkeys(self._wanted.get((owner, number), ())))
        effects = self._effects.get((owner, number), ())
        if not (wanted or effects):
            return None
        ownership = self._ownership

        def is_known(var: Var) -> bool:
            if var not in ownership.statistics and var not in self._shared:
                return False
            return (ownership.owners.get(var), ownership.pass_of(var)) != (owner, number)

        program = part(self._program, wanted, is_known, effects)
        overwrites = {}
        for i, var in enumerate(wanted):
            if self.overwrites.get(var) in program.inputs:
                overwrites[i] = program.inputs.index(self.overwrites[var])
        return Job(self._fingerprints.shared(program), program.inputs, wanted, overwrites)
