"""Tools that are measured both on a worker and in the daemon."""

import os
import threading
import time
from pathlib import Path

from tests.benchmarks.contenders.script import result_of


async def lookup(step: int) -> str:
    """Return about 1 kB of text."""
    return result_of(step)


def crunch(step: int) -> str:
    """Compute in pure Python whenever a file says to, until another says to end."""
    folder = Path(os.environ["CRUNCH_FOLDER"])
    (folder / f"started-{threading.get_ident()}").touch()
    while not (folder / "end").exists():
        if (folder / "compute").exists():
            sum(number * number for number in range(100_000))
        else:
            time.sleep(0.2)
    return "done"
