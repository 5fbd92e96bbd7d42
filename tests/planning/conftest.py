import pytest


@pytest.fixture(autouse=True)
def _models_promote_ranks(broadcasting):
    pass
