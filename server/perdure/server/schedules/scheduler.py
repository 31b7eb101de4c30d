"""A replica's loop: put its config's schedules in the database, sleep until one has work, and claim it."""

import asyncio
import math

from perdure.machine.logs import get_logger
from perdure.server.config import Config
from perdure.server.failures import reported
from perdure.server.hints import Hints
from perdure.server.schedules import rules
from perdure.server.schedules.firing import Firer
from perdure.server.sessions.runtime import Runtime
from perdure.storage import StorageError
from perdure.storage.queries import firings, schedules
from perdure.storage.queries.schedules import Definition
from perdure.storage.replicas.notifier import Notice

_CHANGED = Notice("", "schedules", 1)  # No tenant has that name, so nobody takes this for a session's.
_AT_ONCE = 4
_POLLS_APART = 30  # It knows when the next time is and hears of changes, so it polls only for a lost hint.

log = get_logger()


class Scheduler:
    def __init__(self, runtime: Runtime, config: Config) -> None:
        self.firer = Firer(runtime)
        self._runtime = runtime
        self._database = runtime.replica.database
        self._poll_s = config.server.poll_interval_s
        self._hints = Hints[None](self._poll_s * (_POLLS_APART if config.server.notifications else 1))
        self._under_way: set[int] = set()
        self._awaited: frozenset[tuple[str, str]] = frozenset()
        self._configured: dict[str, Definition] = {}
        self._declared: tuple[int, dict[str, Definition]] | None = None
        self._unadopted: list[Definition] = []
        self._declaring = asyncio.Lock()
        runtime.changes.listen(self._on_notice)

    async def configure(self, config: Config) -> None:
        """Take a config's schedules. If the database is away, the loop stores them once it is back."""
        agents = self._runtime.agents
        found = [
            rules.definition(name, it, it.agent or agents.default) for name, it in config.schedules.items()
        ]
        self._configured = {each.path: each for each in found}
        with reported("storing schedules", StorageError):
            await self._store_configured()
        self._hints.wake()

    def announce_change(self) -> None:
        self._runtime.changes.announce(_CHANGED)

    async def keep_firing(self) -> None:
        wait_s = math.inf
        async with asyncio.TaskGroup() as tasks:
            while True:
                await self._hints.take(wait_s)
                wait_s = self._poll_s
                with reported("finding schedules that are due", StorageError):
                    await self._store_configured()
                    wait_s = math.inf if self._runtime.slots.draining else await self._claim(tasks)

    async def _store_configured(self) -> None:
        """After a start, a reload or joining again, and for as long as another version holds a name."""
        async with self._declaring:
            current = replica, configured = self._runtime.replica.id, self._configured
            if is_new := current != self._declared:
                await schedules.declare_schedules(self._database, replica, configured.values())
            wanted = list(configured.values()) if is_new else self._unadopted
            self._unadopted = [each for each in wanted if not await self._adopt(each)]
            self._declared = current
            if is_new or len(self._unadopted) < len(wanted):
                self.announce_change()
            if is_new and self._unadopted:
                names = [each.path for each in self._unadopted]
                log.warning(
                    "another replica's config, or the API, has other schedules of these names", names=names
                )

    async def _adopt(self, definition: Definition) -> bool:
        first = rules.timetable(definition).next_after(await schedules.clock(self._database))
        return await schedules.adopt_schedule(self._database, definition, first)

    async def _claim(self, tasks: asyncio.TaskGroup) -> float:
        """Start on the schedules that have work, and return how long there is no need to look again."""
        can_fire, owner = (self._runtime.agents.names, list(self._configured)), self._runtime.replica.id
        outlook = await firings.outlook(self._database, *can_fire)
        if outlook.awaited - self._awaited:  # Such a run may have ended before we listened for it.
            self._hints.wake()
        self._awaited = outlook.awaited
        if outlook.has_work and (room := _AT_ONCE - len(self._under_way)):
            for key in await firings.claim_schedules(self._database, *can_fire, owner, self._under_way, room):
                self._under_way.add(key)
                tasks.create_task(self._work_on(key, owner))
        # Nobody says so when the replica that has claimed a schedule, or has its other version, dies.
        wait_s = self._poll_s if outlook.has_work or self._unadopted else math.inf
        return min(wait_s, math.inf if outlook.next_in_s is None else outlook.next_in_s)

    async def _work_on(self, key: int, owner: int) -> None:
        is_done = False
        with reported("firing schedules", Exception):  # One bad schedule must not stop the others.
            await self.firer.work_on(key, owner)
            is_done = True
        with reported("firing schedules", StorageError):
            await firings.release_schedule(self._database, key, owner)
        if not is_done:
            await asyncio.sleep(self._poll_s)
        self._under_way.discard(key)
        self._hints.wake()

    def _on_notice(self, notice: Notice | None) -> None:
        if notice is None or notice == _CHANGED or notice[:2] in self._awaited:
            self._hints.wake()
