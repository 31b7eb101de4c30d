"""`make chaos`: real daemons, workers, clients and Postgres under random faults, checked against the log.

The seed fixes the random choices, but not the timing, so a failed run keeps its files for reading.
"""

import argparse
import asyncio
import contextlib
import json
import logging
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import tests.conftest  # noqa: F401 - It keeps the developer's own daemon, database and keys out of reach.
from perdure.storage import Database, PostgresCheckpointer, check_projections
from tests.chaos.clients import RUN_TIMEOUT_S, Clients
from tests.chaos.cluster import Cluster
from tests.chaos.history import Effect, History, violations
from tests.support.daemon import eventually

_FAULT_TIMEOUT_S = 15  # The whole run's bound is this for each fault, and a little for each run.
_NOT_AT_REST = (
    "select id from perdure.sessions where wake_at is not null or status <> 'idle' or problem <> ''"
)


async def chaos(folder, faults, runs, seed, show=print):
    """Return the history, the figures, and the violations by check."""
    began, history = time.monotonic(), History()
    cluster = Cluster(folder, random.Random(seed), history)
    try:
        async with asyncio.timeout(2 * RUN_TIMEOUT_S + faults * _FAULT_TIMEOUT_S + runs / 10):
            await cluster.start()
            clients = Clients(
                [daemon.address for daemon in cluster.daemons], random.Random(seed), history, cluster.journal
            )
            async with asyncio.TaskGroup() as group:
                working = group.create_task(clients.work())
                await _strike_under_load(cluster, clients, faults, runs, random.Random(seed), show)
                await cluster.heal()
                await clients.finish()
                await _read_back(cluster, history)
                working.cancel()
    finally:
        await cluster.stop()
    printed = [line for it in (*cluster.daemons, *cluster.workers) for line in it.output.splitlines()]
    errors = filter(_is_an_error, printed)
    found = violations(history) | {"errors in the daemons and workers": [*cluster.problems, *errors]}
    return history, _figures(cluster, history, time.monotonic() - began), found


async def _strike_under_load(cluster, clients, faults, runs, dice, show):
    """Each fault gets its share of the runs, and strikes while they are under way."""
    allowed = 0
    for number in range(1, faults + 1):
        strike = await cluster.choose_fault()
        share = -(-runs * number // faults) - allowed
        clients.allow(share)
        allowed += share
        await eventually(lambda due=allowed - share // 2: clients.started >= due, RUN_TIMEOUT_S)
        await asyncio.sleep(dice.uniform(0.02, 0.6))
        strike()
        if number % 20 == 0:
            show(f"... {number} faults, {clients.started} runs")


async def _read_back(cluster, history):
    async with await Database.connect(cluster.postgres.primary.url()) as database:

        async def at_rest():
            history.still_due = [row[0] for row in await database.fetch(_NOT_AT_REST)]
            return not history.still_due

        with contextlib.suppress(TimeoutError):
            await eventually(at_rest)
        log = PostgresCheckpointer(database)
        history.logs = {session: await log.read(session) for session in await log.list()}
        history.differences = await check_projections(database)
    for kind, *fields in map(json.loads, cluster.journal.read_text().splitlines()):
        if kind == "model":
            history.requests.append(fields)
        elif kind != "url":
            history.effects.append(Effect(kind, *fields))


def _is_an_error(line):
    return "Traceback" in line or '"level": "error"' in line


def _figures(cluster, history, seconds):
    waits = Counter(event.outcome for _, event in history.events("wait_ended"))
    results = Counter(event.status for _, event in history.events("tool_result"))
    offers = Counter("late" if it.late else it.outcome for _, it in history.events("offer_closed"))
    return {
        "seconds": round(seconds),
        "faults": sum(cluster.faults.values()),
        **{f"  {fault}": count for fault, count in cluster.faults.most_common()},
        "runs, with subagents'": len(history.events("done")),
        "sessions": len(history.logs),
        "sessions taken over": sum(len(daemon.logged("session taken over")) for daemon in cluster.daemons),
        "events": sum(map(len, history.logs.values())),
        "events checked at viewers": sum(len(view) for views in history.views.values() for view in views),
        "commands acknowledged": len(history.acknowledged),
        "side effects": len(history.effects),
        "steps": len(history.events("step_ended")),
        **{f"waits that ended as {outcome}": count for outcome, count in sorted(waits.items())},
        **{f"offers that ended as {outcome}": count for outcome, count in sorted(offers.items())},
        "callbacks acknowledged": len(history.called_back),
        "outcomes reported unknown": results["unknown"],
        "model requests made again": len(history.requests) - len({(p, n) for p, n, _ in history.requests}),
        **{
            f"slowest recovery, ms: {fault}": round(seconds * 1000)
            for seconds, fault in sorted(history.recovery_times())
        },
        "longest pause in a run, ms": round(max(history.pauses())[0] * 1000),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--runs", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if not 0 < options.faults <= options.runs:
        parser.error("there must be at least one fault, and at least as many runs as faults")
    logging.disable(logging.WARNING)
    folder = Path(tempfile.mkdtemp(prefix="perdure-chaos-", dir="/tmp"))
    folder.chmod(0o755)  # For Postgres's user.
    print(f"Seed {options.seed}. The files are in {folder}, and stay there if a check fails.", flush=True)
    _, figures, found = asyncio.run(chaos(folder, **vars(options), show=lambda line: print(line, flush=True)))
    for name, value in (figures | {name: len(each) for name, each in found.items()}).items():
        print(f"{name:<52}{value:>9,}")
    for name, each in found.items():
        for violation in each[:5]:
            print(f"FAILED {name}: {violation[:2000]}")
    if any(found.values()):
        sys.exit(1)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
