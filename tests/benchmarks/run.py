"""Measure perdure beside its peers. The results of each row replace that row's in one JSON file."""

import argparse
import json
import os
import platform
import sys
import time
from datetime import date
from pathlib import Path

import uvloop

from tests.benchmarks import report
from tests.benchmarks.figures import Comparison, Figure
from tests.benchmarks.rows import (
    large,
    long_sessions,
    parking,
    prompt,
    replicas,
    search,
    soak,
    steps,
    streaming,
    timers,
    workers,
)
from tests.benchmarks.stage import Stage
from tests.support.postgres import Postgres, open_folder

RESULTS = Path(__file__).with_name("results.json")
ROWS = {
    row.__name__: row
    for row in (
        steps.steps,
        long_sessions.growth,
        long_sessions.resume,
        steps.distant,
        steps.traced,
        prompt.prompt,
        streaming.streaming,
        replicas.replicas,
        workers.workers,
        parking.parking,
        timers.timers,
        steps.durable,
        large.large,
        search.search,
        large.embedded,
        soak.soak,
    )
}


def main(arguments=None):
    listing = "\n".join(f"  {name:10} {row.__doc__}" for name, row in ROWS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"rows:\n{listing}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help="the rows to run; by default, all")
    parser.add_argument("--json", type=Path, default=RESULTS, help="the results file")
    parser.add_argument("--no-peers", action="store_true", help="measure perdure alone")
    parser.add_argument("--small", action="store_true", help="tiny sizes, only to see that the rows work")
    parser.add_argument("--docs", action="store_true", help="run nothing; write the results into the docs")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}. The rows are: {', '.join(ROWS)}.")
    if (options.small or options.no_peers) and options.json == RESULTS:
        parser.error("a partial run needs a results file of its own: add --json FILE")
    if options.docs:
        return report.write_docs(_read(options.json), ROWS)
    names = options.rows or list(ROWS)
    with open_folder() as folder, Postgres(folder, tcp=True) as postgres:
        stage = Stage(postgres, folder, small=options.small, peers=not options.no_peers)
        for name in names:
            row = _measure(stage, name)
            merged = _read(options.json) | {name: row}
            lines = [f"{json.dumps(name)}: {json.dumps(merged[name])}" for name in ROWS if name in merged]
            options.json.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    measured = {name: row for name, row in _read(options.json).items() if name in names}
    print(report.tables(measured, names), report.headlines(measured), sep="\n\n")


def _measure(stage, name):
    print(f"{name}...", end=" ", file=sys.stderr, flush=True)
    stage.postgres.query("checkpoint")  # Or one may fall in the middle, to write what the last row stored.
    began = time.monotonic()
    found = uvloop.run(ROWS[name](stage))
    seconds = round(time.monotonic() - began)
    print(f"{seconds} s", file=sys.stderr)
    return {
        "machine": _machine(stage),
        "date": str(date.today()),
        "seconds": seconds,
        "figures": [_plain(vars(each)) for each in found if isinstance(each, Figure)],
        "comparisons": [_plain(vars(each)) for each in found if isinstance(each, Comparison)],
    }


def _plain(value):
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return float(f"{value:.4g}") if isinstance(value, float) else value


def _machine(stage):
    models = [
        line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")
    ]
    processor = models[0].partition(": ")[2] if models else platform.machine()
    postgres, fsync = stage.value("show server_version").split()[0], stage.value("show fsync")
    cores, python = len(os.sched_getaffinity(0)), platform.python_version()
    return f"{cores} cores ({processor}), Python {python}, Postgres {postgres} with fsync {fsync}"


def _read(path):
    return json.loads(path.read_text()) if path.exists() else {}


if __name__ == "__main__":
    main()
