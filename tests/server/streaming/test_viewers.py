"""Any number of viewers, attaching at any time, some of them slow."""

import asyncio
import contextlib
from types import SimpleNamespace

import grpc
import pytest

from perdure.client import link
from perdure.kernel import RefusedError
from perdure.server.api import listener
from perdure.server.streaming import relay
from perdure.server.streaming.feeds import Feed
from perdure.server.streaming.viewers import QUEUE_BYTES_MAX, Viewer
from perdure.v1 import runs_pb2, runs_pb2_grpc
from tests.support.model_server import Call, Hold, Reply
from tests.support.shop_fixtures import finished, of_type, pending, with_and_without_a_crash

HTTP2_DATA, HTTP2_PING_ACK = 0, b"\x06\x01"


@contextlib.asynccontextmanager
async def raw_watch(daemon, session, address=None, **options):
    """A stream with gRPC's default settings and none of our client's help."""
    async with grpc.aio.insecure_channel(address or daemon.address, list(options.items())) as channel:
        request = runs_pb2.WatchRequest(session=session, until_idle=True)
        yield runs_pb2_grpc.RunServiceStub(channel).Watch(
            request, metadata=[("authorization", f"Bearer {daemon.token}")]
        )


async def test_a_late_viewer_gets_the_text_so_far_and_then_the_rest(shop, client):
    hold = Hold()
    name = shop.script(Reply("One ", "two ", hold, "three."))
    async with client.run(name, session=name) as events:
        await anext(event async for event in events if event.type == "text_delta" and event.text == "two ")

    texts = []
    async for event in client.watch(name, until_idle=True):
        if event.type == "text_delta":
            texts.append(event.text)
            hold.release()

    assert texts == ["One two ", "three."]


async def test_a_long_answer_reaches_a_viewer(shop, client):
    name = shop.script("x" * 9_000)

    events = [event async for event in client.run(name, session=name)]

    assert events[-1].text == "x" * 9_000


@with_and_without_a_crash
async def test_a_viewer_that_keeps_reconnecting_gets_each_event_once(shop, client, crash):
    name = shop.script(*[Reply("Step ", "on.", Call("lookup"), pace_s=0.002)] * 15, "End.")
    await client.start(name, session=name)

    seen = []
    while not seen or seen[-1].type != "done":
        async with client.watch(name, after_seq=len(seen)) as events:
            async for event in events:
                seen += [event] if event.type != "text_delta" else []
                if event.type in ("done", "tool_result", "text_delta") and (event in seen or len(seen) % 2):
                    break
        if crash and len(of_type(seen, "tool_result")) == 2:
            shop.daemon.restart()
            crash = False

    assert seen == await client.log(name)


async def test_a_cursor_past_the_end_and_an_unknown_session_are_errors(shop, client):
    name = shop.script("Hi.")
    await client.send(name, session=name)

    for session, after_seq, code in [(name, 1000, "invalid"), ("unknown", 0, "not_found")]:
        with pytest.raises(RefusedError) as refused:
            await anext(client.watch(session, after_seq))
        assert refused.value.code == code


async def test_a_stalled_viewer_holds_nobody_up_and_catches_up_from_the_log(shop, client):
    hold = Hold()
    calls = [Call("awkward", {"kind": "big", "size": 250_000})] * 20
    rounds = iter([[hold, *calls], *[calls] * 9])
    name = shop.script(lambda request: next(rounds, "End."))
    await client.start(name, session=name)

    # With no probing, its window stays small, so it is the daemon that must hold or drop what is unread.
    async with raw_watch(shop.daemon, name, **{"grpc.http2.bdp_probe": 0}) as stalled:
        await stalled.read()
        healthy, late, deltas = [], [], []
        async for event in client.watch(name, until_idle=True):
            hold.release()
            healthy += [event.seq] if hasattr(event, "seq") else []
        while (response := await stalled.read()) is not grpc.aio.EOF:
            late += response.frame.events
            deltas += response.frame.delta.text_delta.text

    assert not deltas  # The last reply's text is gone: nothing was queued for it, so all came from the log.
    assert [event.seq for event in late] == healthy == list(range(1, len(late) + 1))
    assert sum(len(event.tool_result.content) for event in late) == 50_000_000
    await client.delete(name)


async def test_a_viewers_queue_never_grows_past_its_bound():
    feed = Feed(("default", "s"), SimpleNamespace())
    feed.viewers.add(viewer := Viewer(feed))

    for seq in range(500):
        feed.add_events(seq, [b"x" * 100_000], ["tool_result"])
        assert sum(len(item.part) for item in viewer._queue) <= QUEUE_BYTES_MAX


@contextlib.asynccontextmanager
async def load_balancer(daemon, idle_s):
    """Cuts a connection on which the daemon sends no message for `idle_s`. Pings don't count as messages."""
    proxy = SimpleNamespace(pings_answered=0)

    async def forward_requests(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(65536):
                writer.write(data)

    async def forward_frames(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(TimeoutError, ConnectionError, EOFError):
            async with asyncio.timeout(idle_s) as idle:
                while header := await reader.readexactly(9):
                    writer.write(header + await reader.readexactly(int.from_bytes(header[:3])))
                    proxy.pings_answered += header[3:5] == HTTP2_PING_ACK
                    if header[3] == HTTP2_DATA:
                        idle.reschedule(asyncio.get_running_loop().time() + idle_s)

    async def connect(client_reader, client_writer):
        reader, writer = await asyncio.open_connection(*daemon.address.split(":"))
        await asyncio.gather(forward_requests(client_reader, writer), forward_frames(reader, client_writer))

    with contextlib.closing(await asyncio.start_server(connect, "127.0.0.1", 0)) as server:
        proxy.address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        yield proxy


# A tenth of the real times, since gRPC pings at most once a second.
_QUICKER_PINGS = """
from perdure.server.api.listener import _OPTIONS
_OPTIONS[:] = [(name, value // 10 if "ping_interval" in name else value) for name, value in _OPTIONS]
"""


@pytest.mark.system
async def test_a_waiting_stream_that_pings_outlasts_a_proxys_idle_limit(own_shop, start_daemon):
    # A message resets the count of early pings, so heartbeats are spaced to let several pings come between.
    options = own_shop.daemon_options(heartbeat_s=5)
    options["files"]["site/sitecustomize.py"], options["env"]["PYTHONPATH"] = _QUICKER_PINGS, "site"
    daemon = start_daemon(own_shop.config(), **options)
    name = own_shop.script(Call("refund", {"amount": 1}), "Approved at last.")
    pinging = {
        "grpc.keepalive_time_ms": 1_000,
        "grpc.http2.max_pings_without_data": 0,
        "grpc.http2.bdp_probe": 0,
    }
    async with daemon.client() as client, load_balancer(daemon, idle_s=8) as proxy:
        await client.start(name, session=name)
        [request] = await pending(client, name)
        heartbeats, events = 0, []
        async with raw_watch(daemon, name, proxy.address, **pinging) as stream:
            async for response in stream:
                events += response.frame.events
                heartbeats += response.frame == runs_pb2.Frame(session=name)
                if heartbeats > 2 and proxy.pings_answered >= 6:  # The first frame counts as one.
                    await client.approve(request.id, command_id="late")

    assert events[-1].done.text == "Approved at last."


def test_the_daemon_allows_the_pings_of_its_client_and_of_other_replicas():
    allowed_ms = dict(listener._OPTIONS)["grpc.http2.min_ping_interval_without_data_ms"]
    sent_ms = [dict(caller._OPTIONS)["grpc.keepalive_time_ms"] for caller in (link, relay)]
    assert allowed_ms < min(10_000, *sent_ms)


async def test_changes_across_sessions_are_streamed(shop, client):
    name = shop.script(Call("refund", {"amount": 1}), "Done.")
    changes = client.watch_sessions(active_after=0)

    async def until(happened):
        async for change in changes:
            if happened(change):
                return

    def has_status(status):
        return lambda change: (name, status) in [(session.id, session.status) for session in change.changed]

    await client.start(name, session=name)
    await until(has_status("waiting"))
    await client.approve((await pending(client, name))[0].id)
    await until(has_status("idle"))
    assert (await finished(client, name))[-1].text == "Done."
    await client.delete(name)
    await until(lambda change: name in change.deleted)
