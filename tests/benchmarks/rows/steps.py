"""The cost of a step: many sessions at once and one alone, against the peers, near and far from Postgres."""

import asyncio
import contextlib
import itertools
import time
from collections import defaultdict
from statistics import median

import asyncpg

from tests.benchmarks.figures import Comparison, Figure
from tests.benchmarks.stage import DAEMON, DBOS, LANGGRAPH, LIBRARY, PEERS, PLAIN_SQL, cpu_s

MANY, ONE = (50, 10), (1, 20)  # Sessions, and steps in each.
FORMS = {"library": LIBRARY, "daemon": DAEMON}

_ONE_IN_TEN = {"OTEL_TRACES_SAMPLER": "parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0.1"}
_NEXT_TRANSACTION = "select pg_snapshot_xmax(pg_current_snapshot())::text::bigint"
_EVENT_COMMITS = "select count(distinct xmin::text) from perdure.events where xmin::text::bigint >= {}"
_BACKENDS = "select array_agg(pid) from pg_stat_activity where datname = current_database()"


async def steps(stage):
    """Throughput, latency and commits."""
    async with Race(stage) as race:
        await race.enter(stage.among(LIBRARY, DAEMON, *PEERS, PLAIN_SQL))
        many, one = await race.rounds(MANY, stage.size(5, 1)), await race.rounds(ONE, stage.size(15, 1))
    speed, cost = many.speed("50 sessions × 10 steps"), one.cost("1 session × 20 steps")
    found = [speed, cost]
    found.append(Comparison("CPU in the runtime, 50 sessions", "ms a step", many.runtime_cpu_ms))
    found.append(Comparison("CPU in Postgres, 50 sessions", "ms a step", many.postgres_cpu_ms))
    for (form, name), times in zip(FORMS.items(), (6, 4), strict=True):
        found += speed.ratio(f"50 sessions, {form}: steps a second", name, PEERS, ("at least", times))
    for form, name in FORMS.items():
        found += cost.ratio(f"1 session, {form}: time a step", name, PEERS, ("at most", 0.5))
    for form, name in FORMS.items():
        beyond = [commits - 2 * ONE[1] for commits in one.commits[name]]
        found.append(Figure(f"1 session, {form}: commits beyond 2 a step", beyond, "a run", ("at most", 3)))
        shared = [commits / many.steps for commits in many.commits[name]]
        found.append(Figure(f"50 sessions, {form}: commits", shared, "a step", ("under", 0.5)))
    return found


async def durable(stage):
    """`ctx.step` inside one tool call, against a step of a DBOS workflow."""
    async with Race(stage, method="run_workflows") as race:
        await race.enter(stage.among(LIBRARY, DAEMON, DBOS))
        one = await race.rounds(stage.size((1, 200), ONE), stage.size(15, 1))
        many = await race.rounds(stage.size((50, 50), MANY), stage.size(5, 1))
    costs = {"1 call": one.cost("`ctx.step`, 1 call"), "50 calls": many.cost("`ctx.step`, 50 calls")}
    found = list(costs.values())
    for (shape, cost), (form, name) in itertools.product(costs.items(), FORMS.items()):
        found += cost.ratio(f"`ctx.step`, {shape}, {form}: time a step", name, [DBOS], ("at most", 1))
    return [*found, Figure("`ctx.step`: commits", [n / one.steps for n in one.commits[DAEMON]], "a step")]


async def distant(stage):
    """The same with 2 ms added to each round trip to Postgres."""
    with stage.helper("delay", stage.postgres.port) as port:
        async with Race(stage, port) as race:
            peers = LANGGRAPH, "LangGraph (delta, own savers)", DBOS, "openai-agents"
            await race.enter(stage.among(LIBRARY, DAEMON, *peers, PLAIN_SQL))
            many, one = await race.rounds(MANY, stage.size(3, 1)), await race.rounds(ONE, stage.size(7, 1))
            trips = await _round_trips_ms(race.through_port(stage.postgres.url()))
    speed, cost = many.speed("50 sessions, 2 ms away"), one.cost("1 session, 2 ms away")
    found = [speed, cost, Figure("2 ms away: the round trip, as measured", [median(trips)], "ms")]
    for form, name in FORMS.items():
        found += speed.ratio(f"2 ms away, 50 sessions, {form}: steps a second", name, PEERS)
        found += cost.ratio(f"2 ms away, 1 session, {form}: time a step", name, PEERS)
    return found


async def traced(stage):
    """perdure with every span sent to a collector, against itself with none."""
    with stage.helper("http") as port:
        variables = {
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"http://127.0.0.1:{port}/v1/traces",
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
            # A round is shorter than the usual delay, and must pay for its own export.
            "OTEL_BSP_SCHEDULE_DELAY": "50",
            "OTEL_BSP_MAX_QUEUE_SIZE": "20000",
        }
        async with Race(stage) as race:
            await race.enter([LIBRARY, DAEMON])
            await race.enter([LIBRARY, DAEMON], ", traced", variables)
            await race.enter([DAEMON], ", sampled", variables | _ONE_IN_TEN)
            many, one = await race.rounds(MANY, stage.size(7, 1)), await race.rounds(ONE, stage.size(15, 1))
    speed, cost, found = many.speed(""), one.cost(""), []
    for form, name in FORMS.items():
        found += speed.ratio(f"Tracing on, 50 sessions, {form}: steps a second", f"{name}, traced", [name])
        found += cost.ratio(f"Tracing on, 1 session, {form}: time a step", f"{name}, traced", [name])
    title = "Tracing one run in ten, 50 sessions, daemon: steps a second"
    return found + speed.ratio(title, f"{DAEMON}, sampled", [DAEMON])


class Race(contextlib.AsyncExitStack):
    """Contenders that stay up, each on a new database, and take turns."""

    def __init__(self, stage, port=None, method="run"):
        super().__init__()
        self._stage, self._port, self._method, self._entrants = stage, port, method, {}

    def through_port(self, url):
        return url.replace(f":{self._stage.postgres.port}/", f":{self._port}/") if self._port else url

    async def enter(self, names, suffix="", env=None):
        for name in names:
            url = self.enter_context(self._stage.database())
            contender = await self.enter_async_context(
                self._stage.contender(name, self.through_port(url), env)
            )
            await contender.ask("open")
            self._entrants[name + suffix] = contender, url

    async def rounds(self, shape, count):
        """One round to warm up and check the results, then `count` that are measured."""
        sessions, steps = shape
        laps = Laps(sessions * steps, self._method)
        for number in range(count + 1):
            ids = [f"of-{sessions}-round-{number}-{index}" for index in range(sessions)]
            for name, (contender, url) in self._entrants.items():
                if number:
                    await laps.time(self._stage, name, contender, url, ids, steps)
                else:
                    await contender.ask(self._method, ids, steps)
                    assert self._method != "run" or await contender.ask("results_stored", ids[-1]) == steps
        return laps


class Laps:
    def __init__(self, steps, method):
        self.steps, self._method = steps, method
        self.seconds, self.commits = defaultdict(list), defaultdict(list)
        self.runtime_cpu_ms, self.postgres_cpu_ms = defaultdict(list), defaultdict(list)

    async def time(self, stage, name, contender, url, ids, steps):
        first, backends = stage.value(_NEXT_TRANSACTION), stage.value(_BACKENDS, url)
        await asyncio.sleep(0.06)  # For what the last contender, or those queries, left to do.
        postgres_s, runtime_s = {pid: cpu_s(pid) for pid in backends}, contender.cpu_s()
        self.seconds[name].append(await contender.ask(self._method, ids, steps))
        self.runtime_cpu_ms[name].append((contender.cpu_s() - runtime_s) * 1000 / self.steps)
        spent_s = sum(max(cpu_s(pid) - before, 0) for pid, before in postgres_s.items())
        self.postgres_cpu_ms[name].append(spent_s * 1000 / self.steps)
        if name in FORMS.values():
            self.commits[name].append(stage.value(_EVENT_COMMITS.format(first), url))

    def speed(self, name):
        samples = {who: [self.steps / each for each in laps] for who, laps in self.seconds.items()}
        return Comparison(name, "steps a second", samples, "highest")

    def cost(self, name):
        samples = {who: [each * 1000 / self.steps for each in laps] for who, laps in self.seconds.items()}
        return Comparison(name, "ms a step", samples)


async def _round_trips_ms(url):
    connection, trips = await asyncpg.connect(url), []
    for _ in range(50):
        began = time.perf_counter()
        await connection.execute("select")
        trips.append((time.perf_counter() - began) * 1000)
    await connection.close()
    return trips
