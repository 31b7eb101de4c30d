"""Run the simulation: `python -m tests.simulation.run SEEDS`, or `--show SEED` for one seed's logs."""

import argparse
import asyncio
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from random import Random

from tests.simulation.checkers import CHECKERS
from tests.simulation.clock import VirtualLoop
from tests.simulation.cluster import Cluster
from tests.simulation.committee import Committee
from tests.simulation.executors import Pool
from tests.simulation.history import History
from tests.simulation.workload import Workload

LONG_EVERY = 200
_COMMITTEE_EVERY = 5
_LONG_ROUNDS = 150
_ITERATIONS_PER_ROUND = 20_000


def has_workers(seed):
    return seed % 7 < 2


def simulate(seed):
    """Run one seed until nothing more can happen, and return its history."""
    rounds = _LONG_ROUNDS if seed % LONG_EVERY == LONG_EVERY - 1 else 1
    history, loop = History(), VirtualLoop(rounds * _ITERATIONS_PER_ROUND)
    loop.set_exception_handler(lambda _, context: history.errors.append(context.get("exception", context)))

    async def begin():
        cluster = Cluster(Random(seed), history)
        workload = (Committee if seed % _COMMITTEE_EVERY == 0 else Workload)(cluster)
        if has_workers(seed):
            Pool(workload)
        workload.start(rounds)
        return cluster

    begun = loop.create_task(begin())
    loop.run_forever()
    cluster, left = begun.result(), asyncio.all_tasks(loop)
    history.livelocked, history.tasks_left = loop.livelocked, len(left)
    history.resident = [session for session, row in cluster.rows.items() if row.owner]

    async def end():
        for replica in list(cluster.replicas):
            replica.crash()
        for task in left:
            task.cancel()
        await asyncio.wait(left, timeout=10)

    if left:
        loop.run_until_complete(end())
    loop.close()
    return history


def check(seed):
    """Simulate and run every checker. A failure names its seed."""
    try:
        history = simulate(seed)
        for checker in CHECKERS:
            checker(history)
    except Exception as error:
        error.add_note(f"Seed {seed} failed. See its logs: python -m tests.simulation.run --show {seed}")
        raise
    return history


def _tally(seed):
    try:
        history = check(seed)
    except Exception as error:
        print("".join(traceback.format_exception(error, limit=-1)), file=sys.stderr)
        return Counter(failures=1)
    faults = Counter()
    for (fault, _), count in history.faults.items():
        faults[fault] += count
    events = sum(map(len, history.logs.values()))
    sizes = Counter(events=events, commands=len(history.acks), tools=len(history.tool_runs))
    sizes["remote tools"] = len(history.remote_runs)
    return sizes + faults + Counter({"histories of over 1,000 events": int(events > 1_000)})


def _show(seed):
    history = simulate(seed)
    for session, log in history.logs.items():
        print(session, *(f"  {event.time % 1000:7.3f} {event}" for event in log), sep="\n")
    print(dict(history.faults))
    for error in history.errors:
        traceback.print_exception(error)
    check(seed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=int, nargs="?", default=5_000)
    parser.add_argument("--first", type=int, default=0, help="the seed to start from")
    parser.add_argument("--processes", type=int, help="one a core, unless set")
    parser.add_argument("--show", type=int, metavar="SEED")
    options = parser.parse_args()
    if options.show is not None:
        return _show(options.show)
    started, totals = time.monotonic(), Counter()
    with ProcessPoolExecutor(options.processes) as pool:
        for tally in pool.map(_tally, range(options.first, options.first + options.seeds), chunksize=100):
            totals.update(tally)
    failures = totals.pop("failures", 0)
    print(f"{options.seeds} seeds, {failures} failed, in {time.monotonic() - started:.0f} s: {dict(totals)}")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
