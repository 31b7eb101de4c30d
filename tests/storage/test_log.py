import asyncio
import base64
import contextlib
import random
import uuid

import asyncpg
import pytest

from perdure.kernel import events as e
from perdure.kernel.types.messages import Message, ToolCall, Usage
from perdure.storage import Database, PostgresCheckpointer, StorageError
from perdure.storage.queries.listings import get_session
from perdure.storage.queries.outbox import take_announcements
from perdure.storage.queries.requests import RequestFilter, pending_requests
from perdure.storage.reads import read_body, read_kinds, read_rows
from perdure.storage.replicas.notifier import Notice, Notifier
from perdure.wire import decode_event
from tests.support.storage_fixtures import owned_lease, until


@pytest.fixture
def log(storage_database):
    return PostgresCheckpointer(storage_database)


async def test_nul_is_kept_in_the_log_and_does_not_upset_the_projections(log, storage_database):
    events = [
        e.MessageEvent(Message.user("a\0b"), "user"),
        e.ApprovalRequest("s.1", "c1", "t", '{"k\\u0000":"NaN"}', preamble="a\0b"),
        e.ToolResult("c1", "t", "a\0b"),
    ]
    await log.append("s", events)
    message, request, result = await log.read("s")
    assert (message.message.text, request.input, result.content) == ("a\0b", {"k\0": "NaN"}, "a\0b")
    assert (await get_session(storage_database, "default", "s")).title == "a\ufffdb"


async def test_a_lone_surrogate_is_replaced_and_the_event_commits(log):
    await log.append("s", [e.SessionCreated("a\udc80"), e.ToolResult("c1", "ls", "caf\udce9.txt")])
    assert (await log.read("s"))[1].content == "caf\ufffd.txt"


async def test_a_large_event_is_stored_once_and_streamed_as_a_preview(log, storage_database, storage_sql):
    heard = []
    storage_database.on_commit.append(heard.append)
    await log.append("s", [e.TurnStart(1), e.ToolResult("c1", "t", "x" * 5 * 2**20), e.TurnEnd(1)])
    rows = await read_rows(storage_database, "default", "s")
    whole = await read_body(storage_database, "default", "s", 2)
    assert len(rows[1]) < 64_000 and decode_event(rows[1]).full_bytes == len(whole)
    assert await read_kinds(storage_database, "default", "s", ["tool_result"]) == [decode_event(whole)]
    assert len(decode_event(whole).content) == 5 * 2**20
    assert [(commit.rows, commit.events) for commit in heard] == [(rows, await log.read("s"))]
    assert await storage_sql.fetchval("select count(*) from perdure.bodies") == 1


async def test_rows_are_paged_by_count_and_size_but_a_page_is_never_empty(log, storage_database):
    await log.append("s", [e.Custom("n", "x" * 1000)] * 5)

    async def seqs(*args):
        return [decode_event(row).seq for row in await read_rows(storage_database, "default", "s", *args)]

    assert await seqs(1, 2) == [2, 3]
    assert await seqs(0, 10, 3500) == [1, 2, 3]
    assert await seqs(3, 10, 1) == [4]
    assert await seqs(2**40) == []


@pytest.mark.parametrize(
    "statement",
    [
        "update perdure.events set kind = 'done'",
        "truncate perdure.events",
        "delete from perdure.events where seq = 2",
        "delete from perdure.events",
        "delete from perdure.sessions; delete from perdure.events where seq = 2",
        "update perdure.bodies set body = ''",
        "delete from perdure.bodies",
    ],
)
async def test_the_database_refuses_to_change_the_log(log, storage_sql, statement):
    await log.append("s", [e.Custom("a"), e.Custom("b", "x" * 300_000)])
    with pytest.raises(asyncpg.RaiseError, match="append-only"):
        await storage_sql.execute(statement)
    assert len(await log.read("s")) == 2


async def test_tenants_do_not_see_each_other(log, storage_database):
    other = PostgresCheckpointer(storage_database, "other")
    await log.append("s", [e.InputRequest("s.1", "Mine?")])
    assert (await other.list(), await other.head("s"), await other.read("s")) == ([], 0, [])
    assert (await pending_requests(storage_database, "other", RequestFilter(session="s"))).items == []
    await other.append("s", [e.Custom("theirs")], 0)
    await other.delete("s")
    assert [event.prompt for event in await log.read("s")] == ["Mine?"]


async def test_sessions_share_a_commit_and_one_that_is_refused_fails_alone(log, storage_database):
    batches = []
    storage_database.on_batch.append(lambda sessions, events, seconds: batches.append((sessions, events)))
    await asyncio.gather(*[log.append(f"s{n}", [e.Custom("a"), e.Custom("b")], 0) for n in range(50)])
    assert batches == [(50, 100)]
    appends = [log.append(session, [e.Custom("c")], 2) for session in ("s1", "bad\0id", "s2")]
    first, bad, second = await asyncio.gather(*appends, return_exceptions=True)
    assert (first, type(bad), second) == (3, StorageError, 3)


async def test_a_held_session_delays_no_other_and_no_reader_passes_it(log, storage_database, storage_sql):
    await asyncio.gather(log.append("held", [e.Custom("a")]), log.append("free", [e.Custom("a")]))
    async with storage_sql.transaction():
        await storage_sql.execute("select from perdure.sessions where id = 'held' for update")
        held = asyncio.create_task(log.append("held", [e.Done("stop")], 1))
        await log.append("free", [e.Done("stop")], 1)
        assert [entry.session for entry in await take_announcements(storage_database)] == ["free"]
        assert not held.done()
    assert await held == 2
    assert [entry.session for entry in await take_announcements(storage_database)] == ["held"]


async def test_overlapping_writers_leave_no_gap_and_lose_nothing(log, database_url, storage_sql):
    sessions = [f"s{n}" for n in range(8)]

    async def write(name):
        async with await PostgresCheckpointer.connect(database_url) as mine:
            for round in range(8):
                order = random.Random(f"{name}{round}").sample(sessions, len(sessions))
                await asyncio.gather(*[mine.append(s, [e.Custom(name, str(round))]) for s in order])
            assert mine.database.healthy

    await asyncio.gather(*map(write, "abcd"))
    for session in sessions:
        events = await log.read(session)
        assert [event.seq for event in events] == list(range(1, 33))
        for name in "abcd":
            assert [event.data for event in events if event.name == name] == list("01234567")


async def test_a_step_takes_under_3_kb_and_touches_no_index_of_the_session(start_replica, storage_sql):
    replica = await start_replica()
    noise = random.Random(0)

    async def run(lease):
        head = 1
        for turn in range(1, 41):
            call = ToolCall("read_file", '{"path":"notes/today.txt"}', f"call_{turn}", "call_a1b2c3d4e5f6")
            step = [
                e.TurnStart(turn),
                e.ModelCallStart(),
                e.ModelCallEnd(Usage(9000, 40, cost_usd=0.01), "tool_calls", estimated_tokens=8800),
                e.MessageEvent(Message.assistant(call)),
                e.ToolUse(call.id, call.name, call.arguments),
                e.PermissionDecision(call.id, "allow"),
                e.ToolCallStart(call.id),
                e.ToolResult(call.id, call.name, base64.b64encode(noise.randbytes(768)).decode()),
                e.TurnEnd(turn),
            ]
            head = await lease.append(lease.session, step, head)

    leases = [await owned_lease(replica, str(uuid.UUID(int=n))) for n in range(10)]
    indexed = "select array_agg((wake_at, status, active_at)::text order by key) from perdure.sessions"
    before = await storage_sql.fetchval(indexed)
    await asyncio.gather(*map(run, leases))
    assert await storage_sql.fetchval(indexed) == before
    assert await storage_sql.fetchval("select pg_total_relation_size('perdure.events')") / 400 < 3000


@pytest.fixture
async def notices(storage_database, database_url):
    """What another process hears of `storage_database`'s commits."""
    heard, own = [], []
    async with contextlib.AsyncExitStack() as stack:
        other = await stack.enter_async_context(await Database.connect(database_url))
        for database, sink in ((storage_database, own), (other, heard)):
            notifier = await stack.enter_async_context(Notifier(database))
            assert await notifier.ready()
            notifier.subscribe(sink.append)
        yield heard
    assert not any(own)


async def test_a_long_message_is_announced_by_its_place_alone(log, notices):
    await log.append("s", [e.MessageEvent(Message.user("x" * 9000), "user")])
    await until(lambda: notices == [Notice("default", "s", 1, False, True)])
    await log.append("s", [e.InputRequest("s.1", "?")])
    await log.append("s", [e.Custom("a")])
    await until(lambda: notices[-1].head == 3)
    assert any(notice.requests_changed for notice in notices)


async def test_more_notices_than_fit_in_one_payload_all_arrive(log, notices):
    sessions = {f"{n}{'é' * 100}" for n in range(100)}
    await asyncio.gather(*[log.append(session, [e.Custom("a")], 0) for session in sessions])
    await until(lambda: {notice.session for notice in notices} == sessions)


async def test_subscribers_are_told_to_read_again_after_a_lost_connection(log, notices, storage_sql):
    await storage_sql.execute(
        "select pg_terminate_backend(pid) from pg_stat_activity "
        "where datname = current_database() and query like 'LISTEN%'"
    )
    await until(lambda: notices == [None])
    await log.append("s", [e.Custom("a")])
    await until(lambda: notices[-1])
