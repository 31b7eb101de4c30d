"""Tools on a worker: what a remote call adds to a step, and what busy tools take from other runs."""

import asyncio
import contextlib
import itertools
import subprocess
import time
from statistics import median

from perdure.client import ClientError
from tests.benchmarks.figures import Comparison, Figure
from tests.benchmarks.race import event_commits
from tests.benchmarks.stage import cpu_s, take_steps
from tests.support.daemon import PERDURE, eventually

STEPS = 20
LOCAL, REMOTE = "a local tool", "a remote tool"

_TOOLS = "tests.benchmarks.pool_tools"
_AGENTS = {LOCAL: "local", REMOTE: "remote"}
_SWITCH_S = 0.5  # For every tool to see that it is to compute, or to rest.
_STARVED_S = 40
_ids = (f"run-{number}" for number in itertools.count())


async def workers(stage):
    """A step with a remote call against a local one, and other runs beside forty CPU-bound tools."""
    busy = stage.size(40, 2)
    async with daemon_and_worker(stage, busy) as (url, client, worker, folder):
        spent_ms, commits = await _step_costs(stage, url, client, stage.size(40, 1))
        async with _crunching(client, REMOTE, folder, busy):
            beside_worker, cores = await _slowing(client, folder, worker, *stage.size((10, 20), (1, 1)))
        contrast = await _in_the_daemon(client, folder, worker, busy)
    cost = Comparison("1 session × 20 steps", "ms a step", spent_ms)
    more = [(remote - local) / STEPS for remote, local in zip(commits[REMOTE], commits[LOCAL], strict=True)]
    title = f"{busy} CPU-bound tools"
    return [
        cost,
        *cost.ratio("A remote call: time a step", REMOTE, [LOCAL], ("at most", 2.5)),
        Figure("A remote call: commits more than a local one", more, "a step", ("at most", 1)),
        Figure(f"{title} on a worker: another run", beside_worker, "× alone", ("at most", 2)),
        Figure(f"{title} on a worker: its CPU meanwhile", cores, "cores"),
        contrast,
    ]


async def _in_the_daemon(client, folder, worker, busy):
    """They can starve a daemon until it fails its callers, which is a result too."""
    title = f"{busy} CPU-bound tools in the daemon: another run"
    try:
        async with _crunching(client, LOCAL, folder, busy), asyncio.timeout(_STARVED_S):
            ratios, _ = await _slowing(client, folder, worker, 1, 1)
    except (TimeoutError, ClientError) as error:
        return Figure(f"{title} that failed, or took over {_STARVED_S} s ({type(error).__name__})", [1])
    return Figure(title, ratios, "× alone")


@contextlib.asynccontextmanager
async def daemon_and_worker(stage, concurrency=10):
    """The daemon's agents `local` and `remote` differ only in where their tools run."""
    folder = stage.folder / "crunch"
    folder.mkdir()
    with (
        stage.database() as url,
        stage.helper("http") as port,
        stage.daemon(url, _tables(port), {"CRUNCH_FOLDER": str(folder)}) as daemon,
        _worker(daemon, concurrency) as worker,
    ):
        async with daemon.client() as client:
            await eventually(lambda: _is_served(client))
            yield url, client, worker, folder


def _tables(port):
    """Only an agent from the config takes a pool's tools. A middleware gives it the in-process model."""
    tools = {"local": [f"{_TOOLS}:lookup", f"{_TOOLS}:crunch"], "remote": ["bench/*"]}
    return "".join(
        f'[agents.{name}]\nmodel = "openai:scripted"\nbase_url = "http://127.0.0.1:{port}/v1"\n'
        f'context_window = 128000\ntools = {listed}\nmiddleware = "tests.benchmarks.agents:scripted"\n'
        for name, listed in tools.items()
    )


@contextlib.contextmanager
def _worker(daemon, concurrency):
    command = [*PERDURE, "worker", _TOOLS, "--pool", "bench", "--concurrency", str(concurrency)]
    env = daemon.env | {"PERDURE_SERVER": daemon.address}
    with subprocess.Popen(command, cwd=daemon.folder, env=env, stdin=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


async def _is_served(client):
    return any(agent.name == "remote" and agent.tools for agent in await client.agents())


async def _step_costs(stage, url, client, rounds):
    spent_ms, commits, places = {LOCAL: [], REMOTE: []}, {LOCAL: [], REMOTE: []}, [LOCAL, REMOTE]
    for number in range(rounds + 1):  # The first warms up.
        for place in places:
            await asyncio.sleep(0.03)  # For what the last run, or its count, left to do.
            session, began = next(_ids), time.perf_counter()
            await take_steps(client, session, STEPS, _AGENTS[place])
            if number:
                spent_ms[place].append((time.perf_counter() - began) * 1000 / STEPS)
                commits[place].append(event_commits(stage.postgres, url, [session]))
        places.reverse()
    return spent_ms, commits


@contextlib.asynccontextmanager
async def _crunching(client, place, folder, count):
    """So many sessions are each inside a call of `crunch`."""
    for left in folder.iterdir():
        left.unlink()
    sending = asyncio.gather(
        *(client.send("crunch 1", session=next(_ids), agent=_AGENTS[place]) for _ in range(count))
    )
    try:
        await eventually(lambda: len(list(folder.glob("started-*"))) == count)
        yield
    finally:
        (folder / "end").touch()
        await sending


async def _slowing(client, folder, worker, rounds, runs):
    """For each round, how many times longer a run takes while the tools compute, and the worker's CPU."""
    ratios, cores = [], []
    for _ in range(rounds):
        await asyncio.sleep(_SWITCH_S)
        alone_s = await _median_run_s(client, 20)
        (folder / "compute").touch()
        await asyncio.sleep(_SWITCH_S)
        before_s, began = cpu_s(worker.pid), time.perf_counter()
        ratios.append(await _median_run_s(client, runs) / alone_s)
        cores.append((cpu_s(worker.pid) - before_s) / (time.perf_counter() - began))
        (folder / "compute").unlink()
    return ratios, cores


async def _median_run_s(client, runs):
    seconds = []
    for _ in range(runs):
        began = time.perf_counter()
        await take_steps(client, next(_ids), 1, "local")
        seconds.append(time.perf_counter() - began)
    return median(seconds)
