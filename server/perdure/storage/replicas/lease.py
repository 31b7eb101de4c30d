"""One session's log as a replica sees it: owned and fenced, or open to commands."""

from collections.abc import Callable, Sequence
from typing import Any

from perdure.kernel import StoredEvent
from perdure.kernel.internal import LeaseLost
from perdure.storage.commits.projection import as_column
from perdure.storage.commits.writes import Outcome, Write, prepare_write
from perdure.storage.postgres import PostgresCheckpointer
from perdure.storage.replicas.lost_events import LogWentBackError, Seen, is_kept, snapshot_end
from perdure.storage.replicas.membership import Membership

_OURS = "where (tenant, id, epoch) = ($1, $2, $3)"
_MARK_ALONE = f"update perdure.sessions set lone_deaths = $4 {_OURS}"
_MARK_SURVIVED = (
    f"update perdure.sessions set lone_deaths = $4, wake_at = now() {_OURS} and owner is not null"
)


class Lease(PostgresCheckpointer):
    """A `Checkpointer` that appends to one session. `Replica` makes these.

    With an `epoch` it owns the session, and a write raises `LeaseLost` once the session has been taken
    over or erased, or the replica is held for dead. Without one, an append is a command: it makes the
    session due and, if `wants_claim` is set and nobody alive owns the session, claims it.

    Once Postgres has restarted or failed over, it reads and writes nothing until it has found the last
    event that it saw still there. If that is gone, it raises `LogWentBackError`.

    `takeovers` counts the claims from a dead owner since the session last made progress, which
    is a known tool result or a run's end that `is_progress` accepts. `lone_deaths` counts the owners
    among those that were running no other session.
    """

    def __init__(
        self,
        replica: Membership,
        tenant: str,
        session: str,
        epoch: int | None = None,
        takeovers: int = 0,
        lone_deaths: int = 0,
        was_asleep: bool = False,
    ) -> None:
        super().__init__(replica.database, tenant)
        self.session = session
        self.epoch = epoch
        self.takeovers = takeovers
        self.lone_deaths = lone_deaths
        self.was_asleep = was_asleep  # It was claimed while it waited for a time or a signal.
        self.is_progress: Callable[[Sequence[StoredEvent]], bool] = lambda events: True
        self.wants_claim = False
        self._replica = replica
        self._seen = Seen(replica.database.health.server_changes)
        self._loss_reported = False

    async def confirm(self) -> int:
        """Make sure that what has been seen is in the log. Return which server that holds for."""
        while (seen := self._seen).server_changes != (current := self.database.health.server_changes):
            if not await is_kept(self.database, self.tenant, self.session, seen.seq, seen.time):
                raise self._went_back()
            if self._seen is seen:
                self._seen = seen._replace(server_changes=current)
        return current

    async def read(self, session: str, since_seq: int = 0, limit: int | None = None) -> Sequence[StoredEvent]:
        while True:
            server_changes = await self.confirm()
            events = await super().read(session, since_seq, limit)
            if server_changes == self.database.health.server_changes:
                if events and session == self.session:
                    self._see(Seen(server_changes, events[-1].seq, events[-1].time))
                return events

    async def load_snapshot(self, session: str, version: str) -> bytes | None:
        server_changes = await self.confirm()
        if data := await super().load_snapshot(session, version):
            end = await snapshot_end(self.database, self.tenant, session)
            if server_changes != self.database.health.server_changes:
                return None
            if session == self.session:
                self._see(Seen(server_changes, *end))
        return data

    async def release(self, head: int | None, wake_at: float | None = None) -> bool:
        """Give the session up until Unix time `wake_at`, or with `None` until the next command.

        Return False, and keep the session, if its log no longer ends at `head`: a command has arrived.
        With `None`, any head will do.
        """
        return await self._release(head, wake_at=wake_at)

    async def stop(self, problem: str, wake_at: float | None = None) -> None:
        """Give up a session that cannot be run. Its row shows `problem` until the next command or claim."""
        await self._release(None, problem=as_column(problem), wake_at=wake_at)

    async def mark_alone(self) -> None:
        """Count a lone death ahead of time, since a daemon that dies cannot say what it was running."""
        marked = self.lone_deaths + 1
        await self.database.fetch(_MARK_ALONE, self.tenant, self.session, self.epoch, marked, patient=True)

    async def mark_survived(self) -> None:
        """Undo `mark_alone`. Should the owner die now, sessions that have been due for longer go first."""
        await self.database.fetch(_MARK_SURVIVED, self.tenant, self.session, self.epoch, self.lone_deaths)

    async def _release(self, head: int | None, **fields: Any) -> bool:
        if self.epoch is None:
            return True
        write = prepare_write(self.tenant, self.session, head, epoch=self.epoch, releases=True, **fields)
        outcome = await self._submit(write)
        if outcome.verdict == "conflict":
            return False
        if outcome.verdict == "fenced" and not write.unclear:  # If unclear, our own first try fenced it.
            raise self._lost()
        self.epoch = None
        return True

    async def _write(self, session: str, events: Sequence[StoredEvent], head: int) -> Outcome:
        if session != self.session:
            raise ValueError(f"this lease is for session {self.session!r}, not {session!r}")
        ticket = self._replica.new_ticket() if self.epoch is None and self.wants_claim else None
        fields: dict[str, Any] = {"epoch": self.epoch}
        if self.epoch is None:
            fields = {"wakes": True, "replica": self._replica.id, "ticket": ticket}
        write = prepare_write(self.tenant, session, head, events, announce=self.database.announce, **fields)
        if self.takeovers and "progressed" in write.fields and not self.is_progress(events):
            del write.fields["progressed"]
        replica_id = self._replica.id
        try:
            outcome = await self._submit(write)
        except BaseException:
            if ticket:
                self._replica.abandon(ticket)
            raise
        if outcome.verdict == "fenced":
            raise self._lost()
        if outcome.claim:
            (self.epoch, self.takeovers), self.lone_deaths = outcome.claim, 0
        elif outcome.verdict == "ok" and "progressed" in write.fields:
            self.takeovers = self.lone_deaths = 0
        # After a freeze this reply may be old, and the next owner may have called the outcome unknown.
        doubtful = not self._replica.valid and any(event.type == "tool_call_start" for event in events)
        if doubtful and not await self._replica.is_still(replica_id):
            raise self._lost()
        return outcome

    async def _submit(self, write: Write) -> Outcome:
        while True:
            server_changes = write.server_changes = await self.confirm()
            outcome = await self.database.committer.submit(write)
            if outcome.verdict == "ok" and write.events:
                self._see(Seen(server_changes, write.events[-1].seq, write.events[-1].time))
            elif (
                outcome.verdict == "conflict" and self.epoch is not None and outcome.head < (write.head or 0)
            ):
                raise self._went_back()  # A crash does this too, with synchronous_commit off.
            if outcome.verdict != "new server":
                return outcome

    def _see(self, seen: Seen) -> None:
        if seen.seq > self._seen.seq:
            self._seen = seen

    def _went_back(self) -> LogWentBackError:
        if not self._loss_reported:
            self._loss_reported = True
            self._replica.on_lost_events(self.tenant, self.session, self._seen.seq)
        return LogWentBackError(f"the database has lost event {self._seen.seq} of session {self.session!r}")

    def _lost(self) -> LeaseLost:
        return LeaseLost(f"this replica no longer owns session {self.session!r}")
