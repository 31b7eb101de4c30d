"""The driver: keeps a session's running jobs equal to the ones that `decide` wants."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from perdure.kernel.core.commands import Answer, SessionCommand
from perdure.kernel.core.decide import Job, Situation, next_events, wanted_jobs
from perdure.kernel.core.handle import too_new
from perdure.kernel.core.limits import CANCEL_GRACE_S
from perdure.kernel.core.state import State
from perdure.kernel.core.waits import wake_time
from perdure.kernel.events import ErrorEvent, StoredEvent
from perdure.kernel.interfaces.middleware import observers
from perdure.kernel.interfaces.strategies import Checkpointer
from perdure.kernel.log.snapshots import load_state
from perdure.kernel.permissions.session_values import enter_session
from perdure.kernel.runtime.edits import vetted_edit
from perdure.kernel.runtime.effect import Effect
from perdure.kernel.runtime.host import Host
from perdure.kernel.runtime.jobs import JOBS, UNLOGGED_JOBS
from perdure.kernel.runtime.open_session import OpenSession
from perdure.kernel.runtime.plan import Plan
from perdure.kernel.runtime.tasks import SessionTasks
from perdure.kernel.types.errors import AbortError, Park, RefusedError, Superseded, describe
from perdure.kernel.types.view import View


class Session(OpenSession):
    """A session that takes commands at once, and runs jobs after `drive`."""

    def __init__(self, id: str, log: Checkpointer, host: Host, state: State, unsnapshotted: int = 0) -> None:
        super().__init__(id, log, host, state, unsnapshotted)
        self.tasks = SessionTasks(self)
        self._plan: Plan | None = None  # Set while driving.
        self._draining = False
        self._running: dict[Job, Effect] = {}
        self._finished: set[Job] = set()
        self._wanted: dict[Job, None] = {}
        self._alarm: asyncio.TimerHandle | None = None

    @classmethod
    async def open(cls, id: str, log: Checkpointer, host: Host) -> Self:
        return cls(id, log, host, *await load_state(log, id))

    @property
    def driving(self) -> bool:
        return self._plan is not None

    @property
    def at_rest(self) -> bool:
        """No job is running and all is committed: the session is idle or waits for someone else."""
        return not self._running and self.journal.settled

    @property
    def only_waits(self) -> bool:
        """It is at rest, but for tools that have asked a question and wait in memory for the answer."""
        calls = (self.state.calls.get(job.key) if job.kind == "call_tool" else None for job in self._running)
        asking = (call and call.started and call.waits_for in self.state.requests for call in calls)
        return self.journal.settled and all(asking)

    @property
    def in_own_job(self) -> bool:
        """Whether the caller is one of this session's tools or hooks, which must not wait for its run."""
        task = asyncio.current_task()
        return any(effect.task is task for job, effect in self._running.items() if not self._is_detached(job))

    async def vet(self, command: SessionCommand) -> SessionCommand:
        if isinstance(command, Answer) and command.allow and command.arguments:
            return await vetted_edit(self, self.tasks, command)
        return command

    def record(self, event: StoredEvent, *, keep_on_conflict: bool) -> None:
        if event.type == "background_completed":
            event = self.tasks.with_output(event)
        for observer in self.observers:
            event = observer.on_record(event, self.journal.state)
        self.journal.record(event, keep_on_conflict=keep_on_conflict)

    # The loop

    def drive(self) -> None:
        """Become the one process that runs this session's jobs. Raise what stopped it, if anything has."""
        if self.journal.failure:  # Its jobs would fail and be started again without end.
            raise self.journal.failure
        if self.state.unknown_seq:
            raise RefusedError("state", too_new(self.state))
        if self._plan is None:
            self._plan = self.host.plan_for(self.state)
            self.observers = observers(self._plan.middleware, self.id)
            self.journal.exclusive = True
            self.advance()

    def advance(self) -> None:
        """Log what is due, then start and cancel jobs. Called whenever anything has changed."""
        started = False
        if self._plan is not None:
            try:
                started = self._run_only(self._decide(self._plan))
            except Exception as error:
                self.journal.fail(error)
        if not started:  # A new job soon reaches a barrier of its own, and saves a commit.
            self.journal.flush()
        if self.provider_cache and not (self._running and self.journal.state.run):
            self.provider_cache.clear()
        self.wake_waiters()

    def _decide(self, plan: Plan) -> dict[Job, None]:
        state = self.state
        if state.unknown_seq:
            raise RefusedError("state", too_new(state))
        at = Situation(plan.limits, self.host.now(), self._running, self._finished, self.new_request_id)
        at.shares_budgets = self.host.shares_budgets(state)
        while True:
            if not (state.run and state.run.turn):
                try:
                    self._plan = plan = self.host.plan_for(state)
                except Exception as error:
                    self._end_unplanned_run(error)
                at.limits = plan.limits
            if not (events := next_events(state, at)):
                break
            for event in events:
                self.record(event, keep_on_conflict=False)
        if state.waits or self._alarm:
            self._set_alarm(wake_time(state) if state.waits else None, at.now)
        return dict.fromkeys(wanted_jobs(state, at))

    def _end_unplanned_run(self, error: Exception) -> None:
        """A bad swap ends the run under the last good plan, so that the turn's results are committed."""
        if self.host.durable:  # The run stays open for a process that has a usable agent.
            raise error
        if self.state.run and not self.state.run.ending:
            self.error = error
            self.record(ErrorEvent(describe(error), type(error).__name__), keep_on_conflict=False)

    def _run_only(self, wanted: dict[Job, None]) -> bool:
        self._wanted = wanted
        for job, effect in self._running.items():
            if job not in wanted or (self._draining and not self._must_finish(effect)):
                self._cancel(effect)
        if self._draining or self._plan is None:
            return False
        running_before = len(self._running)
        for job in wanted:
            if job not in self._running and job not in self._finished:
                effect = self._running[job] = Effect(self, self.tasks, job, self._plan)
                effect.task = self.thread.loop.create_task(self._perform(effect))
        return len(self._running) > running_before

    async def _perform(self, effect: Effect) -> None:
        enter_session(self.state.created)
        try:
            await JOBS[effect.job.kind](effect)
            if effect.job.kind in UNLOGGED_JOBS:
                self._finished.add(effect.job)
        except (Park, Superseded):
            pass
        except BaseExceptionGroup as group:  # A tool that asked its question inside a TaskGroup.
            if not group.subgroup(Park):
                self.journal.fail(group)
        except asyncio.CancelledError:
            if not effect.cancelled:  # The event loop is closing, which to the log is a crash.
                self.journal.fail(AbortError("the event loop was shut down"))
        except BaseException as error:
            self.journal.fail(error)
        self._retire(effect)

    def _cancel(self, effect: Effect) -> None:
        if effect.cancelled or effect.task is None:
            return
        effect.cancelled = True
        effect.task.cancel()
        give_up = self.thread.loop.call_later(CANCEL_GRACE_S, self._retire, effect)
        # A task that is cancelled before its first step never reaches the end of `_perform`.
        effect.task.add_done_callback(lambda _: self._retire(effect))
        effect.task.add_done_callback(lambda _: give_up.cancel())

    def _retire(self, effect: Effect) -> None:
        effect.closed = True
        self.left_work_running |= effect.tool_started and effect.cancelled
        if self._running.get(effect.job) is effect:
            del self._running[effect.job]
            self.advance()

    def _is_detached(self, job: Job) -> bool:
        task = self.state.tasks.get(job.key)
        return task is not None and task.start.kind == "detached"

    def _must_finish(self, effect: Effect) -> bool:
        call = self.state.calls.get(effect.job.key)
        return effect.job.kind in ("run_task", "wrap_up") or (call is not None and call.started)

    def _set_alarm(self, when: float | None, now: float) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._alarm = None if when is None else self.thread.loop.call_later(when - now, self.advance)

    # Leaving

    def drain(self) -> None:
        """Start nothing more, and stop whatever can be repeated. Tools that have started may finish."""
        self._draining = True
        self.advance()

    def stop_draining(self) -> None:
        """Start jobs again, with the agent as it now stands."""
        if self._plan is not None:
            self._plan, self._draining = self.host.plan_for(self.state), False
            self.advance()

    def pause(self) -> None:
        """Stop driving a session that is at rest."""
        self._plan, self.journal.exclusive = None, False
        self._set_alarm(None, 0.0)
        for observer in self.observers:
            observer.close()
        self.observers.clear()

    def close(self) -> None:
        """Free the conversation of a session that is not used again.

        A session refers to itself, and the collector counts objects and not bytes. Left to it, each copy
        of a conversation with large images would stay for a long time.
        """
        if not (self.left_work_running or self._running):
            self.journal.state = replace(self.state, view=View(), queue=[])

    def abandon(self, reason: BaseException) -> None:
        """Stop at once and log nothing more, as a crash would."""
        self.journal.fail(reason)

    # From the journal

    def on_committed(self, events: Sequence[StoredEvent], started: float) -> None:
        if self._finished and self.journal.settled:  # Until now, a lost race could want them again.
            self._finished.intersection_update(self._wanted)
        for observer in self.observers:
            observer.on_commit(events, started, self.host.now())
        self.host.show_events(events)
        self.tasks.on_committed(events)
        self.commands.on_committed()
        self.wake_waiters()

    def on_overtaken(self, events: Sequence[StoredEvent], *, dropped: bool) -> None:
        self.host.show_events(events)
        if dropped:
            for effect in self._running.values():
                if not effect.start_committed:
                    effect.closed = True
                    self._cancel(effect)
            self.commands.handle_again()
        self.advance()

    def on_failure(self, error: BaseException) -> None:
        for effect in self._running.values():
            effect.closed = True
            self._cancel(effect)
        self.pause()
        self.commands.on_failure()
        self.tasks.on_failure()
        self.wake_waiters()
