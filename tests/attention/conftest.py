import pytest

from optx_safe._attention import ways


@pytest.fixture(autouse=True)
def _models_promote_ranks(broadcasting):
    pass


@pytest.fixture
def small_blocks(monkeypatch):
    """Three blocks for `spellings.TOKENS`, of which the last overlaps."""
    monkeypatch.setitem(ways._PLATFORMS, "cpu", ways._PLATFORMS["cpu"]._replace(shortest=16))
    monkeypatch.setattr(ways, "_GPU", ways._GPU._replace(shortest=16))
    monkeypatch.setattr(ways, "_MOST_SCORES", 0)
    monkeypatch.setattr(ways, "_SMALLEST_BLOCK", 16)
