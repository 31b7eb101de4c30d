"""Sessions of hundreds and thousands of steps: what a late step costs, and what it costs to resume one."""

from collections import defaultdict

from tests.benchmarks.figures import Comparison, Figure
from tests.benchmarks.race import FORMS
from tests.benchmarks.stage import DAEMON, DBOS, LANGGRAPH, LIBRARY

WINDOW_STEPS = 50
_STORED_BYTES = "select sum(pg_total_relation_size(relid))::float8 from pg_stat_user_tables"


async def growth(stage):
    """The last 50 steps against the first 50, and the bytes stored."""
    short, long = stage.size((500, 5000), (100, 150))
    slowing, stored, overall = {}, {}, {}
    for steps, names, rounds in (
        (short, stage.among(LIBRARY, DAEMON, LANGGRAPH, DBOS), stage.size(5, 1)),
        (long, [LIBRARY, DAEMON], stage.size(3, 1)),
    ):
        for name in names:
            slowing[steps, name], overall[steps, name], stored[steps, name] = await _grow(
                stage, name, steps, rounds
            )
    slower, size = (
        Comparison(
            title, unit, {name: samples for (steps, name), samples in measure.items() if steps == short}
        )
        for title, unit, measure in (
            (f"{short} steps: last 50 over first 50", "×", slowing),
            (f"{short} steps: stored", "kB a step", stored),
        )
    )
    found = [slower, size]
    for steps in (short, long):
        for form, name in FORMS.items():
            title = f"{steps:,} steps, {form}"
            found.append(Figure(f"{title}: last 50", slowing[steps, name], "× first 50", ("at most", 1.2)))
            found.append(Figure(f"{title}: all, compactions included", overall[steps, name], "× first 50"))
        found.append(Figure(f"{steps:,} steps: stored", stored[steps, DAEMON], "kB a step", ("at most", 3)))
    return found + size.ratio(f"{short} steps: stored, against the peer", DAEMON, [DBOS], ("under", 1))


async def _grow(stage, name, steps, rounds):
    slowing, overall, stored = [], [], []
    with stage.database() as url:
        async with stage.contender(name, url) as contender:
            await contender.ask("open")
            await contender.ask("run", ["warm"], WINDOW_STEPS)
            for number in range(rounds):
                await contender.settle()
                bytes_before = _stored_bytes(stage, url)
                await contender.ask("run", [f"long-{number}"], steps)
                ticks = await contender.ask("ticks", f"long-{number}")
                first = ticks[WINDOW_STEPS] - ticks[0]
                slowing.append((ticks[-1] - ticks[-1 - WINDOW_STEPS]) / first)
                overall.append((ticks[-1] - ticks[0]) / steps / (first / WINDOW_STEPS))
                await contender.settle()  # What it indexes and meters is stored too.
                stored.append((_stored_bytes(stage, url) - bytes_before) / steps / 1000)
    return slowing, overall, stored


def _stored_bytes(stage, url):
    """Tables and indexes as they are on disk, less the snapshots that newer ones have replaced."""
    if stage.value("select to_regclass('perdure.snapshots') is not null", url):
        stage.postgres.query("vacuum full perdure.snapshots", url=url)
    return stage.value(_STORED_BYTES, url)


async def resume(stage):
    """From opening the runtime in a new process to the next tool call of a session that was killed in one."""
    short, long = stage.size((500, 5000), (10, 150))
    entrants = {name: (name, short) for name in stage.among(LIBRARY, LANGGRAPH)} | {"long": (LIBRARY, long)}
    samples = defaultdict(list)
    with stage.database() as ours, stage.database() as theirs:
        urls = {LIBRARY: ours, LANGGRAPH: theirs}
        for name, steps in entrants.values():
            async with stage.contender(name, urls[name]) as contender:
                await contender.ask("open")
                await contender.ask("run_until", f"of-{steps}", steps)
        for _ in range(stage.size(9, 1)):
            for label, (name, steps) in entrants.items():
                async with stage.contender(name, urls[name]) as contender:
                    samples[label].append(await contender.ask("open_and_resume", f"of-{steps}") * 1000)
    every = Comparison("", "ms", dict(samples))
    return [
        Figure(f"Resuming {long:,} steps", samples.pop("long"), "ms"),
        Comparison(f"Resuming {short} steps", "ms", samples),
        *every.ratio(f"Resuming {short} steps: time", LIBRARY, [LANGGRAPH], ("at most", 1)),
        *every.ratio(f"Resuming {long:,} steps: time, against {short}", "long", [LANGGRAPH], ("at most", 2)),
    ]
