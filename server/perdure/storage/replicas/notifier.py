"""Hints between replicas that a session has changed. They can be lost, so whoever listens also polls.

NOTIFY takes a lock that serialises commits, so it is sent apart from the appends and for many at once.
"""

import asyncio
import contextlib
import json
import logging
import secrets
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

from pydantic_core import to_json

from perdure.storage.commits.writes import Commit
from perdure.storage.connection.connecting import Target
from perdure.storage.connection.faults import back_off
from perdure.storage.connection.health import tell
from perdure.storage.connection.pool import SHORTAGE_S, Line
from perdure.storage.database import Database

COALESCE_S = 0.01
PING_INTERVAL_S = 10.0
PING_TIMEOUT_S = 2.0
_LAST_WORD_S = 0.5
_CHANNEL = "perdure"
_PAYLOAD_BYTES_MAX = 7900  # Postgres refuses 8,000.
_SEND = f"select pg_notify('{_CHANNEL}', payload) from unnest($1::text[]) as payload"

_log = logging.getLogger(__name__)


class Notice(NamedTuple):
    """A session's log now ends at `head`, or with 0 was erased."""

    tenant: str
    session: str
    head: int
    requests_changed: bool = False
    listing_changed: bool = False
    offered: bool = False  # It has a new call for an executor.

    @classmethod
    def of(cls, commit: Commit) -> Self:
        change = commit.change
        requests_changed = bool(change.opened or change.closed or change.amended or change.forked)
        offered = bool(change.offers) and any(offer.get("claim") == "" for offer in change.offers.values())
        return cls(
            commit.tenant,
            commit.session,
            commit.events[-1].seq,
            requests_changed,
            bool(change.columns),
            offered,
        )


class Notifier:
    """Tells other processes of this one's commits, and this one of theirs.

    LISTEN hears nothing through a pooler in transaction mode: give a direct `listen_url` there.
    `hears` says whether the last ping to itself came back.
    """

    def __init__(self, database: Database, listen_url: str | None = None, enabled: bool = True) -> None:
        self.hears = False
        self._database = database
        self._listen_target = Target.parse(listen_url) if listen_url else database.target
        self._enabled = enabled
        self._sender = secrets.token_hex(8)
        self._subscribers: list[Callable[[Notice | None], object]] = []
        self._unsent: dict[tuple[str, str], Notice] = {}
        self._has_unsent = asyncio.Event()
        self._all_sent = asyncio.Event()
        self._all_sent.set()
        self._echoed = asyncio.Event()
        self._tried = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []
        self._hang_up = asyncio.Event()
        self._resting_until = 0.0

    def subscribe(self, callback: Callable[[Notice | None], object]) -> Callable[[], None]:
        """Call back with others' notices, and with `None` when some may have been missed.

        Return the function that ends the subscription.
        """
        self._subscribers.append(callback)
        return lambda: self._subscribers.remove(callback)

    def publish(self, notice: Notice) -> None:
        """Tell the others of a change that is no append, such as an erasure or a handover."""
        if not self._tasks:
            return
        if (earlier := self._unsent.get(notice[:2])) and any(earlier[3:]):
            notice = notice._replace(
                requests_changed=notice.requests_changed or earlier.requests_changed,
                listing_changed=notice.listing_changed or earlier.listing_changed,
                offered=notice.offered or earlier.offered,
            )
        self._unsent[notice.tenant, notice.session] = notice
        self._all_sent.clear()
        self._has_unsent.set()

    async def start(self) -> None:
        """Begin to send and listen. It does not wait for the first ping; `ready` does."""
        if self._enabled:
            self._tasks = [asyncio.create_task(self._send()), asyncio.create_task(self._listen())]
            self._database.on_commit.append(self._publish_commit)
            self._database.pool.on_shortage.append(self._rest)
            self._database.health.on_new_server.append(self._hang_up.set)

    async def ready(self) -> bool:
        """Wait until the first ping has come back or failed, and return `hears`."""
        if self._tasks:
            await self._tried.wait()
        return self.hears

    async def stop(self) -> None:
        if self._tasks and not self._all_sent.is_set():  # The last word may be of a handover.
            await _wait(self._all_sent, _LAST_WORD_S)
        tasks, self._tasks = self._tasks, []
        if tasks:
            self._database.on_commit.remove(self._publish_commit)
            self._database.pool.on_shortage.remove(self._rest)
            self._database.health.on_new_server.remove(self._hang_up.set)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        self.hears = False

    def _publish_commit(self, commit: Commit) -> None:
        self.publish(Notice.of(commit))

    def _rest(self) -> None:
        """Leave both connections to jobs that cannot do without."""
        if time.monotonic() > self._resting_until:
            _log.warning("There are too few connections for notifications. Replicas will rely on polling.")
        self._resting_until = time.monotonic() + SHORTAGE_S
        self._hang_up.set()
        self._has_unsent.set()

    async def _send(self) -> None:
        # A hint need not be durable, and waiting for the disk would hold NOTIFY's lock for longer.
        line = Line(self._database.pool, direct_setup="set synchronous_commit = off")
        with contextlib.closing(line):
            while await self._has_unsent.wait():
                await asyncio.sleep(COALESCE_S)
                notices, self._unsent = list(self._unsent.values()), {}
                self._has_unsent.clear()
                try:
                    if time.monotonic() < self._resting_until:
                        line.close()
                    else:
                        await line.fetch(_SEND, list(self._payloads(notices)))
                except Exception as error:
                    self._database.health.note("notifications", error)
                if not self._unsent:
                    self._all_sent.set()

    def _payloads(self, notices: list[Notice]) -> Iterator[str]:
        """The sender's name, then a line for each notice. The name alone is a ping."""
        payload = self._sender
        for notice in notices:
            line = to_json(notice, ensure_ascii=True).decode()
            if len(payload) + len(line) >= _PAYLOAD_BYTES_MAX:
                yield payload
                payload = self._sender
            if len(payload) + len(line) < _PAYLOAD_BYTES_MAX:
                payload += "\n" + line
        yield payload

    async def _listen(self) -> None:
        failures = 0
        while True:
            try:
                await self._listen_until_lost()
            except Exception as error:
                self._database.health.note("notifications", error)
            failures = 0 if self.hears else failures + 1
            self.hears = False
            self._tried.set()
            await back_off(failures)
            while (rest_s := self._resting_until - time.monotonic()) > 0:
                await asyncio.sleep(rest_s)

    async def _listen_until_lost(self) -> None:
        health, lost = self._database.health, self._hang_up
        lost.clear()
        connection, generation = (
            await self._listen_target.connect(statement_timeout_s=PING_TIMEOUT_S),
            health.generation,
        )
        connection.add_termination_listener(on_end := lambda _: lost.set())
        try:
            await connection.add_listener(_CHANNEL, self._receive)
            self._deliver(None)
            while not lost.is_set() and generation == health.generation:
                heard = await self._ping()
                if self.hears and not heard:
                    return
                if not heard and not self._tried.is_set():
                    _log.warning("LISTEN hears nothing, as behind a pooler. Replicas will rely on polling.")
                self.hears = heard
                self._tried.set()
                await _wait(lost, PING_INTERVAL_S)
        finally:
            connection.remove_termination_listener(on_end)
            connection.terminate()

    async def _ping(self) -> bool:
        self._echoed.clear()
        self._has_unsent.set()
        return await _wait(self._echoed, PING_TIMEOUT_S)

    def _receive(self, connection: object, pid: int, channel: str, payload: object) -> None:
        sender, _, lines = str(payload).partition("\n")
        if sender == self._sender:
            self._echoed.set()
            return
        for line in lines.splitlines():
            self._deliver(Notice(*json.loads(line)[: len(Notice._fields)]))  # Newer senders may add fields.

    def _deliver(self, notice: Notice | None) -> None:
        tell(tuple(self._subscribers), notice)

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()


async def _wait(event: asyncio.Event, timeout_s: float) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()
    return event.is_set()
