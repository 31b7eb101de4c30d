"""The tests that every `Checkpointer` must pass, for use with any test runner.

    @pytest.mark.parametrize("case", checkpointer_conformance)
    def test_my_checkpointer(case):
        case(lambda: MyCheckpointer(...))

The factory makes an empty log. It may return the log, an awaitable, or an async context manager.
In an async test, write `await case.run(factory)`, which stays on the test's event loop.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import TypeAlias, cast

from perdure.kernel.events import Custom, MessageEvent, StoredEvent, ToolResult
from perdure.kernel.interfaces.strategies import Checkpointer, SnapshotCache
from perdure.kernel.log.checkpointer import read_page
from perdure.kernel.testing.cases import Case, expect, opened
from perdure.kernel.testing.sample_events import AWKWARD_TEXTS, SAMPLE_EVENTS
from perdure.kernel.types.errors import CheckpointConflictError
from perdure.kernel.types.messages import Message

_Check: TypeAlias = Callable[[Checkpointer], Awaitable[None]]


class CheckpointerCase(Case[Callable[[], object]]):
    """One rule of the contract. It raises `AssertionError` if the log breaks it."""

    async def run(self, factory: Callable[[], object]) -> None:
        async with opened(factory()) as log:
            await self._check(log)


checkpointer_conformance: list[CheckpointerCase] = []
"""Every case that a `Checkpointer` must pass."""


def _case(check: _Check) -> None:
    checkpointer_conformance.append(CheckpointerCase(check))


def _notes(*names: str) -> list[StoredEvent]:
    return [Custom(name) for name in names]


def _names(events: Sequence[StoredEvent]) -> list[tuple[int, str]]:
    return [(event.seq, cast(Custom, event).name) for event in events]


async def _expect_unchanged(log: Checkpointer, events: Sequence[StoredEvent]) -> None:
    await log.append("s", events)
    stored = await log.read("s")
    expect(len(stored), len(events), "the number of events")
    for found, wanted in zip(stored, events, strict=True):
        expect(replace(found, seq=0, time=0.0), wanted, f"a {wanted.type} event")


@_case
async def _events_come_back_in_order_numbered_from_one(log: Checkpointer) -> None:
    expect(await log.append("s", _notes("a", "b")), 2, "the head that append returns")
    expect(await log.append("s", [Custom("c", seq=40)]), 3, "the head that append returns")
    expect(await log.head("s"), 3, "the head")
    expect(_names(await log.read("s")), [(1, "a"), (2, "b"), (3, "c")], "the log")


@_case
async def _an_event_keeps_its_time_or_is_dated_now(log: Checkpointer) -> None:
    await log.append("s", [Custom("dated", time=1_700_000_000.25), Custom("undated")])
    dated, undated = await log.read("s")
    expect(dated.time, 1_700_000_000.25, "the time that was given")
    expect(abs(undated.time - time.time()) < 600, True, "an undated event is dated now")


@_case
async def _an_unknown_session_is_empty(log: Checkpointer) -> None:
    expect(await log.head("s"), 0, "the head")
    expect(list(await log.read("s")), [], "the log")
    expect(await log.append("s", []), 0, "the head after appending nothing")
    expect(await log.list(), [], "the sessions")


@_case
async def _reading_starts_after_since_seq_and_stops_at_the_limit(log: Checkpointer) -> None:
    await log.append("s", _notes("a", "b", "c", "d"))
    expect(_names(await log.read("s", 2)), [(3, "c"), (4, "d")], "the events after 2")
    expect(_names(await read_page(log, "s", 1, 2)), [(2, "b"), (3, "c")], "two events after 1")
    expect(_names(await log.read("s", 4)), [], "the events after the head")
    expect(_names(await log.read("s", 99)), [], "the events far past the head")


@_case
async def _a_stale_head_is_a_conflict_and_stores_nothing(log: Checkpointer) -> None:
    await log.append("s", _notes("a", "b"), 0)
    for session, expected, actual in (("s", 0, 2), ("s", 1, 2), ("s", 3, 2), ("new", 1, 0)):
        try:
            await log.append(session, _notes("late"), expected)
        except CheckpointConflictError as error:
            expect((error.expected, error.actual), (expected, actual), "the heads in the conflict")
        else:
            raise AssertionError(f"an append that expected head {expected} was accepted at head {actual}")
    expect(await log.append("s", _notes("c"), 2), 3, "the head after a good append")
    expect(_names(await log.read("s")), [(1, "a"), (2, "b"), (3, "c")], "the log")
    expect(await log.list(), ["s"], "the sessions")


@_case
async def _of_ten_appends_at_one_head_exactly_one_wins(log: Checkpointer) -> None:
    for head in (0, 1):
        racers = [log.append("s", _notes(str(n)), head) for n in range(10)]
        results = await asyncio.gather(*racers, return_exceptions=True)
        winners = [n for n, result in enumerate(results) if not isinstance(result, CheckpointConflictError)]
        expect([results[n] for n in winners], [head + 1], "what the appends without a conflict gave")
        expect(_names(await log.read("s", head)), [(head + 1, str(winners[0]))], "what was stored")


@_case
async def _ten_concurrent_appends_stay_contiguous(log: Checkpointer) -> None:
    heads = await asyncio.gather(*[log.append("s", _notes(f"{n}a", f"{n}b")) for n in range(10)])
    wanted = [pair for n, head in enumerate(heads) for pair in ((head - 1, f"{n}a"), (head, f"{n}b"))]
    expect(sorted(heads), list(range(2, 21, 2)), "the heads that the appends returned")
    expect(_names(await log.read("s")), sorted(wanted), "the log")


@_case
async def _a_failed_batch_leaves_nothing(log: Checkpointer) -> None:
    await log.append("s", _notes("a"))
    with contextlib.suppress(Exception):
        await log.append("s", [Custom("b"), cast(StoredEvent, object())])
    expect(await log.head("s"), 1, "the head after a batch that held something that is no event")
    await log.append("s", _notes("c"), 1)
    expect(_names(await log.read("s")), [(1, "a"), (2, "c")], "the log")


@_case
async def _sessions_are_listed_and_deleted_one_by_one(log: Checkpointer) -> None:
    sessions = ["a", "A", "a/b", "a%", "../a", "é 日本'"]
    for session in sessions:
        await log.append(session, _notes(session))
    expect(sorted(await log.list()), sorted(sessions), "the sessions")
    await log.delete("a")
    await log.delete("never used")
    expect(sorted(await log.list()), sorted(sessions[1:]), "the sessions after a delete")
    for session in sessions[1:]:
        expect(_names(await log.read(session)), [(1, session)], f"the log of {session!r}")
    await log.append("a", _notes("again"), 0)
    expect(_names(await log.read("a")), [(1, "again")], "the log of an id that is used again")


@_case
async def _every_type_of_event_comes_back_unchanged(log: Checkpointer) -> None:
    await _expect_unchanged(log, SAMPLE_EVENTS)


@_case
async def _awkward_text_comes_back_unchanged(log: Checkpointer) -> None:
    messages = [MessageEvent(Message.user(text), "user") for text in AWKWARD_TEXTS[1:]]
    await _expect_unchanged(log, [*messages, *(ToolResult("c1", "t", text) for text in AWKWARD_TEXTS)])


@_case
async def _a_large_event_comes_back_whole(log: Checkpointer) -> None:
    await _expect_unchanged(log, [ToolResult("c1", "read_file", "0123456789abcdé\n" * 70_000)])


@_case
async def _a_snapshot_is_never_served_for_another_version_or_an_erased_log(log: Checkpointer) -> None:
    cache: object = log
    if not isinstance(cache, SnapshotCache):
        return
    await log.append("s", _notes("a", "b"))
    await cache.save_snapshot("s", "v1", 1, b"old")
    await cache.save_snapshot("s", "v1", 2, b"\0new")
    expect(await cache.load_snapshot("s", "v1") or b"\0new", b"\0new", "the snapshot, if one is kept")
    expect(await cache.load_snapshot("s", "v2"), None, "the snapshot of another version")
    await log.delete("s")
    await log.append("s", _notes("c", "d"))
    expect(await cache.load_snapshot("s", "v1"), None, "the snapshot of an erased session")
