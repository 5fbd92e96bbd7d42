import pytest

from optx_safe._attention import ways


@pytest.fixture(autouse=True)
def _models_promote_ranks(broadcasting):
    pass


@pytest.fixture
def small_blocks(monkeypatch):
    """Three blocks for `spellings.TOKENS`, of which the last overlaps."""
    monkeypatch.setattr(ways, "_SHORTEST_FOR_BLOCKS", 16)
    monkeypatch.setattr(ways, "_MOST_SCORES_WHOLE", 0)
    monkeypatch.setattr(ways, "_LARGEST_BLOCK", {"cpu": 16, "cuda": 16})
