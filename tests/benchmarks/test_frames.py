"""How many frames a viewer is sent: few for a fast session or a backlog, and none late that matters."""

import asyncio
import sys

from perdure.kernel.events import Done, ModelCallStart, TextDelta, TurnEnd
from perdure.server.streaming import frames, pacer, viewers
from perdure.server.streaming.feeds import Feed
from perdure.v1 import runs_pb2
from perdure.wire import encode_event


def watched(shared=None):
    feed = Feed(("default", "watched"), database=None, pacer=shared)
    feed.viewers.add(viewer := viewers.Viewer(feed))
    return feed, (runs_pb2.Frame.FromString(part) async for part in viewer.parts(0, heartbeat_s=600))


def commit(feed, event):
    feed.add_events(feed.head, [encode_event(event)], [event.type])


async def test_routine_commits_share_a_frame_and_any_other_is_sent_at_once(monkeypatch):
    monkeypatch.setattr(viewers, "_ROUTINE_GAP_S", 600)
    feed, sent = watched()
    commit(feed, TurnEnd(1))
    assert len((await anext(sent)).events) == 1

    following = asyncio.ensure_future(anext(sent))
    for turn in (2, 3, 4):
        commit(feed, TurnEnd(turn))
        await asyncio.sleep(0)
    commit(feed, Done("stop"))
    assert len((await following).events) == 4


async def test_a_routine_commit_is_not_held_for_long():
    feed, sent = watched()
    for turn in (1, 2):
        commit(feed, TurnEnd(turn))
        assert [event.turn_end.turn for event in (await anext(sent)).events] == [turn]


async def test_a_backlog_of_deltas_is_sent_as_one():
    feed, sent = watched()
    commit(feed, ModelCallStart(1))
    for offset, letter in enumerate("abcdefghijklmnop"):
        feed.add_delta(TextDelta(letter, 1, offset))

    whole = runs_pb2.Frame.FromString(frames.delta_part(TextDelta("abcdefghijklmnop", 1, 0)))
    assert (await anext(sent)).delta == whole.delta


async def two_talking():
    """Two sessions' feeds, and their viewers' frames. The second viewer is waiting for one."""
    shared = pacer.Pacer()
    (first, first_sent), (second, second_sent) = pairs = watched(shared), watched(shared)
    for feed, sent in pairs:
        commit(feed, ModelCallStart(1))
        await anext(sent)
    frames_due = [asyncio.ensure_future(anext(sent)) for sent in (first_sent, second_sent)]
    await asyncio.sleep(0)
    first.add_delta(TextDelta("a", 1, 0))
    second.add_delta(TextDelta("b", 1, 0))
    assert (await frames_due[0]).delta.text_delta.text == "a"
    return second, frames_due[1]


async def test_a_delta_after_a_quiet_gap_goes_at_once_and_others_wait_but_hold_up_no_event(monkeypatch):
    monkeypatch.setattr(pacer, "GAP_S", 600)
    monkeypatch.setattr(viewers, "_ROUTINE_GAP_S", 600)
    feed, frame = await two_talking()
    assert not frame.done()

    commit(feed, Done("stop"))
    assert (await frame).delta.text_delta.text == "b"


async def test_a_delta_that_waits_goes_with_the_next_round(monkeypatch):
    monkeypatch.setattr(viewers, "_ROUTINE_GAP_S", 600)
    _, frame = await two_talking()
    assert (await frame).delta.text_delta.text == "b"


async def test_a_sessions_deltas_share_a_frame_when_many_sessions_talk(monkeypatch):
    monkeypatch.setattr(viewers, "_ROUTINE_GAP_S", 600)
    shared = pacer.Pacer()
    pairs = [watched(shared) for _ in range(10)]
    for feed, sent in pairs:
        commit(feed, ModelCallStart(1))
        await anext(sent)
    frames_due = asyncio.gather(*(anext(sent) for _, sent in pairs[1:]))
    await asyncio.sleep(0)
    for offset, letter in enumerate("abc"):
        for feed, _ in pairs:
            feed.add_delta(TextDelta(letter, 1, offset))

    assert [frame.delta.text_delta.text for frame in await frames_due] == ["abc"] * 9


async def test_a_delta_goes_from_a_feed_to_its_frame_in_few_calls(monkeypatch):
    monkeypatch.setattr(pacer, "GAP_S", 0)
    feed, sent = watched()
    commit(feed, ModelCallStart(1))
    await anext(sent)
    calls = []

    def count(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("perdure."):
            calls.append(frame.f_code.co_name)

    sys.setprofile(count)
    try:
        for offset in range(100):
            asyncio.get_running_loop().call_soon(feed.add_delta, TextDelta("a", 1, offset))
            await anext(sent)
    finally:
        sys.setprofile(None)
    assert 100 < len(calls) <= 26 * 100
