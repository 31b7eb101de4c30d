import pytest

from tests.server.replicas.pair import open_pair


@pytest.fixture(scope="session")
def _shared_pair(postgres, tmp_path_factory):
    with open_pair(tmp_path_factory.mktemp("pair"), postgres.create_database(migrated=True)) as pair:
        yield pair


@pytest.fixture
async def pair(_shared_pair):
    """Two running daemons that the tests share. A test may kill, freeze or drain either."""
    async with _shared_pair.in_use() as pair:
        yield pair
