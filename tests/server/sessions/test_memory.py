"""What waiting sessions, idle viewers and tools that never return can hold in a daemon."""

import asyncio
import contextlib
import secrets

import grpc
import pytest

from perdure.kernel import ImageBlock, Message, RefusedError, TextBlock
from perdure.kernel.interfaces.stuck_threads import STUCK_PER_TOOL_MAX
from perdure.server.sessions.changes import Changes
from perdure.server.streaming import inbox
from perdure.storage.replicas.notifier import Notice, Notifier
from perdure.v1 import (
    approvals_pb2,
    approvals_pb2_grpc,
    runs_pb2,
    runs_pb2_grpc,
    sessions_pb2,
    sessions_pb2_grpc,
)
from tests.server.sessions.helpers import hazardous, metric, process_status, resident_mb, until_metric
from tests.support.daemon import TOKEN, eventually
from tests.support.model_server import Call, Reply
from tests.support.shop_fixtures import finished, of_type, pending

pytestmark = pytest.mark.system

VIEWER_BYTES = 20_000_000
LIMITS = f"[limits]\nviewer_bytes = {VIEWER_BYTES}\n"
COPY_THE_WAITING_SESSION = """
with copies as (select nextval('perdure.session_keys') as key, n from generate_series(1, {count}) n),
sessions as (
    insert into perdure.sessions (key, id, {columns})
    select c.key, 'copy-' || n, {columns} from copies c, perdure.sessions)
insert into perdure.requests (tenant, session_key, seq, id, time, body)
select tenant, c.key, seq, 'copy-' || n || '.r', time, body from copies c, perdure.requests
"""
OTHER_COLUMNS = """
select string_agg(column_name, ', ') from information_schema.columns
where (table_schema, table_name, is_generated) = ('perdure', 'sessions', 'NEVER')
    and column_name not in ('key', 'id')
"""


@contextlib.asynccontextmanager
async def raw_channel(daemon):
    """With no probing its window stays small, so it is the daemon that must hold what is unread."""
    async with grpc.aio.insecure_channel(daemon.address, [("grpc.http2.bdp_probe", 0)]) as channel:
        yield channel


def watch(channel, session, token=TOKEN):
    request = runs_pb2.WatchRequest(session=session, until_idle=True)
    return runs_pb2_grpc.RunServiceStub(channel).Watch(
        request, metadata=[("authorization", f"Bearer {token}")]
    )


def watch_inbox(channel):
    return approvals_pb2_grpc.ApprovalServiceStub(channel).WatchApprovals(
        approvals_pb2.WatchApprovalsRequest(), metadata=[("authorization", f"Bearer {TOKEN}")]
    )


async def long_session(shop, client, results, size):
    name = shop.script([Call("awkward", {"kind": "big", "size": size})] * results, "Done.")
    await client.send(name, session=name)
    return name, (await client.session(name)).head


async def seqs_of(stream):
    return [event.seq async for response in stream for event in response.frame.events]


async def test_a_waiting_session_holds_none_of_its_images_and_its_queue_is_bounded(own_shop, start_daemon):
    daemon = start_daemon(**hazardous(own_shop))
    name = own_shop.script(Call("refund", {"amount": 1}), "Done.")
    photo = Message("user", (TextBlock("See."), ImageBlock("image/png", bytes(5_000_000))))

    async def holds_nothing():
        probe = own_shop.script(Call("image_bytes_held"), "Counted.")
        await client.send(probe, session=probe)
        return of_type(await client.log(probe), "tool_result")[0].content == "0"

    async with daemon.client() as client:
        await client.start(name, session=name)
        await pending(client, name)
        before, refusals = resident_mb(daemon), []
        for _ in range(20):
            try:
                await client.start(photo, session=name)
            except RefusedError as refusal:
                refusals.append(refusal)
        assert await holds_nothing()  # At once, before other work has prompted a collection.
        for _ in range(20):
            await client.steer(name, "hi")

        await until_metric(daemon, "perdure_sessions_owned", lambda owned: owned == 0)
        assert await holds_nothing()
        assert resident_mb(daemon) - before < 200
        assert [refusal.code for refusal in refusals] == ["limit"] * 14 and "bytes" in str(refusals[0])
        assert len(of_type(await client.log(name), "steer")) == 26


async def test_viewers_that_never_read_share_one_bound_and_others_read_on(own_shop, start_daemon):
    daemon = start_daemon(**hazardous(own_shop, LIMITS))
    async with daemon.client() as client, raw_channel(daemon) as channel:
        name, head = await long_session(own_shop, client, results=500, size=10_000)
        before = resident_mb(daemon)
        stalled = [watch(channel, name) for _ in range(300)]
        await until_metric(daemon, "perdure_viewers", lambda count: count == 300)

        assert [event.seq for event in await finished(client, name)] == list(range(1, head + 1))
        assert 0 < await metric(daemon, "perdure_viewer_memory_bytes") <= VIEWER_BYTES
        assert resident_mb(daemon) - before < 150  # At a megabyte a frame, it would be over 1,000.
        assert await seqs_of(stalled[-1]) == list(range(1, head + 1))
        for stream in stalled:
            stream.cancel()
        await until_metric(daemon, "perdure_viewer_memory_bytes", lambda held: held == 0)


async def test_large_events_wait_for_room_but_only_in_the_tenant_that_used_it_up(own_shop, start_daemon):
    daemon = start_daemon(**hazardous(own_shop, LIMITS))
    async with daemon.client() as client, raw_channel(daemon) as channel, raw_channel(daemon) as second:
        name, head = await long_session(own_shop, client, results=10, size=250_000)
        stalled = [watch(channel, name) for _ in range(200)]
        await eventually(lambda: "large events wait" in daemon.output)
        await until_metric(daemon, "perdure_viewers", lambda count: count == 200)
        assert await metric(daemon, "perdure_viewer_memory_bytes") <= VIEWER_BYTES

        secret = (await client.create_token("t", ["run"], tenant="other")).secret
        async with daemon.client(secret) as other:
            its_name, its_head = await long_session(own_shop, other, results=10, size=250_000)
        assert await seqs_of(watch(second, its_name, secret)) == list(range(1, its_head + 1))

        for stream in stalled[:-1]:
            stream.cancel()
        assert await seqs_of(stalled[-1]) == list(range(1, head + 1))


async def test_readers_of_a_whole_event_that_never_read_share_the_bound(own_shop, start_daemon):
    daemon = start_daemon(**hazardous(own_shop, LIMITS))
    async with daemon.client() as client, raw_channel(daemon) as channel:
        name, _ = await long_session(own_shop, client, results=1, size=3_000_000)
        [preview] = of_type(await client.log(name), "tool_result")
        request = sessions_pb2.ReadEventRequest(session=name, seq=preview.seq)
        read = sessions_pb2_grpc.SessionServiceStub(channel).ReadEvent
        stalled = [read(request, metadata=[("authorization", f"Bearer {TOKEN}")]) for _ in range(30)]
        await eventually(lambda: "large events wait" in daemon.output)
        assert 3_000_000 < await metric(daemon, "perdure_viewer_memory_bytes") <= VIEWER_BYTES

        whole = asyncio.create_task(client.event(name, preview.seq))
        for stream in stalled:
            stream.cancel()
        assert len((await whole).content) == 3_000_000
        await until_metric(daemon, "perdure_viewer_memory_bytes", lambda held: held == 0)


async def test_watchers_of_a_large_inbox_share_one_reading(own_shop, start_daemon, postgres, database_url):
    def query(sql):
        return postgres.query(sql, url=database_url)

    async def first_set(stream):
        ids = []
        while not (response := await stream.read()).current:
            ids += [request.id for request in response.opened]
        return ids + [request.id for request in response.opened]

    daemon = start_daemon(**hazardous(own_shop, LIMITS, poll_interval_s=600))
    first, second = (own_shop.script(Call("refund", {"amount": 1}), "Done.") for _ in range(2))
    async with daemon.client() as client, raw_channel(daemon) as channel:
        await client.start(first, session=first)
        await pending(client, first)
        query(COPY_THE_WAITING_SESSION.format(count=19_999, columns=query(OTHER_COLUMNS)[0][0]))
        query("analyze")
        watchers = [watch_inbox(channel)]
        assert len(set(await first_set(watchers[0]))) == 20_000
        before = resident_mb(daemon)
        watchers += [watch_inbox(channel) for _ in range(9)]
        stalled = [watch_inbox(channel) for _ in range(100)]
        assert {len(set(ids)) for ids in await asyncio.gather(*map(first_set, watchers[1:]))} == {20_000}
        assert resident_mb(daemon) - before < 150  # A reading of its own would be 30 for each.
        assert await metric(daemon, "perdure_viewer_memory_bytes") <= VIEWER_BYTES

        await client.start(second, session=second)
        [request] = await pending(client, second)
        for stream in watchers:
            assert [each.id for each in (await stream.read()).opened] == [request.id]
        await client.approve(request.id)
        for stream in watchers:
            assert [(each.id, each.decision) for each in (await stream.read()).closed] == [
                (request.id, "allow")
            ]
        assert len(await first_set(stalled[0])) == 20_000


async def test_watchers_hear_of_a_change_through_one_query(storage_database, monkeypatch):
    async def counted(*arguments, **options):
        queries.append(arguments)
        return await read(*arguments, **options)

    queries, read = [], inbox.pending_requests
    monkeypatch.setattr(inbox, "pending_requests", counted)
    changes = Changes(storage_database, Notifier(storage_database))
    shared = inbox.Inbox(storage_database, changes, poll_interval_s=600)
    watchers = [shared.watch("default") for _ in range(10)]
    await asyncio.gather(*map(anext, watchers))
    changes.announce(Notice("default", secrets.token_hex(4), 1, requests_changed=True))
    await asyncio.gather(*map(anext, watchers))
    assert len(queries) == 2
    for watcher in watchers:
        await watcher.aclose()
    assert not shared._readings


async def test_a_tool_that_never_returns_is_bounded_counted_and_named(own_shop, start_daemon):
    daemon, gate = start_daemon(**hazardous(own_shop)), own_shop.new_gate()
    hanging = own_shop.script(*[Reply(*[Call("hang", {"gate": gate})] * 10)] * 20, "Done.")

    async def statuses(client, prompt):
        session = secrets.token_hex(4)
        await client.send(prompt, session=session)
        return of_type(await client.log(session), "tool_result")

    async with daemon.client() as client:
        threads = process_status(daemon, "Threads")
        results = [result for _ in range(10) for result in await statuses(client, hanging)]
        assert [result.status for result in results] == ["unknown"] * STUCK_PER_TOOL_MAX + ["failed"] * 1900
        assert "hang was not run, because 100 earlier calls" in results[-1].content
        assert process_status(daemon, "Threads") <= threads + STUCK_PER_TOOL_MAX + 10
        await until_metric(daemon, "perdure_tools_stuck", lambda count: count == STUCK_PER_TOOL_MAX)
        assert "hang has 100 stuck threads" in daemon.output

        once = own_shop.script(Call("hang", {"gate": gate}), "Done.")
        assert (await statuses(client, own_shop.script(Call("plain"), "Done.")))[0].status == "completed"
        async with daemon.client((await client.create_token("t", ["run"], tenant="b")).secret) as other:
            assert (await statuses(other, once))[0].status == "unknown"

        own_shop.open_gate(gate)
        await until_metric(daemon, "perdure_tools_stuck", lambda count: count == 0)
        assert len(own_shop.journal("hangs")) == 101 and "0" not in own_shop.journal("hangs")
        assert (await statuses(client, once))[0].status != "failed"
