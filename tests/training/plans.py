"""Each kind of plan, for models that are small enough to test. Those are often fastest whole.

No other test of results knows how the planner works.
"""

from optx_safe._engine import cutting, planner
from optx_safe._engine.planner import Planner


def _piece_by_piece(self):
    return self._in_groups(1) if self._takes_turns else self._piece_by_piece(self._stacked)


def _in_groups(self):
    return self._in_groups(1 if self._takes_turns else 2)


def _half_held(self):
    choice = _piece_by_piece(self)
    return choice._replace(first_held=choice.groups[len(choice.groups) // 2][0])


def _in_tiles(self):
    """And with each table in blocks."""
    if self._takes_turns:
        return self._in_groups(1)
    return self._piece_by_piece(self._with_tables_in_blocks(self._stacked))


_CHOICES = {
    "piece by piece": _piece_by_piece,
    "in groups": _in_groups,
    "half held": _half_held,
    "in tiles": _in_tiles,
}
_BUDGETS = {"a budget": lambda least: int(1.3 * least), "ample memory": lambda _: 10**15}
KINDS = "default", *_CHOICES, *_BUDGETS


def force(kind, monkeypatch, tile=2**11):
    fastest = Planner.fastest

    def within_a_budget(self):
        self._memory = _BUDGETS[kind](fastest(self).peak)
        return fastest(self)

    if kind in _BUDGETS:
        monkeypatch.setattr(Planner, "fastest", within_a_budget)
    elif kind in _CHOICES:
        monkeypatch.setattr(Planner, "fastest", lambda self: self._costed(_CHOICES[kind](self)))
    if kind == "in tiles":
        monkeypatch.setattr(planner, "_SMALLEST_TILE", tile)
        monkeypatch.setattr(planner, "_TABLE_SHARE", 0)


def cut_at_random(rng, monkeypatch):
    def anywhere(forward, *_):
        ops = forward.ops
        places = {i for i in range(len(ops)) if rng.random() < 0.2}
        places |= {i + side for i, op in enumerate(ops) if op.is_stack for side in (0, 1)}
        return tuple(sorted({0, len(ops), *places}))

    monkeypatch.setattr(cutting, "leanest_cuts", anywhere)
