"""One attempt's session: commanding it, and reading its log until it comes to rest."""

import asyncio
import secrets
from collections.abc import Sequence

from perdure.client import Client, PendingRequest
from perdure.client.racing import first_of
from perdure.evals.logs import SessionLog, with_children
from perdure.evals.stream import Json
from perdure.evals.trials import Trial
from perdure.evals.workspace import files_in, put_files
from perdure.kernel import Delta, State, StoredEvent
from perdure.kernel.internal import apply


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

    @property
    def pending(self) -> list[PendingRequest]:
        state = self.state
        own = [PendingRequest(it.id, self.session, state.agent, (), it) for it in state.requests.values()]
        return [request for request in (*own, *self._nested) if request.id not in self._answered]

    @property
    def log(self) -> SessionLog:
        """What has been read so far."""
        return SessionLog(self.session, tuple(self.history))

    async def open(self) -> None:
        if self.is_open:
            return
        agent, model, definition = self.trial.agent, self.trial.model, self.trial.definition
        if self.recording is None:
            await self.client.create_session(self.session, agent=agent, model=model)
        else:
            await self.client.start_recorded(self.recording, session=self.session, agent=agent, model=model)
        self.is_open = True
        if definition.workspace:
            await put_files(self.client, self.session, files_in(definition.workspace, but=definition.tests))

    async def stop(self) -> None:
        """Cancel the run and the tasks, and wait until they have ended."""
        if seq := await self.client.cancel(self.session, "stopped by its eval"):
            await self.settle(seq)
            while not self.state.idle:
                await self.settle(self.state.seq + 1)

    async def settle(self, seq: int) -> None:
        """Read on past event `seq`, until no run is open or it can only wait for a person."""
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
        self._answered.add(request.id)
        await self.settle(seq if request.session == self.session else 0)

    async def whole_log(self) -> SessionLog:
        """The log as it stands, with its subagents' logs."""
        for event in await self.client.log(self.session, self.state.seq):
            self._take(event)
        return await with_children(self.client, self.session, tuple(self.history))

    def _take(self, event: StoredEvent) -> None:
        self.history.append(event)
        apply(self.state, event)

    def _is_at_rest(self) -> bool:
        state, run = self.state, self.state.run
        if run is None:
            return not any(queued.wakes for queued in state.queue)
        if not self.pending:
            return False
        if run.turn is None:  # It waits for a task, or for its budget to be raised.
            asks_for_budget = any(not request.call_id for request in state.requests.values())
            return not run.aborting and (asks_for_budget or not (run.needs_reply or state.queue))
        open_calls = [call for id in run.turn.call_ids if not (call := state.calls[id]).result]
        asking = {name for it in self.pending for name in (it.id, it.session, *it.ancestors)}
        return bool(open_calls) and not run.ending and all(call.waits_for in asking for call in open_calls)
