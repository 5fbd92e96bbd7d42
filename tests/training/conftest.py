import pytest

from tests.helpers import quick
from tests.training import plans


@pytest.fixture(autouse=True)
def _models_promote_ranks(broadcasting):
    pass


@pytest.fixture
def piece_by_piece(monkeypatch):
    plans.force("piece by piece", monkeypatch)


@pytest.fixture(params=quick(["default", "piece by piece"], "piece by piece"))
def either_plan(request, monkeypatch):
    plans.force(request.param, monkeypatch)
