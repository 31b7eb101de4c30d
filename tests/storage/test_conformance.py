import asyncio
import contextlib
import subprocess
import sys
import typing
from dataclasses import replace

import pytest

from perdure.kernel import events as e
from perdure.kernel.log.checkpointer import MemoryCheckpointer
from perdure.kernel.testing.checkpointer_suite import checkpointer_conformance
from perdure.kernel.testing.sample_events import SAMPLE_EVENTS
from perdure.storage import PostgresCheckpointer, SqliteCheckpointer, StorageError

every_case = pytest.mark.parametrize("case", checkpointer_conformance)


@every_case
def test_the_memory_log_conforms(case):
    case(MemoryCheckpointer)


@every_case
def test_the_sqlite_log_conforms(case, tmp_path):
    case(lambda: SqliteCheckpointer(tmp_path / "new folder" / "log.db"))


@pytest.fixture(scope="module")
def shared_url(postgres):
    return postgres.create_database()


@every_case
async def test_the_postgres_log_conforms(case, shared_url):
    await case.run(lambda: PostgresCheckpointer.connect(shared_url, tenant=repr(case)))


def test_there_is_a_sample_of_every_type_of_event():
    assert {type(event) for event in SAMPLE_EVENTS} == set(typing.get_args(e.StoredEvent))


class IgnoresTheHead(MemoryCheckpointer):
    async def append(self, session, events, expected_head=None):
        return await super().append(session, events)


class ChecksThenWrites(MemoryCheckpointer):
    async def append(self, session, events, expected_head=None):
        await super().append(session, [], expected_head)
        await asyncio.sleep(0)
        return await super().append(session, events)


class WritesOneByOne(MemoryCheckpointer):
    async def append(self, session, events, expected_head=None):
        head = await super().append(session, [], expected_head)
        for event in events:
            head = await super().append(session, [event])
            await asyncio.sleep(0)
        return head


class ReadsInclusively(MemoryCheckpointer):
    async def read(self, session, since_seq=0, limit=None):
        return await super().read(session, max(since_seq - 1, 0), limit)


class KeepsSnapshots(MemoryCheckpointer):
    async def delete(self, session):
        self._logs.pop(session, None)


class NeverDeletes(MemoryCheckpointer):
    async def delete(self, session):
        pass


def damaging(damage):
    class DamagesResults(MemoryCheckpointer):
        async def read(self, *args):
            return [damage(x) if x.type == "tool_result" else x for x in await super().read(*args)]

    return DamagesResults


@pytest.mark.parametrize(
    ("broken", "caught_by"),
    [
        (IgnoresTheHead, "a_stale_head"),
        (ChecksThenWrites, "of_ten_appends"),
        (WritesOneByOne, "a_failed_batch"),
        (WritesOneByOne, "ten_concurrent"),
        (ReadsInclusively, "reading_starts"),
        (NeverDeletes, "sessions_are_listed"),
        (KeepsSnapshots, "a_snapshot"),
        (damaging(lambda x: replace(x, images=())), "every_type"),
        (damaging(lambda x: replace(x, content=x.content.replace("\0", ""))), "awkward_text"),
        (damaging(lambda x: replace(x, content=x.content[:65535])), "a_large_event"),
    ],
)
async def test_the_suite_catches_a_broken_log(broken, caught_by):
    [case] = [case for case in checkpointer_conformance if repr(case).startswith(caught_by)]
    with pytest.raises(AssertionError):
        case(broken)  # The plain call, to show that it also runs inside an async test.


APPENDER = """
import asyncio, sys
from perdure.kernel.events import Custom
from perdure.storage import SqliteCheckpointer

async def main(log):
    for _ in range(20):
        await log.append("s", [Custom(sys.argv[2]), Custom(sys.argv[2])])

asyncio.run(main(SqliteCheckpointer(sys.argv[1])))
"""


async def test_processes_can_share_a_sqlite_file(tmp_path):
    path = tmp_path / "log.db"
    with contextlib.ExitStack() as stack:
        writers = [
            stack.enter_context(subprocess.Popen([sys.executable, "-c", APPENDER, path, n])) for n in "abc"
        ]
    assert [writer.returncode for writer in writers] == [0, 0, 0]
    async with SqliteCheckpointer(path) as log:
        events = await log.read("s")
    assert [event.seq for event in events] == list(range(1, 121))
    assert [event.name for event in events[::2]] == [event.name for event in events[1::2]]


async def test_a_file_that_is_no_database_is_named_and_left_alone(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("my notes " * 100)
    with pytest.raises(StorageError, match=r"notes\.txt as a log: file is not a database"):
        await SqliteCheckpointer(path).head("s")
    assert path.read_text() == "my notes " * 100
