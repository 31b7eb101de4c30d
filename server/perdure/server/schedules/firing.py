"""The work on a schedule that this replica has claimed: record its times, then settle its firings in order.

pending -> starting -> started        Each arrow is a commit. A firing is `starting` before its input
   |          ^                       is sent, and the input has a command id of its own. Whoever
   +-> queued +                       finds it so after a crash sends it again, and it applies once.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace

from perdure.kernel import Message, RefusedError, SessionCreated
from perdure.kernel.internal import Cancel, Send, Session, load_state
from perdure.machine.logs import get_logger
from perdure.server.schedules import rules
from perdure.server.sessions.runtime import Runtime
from perdure.storage import DatabaseUnavailableError, PostgresCheckpointer
from perdure.storage.queries import firings
from perdure.storage.queries.schedules import Firing, Schedule

log = get_logger()


class Firer:
    """`on_settled` hears of each final outcome. `span` surrounds a send, and gives the run's traceparent."""

    def __init__(self, runtime: Runtime) -> None:
        self.on_settled: list[Callable[[Schedule, Firing], object]] = []
        self.span: Callable[[Schedule, Firing], contextlib.AbstractContextManager[str]] = _no_span
        self._runtime = runtime
        self._database = runtime.replica.database

    async def work_on(self, key: int, owner: int) -> None:
        """Return once nothing is left but to wait, or the schedule is no longer `owner`'s."""
        if (found := await firings.read_owned(self._database, key, owner)) is None:
            return
        if times := rules.times_come(schedule := found[0]):
            next_time = rules.timetable(schedule).next_after(schedule.now)
            if await firings.add_times(self._database, schedule, owner, times, next_time):
                for missed in times[:-1]:
                    self._report(schedule, missed)
        # Each step reads afresh, as the last one may have opened a run.
        while (found := await firings.read_owned(self._database, key, owner)) and await self._step(
            *found, owner
        ):
            pass

    async def _step(self, schedule: Schedule, unsettled: Sequence[Firing], owner: int) -> bool:
        queued = [firing for firing in unsettled if firing.outcome == "queued"]
        others = [firing for firing in unsettled if firing.outcome != "queued"]
        firing = next((each for each in others if each.outcome == "starting"), None)
        if firing is None and queued and not schedule.open_status:
            await self._move(schedule, owner, queued[0], replace(queued[0], outcome="starting", reason=""))
            return True
        if (firing := firing or next(iter(others), None)) is None:
            return False
        if (why := rules.too_late(schedule, firing, unsettled)) and not await self._was_sent(
            schedule, firing
        ):
            after = replace(firing, outcome="missed", reason=why)
        elif firing.outcome == "starting":
            after = await self._send(schedule, firing, owner)
        else:
            after = rules.on_overlap(schedule, firing, behind_another=bool(queued))
            if schedule.overlap == "replace" and after.outcome == "queued":
                await self._clear_way(schedule, firing, queued, owner)
        await self._move(schedule, owner, firing, after)
        return True

    async def _send(self, schedule: Schedule, firing: Firing, owner: int) -> Firing:
        def check(session: Session) -> None:
            self._require_lease(owner)
            if firing.command_id in (state := session.state).commands:
                return
            self._runtime.agents.require_open(schedule.agent, schedule.tenant)
            if state.seq and not schedule.session:
                raise RefusedError("state", f"someone else has made a session named {firing.session}")
            if state.seq and state.agent != schedule.agent:
                problem = f"session {firing.session} has another agent, {state.agent!r}"
                raise RefusedError(
                    "state", f"{problem}; reconfigure it, or give the schedule another session"
                )

        try:
            with self.span(schedule, firing) as traceparent:
                command = Send(
                    Message.user(rules.prompt(schedule, firing)),
                    "reject" if schedule.overlap == "skip" else "follow_up",
                    traceparent,
                    id=firing.command_id,
                    by=rules.sender(schedule, firing),
                    creates=SessionCreated(schedule.agent),
                )
                await self._runtime.submit((schedule.tenant, firing.session), command, check)
        except RefusedError as refusal:
            if refusal.code == "busy":
                return replace(firing, outcome="skipped", reason=f"a run had just begun in {firing.session}")
            return replace(firing, outcome="failed", reason=str(refusal))
        return replace(firing, outcome="started")

    async def _clear_way(
        self, schedule: Schedule, firing: Firing, queued: Sequence[Firing], owner: int
    ) -> None:
        for old in queued:
            skipped = replace(old, outcome="skipped", reason="a later firing replaced it in the queue")
            await self._move(schedule, owner, old, skipped)
        reason = f"a later firing of the schedule {schedule.name} replaces this run"
        cancel = Cancel(reason=reason, id=f"{firing.command_id}:cancel", by=rules.sender(schedule, firing))
        try:
            key = schedule.tenant, schedule.watched_session
            await self._runtime.submit(key, cancel, lambda _: self._require_lease(owner))
        except RefusedError as refusal:  # The firing is queued behind that run all the same.
            log.warning("a schedule could not cancel a run", schedule=schedule.name, problem=str(refusal))

    async def _was_sent(self, schedule: Schedule, firing: Firing) -> bool:
        if firing.outcome != "starting":
            return False
        state, _ = await load_state(PostgresCheckpointer(self._database, schedule.tenant), firing.session)
        return firing.command_id in state.commands

    def _require_lease(self, owner: int) -> None:
        """While this replica was frozen, another may have sent the input, and its session been erased."""
        if self._runtime.replica.id != owner or not self._runtime.replica.valid:
            raise DatabaseUnavailableError("this replica's lease has lapsed")

    async def _move(self, schedule: Schedule, owner: int, old: Firing, new: Firing) -> None:
        is_moved = await firings.move_firing(self._database, schedule.key, owner, old, new)
        if is_moved and new.outcome not in ("queued", "starting"):
            self._report(schedule, new)

    def _report(self, schedule: Schedule, firing: Firing) -> None:
        when = rules.timetable(schedule).local(firing.nominal_time).isoformat()
        details = {"session": firing.session} if firing.outcome == "started" else {"reason": firing.reason}
        tell = log.info if firing.outcome == "started" else log.warning
        tell(
            f"firing {firing.outcome}",
            tenant=schedule.tenant,
            schedule=schedule.name,
            nominal=when,
            **details,
        )
        for listener in self.on_settled:
            listener(schedule, firing)


def _no_span(schedule: Schedule, firing: Firing) -> contextlib.AbstractContextManager[str]:
    return contextlib.nullcontext(firing.traceparent)
