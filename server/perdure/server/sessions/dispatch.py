"""Handing offered calls to the executors that wait for them on this replica.

What is queued here is only a hint. The claim in the session's log decides who runs a call.
"""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from perdure.kernel import CallOffered, RefusedError, SessionCreated, State
from perdure.kernel.internal import ClaimCall
from perdure.server.sessions.hosted import Key
from perdure.server.sessions.runtime import Runtime
from perdure.storage import DatabaseUnavailableError
from perdure.storage.queries.offers import Queue, unclaimed
from perdure.storage.replicas.notifier import Notice

_KNOWN_MAX = 500
_KEPT_S = 10.0  # An executor asks again at once, and should not have to read the table each time.


class Taken(NamedTuple):
    session: str
    offer: CallOffered
    created: SessionCreated | None


@dataclass(eq=False)
class _Known:
    """The unclaimed calls of one queue that fit one set of tools, by session and id, oldest first."""

    offers: dict[tuple[str, str], None] = field(default_factory=dict)
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    read_due_at: float = 0.0
    has_more: bool = False
    waiting: int = 0
    used_at: float = 0.0


class Dispatcher:
    def __init__(self, runtime: Runtime, poll_interval_s: float) -> None:
        self._runtime, self._poll_interval_s = runtime, poll_interval_s
        self._database = runtime.replica.database
        self._queues: dict[Queue, dict[frozenset[str], _Known]] = {}
        self._tidied_at = 0.0
        runtime.announce_offer = self._on_offer
        runtime.changes.listen_to_others(self._on_notice)

    async def take(
        self,
        queue: Queue,
        claim: Callable[[str], ClaimCall],
        count: int,
        wait_s: float,
        check: Callable[[State], object],
    ) -> list[Taken]:
        """Claim up to `count` calls, waiting for the first. `claim` makes the command for an offer's id."""
        digests, deadline = claim("").digests, time.monotonic() + wait_s
        self._tidy()
        known = self._queues.setdefault(queue, {}).setdefault(digests, _Known())
        known.waiting += 1
        try:
            while not self._runtime.slots.draining:
                known.changed.clear()
                if (
                    not wait_s
                    or time.monotonic() >= known.read_due_at
                    or (known.has_more and not known.offers)
                ):
                    await self._read(queue, digests, known)
                while known.offers:
                    chosen = list(itertools.islice(known.offers, count))
                    for key in chosen:
                        del known.offers[key]
                    claims = [self._claim(queue.tenant, session, claim(id), check) for session, id in chosen]
                    won = await asyncio.gather(*claims) if len(claims) > 1 else [await claims[0]]
                    if taken := [each for each in won if each]:
                        return taken
                if (now := time.monotonic()) >= deadline:
                    return []
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(min(deadline, known.read_due_at) - now):
                        await known.changed.wait()
            raise DatabaseUnavailableError("this daemon is stopping; ask another")
        finally:
            known.waiting, known.used_at = known.waiting - 1, time.monotonic()

    async def _read(self, queue: Queue, digests: frozenset[str], known: _Known) -> None:
        known.read_due_at = time.monotonic() + self._poll_interval_s
        found = await unclaimed(self._database, queue, digests, _KNOWN_MAX)
        known.offers, known.has_more = dict.fromkeys(found) | known.offers, len(found) == _KNOWN_MAX

    async def _claim(
        self, tenant: str, session: str, command: ClaimCall, check: Callable[[State], object]
    ) -> Taken | None:
        try:
            async with self._runtime.open((tenant, session)) as hosted:
                if command.offer not in hosted.session.state.waits:
                    await hosted.session.journal.catch_up()
                check(state := hosted.session.state)
                # It changes nothing if an earlier request with the same claim has been given the call.
                if (offer := state.offers.get(command.offer)) and await self._runtime.submit(
                    hosted.key, command
                ):
                    return Taken(session, offer, state.created)
        except RefusedError:  # Someone else has it, or it has ended.
            pass
        return None

    def _on_offer(self, key: Key, offer: CallOffered) -> None:
        queue = Queue(key[0], offer.pool, "" if offer.pool else key[1])
        for digests, known in self._queues.get(queue, {}).items():
            if offer.digest in digests:
                known.has_more |= len(known.offers) >= _KNOWN_MAX
                if not known.has_more:
                    known.offers[key[1], offer.id] = None
                known.changed.set()

    def _on_notice(self, notice: Notice | None) -> None:
        if notice and not notice.offered:
            return
        for queue, by_tools in self._queues.items():
            if notice is None or (queue.tenant == notice.tenant and queue.session in ("", notice.session)):
                for known in by_tools.values():
                    known.read_due_at = 0.0
                    known.changed.set()

    def _tidy(self) -> None:
        if (since := time.monotonic() - _KEPT_S) > self._tidied_at:
            self._tidied_at = time.monotonic()
            kept = {
                queue: {tools: it for tools, it in by_tools.items() if it.waiting or it.used_at > since}
                for queue, by_tools in self._queues.items()
            }
            self._queues = {queue: by_tools for queue, by_tools in kept.items() if by_tools}
