"""Running one session from its claim to its release, or to whatever stops it."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

import structlog

from perdure.kernel import ErrorEvent, RefusedError
from perdure.kernel.internal import Cancel, LeaseLost, Log, describe, wake_time
from perdure.machine.logs import get_logger
from perdure.server.agents import Agents
from perdure.server.failures import reported
from perdure.server.hints import Hints
from perdure.server.sessions.changes import Changes
from perdure.server.sessions.crash_loops import Progress
from perdure.server.sessions.hosted import Hosted, Key
from perdure.storage import StorageError
from perdure.storage.erasure import is_orphan
from perdure.storage.errors import ReadTooSlowError
from perdure.storage.replicas.notifier import Notice
from perdure.storage.replicas.replica import Replica

_LEFT_TO_NEWER_S = 10.0  # In a rolling upgrade, the next to claim a session may know its new events.
_KEPT_FOR_EXECUTOR_S = 1.0
_READ_AGAIN_S = 30.0  # A database that is only slow must not stop a session for good.

log = get_logger()


class Driver:
    erase: Callable[[Key], Awaitable[object]]  # The eraser sets this.

    def __init__(self, replica: Replica, agents: Agents, changes: Changes, work: Hints[None]) -> None:
        self._replica = replica
        self._agents = agents
        self._changes = changes
        self._work = work

    async def drive(self, hosted: Hosted) -> None:
        structlog.contextvars.bind_contextvars(tenant=hosted.tenant, session=hosted.lease.session)
        try:
            try:
                await self._drive_until_released(hosted)
            except (LeaseLost, asyncio.CancelledError):
                raise
            except BaseException as error:  # Whatever a tool or a middleware saw fit to raise.
                await self._give_up(hosted, error)
        except (LeaseLost, StorageError) as loss:
            hosted.abandon(str(loss))
            self._replica.disown(hosted.lease.epoch)
            hosted.lease.epoch = None
            log.warning("session lost", reason=str(loss))

    async def _drive_until_released(self, hosted: Hosted) -> None:
        await hosted.loaded
        session, lease = hosted.session, hosted.lease
        await self._erase_if_orphaned(hosted)
        if lease.takeovers:
            lease.is_progress = Progress(session).is_in
        if lease.lone_deaths:
            _stop_crash_loop(hosted)
        while True:
            hosted.review_hand_over()
            session.drive()
            hosted.review_hand_over()  # One that was called off ends only once the session is driven.
            await session.until(lambda: session.at_rest)
            while session.state.waits and await _executor_answers_soon(hosted):
                await session.until(lambda: session.at_rest)
            session.pause()
            # This is a compare-and-swap, so a command that has just landed is never left unnoticed.
            wake_at = hosted.now() if hosted.drained else wake_time(session.state)
            if await lease.release(session.journal.head, wake_at):
                break
            await session.journal.catch_up()
        if hosted.drained:
            self._changes.announce(Notice(*hosted.key, session.journal.head, listing_changed=True))
        elif wake_at is not None:
            self._work.wake_in(wake_at - hosted.now())

    async def _erase_if_orphaned(self, hosted: Hosted) -> None:
        """A subagent's first events can land just after its parent was erased with all that it knew of."""
        state = hosted.session.state
        ancestors = state.created.ancestors if state.created else ()
        has_begun = state.last_done or (state.run and state.run.turns)
        if ancestors and not has_begun and await is_orphan(self._replica.database, hosted.tenant, ancestors):
            await self.erase(hosted.key)
            raise LeaseLost("its parent was deleted")

    async def _give_up(self, hosted: Hosted, error: BaseException) -> None:
        """One bad session must not touch another, nor be claimed over and over."""
        hosted.abandon(describe(error))
        state = hosted.session.state if hosted.ready else None
        if state and state.agent not in self._agents.names and await hosted.lease.release(None, hosted.now()):
            return  # It was switched to an agent that another replica has.
        wake_at = hosted.now() + _LEFT_TO_NEWER_S if state and state.unknown_seq else None
        if is_slow := any(isinstance(it, ReadTooSlowError) for it in (error, error.__cause__)):
            wake_at = hosted.now() + _READ_AGAIN_S
        await hosted.lease.stop(describe(error), wake_at)  # This raises if another has taken over.
        is_expected = isinstance(error, RefusedError | StorageError)
        log.error("session stopped", problem=describe(error), exc_info=not is_expected)
        self._changes.announce(Notice(*hosted.key, 1, listing_changed=True))
        if state and isinstance(error, StorageError) and not is_slow:
            # A short write may work, and tells whoever waits.
            ending = ErrorEvent(str(error), type(error).__name__)
            with reported("ending a run that cannot be stored", RefusedError):  # Its end may be refused too.
                await hosted.send(hosted.key[1], Log(ending, id=f"unstored-{state.runs}"))


async def _executor_answers_soon(hosted: Hosted) -> bool:
    """Keep a session for a moment after an offer or a claim. To reopen it costs more than a quick call."""
    session, seq = hosted.session, hosted.session.state.seq
    if session.state.offers:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_KEPT_FOR_EXECUTOR_S):
                await session.until(lambda: session.state.seq != seq or hosted.drained)
    return session.state.seq != seq or not session.at_rest


def _stop_crash_loop(hosted: Hosted) -> None:
    session, deaths = hosted.session, hosted.lease.takeovers
    cause = (
        f"stopped because its daemon died {deaths} times in a row while running it, "
        "at least once with no other session running"
    )
    tools = sorted({each.call.name for each in session.state.calls.values() if each.started})
    cause += f"; it was calling {', '.join(tools)}" if tools else ""
    log.warning("session keeps killing its daemon", deaths=deaths, tools=tools)
    session.commands.post(Log(ErrorEvent(cause, "CrashLoop")))
    for task_id in list(session.state.tasks):
        session.commands.post(Cancel(task_id, cause))
