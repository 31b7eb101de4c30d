"""Races inside one replica that are too narrow to hit from outside."""

import pytest

from perdure.server.config import Config
from perdure.server.sessions.changes import Changes
from perdure.server.sessions.runtime import Runtime
from perdure.storage import DatabaseUnavailableError
from perdure.storage.replicas.notifier import Notifier
from perdure.storage.replicas.replica import Replica


async def test_a_call_whose_session_changes_hands_is_told_to_try_again(storage_database):
    changes = Changes(storage_database, Notifier(storage_database))
    runtime = Runtime(Replica(storage_database), None, changes, Config())

    with pytest.raises(DatabaseUnavailableError, match="try again"):
        async with runtime.open(("default", "s")) as hosted:
            runtime.abandon_all("this replica's lease ran out")
            await hosted.session.journal.catch_up()
