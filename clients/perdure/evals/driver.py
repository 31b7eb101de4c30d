"""One attempt's session: commanding it, and reading its log until it comes to rest."""

import asyncio
import secrets
import time
from collections.abc import Sequence

from perdure.client import Client, CommandResult, PendingRequest
from perdure.client.racing import first_of
from perdure.evals.logs import SessionLog, with_children
from perdure.evals.stream import Json
from perdure.evals.trials import Trial
from perdure.evals.workspace import files_in, put_files
from perdure.kernel import (
    Configured,
    Delta,
    DocumentBlock,
    Done,
    ImageBlock,
    State,
    StoredEvent,
    User,
    Vote,
    WaitStarted,
)
from perdure.kernel.internal import apply, due

_STARTUP_MAX_S = 600.0
_COMMAND_GRACE_S = 30.0
_COMMAND_TIMEOUT_MAX_S = 3600.0
_LOOK_AGAIN_S = 0.1
_CLOCK_STEP_MIN_S = 0.001


class Driver:
    """The session is made on first use, so that an eval can first choose to replay a `recording`."""

    def __init__(self, client: Client, trial: Trial) -> None:
        self.client = client
        self.trial = trial
        self.session = f"eval-{secrets.token_hex(6)}"
        self.recording: Json | None = None
        self.is_open = False
        self.history: list[StoredEvent] = []
        self.state = State()
        self._nested: Sequence[PendingRequest] = ()
        self._answered: set[str] = set()
        self._last_log = SessionLog()
        self._began = time.monotonic()
        self._opening_s = 0.0
        self._is_starting = False
        self._commands = 0

    @property
    def pending(self) -> list[PendingRequest]:
        state = self.state
        own = [
            PendingRequest(it.id, self.session, state.agent, (), it, it.requirements)
            for it in state.requests.values()
        ]
        return [request for request in (*own, *self._nested) if request.id not in self._answered]

    @property
    def log(self) -> SessionLog:
        """What has been read so far."""
        return SessionLog(self.session, tuple(self.history), self._last_log.children)

    @property
    def startup_s(self) -> float:
        """How long the session and its model took to get ready. That is not the agent's time."""
        return self._opening_s + self.log.startup_s

    @property
    def elapsed_s(self) -> float:
        return max(time.monotonic() - self._began - self.startup_s, 0.0)

    @property
    def timeout_message(self) -> str:
        return f"timed out after {self.trial.timeout_s:g} s"

    async def time_out(self) -> str:
        """Return once the attempt's time is up. A command gets a moment more, to hand over its output."""
        while True:
            extra_s = _STARTUP_MAX_S if self._is_starting else _COMMAND_GRACE_S if self._commands else 0.0
            if (left_s := self.trial.timeout_s - self.elapsed_s) + extra_s <= 0:
                return self.timeout_message
            await asyncio.sleep(left_s if left_s > 0 else _LOOK_AGAIN_S)

    async def run_command(self, command: str, timeout_s: float = _COMMAND_TIMEOUT_MAX_S) -> CommandResult:
        """It is stopped when the attempt's time is up, if not sooner."""
        timeout_s = min(timeout_s, max(self.trial.timeout_s - self.elapsed_s, _LOOK_AGAIN_S))
        self._commands += 1
        try:  # Python would hold back what it printed, and lose it when killed.
            return await self.client.run_command(
                self.session, f"export PYTHONUNBUFFERED=1; {command}", timeout_s=timeout_s
            )
        finally:
            self._commands -= 1

    async def send(self, content: Sequence[str | ImageBlock | DocumentBlock]) -> None:
        await self.open()
        self._is_starting = not self.state.runs
        await self.settle((await self.client.start(content, session=self.session)).seq)

    async def signal(self, topic: str, data: object, wake: bool) -> None:
        await self.open()
        self._is_starting = wake and not self.state.runs
        await self.settle(await self.client.signal(self.session, topic, data, wake=wake))

    @property
    def until_next_deadline_s(self) -> float | None:
        """Counted from the last event that was read, so that this machine's clock plays no part."""
        deadlines = [wait.deadline for wait in self.state.waits.values() if wait.deadline is not None]
        return max(min(deadlines) - self.history[-1].time, 0.0) + _CLOCK_STEP_MIN_S if deadlines else None

    async def open(self) -> None:
        if self.is_open:
            return
        agent, model, definition = self.trial.agent, self.trial.model, self.trial.definition
        self._is_starting, began = True, time.monotonic()
        user = User(definition.user) if isinstance(definition.user, str) else definition.user
        about: Json = {"agent": agent, "model": model, "for_user": user, "context": definition.context}
        if self.recording is None:
            await self.client.create_session(self.session, **about)
        else:
            await self.client.start_recorded(self.recording, session=self.session, **about)
        self.is_open = True
        if definition.workspace:
            await put_files(self.client, self.session, files_in(definition.workspace, but=definition.tests))
        self._is_starting, self._opening_s = False, time.monotonic() - began

    async def stop(self) -> None:
        """Cancel the run and the tasks, and wait until they have ended."""
        if seq := await self.client.cancel(self.session, "stopped by its eval"):
            await self.settle(seq)
            while not self.state.idle:
                await self.settle(self.state.seq + 1)

    async def settle(self, seq: int) -> None:
        """Read on past event `seq`, until no run is open or it can only wait."""
        rested = asyncio.Event()

        def look() -> None:
            if self.state.seq >= seq and self._is_at_rest():
                rested.set()

        def on_nested(requests: Sequence[PendingRequest]) -> None:
            self._nested = requests
            look()

        async def read() -> None:
            async with self.client.watch(
                self.session, self.state.seq, whole=True, on_nested=on_nested
            ) as events:
                async for event in events:
                    if not isinstance(event, Delta):
                        self._take(event)
                        look()

        self._nested = ()
        await first_of(read(), rested.wait())

    async def settle_after_answer(self, request: PendingRequest, seq: int) -> None:
        if not (request.requirements and isinstance(await self.client.event(request.session, seq), Vote)):
            self._answered.add(request.id)  # After a vote, it still waits.
        await self.settle(seq if request.session == self.session else 0)

    async def whole_log(self) -> SessionLog:
        """The log as it stands, with its subagents' logs."""
        for event in await self.client.log(self.session, self.state.seq):
            self._take(event)
        return await self.with_children()

    async def with_children(self) -> SessionLog:
        """What has been read so far, with its subagents' logs as they stand."""
        self._last_log = await with_children(
            self.client, self.session, tuple(self.history), known=self._last_log
        )
        return self._last_log

    async def catch_up(self) -> None:
        """Read what has happened meanwhile, and wait until the session is at rest again."""
        seq = self.state.seq
        await self.whole_log()
        if self.state.seq > seq and not self._is_at_rest():
            await self.settle(0)

    def _take(self, event: StoredEvent) -> None:
        self.history.append(event)
        apply(self.state, event)
        self._is_starting &= not isinstance(event, Configured | Done)

    def _is_at_rest(self) -> bool:
        state, run = self.state, self.state.run
        if self._has_a_wait_to_close():
            return False
        if run is None:
            return not (any(it.wakes for it in state.queue) or any(it.wakes for it in state.signals.values()))
        timers = {id for id, wait in state.waits.items() if isinstance(wait.payload, WaitStarted)}
        if run.turn is None:  # It waits for a task, or for its budget to be raised.
            joined = [state.calls.get(id) for id, it in state.tasks.items() if it.start.kind == "joinable"]
            if not (self.pending or (joined and all(call and call.waits_for in timers for call in joined))):
                return False
            asks_for_budget = any(not request.call_id for request in state.requests.values())
            return not run.aborting and (asks_for_budget or not (run.needs_reply or state.queue))
        open_calls = [call for id in run.turn.call_ids if not (call := state.calls[id]).result]
        asking = {name for it in self.pending for name in (it.id, it.session, *it.ancestors)} | timers
        return bool(open_calls) and not run.ending and all(call.waits_for in asking for call in open_calls)

    def _has_a_wait_to_close(self) -> bool:
        """Whether the daemon is about to end one, because its time, its signal or a steer has come."""
        now = self.history[-1].time if self.history else 0.0
        return any(
            due(self.state, wait, now, call_is_running=False)
            if isinstance(wait.payload, WaitStarted)
            else wait.deadline is not None and wait.deadline <= now
            for wait in self.state.waits.values()
        )
