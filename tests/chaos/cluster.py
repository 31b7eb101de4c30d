"""Three daemons on one Postgres, and the faults that befall them."""

import asyncio
import os
import signal
from collections import Counter
from pathlib import Path

from tests.support.daemon import Daemon
from tests.support.postgres import Postgres

LEASE_TTL_S = 2.0
FAULT_WEIGHTS = {
    "SIGKILL": 28,
    "SIGSTOP": 32,
    "SIGTERM": 18,
    "database restart": 6,
    "database crash": 6,
    "dropped connections": 10,
}
_CONFIG = """
[agents.teller]
agent = "bank:agent"
subagents = ["clerk"]

[agents.clerk]
agent = "bank:agent"
"""
_DROP_CONNECTIONS = """
select pg_terminate_backend(pid) from pg_stat_activity where datname = 'postgres' and pid <> pg_backend_pid()
    and backend_type = 'client backend'
"""


class Cluster:
    """Faults overlap, but each waits until it would leave one daemon unharmed."""

    def __init__(self, folder, random):
        self.journal = folder / "journal"
        self.postgres = Postgres(folder / "database")
        self.faults = Counter()
        self.problems = []
        options = {
            "server": {"lease_ttl_s": LEASE_TTL_S, "poll_interval_s": 0.5, "heartbeat_s": 2},
            "files": {"bank.py": Path(__file__).with_name("bank.py").read_text()},
            "env": {"CHAOS_JOURNAL": str(self.journal)},
        }
        self.daemons = [Daemon(folder / name, self.postgres.url(), _CONFIG, **options) for name in "abc"]
        self._random = random
        self._harmed = {}  # A daemon or the database, to the task that harms and mends it.

    async def start(self):
        await asyncio.to_thread(self.postgres.start)
        await asyncio.gather(*map(self._start, self.daemons))

    async def stop(self):
        for task in self._harmed.values():
            task.cancel()
        await asyncio.gather(*self._harmed.values(), return_exceptions=True)
        for daemon in self.daemons:
            daemon.kill()
        await asyncio.to_thread(self.postgres.stop)

    async def choose_fault(self):
        """Wait until a random fault can strike, and return the function that makes it."""
        [fault] = self._random.choices(list(FAULT_WEIGHTS), list(FAULT_WEIGHTS.values()))
        on_daemon = fault.startswith("SIG")
        while True:
            targets = [t for t in (self.daemons if on_daemon else [self.postgres]) if self._is_well(t)]
            if len(targets) > on_daemon:
                break
            await asyncio.sleep(0.05)
        target = self._random.choice(targets)

        def strike():
            self.faults[fault] += 1
            harm = self._harm_daemon(target, fault) if on_daemon else self._harm_database(fault)
            self._harmed[target] = asyncio.create_task(harm)

        return strike

    async def heal(self):
        await asyncio.gather(*self._harmed.values())
        for daemon in self.daemons:
            self._is_well(daemon)

    def _is_well(self, target):
        if task := self._harmed.get(target):
            if not task.done():
                return False
            task.result()
        if target is not self.postgres and target.process.poll() is not None:
            raise AssertionError(f"daemon {target.folder.name} exited unasked:\n{target.output[-3000:]}")
        return True

    async def _harm_daemon(self, daemon, fault):
        daemon.signal(getattr(signal, fault))
        if fault == "SIGSTOP":  # Some freezes are shorter than the lease, and most are longer.
            await asyncio.sleep(self._random.uniform(0.2, 2.5) * LEASE_TTL_S)
            daemon.signal(signal.SIGCONT)
            return
        while daemon.process.poll() is None:
            await asyncio.sleep(0.02)
        if fault == "SIGTERM" and daemon.process.returncode:
            self.problems.append(
                f"daemon {daemon.folder.name} drained with status {daemon.process.returncode}"
            )
        await self._start(daemon)

    async def _harm_database(self, fault):
        if fault == "dropped connections":
            await asyncio.to_thread(self.postgres.query, _DROP_CONNECTIONS)
            return
        if fault == "database crash":  # It stops with no checkpoint, and must replay its write-ahead log.
            os.kill(self.postgres.embedded.pid, signal.SIGQUIT)
        await asyncio.to_thread(self.postgres.stop)
        await asyncio.sleep(self._random.uniform(0, 1.5) * LEASE_TTL_S)
        await asyncio.to_thread(self.postgres.start)

    async def _start(self, daemon):
        """As a supervisor does, since a daemon that finds no database exits."""
        path = daemon.folder / "daemon.log"
        path.touch()
        with path.open(errors="replace") as output:
            output.seek(0, os.SEEK_END)
            printed = ""
            while '"event": "ready"' not in printed:
                if daemon.process is None or daemon.process.poll() is not None:
                    daemon.start(wait=False)
                await asyncio.sleep(0.05)
                printed += output.read()
