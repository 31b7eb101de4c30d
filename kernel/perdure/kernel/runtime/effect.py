"""One running job, and its handle on the session's log."""

import asyncio
import logging
from collections.abc import Sequence
from typing import NoReturn

from perdure.kernel.core.commands import Log, SessionCommand
from perdure.kernel.core.decide import Job
from perdure.kernel.core.limits import LATE_RESULT_CHARS_MAX
from perdure.kernel.core.state import State
from perdure.kernel.events import Diagnostic, StepStarted, StoredEvent, WaitOpened
from perdure.kernel.interfaces.handle import Handle
from perdure.kernel.interfaces.steps import ToolPass
from perdure.kernel.interfaces.tool import PreparedCall
from perdure.kernel.log.checkpointer import read_page
from perdure.kernel.runtime.open_session import OpenSession
from perdure.kernel.runtime.plan import Plan
from perdure.kernel.runtime.tasks import SessionTasks
from perdure.kernel.types.errors import Park, Superseded, describe
from perdure.kernel.types.text import clean_text, shorten

logger = logging.getLogger(__name__)


class Effect(Handle):
    """Until an effect has passed a barrier, the events that led to it may still be dropped.

    So what it records before its start is committed is dropped, and made again by a fresh effect, if a
    command wins the race to the log. What it records afterwards has happened, and is always kept.
    """

    def __init__(self, session: OpenSession, tasks: SessionTasks, job: Job, plan: Plan) -> None:
        self.session, self.job, self.plan = session, job, plan
        self.session_id, self.tenant, self.durable = session.id, session.host.tenant, session.host.durable
        self.thread, self.observers = session.thread, session.observers
        self.tasks: SessionTasks = tasks
        self.start_committed = self.cancelled = self.closed = self.tool_started = self.parked = False
        self.current_pass: ToolPass | None = None
        self.task: asyncio.Task[None] | None = None
        self.timeout: asyncio.Timeout | None = None
        self.results_used, self.passed_gates = set(), {}
        self.prepared: PreparedCall | None = None  # A tool call, before any middleware.

    @property
    def state(self) -> State:
        return self.session.journal.state

    def now(self) -> float:
        return self.session.host.now()

    def new_request_id(self) -> str:
        return self.session.new_request_id()

    def needs_second_person(self) -> bool:
        return self.session.host.needs_second_person(self.state)

    def post(self, command: SessionCommand) -> None:
        self.session.commands.post(command)

    def leave_work_running(self) -> None:
        self.session.left_work_running = True

    async def read_log(self, since_seq: int, limit: int | None, session: str = "") -> Sequence[StoredEvent]:
        return await read_page(self.session.journal.log, session or self.session_id, since_seq, limit)

    def park(self, opened: WaitOpened) -> NoReturn:
        """Open a wait and unwind. When it has closed, any process runs the call again from its top."""
        self.record(opened)
        self.parked = True
        raise Park

    async def wait(self, opened: WaitOpened | None) -> None:
        """Open a wait, or join the call's open one, and stay in memory. The tool's clock stops."""
        timeout, loop = self.timeout if opened else None, self.thread.loop
        if opened:
            self.record(opened)
            self.session.advance()
        if (when := timeout.when() if timeout else None) and timeout:
            timeout.reschedule(None)
        began = loop.time()
        await self.session.until(lambda: self.closed or not self.state.calls[self.job.key].waits_for)
        if opened:
            await self.commit()
        if when and self.timeout and not self.closed:
            self.timeout.reschedule(when + loop.time() - began)

    def record(self, *events: StoredEvent) -> None:
        if not self.closed:
            for event in events:
                self.session.record(event, keep_on_conflict=self.start_committed)

    def report_late(self, content: str) -> None:
        """Log, for people only, what this call returned after the model had been given its result."""
        session, shown = self.session, clean_text(shorten(content, LATE_RESULT_CHARS_MAX))
        late = Diagnostic(f"{self.job.key} returned late: {shown}", "late_result")
        if self.start_committed and not session.journal.failure:
            asyncio.run_coroutine_threadsafe(self._send_late(late), self.thread.loop)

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
            if not self.start_committed:
                raise Superseded
        self.start_committed = True

    def announce(self, start: StoredEvent) -> None:
        """Record the start of something that must not happen unless `begin` then returns."""
        if self.cancelled or self.closed:
            raise asyncio.CancelledError
        self.session.record(start, keep_on_conflict=False)

    async def begin(self) -> None:
        if not await self.session.journal.barrier():
            raise Superseded
        self.start_committed = True

    async def begin_step(self, start: StepStarted) -> None:
        """`announce` and `begin` in a running tool, which losing a race to a command must not unwind."""
        self.announce(start)
        while not await self.session.journal.barrier():
            self.announce(start)

    async def callback_url(self, callback_id: str) -> str:
        return await self.session.host.callback_url(self.plan, self.session_id, callback_id)
