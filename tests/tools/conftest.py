import pytest

from tests.tools.helpers import Worker


@pytest.fixture
def worker(tmp_path):
    """A `Worker` whose session's folder exists and is empty."""
    worker = Worker(tmp_path / "root")
    worker.path.mkdir(parents=True)
    return worker
