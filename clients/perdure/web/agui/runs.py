"""One AG-UI run: submit what is new, then stream the session until it stops or waits for a person."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from ag_ui import core as ag

from perdure.client import Client, ClientCall, ClientError, EventStream, PendingRequest, RefusedError
from perdure.kernel import events as e
from perdure.web.agui.browser_tools import BrowserTools, message_id
from perdure.web.agui.interrupts import payload_of, split_id, to_interrupt
from perdure.web.agui.sending import Sending, Sent
from perdure.web.agui.translation import Translation
from perdure.web.failures import code_of

_QUIET_S = 0.2  # Calls made together ask at about the same time, and should interrupt together.
_HEARTBEAT_S = 15.0


class Run:
    """`cursor` is the last stored event that has been translated."""

    def __init__(self, client: Client, given: ag.RunAgentInput) -> None:
        self.cursor = 0
        self._client = client
        self._given = given
        self._session = given.thread_id
        self._translation = Translation(given)
        self._tools = BrowserTools(client, given)
        self._sent = Sent()
        self._ignored: list[ag.ResumeEntry] = []

    async def submit(self, agent: str) -> None:
        """Commit the new message, the results and the answers, and settle where the stream begins."""
        entries = [(entry, split_id(entry)) for entry in self._given.resume or ()]
        waiting = await self._client.approvals(session=self._session) if entries else []
        pending = {request.id: request for request in waiting}
        answers = []
        for entry, parts in entries:  # All are checked before any is sent.
            if request := pending.get(parts[0]) if parts else None:
                answers.append((entry, request.id, payload_of(entry, request)))
            else:
                self._ignored.append(entry)

        messages = self._given.messages
        resumed_at = [parts[1] for _, parts in entries if parts]
        if not resumed_at or (messages and messages[-1].role == "user"):
            self._sent = await Sending(self._client, self._given, agent, self._tools).send()
        self.cursor = min(resumed_at, default=self._sent.cursor)
        await self._tools.settle()

        for entry, request_id, payload in answers:
            try:
                await payload.send(self._client, request_id)
            except RefusedError as refusal:
                if refusal.code != "answered":
                    raise
                self._ignored.append(entry)

    async def events(self) -> AsyncGenerator[list[ag.BaseEvent], None]:
        """The run's events, in batches. An empty batch is a heartbeat."""
        yield [
            ag.RunStartedEvent(
                thread_id=self._session, run_id=self._given.run_id, protocol_version=ag.PROTOCOL_VERSION
            ),
            *(
                ag.CustomEvent(name="perdure.not_pending", value={"interruptId": entry.interrupt_id})
                for entry in self._ignored
            ),
            *self._translation.begin(),
        ]
        if why := self._sent.not_regenerated:
            yield [ag.CustomEvent(name="perdure.not_regenerated", value={"message": why})]
        if why := self._tools.ignored:
            yield [ag.CustomEvent(name="perdure.tools_ignored", value={"message": why})]
        try:
            async with aclosing(self._follow()) as batches:
                async for batch in batches:
                    yield batch
        except (RefusedError, ClientError) as error:
            is_new_thread = code_of(error) == "not_found" and not (self.cursor or self._given.messages)
            failure = ag.RunErrorEvent(message=str(error), code=code_of(error))
            yield self._ending(await self._outcome([]) if is_new_thread else failure)
        finally:
            await asyncio.shield(self._tools.release_unsent())

    async def _follow(self) -> AsyncGenerator[list[ag.BaseEvent], None]:
        stream = self._client.watch(self._session, self.cursor, until_idle=True, whole=True)
        may_be_waiting = True
        sent_at = time.monotonic()
        async with aclosing(_with_pauses(stream)) as items:
            async for item in items:
                batch = self._translate(item) if item else list(self._translation.messages.catch_up())
                if batch or time.monotonic() - sent_at > _HEARTBEAT_S:
                    sent_at = time.monotonic()
                    yield batch
                may_be_waiting |= isinstance(item, e.Request)
                self._tools.may_be_offered |= bool(item)  # A customer is not shown which event is an offer.
                if item or self._translation.transcript.model_call:
                    continue
                if calls := await self._tools.take():
                    yield self._handing_out(calls)
                    return
                if not (may_be_waiting or stream.nested):
                    continue
                pending = await self._client.approvals(session=self._session)
                may_be_waiting = bool(pending)
                if pending and (await self._client.session(self._session)).head <= self.cursor:
                    break
            else:  # A detached task may be asking, though the run has ended.
                pending = await self._client.approvals(session=self._session)
        yield self._ending(await self._outcome(pending))

    def _handing_out(self, calls: list[ClientCall]) -> list[ag.BaseEvent]:
        messages = self._translation.messages
        events = [it for call in calls for it in messages.hand_out(message_id(self._session, call), call)]
        outcome = ag.RunFinishedSuccessOutcome(pending_tool_call_ids=[call.call_id for call in calls])
        self._tools.sent()
        return events + self._ending(
            ag.RunFinishedEvent(thread_id=self._session, run_id=self._given.run_id, outcome=outcome)
        )

    def _translate(self, event: e.AgentEvent) -> list[ag.BaseEvent]:
        if isinstance(event, e.Resolved) and event.decision == "expired":
            for entry in self._ignored:
                if entry.status == "resolved" and entry.interrupt_id.startswith(f"{event.id}~"):
                    raise RefusedError("answered", f"interrupt {entry.interrupt_id} has expired; cancel it")
        if not isinstance(event, e.Delta):
            self.cursor = event.seq
        return list(self._translation.translate(event))

    async def _outcome(self, pending: list[PendingRequest]) -> ag.RunFinishedEvent | ag.RunErrorEvent:
        done = self._translation.done
        outcome: ag.RunFinishedOutcome
        if pending:
            outcome = ag.RunFinishedInterruptOutcome(
                interrupts=[await self._interrupt(each) for each in pending]
            )
        elif done is None or done.reason == "stop":
            outcome = ag.RunFinishedSuccessOutcome()
        elif done.reason == "aborted":
            outcome = ag.RunFinishedCancelledOutcome()
        else:
            return ag.RunErrorEvent(message=done.error or "the agent used up its turns", code=done.reason)
        return ag.RunFinishedEvent(thread_id=self._session, run_id=self._given.run_id, outcome=outcome)

    async def _interrupt(self, request: PendingRequest) -> ag.Interrupt:
        is_own = request.session == self._session
        call_is_shown = is_own and self._translation.messages.has_call(request.event.call_id)
        return to_interrupt(
            await self._client.whole_request(request), self.cursor, call_is_shown=call_is_shown
        )

    def _ending(self, last: ag.RunFinishedEvent | ag.RunErrorEvent) -> list[ag.BaseEvent]:
        if (spent := self._translation.transcript.usage).total_tokens:
            last.usage = [
                ag.TokenUsage(
                    input_tokens=spent.input_tokens,
                    output_tokens=spent.output_tokens,
                    cached_input_tokens=spent.cache_read_tokens,
                    cache_write_input_tokens=spent.cache_write_tokens,
                )
            ]
        return [*self._translation.messages.catch_up(), *self._translation.messages.close(), last]


async def _with_pauses(stream: EventStream) -> AsyncGenerator[e.AgentEvent | None, None]:
    """The stream's items, and `None` each time that it has been quiet for a moment."""
    items: asyncio.Queue[e.AgentEvent | Exception] = asyncio.Queue(64)

    async def read() -> None:  # In a task of its own, since a timeout would end the stream.
        try:
            async with stream:
                while True:
                    await items.put(await anext(stream))
        except Exception as error:
            await items.put(error)

    reading = asyncio.create_task(read())
    try:
        while True:
            try:
                async with asyncio.timeout(_QUIET_S):
                    item = await items.get()
            except TimeoutError:
                yield None
                continue
            if isinstance(item, StopAsyncIteration):
                return
            if isinstance(item, Exception):
                raise item
            yield item
    finally:
        reading.cancel()
