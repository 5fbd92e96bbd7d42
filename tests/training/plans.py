"""Each kind of plan, for models that are small enough to test. Those are often fastest whole.

No other test of results knows how the planner works.
"""

import math

from optx_safe._engine.decisions import Decisions, Form
from optx_safe._ir import tiling
from optx_safe._planning import blocks, budget
from optx_safe._planning.cuts import Cutter
from optx_safe._planning.ladders import ladder


def _all_held(planner):
    cuts = Cutter(planner.lowering.forward(Form())).all_cuts
    return Decisions(Form(), cuts, 1 if planner.lowering.step.batching.count > 1 else None, 0)


def _piece_by_piece(planner):
    if not planner.starts.can_interleave:
        return _all_held(planner)
    return _all_held(planner)._replace(groups=None, first_held=None)


def _in_groups(planner):
    decisions = _piece_by_piece(planner)
    if not planner.starts.can_interleave:
        return decisions
    if any(op.is_stack for op in planner.lowering.forward(Form()).ops):
        return decisions._replace(form=Form(layer_groups=2))
    return decisions._replace(groups=2)


def _up_the_ladder(planner, decisions, share):
    rungs = ladder(planner.lowering, planner.draft(decisions))
    return rungs[round(share * (len(rungs) - 1))].decisions


def _in_tiles(planner):
    """And with each table in blocks."""
    if not planner.starts.can_interleave:
        return _all_held(planner)
    cuts = Cutter(planner.lowering.forward(Form())).narrow_cuts
    return Decisions(planner.starts.forms[0], cuts)


_DECISIONS = {
    "piece by piece": _piece_by_piece,
    "in groups": _in_groups,
    "partly held": lambda planner: _up_the_ladder(planner, _piece_by_piece(planner), 0.8),
    "partly kept": lambda planner: _up_the_ladder(planner, _all_held(planner), 0.5),
    "in tiles": _in_tiles,
}
_BUDGETS = {"a budget": 1.3, "ample memory": math.inf}
KINDS = "default", *_DECISIONS, "ample memory"


def force(kind, monkeypatch, tile=2**11):
    def in_the_leanest_ways(planner, *_):
        draft = planner.draft(_DECISIONS[kind](planner))
        if kind == "in tiles":
            monkeypatch.setattr(draft, "_ways", lambda own, all=draft._ways: [*all(own)][-1:])
        return draft.within(math.inf)

    def within_a_budget(planner, *_):
        return planner.fastest(_BUDGETS[kind] * planner.leanest.fewest_bytes)

    if kind != "default":
        monkeypatch.setattr(
            budget, "chosen", within_a_budget if kind in _BUDGETS else in_the_leanest_ways
        )
    if kind == "in tiles":
        monkeypatch.setattr(tiling, "SMALLEST", tile)
        monkeypatch.setattr(blocks, "_TABLE_SHARE", 0)


def cut_only_where_it_is_narrow(monkeypatch):
    """As the planner starts. The plans above are cut between any two products."""
    monkeypatch.setattr(Cutter, "all_cuts", Cutter.narrow_cuts)


def cut_at_random(rng, monkeypatch):
    def anywhere(self, forward):
        start(self, forward)
        places = range(1, len(forward.ops))
        self._candidates = tuple(i for i in places if rng.random() < 0.2)

    start = Cutter.__init__
    monkeypatch.setattr(Cutter, "__init__", anywhere)
