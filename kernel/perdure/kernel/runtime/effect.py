"""One running job, and its handle on the session's log."""

from __future__ import annotations

import asyncio
import logging
from typing import TYPE_CHECKING

from perdure.kernel.core.commands import Log
from perdure.kernel.events import Diagnostic, StoredEvent
from perdure.kernel.types.errors import Superseded, describe
from perdure.kernel.types.text import clean_text, shorten

if TYPE_CHECKING:
    from perdure.kernel.core.decide import Job
    from perdure.kernel.permissions.gate import PermissionGate
    from perdure.kernel.runtime.plan import Plan
    from perdure.kernel.runtime.session import Session
    from perdure.kernel.tools.prepared import PreparedCall

_LATE_RESULT_CHARS_MAX = 100_000

logger = logging.getLogger(__name__)


class Effect:
    """Until an effect has passed a barrier, the events that led to it may still be dropped.

    So what it records before then counts as a decision, to be made again by a fresh effect if a
    command wins the race to the log. What it records afterwards is a fact, and is always kept.
    """

    __slots__ = (
        "answers_used",
        "cancelled",
        "closed",
        "grounded",
        "job",
        "passed_gates",
        "plan",
        "prepared",
        "session",
        "task",
        "timeout",
        "tool_started",
    )

    def __init__(self, session: Session, job: Job, plan: Plan) -> None:
        self.session = session
        self.job = job
        self.plan = plan
        self.grounded = False
        self.cancelled = False
        self.closed = False  # It has ended or been given up on, and may record nothing more.
        self.task: asyncio.Task[None] | None = None
        self.timeout: asyncio.Timeout | None = None
        self.answers_used: set[str] = set()  # By their requests' ids.
        self.passed_gates: dict[int, tuple[PermissionGate, PreparedCall]] = {}  # With what each one judged.
        self.prepared: PreparedCall | None = None  # A tool call, before any middleware.
        self.tool_started = False

    def record(self, *events: StoredEvent) -> None:
        if not self.closed:
            for event in events:
                self.session.record(event, fact=self.grounded)

    def report_late(self, content: str) -> None:
        """Log, for people only, what this call returned after the model had been given its result."""
        session, shown = self.session, clean_text(shorten(content, _LATE_RESULT_CHARS_MAX))
        late = Diagnostic(f"{self.job.key} returned late: {shown}", "late_result")
        if self.grounded and not session.journal.failure:
            session.spawn(self._send_late(late))

    async def _send_late(self, late: Diagnostic) -> None:
        try:
            await self.session.host.send(self.session.id, Log(late))
        except Exception as error:
            logger.warning("a late result was not logged in session %s: %s", self.session.id, describe(error))

    def reraise_cancellation(self, error: BaseException) -> None:
        """Let this job's own cancellation pass. That of something that it awaited is a mere failure."""
        if isinstance(error, asyncio.CancelledError):
            task = asyncio.current_task()
            if self.cancelled or (task and task.cancelling()):
                raise error

    async def commit(self) -> None:
        """Wait until all that is recorded is durable."""
        while not await self.session.journal.barrier():
            if not self.grounded:
                raise Superseded
        self.grounded = True

    def announce(self, start: StoredEvent) -> None:
        """Record the start of something that must not happen unless `begin` then returns."""
        if self.cancelled or self.closed:
            raise asyncio.CancelledError
        self.session.record(start, fact=False)

    async def begin(self) -> None:
        if not await self.session.journal.barrier():
            raise Superseded
        self.grounded = True
