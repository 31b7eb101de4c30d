"""Contenders that take turns at the same work, and what each turn cost."""

import asyncio
import contextlib
from collections import defaultdict

from tests.benchmarks.figures import Comparison
from tests.benchmarks.stage import DAEMON, LIBRARY, TEMPORAL, cpu_s

FORMS = {"library": LIBRARY, "daemon": DAEMON}

_EVENT_COMMITS = """
select count(distinct e.xmin::text)
from perdure.sessions s join perdure.events e on (e.tenant, e.session_key) = (s.tenant, s.key)
where s.id = any($1)
"""
_BACKENDS = "select array_agg(pid) from pg_stat_activity where datname = current_database()"


class Race(contextlib.AsyncExitStack):
    """Contenders that stay up, each on a new database, and take turns in the order in which they entered."""

    def __init__(self, stage, port=None, method="run"):
        super().__init__()
        self._stage, self._port, self._method, self.entrants = stage, port, method, {}

    def through_port(self, url):
        return url.replace(f":{self._stage.postgres.port}/", f":{self._port}/") if self._port else url

    async def enter(self, names, suffix="", env=None):
        for name in names:
            url = self.enter_context(self._stage.database())
            contender = await self.enter_async_context(
                self._stage.contender(name, self.through_port(url), env)
            )
            await contender.ask("open")
            self.entrants[name + suffix] = contender, url

    async def rounds(self, shape, count, slow=(), every=1, laps=None):
        """One round to warm up and check the results, then `count` that are measured, and added to `laps`.

        The `slow` contenders take part in only the first of `every` so many rounds. The order is reversed
        after each round, so that a drift in the machine's speed favours no one.
        """
        sessions, steps = shape
        laps, order = laps or Laps(sessions * steps, self._method), list(self.entrants.items())
        for number in range(count + 1):
            ids = [f"of-{sessions}-round-{number}-{index}" for index in range(sessions)]
            for name, (contender, url) in order:
                if not number:
                    await contender.ask(self._method, ids, steps)
                    assert self._method != "run" or await contender.ask("results_stored", ids[-1]) == steps
                    await contender.settle()
                elif name not in slow or (number - 1) % every == 0:
                    await laps.time(self._stage, name, contender, url, ids, steps)
            order.reverse()
        return laps


class Laps:
    def __init__(self, steps, method):
        self.steps, self._method = steps, method
        self.seconds, self.commits = defaultdict(list), defaultdict(list)
        self.runtime_cpu_ms, self.postgres_cpu_ms = defaultdict(list), defaultdict(list)

    async def time(self, stage, name, contender, url, ids, steps):
        backends = stage.value(_BACKENDS, url)
        await asyncio.sleep(0.06)  # For what the last contender, or that query, left to do.
        postgres_s, runtime_s = {pid: cpu_s(pid) for pid in backends}, contender.cpu_s()
        self.seconds[name].append(await contender.ask(self._method, ids, steps))
        await contender.settle()
        self.runtime_cpu_ms[name].append((contender.cpu_s() - runtime_s) * 1000 / self.steps)
        if name != TEMPORAL:  # Its store is inside its server.
            spent_s = sum(max(cpu_s(pid) - before, 0) for pid, before in postgres_s.items())
            self.postgres_cpu_ms[name].append(spent_s * 1000 / self.steps)
        if name in FORMS.values():
            self.commits[name].append(event_commits(stage.postgres, url, ids))

    def speed(self, name):
        samples = {who: [self.steps / each for each in laps] for who, laps in self.seconds.items()}
        return Comparison(name, "steps a second", samples, "highest")

    def cost(self, name):
        samples = {who: [each * 1000 / self.steps for each in laps] for who, laps in self.seconds.items()}
        return Comparison(name, "ms a step", samples)


def event_commits(postgres, url, sessions):
    """How many transactions stored the events of these sessions."""
    return postgres.query(_EVENT_COMMITS, sessions, url=url)[0][0]
