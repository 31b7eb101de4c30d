import pytest

from perdure.storage import PostgresCheckpointer
from perdure.storage.queries import matching


@pytest.fixture
def db(storage_database):
    return storage_database


@pytest.fixture
def log(db):
    return PostgresCheckpointer(db)


@pytest.fixture(params=["walk", "sort"])
def either_plan(request, monkeypatch):
    """A search gives the same whether it walks the listing or sorts its matches."""
    if request.param == "sort":
        monkeypatch.setattr(matching, "WALK_ROWS", 1)
