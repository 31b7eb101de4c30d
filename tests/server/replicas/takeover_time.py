"""`python -m tests.server.replicas.takeover_time`: how long a session takes to move, by default."""

import asyncio
import signal
import time

import tests.conftest  # noqa: F401 - It keeps the developer's own daemon, database and keys out of reach.
from perdure.server.config import ServerConfig
from tests.server.replicas.pair import open_pair
from tests.support.postgres import Postgres, open_folder
from tests.support.shop_fixtures import logged

TRIALS = 3


async def measure(pair, number):
    async with pair.in_use():
        name, _ = await pair.start_deploying(pair.on_a)
        pair.a.signal(number)
        began = time.time()
        return (await logged(pair.on_b, name, "tool_result")).time - began


def main():
    defaults = ServerConfig().model_dump(include={"lease_ttl_s", "poll_interval_s", "heartbeat_s"})
    with (
        open_folder() as folder,
        Postgres(folder) as postgres,
        open_pair(folder, postgres.url(), **defaults) as pair,
    ):
        for number in (signal.SIGKILL, signal.SIGSTOP):
            seconds = [asyncio.run(measure(pair, number)) for _ in range(TRIALS)]
            print(number.name, *(f"{each:.1f} s" for each in seconds))


if __name__ == "__main__":
    main()
