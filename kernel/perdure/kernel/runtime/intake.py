"""How a command reaches a session's log, and when its sender is answered."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from perdure.kernel.core.commands import ReturnCall, SessionCommand
from perdure.kernel.core.handle import handle
from perdure.kernel.log.journal import Journal
from perdure.kernel.types.errors import RefusedError

_Vet = Callable[[SessionCommand], Awaitable[SessionCommand]]


@dataclass(slots=True)
class _Submission:
    command: SessionCommand
    settled: asyncio.Future[None]
    first_seq: int = 0  # Zero if the command changed nothing.
    last_seq: int = 0  # The outcome holds once the log has reached this.
    refusal: RefusedError | None = None
    committed: bool = False


class Intake:
    def __init__(
        self, journal: Journal, record: Callable[..., None], advance: Callable[[], None], vet: _Vet
    ) -> None:
        self._journal, self._record, self._advance, self._vet = journal, record, advance, vet
        self._unsettled: list[_Submission] = []

    async def submit(self, command: SessionCommand) -> int:
        """Commit a command, or raise `RefusedError`.

        Return the sequence number of its first event, also to a retry, or 0 if it changed nothing.
        """
        journal = self._journal
        submission = await self._settled(command)
        # A "no" is only worth giving if it rests on all that was logged before the question.
        if not submission.first_seq:
            await journal.catch_up()
            if journal.head > submission.last_seq:
                submission = await self._settled(command)
        if submission.refusal:
            try:
                raise submission.refusal
            finally:  # Its traceback leads back here, and the cycle would keep a large input in memory.
                submission.refusal = None
        return submission.first_seq or journal.state.commands.get(command.id, 0)

    def post(self, command: SessionCommand) -> _Submission:
        """Let a command take effect now, without waiting for its commit."""
        submission = _Submission(command, asyncio.get_running_loop().create_future())
        self._unsettled.append(submission)
        if self._journal.failure:
            self.on_failure()
            return submission
        self._handle(submission)
        self._advance()
        if not isinstance(command, ReturnCall):  # As a local tool's result does, it joins the next commit.
            self._journal.flush()
        self.on_committed()
        return submission

    def handle_again(self) -> None:
        for submission in self._unsettled:
            self._handle(submission)
        self.on_committed()

    def on_committed(self) -> None:
        if self._unsettled:
            for submission in self._unsettled:
                submission.committed = submission.last_seq <= self._journal.head
            self._settle([submission for submission in self._unsettled if submission.committed])
            self._unsettled = [submission for submission in self._unsettled if not submission.committed]

    def on_failure(self) -> None:
        self._settle(self._unsettled)
        self._unsettled = []

    def _settle(self, submissions: list[_Submission]) -> None:
        for submission in submissions:
            if not submission.settled.done():
                submission.settled.set_result(None)

    async def _settled(self, command: SessionCommand) -> _Submission:
        submission = self.post(await self._vet(command))
        await submission.settled
        if not submission.committed and (failure := self._journal.failure):
            raise failure
        return submission

    def _handle(self, submission: _Submission) -> None:
        try:
            events, submission.refusal = handle(self._journal.state, submission.command), None
        except RefusedError as refusal:
            events, submission.refusal = [], refusal.with_traceback(None)
        submission.first_seq = self._journal.state.seq + 1 if events else 0
        for event in events:
            self._record(event, keep_on_conflict=False)
        submission.last_seq = self._journal.state.seq
