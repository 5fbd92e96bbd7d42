import pytest

from tests.training import plans


@pytest.fixture(autouse=True)
def _models_promote_ranks(broadcasting):
    pass


@pytest.fixture
def piece_by_piece(monkeypatch):
    plans.force("piece by piece", monkeypatch)


@pytest.fixture(params=["default", "piece by piece"])
def either_plan(request, monkeypatch):
    plans.force(request.param, monkeypatch)


@pytest.fixture(params=plans.KINDS)
def each_plan(request, monkeypatch):
    plans.force(request.param, monkeypatch)
