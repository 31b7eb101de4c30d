import asyncio
import random
import time

import pytest

from perdure.kernel import events as e
from perdure.kernel.testing.sample_events import SAMPLE_EVENTS
from perdure.kernel.types.errors import RefusedError
from perdure.kernel.types.messages import Message, Usage
from perdure.storage import Database, PostgresCheckpointer, check_projections, rebuild_projections
from perdure.storage.erasure import erase, expired
from perdure.storage.queries.listings import counts, get_session, list_sessions
from perdure.storage.queries.outbox import finish_announcement, postpone_announcement, take_announcements
from perdure.storage.queries.requests import RequestFilter, pending_requests
from perdure.wire import decode_event


@pytest.fixture
def db(storage_database):
    return storage_database


@pytest.fixture
def log(db):
    return PostgresCheckpointer(db)


def ask(id, **fields):
    return e.ApprovalRequest(id, "c1", "refund", "{}", **fields)


async def pending(db, page_token="", **filters):
    page = await pending_requests(db, "default", RequestFilter(**filters), page_token=page_token)
    return [request.id for request in page.items]


async def listed(db, **filters):
    return [session.id for session in (await list_sessions(db, "default", **filters)).items]


async def make_family(log, **fields):
    await log.append("root", [e.SessionCreated("triage", **fields)])
    await log.append("child", [e.SessionCreated("billing", ("root",), ("triage",), **fields)])
    await log.append(
        "grandchild", [e.SessionCreated("bank", ("root", "child"), ("triage", "billing"), **fields)]
    )
    await log.append("other", [e.SessionCreated("bank", **fields)])


async def test_a_session_row_follows_its_run(log, db):
    async def after(*events):
        await log.append("s", events)
        return await get_session(db, "default", "s")

    assert (await after(e.SessionCreated("support"), e.CancelRequested())).status == "idle"
    hello = e.MessageEvent(Message.user("  Refund\norder 7"), "user")
    assert (await after(e.RunStart(1), hello, e.Configured("local", "json", "", (), "d"))).status == "running"
    assert (await after(e.ModelCallEnd(Usage(100, 10)), ask("s.1"), ask("s.2"))).usage.cost_usd is None
    assert (await after(e.ApprovalResolved("s.1", "c1", "allow"))).status == "waiting"
    assert (await after(e.CancelRequested())).status == "stopping"
    info = await after(
        e.ApprovalResolved("s.2", "c1", "withdrawn"),
        e.MessageEvent(Message.user("Later"), "user"),
        e.Compaction(usage=Usage(20, 2, cost_usd=0.25)),
        e.SubagentCompleted("c1", "child", "stop", usage=Usage(3, 1, cost_usd=0.5)),
        e.Done("aborted", usage=Usage(123, 13, cost_usd=0.75)),
    )
    assert (info.agent, info.model, info.title) == ("support", "local", "Refund order 7")
    assert (info.status, info.stop_reason, info.runs, info.head) == ("idle", "aborted", 1, 15)
    assert info.usage == Usage(123, 13, cost_usd=0.75)


async def test_requests_of_subagents_show_under_their_ancestors_oldest_first(log, db):
    await make_family(log)
    for session in ("grandchild", "other", "root"):
        await log.append(session, [ask(f"{session}.1")])
    assert await pending(db) == ["grandchild.1", "other.1", "root.1"]
    assert (
        await pending(db, session="root") == await pending(db, agent="triage") == ["grandchild.1", "root.1"]
    )
    assert await pending(db, session="child") == ["grandchild.1"]
    assert await pending(db, agent="bank") == ["grandchild.1", "other.1"]
    first, token = await pending_requests(db, "default", page_size=2)
    assert [decode_event(first[0].body)] == await log.read("grandchild", 1)
    assert await pending(db, page_token=token) == ["root.1"]
    assert (await counts(db))[:5] == (0, 3, 0, 0, 3)


async def test_a_fork_starts_idle_alone_and_announces_nothing(log, db):
    copied = [e.SessionCreated("a", ("root",), ("b",)), e.Done("stop"), e.RunStart(2), ask("s.1")]
    await log.append("fork", [*copied, e.ModelCallEnd(Usage(5, 5, cost_usd=1.0)), e.Forked("s", 5)])
    info = await get_session(db, "default", "fork")
    assert (info.status, info.usage, info.parent, info.ancestors) == ("idle", Usage(), "", ())
    assert await pending(db) == await take_announcements(db) == []


async def test_sessions_are_listed_by_activity_with_filters_and_pages(log, db):
    await make_family(log, time=1000.0)
    await log.append("child", [e.RunStart(1), e.MessageEvent(Message.user("Refund 100% of it"), "user")])
    assert await listed(db) == ["child", "other", "grandchild", "root"]
    assert await listed(db, parent="") == ["other", "root"]
    assert await listed(db, agent="bank", parent="child") == ["grandchild"]
    for filters in ({"status": "running"}, {"search": "REFUND"}, {"search": "%"}, {"active_after": 2000}):
        assert await listed(db, **filters) == ["child"]
    token = (await list_sessions(db, "default", page_size=2)).next_page_token
    last = await list_sessions(db, "default", page_size=2, page_token=token)
    assert ([session.id for session in last.items], last.next_page_token) == (["grandchild", "root"], "")
    with pytest.raises(RefusedError, match="page token"):
        await listed(db, page_token="nonsense")


async def test_erasing_takes_the_descendants_and_leaves_no_trace(log, db, storage_sql):
    await make_family(log)
    await log.append("grandchild", [ask("grandchild.1", preamble="x" * 300_000)])
    await log.save_snapshot("child", "v1", 1, b"state")
    await log.append("fork", [*await log.read("child"), e.Forked("child", 1)])
    assert await erase(db, "default", "root") == ["child", "grandchild", "root"]
    assert await log.list() == ["fork", "other"]
    for table, rows in {"events": 3, "bodies": 0, "snapshots": 0, "requests": 0, "outbox": 0}.items():
        assert await storage_sql.fetchval(f"select count(*) from perdure.{table}") == rows


async def test_only_hosted_families_that_are_wholly_at_rest_expire(log, db):
    long_ago = time.time() - 1000
    await make_family(log, time=long_ago)
    await log.append("library", [e.Custom("a", time=long_ago)])
    assert sorted(await expired(db, 500)) == [("default", "other"), ("default", "root")]
    await log.append("grandchild", [ask("grandchild.1", time=long_ago)])
    assert await expired(db, 500) == [("default", "other")]
    assert await expired(db, 5000) == []


async def test_a_family_that_stirs_after_it_was_found_expired_is_not_erased(log, db):
    await make_family(log, time=time.time() - 1000)
    assert len(await expired(db, 500)) == 2
    await log.append("grandchild", [ask("grandchild.1")])

    assert await erase(db, "default", "root", age_s=500) == []
    assert await erase(db, "default", "other", age_s=500) == ["other"]


async def test_the_outbox_hands_each_entry_out_until_it_is_finished(log, db, database_url):
    async with await Database.connect(database_url) as quiet:
        await PostgresCheckpointer(quiet).append("quiet", [e.Done("stop")])
    await log.append("s", [e.SessionCreated("support"), ask("s.1"), e.Custom("a"), e.Done("stop")])
    request, done = await take_announcements(db)
    assert (request.agent, request.event.id, done.event.seq) == ("support", "s.1", 4)
    assert await take_announcements(db) == []
    await finish_announcement(db, request)
    await postpone_announcement(db, done, 0)
    [again] = await take_announcements(db)
    assert (again.id, again.attempts) == (done.id, 2)


async def test_projections_match_the_log_however_it_was_cut_and_can_be_rebuilt(log, db, storage_sql):
    async def append_in_pieces(seed):
        dice = random.Random(seed)
        events = [*SAMPLE_EVENTS[: dice.randint(1, 39)], *SAMPLE_EVENTS[-1:] * (seed % 2), ask("s.9")]
        while events:
            size = dice.randint(1, 12)
            await log.append(f"s{seed}", events[:size])
            del events[:size]

    async def everything():
        return await list_sessions(db, "default"), await pending_requests(db, "default")

    await asyncio.gather(*map(append_in_pieces, range(30)))
    assert await check_projections(db) == []
    before = await everything()
    await storage_sql.execute("""
        delete from perdure.requests;
        update perdure.sessions set title = 'x', agent = '', pending = 0, running = true, input_tokens = 1,
            cost_nanousd = 7, ancestors = '{}', active_at = now()""")
    found = await check_projections(db)
    assert {"requests", "title", "active_at"} <= {difference.what for difference in found}
    assert await rebuild_projections(db) == found
    assert await everything() == before
