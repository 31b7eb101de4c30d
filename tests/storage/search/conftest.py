import pytest

from perdure.storage import PostgresCheckpointer
from perdure.storage.queries import matching


@pytest.fixture
def db(storage_database):
    return storage_database


@pytest.fixture
def log(db):
    return PostgresCheckpointer(db)


@pytest.fixture(params=["few match", "many match"])
def either_plan(request, monkeypatch):
    """A search gives the same whether it sorts its matches or walks the listing."""
    if request.param == "many match":
        monkeypatch.setattr(matching, "FEW", -1)
