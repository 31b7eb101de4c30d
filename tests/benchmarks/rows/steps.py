"""The cost of a step: many sessions at once and one alone, against the peers, near and far from Postgres."""

import contextlib
import itertools
import time
from statistics import median

import aiohttp
import asyncpg

from tests.benchmarks.figures import Comparison, Figure
from tests.benchmarks.race import FORMS, Race
from tests.benchmarks.stage import DAEMON, DBOS, LANGGRAPH, LIBRARY, PEERS, PLAIN_SQL, TEMPORAL
from tests.support.daemon import eventually

MANY, FEW, ONE = (50, 10), (5, 10), (1, 20)  # Sessions, and steps in each.

_ONE_IN_TEN = {"OTEL_TRACES_SAMPLER": "parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0.1"}


async def steps(stage):
    """Throughput, latency and commits."""
    shape = stage.size(MANY, FEW)
    others = [name for name in (*PEERS, PLAIN_SQL) if name not in (DBOS, TEMPORAL)]
    async with Race(stage) as race:
        await race.enter(stage.among(LIBRARY, DBOS, DAEMON, *others))  # The best peer runs next to both.
        many = await race.rounds(shape, stage.size(48, 1), others, every=16)
        one = await race.rounds(ONE, stage.size(96, 1), others, every=16)
    async with Race(stage) as race:  # Apart, because its server goes on working after its turn.
        await race.enter(stage.among(TEMPORAL))
        await race.rounds(ONE, stage.size(6, 1), laps=one)
        await race.rounds(shape, stage.size(3, 1), laps=many)
    speed, cost = many.speed("50 sessions × 10 steps"), one.cost("1 session × 20 steps")
    found = [speed, cost]
    found.append(Comparison("CPU in the runtime, 50 sessions", "ms a step", many.runtime_cpu_ms))
    found.append(Comparison("CPU in Postgres, 50 sessions", "ms a step", many.postgres_cpu_ms))
    for (form, name), times in zip(FORMS.items(), (7.5, 5), strict=True):
        found += speed.ratio(f"50 sessions, {form}: steps a second", name, PEERS, ("at least", times))
    for (form, name), share in zip(FORMS.items(), (0.5, 0.4), strict=True):
        found += cost.ratio(f"1 session, {form}: time a step", name, PEERS, ("at most", share))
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
        collectors = {form: f"http://127.0.0.1:{port}/{form}/v1/traces" for form in (*FORMS, "sampled")}
        async with Race(stage) as race:
            await race.enter([LIBRARY], ", traced", _tracing(collectors["library"]))
            await race.enter([LIBRARY])
            await race.enter([DAEMON], ", traced", _tracing(collectors["daemon"]))
            await race.enter([DAEMON])
            await race.enter([DAEMON], ", sampled", _tracing(collectors["sampled"]) | _ONE_IN_TEN)
            others = LIBRARY, f"{LIBRARY}, traced", f"{DAEMON}, sampled"
            many = await race.rounds(stage.size(MANY, FEW), stage.size(45, 1), others, every=5)
            one = await race.rounds(ONE, stage.size(15, 1))
            arrived = []
            for form, name in FORMS.items():
                # The round that warms up is traced too.
                taken = sum(laps.steps * (len(laps.seconds[f"{name}, traced"]) + 1) for laps in (many, one))
                arrived.append(await _spans_received(collectors[form], taken) / taken)
    speed, cost, found = many.speed(""), one.cost(""), []
    for form, name in FORMS.items():
        title = f"Tracing on, 50 sessions, {form}: steps a second"
        found += speed.ratio(title, f"{name}, traced", [name], ("at least", 0.75) if name == DAEMON else None)
        found += cost.ratio(f"Tracing on, 1 session, {form}: time a step", f"{name}, traced", [name])
    found.append(
        Figure("Tracing on: spans of tool calls received", [min(arrived)], "a step", ("at least", 1))
    )
    title = "Tracing one run in ten, 50 sessions, daemon: steps a second"
    return found + speed.ratio(title, f"{DAEMON}, sampled", [DAEMON])


def _tracing(collector):
    return {
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": collector,
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
        # A round is shorter than the usual delay, and must pay for its own export.
        "OTEL_BSP_SCHEDULE_DELAY": "50",
        "OTEL_BSP_MAX_QUEUE_SIZE": "20000",
    }


async def _spans_received(collector, steps):
    """How many of so many tool calls' spans arrive. A contender that dropped some would look quick."""

    async def received():
        async with aiohttp.request("GET", collector) as response:
            return int(await response.text())

    async def has_all():
        return await received() >= steps

    with contextlib.suppress(TimeoutError):
        await eventually(has_all, 10)
    return await received()


async def _round_trips_ms(url):
    connection, trips = await asyncpg.connect(url), []
    for _ in range(50):
        began = time.perf_counter()
        await connection.execute("select")
        trips.append((time.perf_counter() - began) * 1000)
    await connection.close()
    return trips
