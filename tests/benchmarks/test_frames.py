"""How many frames a viewer is sent: few for a fast session or a backlog, and none late that matters."""

import asyncio

from perdure.kernel.events import Done, ModelCallStart, TextDelta, TurnEnd
from perdure.server.streaming import frames, viewers
from perdure.server.streaming.feeds import Feed
from perdure.v1 import runs_pb2
from perdure.wire import encode_event


def watched():
    feed = Feed(("default", "watched"), database=None)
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
