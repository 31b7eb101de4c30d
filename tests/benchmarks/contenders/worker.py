"""One contender in a process of its own: `worker MODULE VARIANT URL`. Requests and replies are JSON lines."""

import asyncio
import concurrent.futures
import gc
import importlib
import json
import os
import sys
import time

import uvloop

from tests.benchmarks.contenders.script import MODEL_URL, script


class Worker:
    def __init__(self, module, variant, url):
        self._contender = importlib.import_module(f"tests.benchmarks.contenders.{module}").contender
        self._open = lambda: self._contender.open(url, variant)
        self._hanging = None

    async def open(self):
        await self._open()

    async def run(self, sessions, steps):
        """Run sessions at once, and return the seconds that they took."""
        script.ticks.clear()
        began = time.perf_counter()
        await asyncio.gather(*(self._contender.run(session, steps) for session in sessions))
        seconds = time.perf_counter() - began
        assert MODEL_URL or all(len(script.ticks[session]) == steps + 1 for session in sessions)
        return seconds

    async def run_workflows(self, sessions, steps):
        """Likewise for functions that only take durable steps, with no model between them."""
        began = time.perf_counter()
        await asyncio.gather(*(self._contender.run_workflow(session, steps) for session in sessions))
        return time.perf_counter() - began

    async def ticks(self, session):
        return script.ticks[session]

    async def results_stored(self, session):
        return await self._contender.results_stored(session)

    async def run_until(self, session, step):
        """Take a session into the tool of `step`, and leave it there to be killed."""
        await self._until_tool(step, self._contender.run(session, 2 * step))

    async def open_and_resume(self, session):
        """The seconds from opening the runtime to the session's next tool call."""

        async def resume():
            await self._open()
            await self._contender.resume(session)

        gc.collect()  # The collection that the imports have made due is a cost of theirs.
        began = time.perf_counter()
        return await self._until_tool(0, resume()) - began

    async def _until_tool(self, step, work):
        script.hang_from, script.hung = step, concurrent.futures.Future()  # DBOS recovers in another thread.
        self._hanging = asyncio.create_task(work)
        hung = asyncio.wrap_future(script.hung)
        await asyncio.wait([self._hanging, hung], return_when=asyncio.FIRST_COMPLETED)
        assert hung.done(), f"the session ended early: {self._hanging.result()}"
        return hung.result()


async def serve(worker, replies):
    while line := await asyncio.to_thread(sys.stdin.readline):
        method, *arguments = json.loads(line)
        print(json.dumps(await getattr(worker, method)(*arguments)), file=replies, flush=True)


if __name__ == "__main__":
    output, sys.stdout = sys.stdout, sys.stderr
    try:
        uvloop.run(serve(Worker(*sys.argv[1:]), output))
    except BaseException:
        sys.excepthook(*sys.exc_info())
    os._exit(1)  # A runtime's own threads would keep the process.
