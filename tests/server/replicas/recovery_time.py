"""`python -m tests.server.replicas.recovery_time [WORD]`: times recovery from database faults."""

import asyncio
import sys

import tests.conftest  # noqa: F401 - It keeps the developer's own daemon, database and keys out of reach.
from tests.server.replicas.outages import OUTAGES, play

TRIALS = 3


def main(word=""):
    print("| fault | until | seconds |\n| --- | --- | --- |")
    for outage in OUTAGES:
        if word in (fault := outage.__name__.replace("_", " ")):
            trials = [asyncio.run(play(outage)) for _ in range(TRIALS)]
            for sign in trials[0]:
                print(
                    f"| {fault} | {sign} | {', '.join(f'{each[sign]:.1f}' for each in trials)} |", flush=True
                )


if __name__ == "__main__":
    main(*sys.argv[1:])
