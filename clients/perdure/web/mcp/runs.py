"""A run as a caller sees it: named by a handle, and reported on from its log."""

import asyncio
import contextlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NotRequired, Self

from pydantic import Field
from typing_extensions import TypedDict

from perdure.client import Client, PendingRequest, RefusedError, Session
from perdure.kernel import events as e
from perdure.kernel.internal import parse_json

_HANDLE = re.compile(r"(?P<session>[\w.:@-]{1,128})~(?P<seq>[1-9][0-9]{0,8})", re.ASCII)
_REQUESTS_SHOWN_MAX = 20
_READ_AGAIN = "Call read_run with this handle to wait for it. Do not ask again: that would start another run."


@dataclass(frozen=True)
class Handle:
    """A session, and the event that began one of its runs. It grants nothing: the daemon checks each call."""

    session: str
    seq: int

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (match := _HANDLE.fullmatch(text)):
            raise RefusedError("invalid", "that is not a handle; give it exactly as a result had it")
        return cls(match["session"], int(match["seq"]))

    def __str__(self) -> str:
        return f"{self.session}~{self.seq}"


class Question(TypedDict):
    id: str
    question: str
    options: list[str]


class InboxRequest(TypedDict):
    id: str
    kind: str
    tool: str


class Report(TypedDict):
    status: Literal["completed", "working", "waiting", "input_required", "stuck", "failed", "cancelled"]
    handle: str
    answer: NotRequired[str]
    output: NotRequired[
        Annotated[Any, Field(description="The answer of an agent that has an output schema.")]
    ]
    error: NotRequired[str]
    questions: NotRequired[list[Question]]
    inbox: NotRequired[Annotated[list[InboxRequest], Field(description="What only a person can decide.")]]
    next: NotRequired[Annotated[str, Field(description="What to do now.")]]


class Run:
    def __init__(self, client: Client, handle: Handle) -> None:
        self.handle = handle
        self._client = client
        self._cursor = handle.seq - 1
        self._done: e.Done | None = None

    async def report(self, deadline: float) -> Report:
        """Wait until the run ends or asks a question, or until `deadline` on the event loop's clock."""
        while True:
            session = await self._catch_up()
            if self._done:
                return await self._ending(self._done)
            pending = await self._client.approvals(session=self.handle.session)
            needed = [] if session.status == "stopping" else pending  # They are about to be withdrawn.
            is_late = asyncio.get_running_loop().time() >= deadline
            if is_late or _questions(needed) or session.status == "stuck":
                return await self._progress(session, needed)
            await self._wait_for_news(deadline, {each.id for each in pending})

    async def answer(self, question_id: str, text: str) -> None:
        """Any other request is refused here, though the token may have the right to close it."""
        await self._catch_up()
        pending = [] if self._done else await self._client.approvals(session=self.handle.session)
        request = next((each for each in pending if each.id == question_id), None)
        if request is None:
            raise RefusedError("not_found", "this run has no open question with that id; read_run lists them")
        if request.kind != "question":
            raise RefusedError(
                "forbidden", "that is not a question; only a person can decide it, in the inbox"
            )
        await self._client.answer(request.id, text)

    async def cancel(self) -> None:
        """A run that has ended is left alone, and so is any later one in its session."""
        await self._catch_up()
        if not self._done:
            await self._client.cancel(self.handle.session, "its MCP client cancelled it")

    async def _catch_up(self) -> Session:
        session = await self._client.session(self.handle.session)
        if not self._done and self._cursor < session.head:
            log = self._client.read_log(self.handle.session, self._cursor, whole=False)
            async with contextlib.aclosing(log) as events:
                async for event in events:
                    if self._see(event):
                        break
        if not self._done and (session.status == "idle" or self._cursor < self.handle.seq):
            raise RefusedError("not_found", f"there is no run {self.handle}")
        return session

    async def _wait_for_news(self, deadline: float, known: set[str]) -> None:
        def on_nested(requests: tuple[PendingRequest, ...]) -> None:
            if any(each.id not in known for each in _questions(requests)) and not timeout.expired():
                timeout.reschedule(0)

        stream = self._client.watch(self.handle.session, self._cursor, until_idle=True, on_nested=on_nested)
        with contextlib.suppress(TimeoutError):
            async with stream, asyncio.timeout_at(deadline) as timeout:
                async for event in stream:
                    if self._see(event) or isinstance(event, e.InputRequest):
                        return

    def _see(self, event: e.AgentEvent) -> bool:
        """Move past an event, and say whether it ends the run."""
        if isinstance(event, e.Delta):
            return False
        if event.seq == self.handle.seq and not isinstance(event, e.SessionCreated | e.RunStart):
            raise RefusedError("not_found", f"there is no run {self.handle}")
        self._cursor = event.seq
        if isinstance(event, e.Done):
            self._done = event
        return self._done is not None

    async def _ending(self, done: e.Done) -> Report:
        if done.full_bytes:
            whole = await self._client.event(self.handle.session, done.seq)
            assert isinstance(whole, e.Done)
            done = whole
        handle = str(self.handle)
        if done.reason == "stop" and done.typed:
            return Report(status="completed", handle=handle, output=parse_json(done.text))
        if done.reason == "stop":
            return Report(status="completed", handle=handle, answer=done.text)
        # The text of any other run is what the model last said on the way, which is no answer.
        if done.reason == "aborted":
            return Report(
                status="cancelled", handle=handle, error="The run was cancelled before it answered."
            )
        cause = "The agent used up its turns." if done.reason == "max_turns" else done.error
        return Report(status="failed", handle=handle, error=cause or "The run failed.")

    async def _progress(self, session: Session, pending: list[PendingRequest]) -> Report:
        report = Report(status="working", handle=str(self.handle), next=f"The run goes on. {_READ_AGAIN}")
        if others := [each for each in pending if each.kind != "question"][:_REQUESTS_SHOWN_MAX]:
            report["inbox"] = [InboxRequest(id=each.id, kind=each.kind, tool=each.tool) for each in others]
        if questions := _questions(pending)[:_REQUESTS_SHOWN_MAX]:
            report["status"] = "input_required"
            report["questions"] = [await self._question(each) for each in questions]
            report["next"] = "Call answer_question for each question. Ask your user if you do not know."
        elif session.status == "stuck":
            report["status"] = "stuck"
            report["error"] = session.problem or "No daemon can run this session at present."
            report["next"] = "Tell your user. The run goes on once an operator has mended the cause."
        elif others:
            report["status"] = "waiting"
            report["next"] = (
                f"Tell your user that a person must decide in the inbox: you cannot. {_READ_AGAIN}"
            )
        elif session.status == "waiting":
            report["status"] = "waiting"
            report["next"] = f"The run waits for a person, a time or a signal. {_READ_AGAIN}"
        return report

    async def _question(self, request: PendingRequest) -> Question:
        event = (await self._client.whole_request(request)).event
        assert isinstance(event, e.InputRequest)
        return Question(id=request.id, question=event.prompt, options=list(event.options))


def _questions(requests: Iterable[PendingRequest]) -> list[PendingRequest]:
    return [each for each in requests if each.kind == "question"]
