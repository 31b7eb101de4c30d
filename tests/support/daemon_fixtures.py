"""Fixtures that start real daemons."""

import itertools

import pytest

from tests.support.daemon import Daemon


@pytest.fixture
def start_daemon(tmp_path, database_url):
    """Call it with a config, and `Daemon`'s options, for a running daemon. All share one fresh database."""
    daemons, numbers = [], itertools.count(1)

    def start(config, *, database_url=database_url, wait=True, **options):
        daemons.append(Daemon(tmp_path / f"daemon{next(numbers)}", database_url, config, **options))
        return daemons[-1].start(wait)

    yield start
    for daemon in daemons:
        daemon.kill()
        print(daemon.output)
        assert not daemon.logged("call failed"), "an RPC raised an unexpected error"
