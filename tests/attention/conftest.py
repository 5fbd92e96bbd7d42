import pytest

from optx_safe._attention import in_blocks


@pytest.fixture(autouse=True)
def _models_promote_ranks(broadcasting):
    pass


@pytest.fixture
def small_blocks(monkeypatch):
    """Three blocks for `spellings.TOKENS`, of which the last overlaps."""
    monkeypatch.setitem(
        in_blocks._PLATFORMS, "cpu", in_blocks._PLATFORMS["cpu"]._replace(shortest=16)
    )
    monkeypatch.setattr(in_blocks, "_GPU", in_blocks._GPU._replace(shortest=16))
    monkeypatch.setattr(in_blocks, "_MOST_SCORES", 0)
    monkeypatch.setattr(in_blocks, "_SMALLEST_BLOCK", 16)
