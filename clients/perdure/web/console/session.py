"""One session: as it is now, an earlier page of that, or as it was at any event."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from starlette.exceptions import HTTPException

from perdure.client import SentInput, Session, Task, Transcript
from perdure.client.transcript import Wait
from perdure.kernel import events as e
from perdure.web.console.cards import Cards, text_digest
from perdure.web.console.live import LivePage, Part
from perdure.web.console.logs import (
    WINDOW_EVENTS,
    as_window,
    read_retractions,
    read_window,
    read_window_after,
)
from perdure.web.forms import number
from perdure.web.text import terminal
from perdure.web.transcript import Aside, Said, items
from perdure.web.waterfall import totals, turns

VIEWS = {"": "Conversation", "timing": "Timing", "log": "Log"}

_PARTS = "console/session_parts.html"
_DEQUEUING = (e.RunStart, e.TurnStart, e.ModelCallStart, e.Hidden, e.Rewound)
_RECOUNTING = (e.Done, e.Hidden, e.Rewound)
_UNREAD_THEN = "waiting; the model reads it if you go on from here"
_CARDS_MAX = 20
_CHILDREN_MAX = 10
_TASKS_STEP, _TASKS_MAX = 25, 500
_OUTPUT_CHARS_MAX = 8000
_REFRESH_INTERVAL_S = 0.2
_IDLE_REFRESH_S = 5.0  # A subagent's status, or a problem, can change with no event here.


class SessionPage(LivePage):
    template = "console/session.html"
    views = VIEWS

    async def load(self) -> None:
        query = self.request.query_params
        self.id: str = self.request.path_params["session"]
        self.view = query.get("view", "")
        if self.view not in VIEWS:
            raise HTTPException(404, "A session has no such view.")
        self._cards = Cards(self)
        self._outputs: dict[str, str] = {}
        self._state_is_stale = False
        await self._refresh()
        at, head = query.get("at", ""), self.session.head
        self.at = head if at == "last" else min(number(at, "at"), head)
        self.unrestored = number(query.get("unrestored", ""), "unrestored")
        self._end = self.at or head
        until, after = (min(number(query.get(name, ""), name), self._end - 1) for name in ("until", "after"))
        self.is_live = not (self.at or until or after)
        self.place = {"at": self.at, "until": until, "after": after}
        self._tasks_max = _TASKS_MAX if query.get("tasks") else _TASKS_STEP
        if after:
            self._show(await read_window_after(self.client, self.id, after, self._end))
        else:
            self._show(await read_window(self.client, self.id, until or self._end))
        if not self.is_live and self.events[-1].seq < self._end:
            for later in await read_retractions(self.client, self.id, self.events[-1].seq):
                if later.seq <= self._end:
                    self._transcript.add(later)
        self._state = await self.client.state(self.id, self.at)
        self._queued = [] if self.at else await self.client.queued(self.id)
        self.asked_by = await self._read_inputs_above()
        self.sent_after = await self._read_inputs_after() if self.at else []
        self._then = self._session_then() if self.at else None
        self._tasks, self._task_count = ([], 0) if self.at else await self._read_tasks()
        self._agents = await self.client.agents()

    async def on_pending(self) -> None:
        own = [request for request in self.pending if self.id in (request.session, *request.ancestors)]
        await self._cards.show(own[:_CARDS_MAX] if self.is_live else [])

    async def follow(self, tasks: asyncio.TaskGroup) -> None:
        stale = asyncio.Event()
        tasks.create_task(self._keep_refreshing(stale))  # The past does not change, but may be deleted.
        if not self.is_live:
            return
        tasks.create_task(self._cards.follow())
        self._follow_tasks(tasks)
        async with self.client.watch(self.id, self.events[-1].seq if self.events else 0) as stream:
            async for event in stream:
                if isinstance(event, e.Steer) or (self._queued and isinstance(event, _DEQUEUING)):
                    self._queued = await self.client.queued(self.id)
                self._transcript.add(event)
                if not isinstance(event, e.Delta):
                    self.events.append(event)
                    if len(self.events) > 2 * WINDOW_EVENTS and not self._transcript.model_call:
                        self._show(as_window(self.events))
                    self._state_is_stale |= isinstance(event, _RECOUNTING)
                    stale.set()
                if isinstance(event, e.BackgroundStarted | e.BackgroundCompleted):
                    self._tasks, self._task_count = await self._read_tasks()
                    self._follow_tasks(tasks)
                self.changed.set()

    def regions(self) -> Mapping[str, Iterable[Part]]:
        session, first_seq = self._shown, self.events[0].seq if self.events else 1
        body = {"": self._conversation, "timing": self._timing, "log": self._log}[self.view]
        facts = session, bool(self.at), self._state.unmetered_calls, *self._context()
        summary = self.part("summary", _PARTS, "summary", *facts)
        last_seq = self.events[-1].seq if self.events else 0
        later = 0 if self.is_live else self._end - last_seq
        children = self.part("children", _PARTS, "children", self.id, self._children)
        return {
            "heading": [self.part("title", _PARTS, "title", session)],
            "earlier": [
                self.part("earlier-link", _PARTS, "earlier", self.id, self.view, self.at, first_seq - 1)
            ],
            "later": [self.part("later-link", _PARTS, "later", self.id, self.view, self.at, last_seq, later)],
            "items": list(body()) or [self.part("nothing", _PARTS, "nothing", self.view)],
            "requests": self._cards.parts(beside=self.id),
            "queued": [
                self.part(f"queued-{sent.seq}", _PARTS, "queued", sent, session.status != "idle", self.person)
                for sent in (self._queued if self.is_live and not self.view else [])
            ],
            "send-controls": [self.part("send-buttons", _PARTS, "send_buttons", session.status != "idle")],
            "facts": [summary] if self.at else [*self._waits(), summary, children],
            "tasks": self._task_parts(),
        }

    @property
    def _shown(self) -> Session:
        return self._then or self.session

    def _session_then(self) -> Session:
        """As it stood at event `at`. It has no model if none is named among the events that were read."""
        state = self._state
        models = [it.model for it in self.events if isinstance(it, e.Configured | e.Reconfigured)]
        is_parked = any(isinstance(it, Wait) and it.is_open for it in self._transcript)
        endings = [it.reason for it in self.events if isinstance(it, e.Done)]
        return replace(
            self.session,
            agent=state.agent,
            model=next(filter(None, reversed(models)), ""),
            status="waiting" if state.requests or is_parked else "running" if state.run_open else "idle",
            stop_reason=endings[-1] if endings else "",
            usage=state.usage,
            head=self.at,
            waits=(),
        )

    def _conversation(self) -> Iterator[Part]:
        agent, per_event = self._shown.agent, Counter[int]()
        queued = {sent.seq for sent in self._queued}
        unread = {entry.event.seq for entry in self._transcript.queued}
        for item in items(self._transcript):
            if (item.seq in queued and self.is_live) or item.seq > self.events[-1].seq:
                continue
            if isinstance(item, Said) and item.seq in unread and not self.is_live:
                item = replace(item, tag=_UNREAD_THEN if self.at else "the model had not read it yet")
            per_event[item.seq] += 1
            id = f"item-{item.seq}-{per_event[item.seq]}"
            if isinstance(item, Said) and item.began_seq:  # It takes its draft's place, selection and all.
                id = f"reply-{item.began_seq}"
            yield self.part(id, "parts.html", item.macro, item, agent, self.id)
        if self.is_live:
            yield from self._progress(agent)

    def _progress(self, agent: str) -> Iterator[Part]:
        draft = self._transcript.model_call
        if draft and not (draft.end and draft.end.error):
            if draft.thinking:
                thinking = Aside("Thinking…", draft.thinking)
                yield self.part("draft-thinking", "parts.html", "aside", thinking, agent, "")
            if draft.text:
                said = Said("assistant", draft.text, tag="writing")
                yield self.part(f"reply-{draft.event.seq}", "parts.html", "said", said, agent, "")
                return
        if self.session.status == "running":
            yield self.part("working", _PARTS, "working")
        elif self.session.status == "queued":
            yield self.part("queued-run", _PARTS, "queued_run")

    def _task_parts(self) -> Iterator[Part]:
        for task in self._tasks:
            output = terminal(task.tail or task.content or self._outputs.get(task.id, ""))
            yield self.part(f"task-{task.id}", _PARTS, "task", self.id, task, output, self.person)
        if older := self._task_count - len(self._tasks):
            yield self.part(
                "older-tasks", _PARTS, "older_tasks", self.id, older, self._tasks_max < _TASKS_MAX
            )

    def _waits(self) -> Iterator[Part]:
        for wait in self.session.waits[:_TASKS_MAX]:
            id = f"wait-{text_digest(repr((wait.name, wait.since)))}"
            yield self.part(id, _PARTS, "wait", self.id, wait, self.person)

    def _timing(self) -> Iterator[Part]:
        if charts := list(turns(self._transcript)):
            is_partial = self.events[0].seq > 1 or self.events[-1].seq < self._end
            yield self.part("totals", "parts.html", "totals", totals(charts), is_partial)
        for turn in charts:
            yield self.part(f"turn-{turn.seq}", "parts.html", "waterfall", turn, self.id)

    def _log(self) -> Iterator[Part]:
        for event in self.events:
            yield self.part(f"event-{event.seq}", _PARTS, "log_row", self.id, event)

    def _context(self) -> tuple[int, int]:
        """The size of the last request, and the model's window. Either is 0 if it is not known."""
        session = self._shown
        hosted = (a for a in self._agents if a.name == session.agent and session.model in ("", a.model))
        tokens, window = 0, next((agent.context_window for agent in hosted), 0)
        for event in self.events:
            match event:
                case e.ModelCallEnd() if not event.error:
                    tokens = event.usage.input_tokens or event.estimated_tokens
                case e.Compaction():
                    tokens = event.tokens_after
                case e.Rewound() | e.Hidden() | e.Forked():
                    tokens = self._state.tokens
                case e.ContextStatus():
                    tokens, window = event.tokens, event.window
        is_behind = self.events and self.events[-1].seq < self._end
        return self._state.tokens if is_behind else tokens, window

    def _show(self, events: list[e.StoredEvent]) -> None:
        self.events = events
        self._transcript = Transcript(events, created=e.SessionCreated("", self.session.ancestors))

    async def _refresh(self) -> None:
        self.session = await self.client.session(self.id)
        if self._state_is_stale:
            self._state_is_stale = False
            self._state = await self.client.state(self.id)
        self._children = await self.client.sessions_page(parent=self.id, page_size=_CHILDREN_MAX)

    async def _keep_refreshing(self, stale: asyncio.Event) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_IDLE_REFRESH_S):
                    await stale.wait()
            stale.clear()
            await self._refresh()
            self.changed.set()
            await asyncio.sleep(_REFRESH_INTERVAL_S)

    async def _read_inputs_above(self) -> list[SentInput]:
        """For a subagent, whose prompt a model wrote: what people had asked for."""
        earlier = (await self.client.inputs(self.id, 0)).earlier if self.session.ancestors else ()
        return [sent for sent in earlier if sent.session != self.id]

    async def _read_inputs_after(self) -> list[SentInput]:
        later = (await self.client.inputs(self.id, self.at)).later
        return [sent for sent in later if sent.session == self.id and sent.seq > self.at]

    async def _read_tasks(self) -> tuple[list[Task], int]:
        tasks = await self.client.tasks(self.id)
        tasks.sort(key=lambda task: (task.status != "running", -task.started_at))
        return tasks[: self._tasks_max], len(tasks)

    def _follow_tasks(self, group: asyncio.TaskGroup) -> None:
        self._outputs = {task.id: self._outputs[task.id] for task in self._tasks if task.id in self._outputs}
        for task in self._tasks:
            if task.status == "running" and task.id not in self._outputs:
                self._outputs[task.id] = ""
                group.create_task(self._follow_output(task.id))

    async def _follow_output(self, task_id: str) -> None:
        async with contextlib.aclosing(self.client.watch_task(self.id, task_id)) as updates:
            async for update in updates:
                if task_id not in self._outputs:
                    return
                self._outputs[task_id] = (self._outputs[task_id] + update.output)[-_OUTPUT_CHARS_MAX:]
                self.changed.set()
