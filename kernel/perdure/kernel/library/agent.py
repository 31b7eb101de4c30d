"""The agent: nine strategies, some middleware and a log."""

import contextlib
import secrets
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from operator import attrgetter, is_
from typing import Any, Generic, Literal, Self, TypeVar, overload

from perdure.kernel.core.commands import CallBack, Cancel, Log, Send, SendSignal, SessionCommand, Withdraw
from perdure.kernel.core.handle import checked_input, session_created
from perdure.kernel.core.history import History, creation
from perdure.kernel.core.state import State
from perdure.kernel.events import (
    AgentEvent,
    ClockMoved,
    CompactionRequested,
    Done,
    Hidden,
    StopReason,
    StoredEvent,
    WaitOpened,
)
from perdure.kernel.interfaces.background import BackgroundTasks
from perdure.kernel.interfaces.lifespan import NOT_OPEN, Lifespan
from perdure.kernel.interfaces.strategies import Approval, Checkpointer
from perdure.kernel.library.local_host import Feed, LocalHost, LocalSessions
from perdure.kernel.library.steering import SteerController
from perdure.kernel.log.stores import StoreAdapter
from perdure.kernel.log.time_travel import fork_session, rewind_command, state_at
from perdure.kernel.runtime.jobs import as_command
from perdure.kernel.runtime.parts import AgentParts, OutputT, Until, check_parts
from perdure.kernel.runtime.plan import Plan
from perdure.kernel.runtime.session import Session
from perdure.kernel.testing.fake import FakeProvider
from perdure.kernel.types.errors import AbortError, AgentError, MaxTurnsError, RefusedError
from perdure.kernel.types.messages import Input, Message, Usage, to_message
from perdure.kernel.types.text import dump_json
from perdure.kernel.types.users import User

_T = TypeVar("_T")


@dataclass(frozen=True)
class RunResult(Generic[OutputT]):
    """How a run ended. `output` is the typed answer if there is an output type and the run reached one.

    A run that is `waiting` has the events that opened its `waits`, and the time of their first deadline.
    """

    text: str
    usage: Usage
    stop_reason: StopReason | Literal["waiting"]
    output: OutputT | None = None
    error: str = ""
    messages: tuple[Message, ...] = field(default=(), repr=False)
    waits: tuple[WaitOpened, ...] = ()
    wake_at: float | None = None


@dataclass(eq=False)
class Agent(AgentParts[OutputT]):
    """A model with tools, in a loop whose every step is logged.

    Any field can be assigned on a live agent: it takes effect at the next turn, and the conversation
    carries on. `AgentParts` lists the fields. Methods work on the session `session_id` unless they are
    given another.
    """

    def __post_init__(self) -> None:
        self._sessions = LocalSessions(lambda: self.log, self.plan)
        self._adapter: StoreAdapter | None = None
        self._planned: tuple[tuple[object, ...], Plan] | None = None
        self._entered: list[Lifespan | None] = []
        self.plan()  # So that a mistake shows now, not in the first run.

    async def __aenter__(self) -> Self:
        """Open the agent's lifespan, if it has one, for the length of the block."""
        if lifespan := self._wrapped_lifespan():
            await lifespan.open()
        self._entered.append(lifespan)
        return self

    async def __aexit__(self, *_: object) -> None:
        if lifespan := self._entered.pop():
            await lifespan.aclose()

    async def run(
        self,
        input: Input | None = None,
        *,
        session: str | None = None,
        steer: SteerController | None = None,
        until: Until | None = None,
    ) -> AsyncGenerator[AgentEvent, None]:
        """Run to a stop, yielding each event once it is committed. The last is `Done`, unless it waits.

        With no input, carry on a run that a crash interrupted, if there is one. Leaving early aborts.
        """
        async with (
            self._sessions.open(session or self.session_id) as host,
            contextlib.aclosing(_follow_run(host, await self._begin(host, input, until), steer)) as events,
        ):
            async for event in events:
                yield event

    @overload
    async def send(
        self,
        input: Input | None,
        *,
        session: str | None = None,
        steer: SteerController | None = None,
        until: Until | None = None,
        raises: bool = False,
    ) -> RunResult[OutputT]: ...
    @overload
    async def send(
        self,
        input: Input | None,
        *,
        output: type[_T],
        session: str | None = None,
        steer: SteerController | None = None,
        until: Until | None = None,
        raises: bool = False,
    ) -> RunResult[_T]: ...
    @overload
    async def send(
        self,
        input: Input | None,
        *,
        output: Mapping[str, Any],
        session: str | None = None,
        steer: SteerController | None = None,
        until: Until | None = None,
        raises: bool = False,
    ) -> RunResult[Any]: ...
    async def send(
        self,
        input: Input | None,
        *,
        output: Any = None,
        session: str | None = None,
        steer: SteerController | None = None,
        until: Until | None = None,
        raises: bool = False,
    ) -> RunResult[Any]:
        """Run to a stop and return only the result. `output`, a type or a JSON Schema, overrides the agent's.

        So does `until`: with `waiting`, it also returns once the run can only wait.
        With `raises`, any other stop reason than `stop` raises `MaxTurnsError`, `AbortError` or the error.
        """
        async with self._sessions.open(session or self.session_id) as host:
            feed = await self._begin(host, input, until, output, ends_only=True)
            ends: list[Done] = []  # Input that comes just as a run ends starts another.
            async with contextlib.aclosing(_follow_run(host, feed, steer)) as events:
                async for event in events:
                    if isinstance(event, Done):
                        ends.append(event)
            if waiting := feed.waiting:
                return RunResult(
                    "", waiting.usage, "waiting", None, "", feed.messages, waiting.waits, waiting.wake_at
                )
            done = ends[-1] if ends else host.session.state.last_done
            if done is None:
                raise RefusedError("not_found", f"session {host.session.id!r} has no run to resume")
            if raises and done.reason != "stop":
                raise _exception_for(done, feed.error)
            typed = (
                self.plan(output=output, until=until).output.parse(done.text)
                if done.reason == "stop"
                else None
            )
            usage = sum((earlier.usage for earlier in ends[:-1]), done.usage)
            return RunResult(done.text, usage, done.reason, typed, done.error, feed.messages)

    async def create_session(
        self,
        session: str | None = None,
        *,
        user: User | str | None = None,
        context: Mapping[str, Any] | None = None,
        labels: Mapping[str, str] | None = None,
        title: str = "",
        history: History = (),
    ) -> str:
        """Make an idle session for a `user`, whom you have verified, and return its id.

        `history` is the conversation so far, as `Message`s or in OpenAI's chat format. Its calls never run.
        """
        session, user = session or secrets.token_hex(6), User(user) if isinstance(user, str) else user
        created = session_created("", user, dump_json(dict(context or {})), labels or {}, title)
        await self._command(session, creation(created, history))
        return session

    async def resume(self, session: str | None = None, *, until: Until | None = None) -> RunResult[OutputT]:
        """Carry on a run after a wait or a crash. If the last run had ended, return its result."""
        return await self.send(None, session=session, until=until)

    async def answer(self, request_id: str, reply: Approval | bool | str) -> None:
        """Answer a request that was left open, as a handler would. Text is never an approval."""
        async with self._sessions.open(request_id.rpartition(".")[0]) as host:
            request = host.session.state.requests.get(request_id)
            if (
                isinstance(reply, str)
                and request
                and getattr(request, "kind", "") not in ("question", "unknown_outcome")
            ):
                raise RefusedError("invalid", f"request {request_id} takes True or False, not text")
            if not isinstance(reply, Approval):
                reply = Approval(bool(reply.strip()), reply) if isinstance(reply, str) else Approval(reply)
            await host.session.commands.submit(as_command(request_id, reply))

    async def signal(
        self, topic: str, data: object = None, *, session: str | None = None, wake: bool = False, id: str = ""
    ) -> None:
        """Queue a signal, once for each `id`. With `wake` it starts a run, if no wait takes it."""
        await self._command(session, SendSignal(topic, dump_json(data), wake, id=id))

    async def call_back(self, callback_id: str, data: object = None, *, session: str | None = None) -> None:
        """Pass on what was posted to a callback's URL. A repeat changes nothing."""
        await self._command(session, CallBack(callback_id, dump_json(data), id=f"callback:{callback_id}"))

    async def cancel(self, *, session: str | None = None) -> None:
        """Stop a session's run and tasks. One that was left waiting ends when it is next resumed."""
        await self._command(session, Cancel())

    async def move_clock(self, seconds: float, *, session: str | None = None) -> None:
        """Bring each of a session's deadlines so much nearer. It is for tests."""
        await self._command(session, Log(ClockMoved(seconds)))

    async def history(self, session: str | None = None) -> Sequence[StoredEvent]:
        """Return the session's whole log."""
        session = session or self.session_id
        return await (await self._sessions.home(session)).read(session)

    async def state(self, at_seq: int | None = None, *, session: str | None = None) -> State:
        """Return the session's state now, or as it was just after event `at_seq`."""
        session = session or self.session_id
        return await state_at(await self._sessions.home(session), session, at_seq)

    async def fork(self, at_seq: int, *, session: str | None = None, into: str | None = None) -> str:
        """Copy a session up to `at_seq` into a new, idle one, and return its id. Nothing runs again."""
        session, into = session or self.session_id, into or secrets.token_hex(6)
        await fork_session(await self._sessions.home(session), session, at_seq, into)
        return into

    async def rewind(
        self, to_seq: int, *, session: str | None = None, expected_head: int | None = None
    ) -> None:
        """Take an idle session's conversation back to `to_seq`, by adding an event.

        With `expected_head`, it is refused unless that is still the log's last event.
        """
        session = session or self.session_id
        log = await self._sessions.home(session)
        await self._command(session, await rewind_command(log, session, to_seq, expected_head=expected_head))

    async def withdraw(self, seq: int | None = None, *, session: str | None = None) -> None:
        """Take back the input that event `seq` queued, or all of `state().queued_input`."""
        await self._command(session, Withdraw(seq))

    async def hide(self, seq: int, *, session: str | None = None) -> None:
        """Stop showing the model what event `seq` said, for when a provider rejects it."""
        await self._command(session, Log(Hidden(seq)))

    async def compact(self, instructions: str = "", *, session: str | None = None) -> None:
        """Have the compactor shrink the conversation now, or as soon as the current turn ends."""
        async with self._sessions.open(session or self.session_id) as host:
            live = host.session
            _refuse_own_job(live)
            await live.commands.submit(Log(CompactionRequested(instructions)))
            live.drive()
            await live.until(lambda: live.state.compaction_request is None and live.journal.settled)

    @property
    def log(self) -> Checkpointer:
        """Where the agent's events go: its checkpointer, or its store behind an adapter."""
        if self.store is None:
            return self.checkpointer
        if self._adapter is None or self._adapter.store is not self.store:
            self._adapter = StoreAdapter(self.store)
        return self._adapter

    def plan(self, *, durable: bool = False, output: Any = None, until: Until | None = None) -> Plan:
        """The agent's parts as they stand, for a host to run a turn with. For perdure's own code."""
        self._wrapped_lifespan()
        try:
            key = (*_parts(self), durable, output, until, *self.tools, *self.middleware)
        except TypeError:
            check_parts(self)
            raise
        planned = self._planned
        # By identity: a part that equals the one that it replaces still has its own state.
        if planned is None or len(planned[0]) != len(key) or not all(map(is_, planned[0], key)):
            planned = self._planned = (
                key,
                Plan(self, durable=durable, output=self.output if output is None else output, until=until),
            )
        return planned[1]

    def _wrapped_lifespan(self) -> Lifespan | None:
        """It is kept in the field, so that a copy of the agent shares what is open."""
        if not isinstance(lifespan := self.lifespan, Lifespan | None):
            lifespan = self.lifespan = Lifespan(lifespan)
        return lifespan

    async def _begin(
        self,
        host: LocalHost,
        input: Input | None,
        until: Until | None,
        output: Any = None,
        ends_only: bool = False,
    ) -> Feed:
        """Wait for this caller's turn, then give the session its input. Whatever is refused logs nothing."""
        session = host.session
        message = None if input is None else checked_input(to_message(input))
        _refuse_own_job(session)
        if (lifespan := self._wrapped_lifespan()) and not lifespan.is_open:
            raise RefusedError("state", NOT_OPEN)
        await session.until(lambda: not session.driving or _run_has_ended(session) or host.is_left_waiting)
        keeps_documents = self.plan(output=output, until=until).keeps_documents
        if host.feed:
            host.feed.close()
        host.output, host.until, session.error = output, until, None
        send = None if message is None else Send(message, keeps_documents=keeps_documents)
        if send and (refusal := session.commands.post(send).refusal):
            raise refusal
        host.feed = Feed(session, until_waiting=(until or self.until) == "waiting", ends_only=ends_only)
        host.is_left_waiting = False
        return host.feed

    async def _command(self, session: str | None, command: SessionCommand) -> None:
        async with self._sessions.open(session or self.session_id) as host:
            await host.session.commands.submit(command)


_parts = attrgetter(*(part.name for part in fields(Agent)))

create_agent = Agent


def create_background_tasks(*, max_tasks: int = 32, timeout_s: float | None = None) -> BackgroundTasks:
    """Make background tasks that belong to no agent, as `ToolContext.background` does to one.

    Call it inside an event loop. `spawn` refuses more than `max_tasks` at once.
    """
    agent = Agent(FakeProvider([]), max_tasks=max_tasks, task_timeout_s=timeout_s)
    host = LocalHost(agent._sessions)
    host.session = Session(agent.session_id, agent.log, host, State())
    host.session.drive()
    return BackgroundTasks(host.session.tasks)


async def _follow_run(
    host: LocalHost, feed: Feed, steer: SteerController | None
) -> AsyncGenerator[AgentEvent, None]:
    session = host.session
    try:
        if steer:
            steer.attach(session)
        runs_before = session.state.runs - bool(session.state.run)
        session.drive()
        while session.state.runs > runs_before and (event := await feed.get(runs_before)):
            yield event
            if isinstance(event, Done) and event.run == session.state.runs:
                return
    finally:
        feed.close()
        if steer:
            steer.attach(None)
        if host.feed is feed:
            host.feed = None
            if feed.waiting:
                host.is_left_waiting = True
                session.wake_waiters()
            elif session.state.run and not session.journal.failure:
                session.commands.post(Cancel(reason="the caller stopped listening"))
                await session.until(lambda: host.feed or _run_has_ended(session))


def _run_has_ended(session: Session) -> bool:
    return session.state.run is None and session.journal.settled


def _refuse_own_job(session: Session) -> None:
    if session.in_own_job:
        raise RefusedError("busy", "a run cannot wait for itself: pass another session, or use another agent")


def _exception_for(done: Done, error: Exception | None) -> Exception:
    if done.reason == "max_turns":
        return MaxTurnsError("the run used all its turns without reaching an answer")
    if done.reason == "aborted":
        return AbortError("the run was aborted")
    return error or AgentError(done.error)
