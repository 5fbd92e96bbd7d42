import pytest

from optx_safe._engine import planner


@pytest.fixture(autouse=True)
def _models_promote_ranks(broadcasting):
    pass


@pytest.fixture
def piece_by_piece(monkeypatch):
    """A model that is small enough to test is often fastest whole, and hardly larger."""
    monkeypatch.setattr(planner.Planner, "_fast_choices", lambda _: ())
    monkeypatch.setattr(planner.Planner, "_choices_for_large_activations", lambda *_: ())
    monkeypatch.setattr(planner, "_GROUPS", ())


@pytest.fixture
def small_tiles(monkeypatch, piece_by_piece):
    monkeypatch.setattr(planner, "_SMALLEST_TILE", 2**11)
