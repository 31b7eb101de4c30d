"""What the rows run on: one Postgres with fsync on, and the processes around it."""

import asyncio
import contextlib
import itertools
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.benchmarks.temporal_server import temporal_server
from tests.support.daemon import Daemon

ROOT = Path(__file__).parents[2]
REQUIREMENTS = Path(__file__).parent / "contenders" / "requirements.txt"
PEERS_ENVIRONMENT = ROOT / ".tools" / "bench-peers"

LIBRARY, DAEMON, PLAIN_SQL = "perdure library", "perdure daemon", "plain asyncpg, no runtime"
LANGGRAPH, DBOS, TEMPORAL = "LangGraph (delta)", "bare DBOS", "Temporal (on SQLite)"
PEERS = {
    LANGGRAPH: ("lang_graph", "delta"),
    "LangGraph (delta, own savers)": ("lang_graph", "delta-own-saver"),
    "LangGraph (create_agent)": ("lang_graph", "prebuilt"),
    DBOS: ("bare_dbos", ""),
    "pydantic-ai on DBOS": ("pydantic_dbos", ""),
    "openai-agents": ("openai_agents", ""),
    TEMPORAL: ("temporal", ""),
}
_OURS = {LIBRARY: ("library", ""), PLAIN_SQL: ("plain_sql", "")}

_AGENTS = "".join(
    f'[agents.{name}]\nagent = "tests.benchmarks.agents:{name}"\n'
    for name in ("steps", "asks", "counts_tasks", "sleeps", "workflows")
)
_KEPT_VARIABLES = ("PATH", "HOME", "LANG", "TMPDIR", "XDG_CACHE_HOME")  # No keys, and no endpoints.
_QUIET_PEERS = {
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
}


class Stage:
    """With `small`, the rows shrink to a size that only shows that they work. `peers` says if those run."""

    def __init__(self, postgres, folder, *, small=False, peers=True):
        self.postgres, self.folder, self.small, self.peers = postgres, folder, small, peers
        self._numbers = itertools.count()

    def size(self, full, small):
        return small if self.small else full

    def among(self, *names):
        """Those of the contenders that this run includes."""
        return [name for name in names if self.peers or name not in PEERS]

    @contextlib.contextmanager
    def database(self):
        url = self.postgres.create_database()
        try:
            yield url
        finally:
            self.postgres.drop_database(url)

    def value(self, sql, url=None):
        return self.postgres.query(sql, url=url)[0][0]

    @contextlib.contextmanager
    def helper(self, *arguments):
        """Start one of `helpers`, and give its port."""
        with _module(sys.executable, "tests.benchmarks.helpers", *arguments) as process:
            yield int(process.stdout.readline())

    @contextlib.contextmanager
    def daemon(self, url, config="", env=None, **options):
        """A started daemon with the default settings. With no `url`, it runs its own Postgres."""
        folder = self.folder / f"daemon-{next(self._numbers)}"
        daemon = Daemon(folder, url, _AGENTS + config, server={"poll_interval_s": 1.0}, **options)
        daemon.env = _environment({"PERDURE_TOKEN": daemon.token, **(env or {})})
        try:
            yield daemon.start()
        finally:
            if daemon.process and daemon.process.poll() is None:
                daemon.stop()

    @contextlib.asynccontextmanager
    async def contender(self, name, url, env=None):
        """A contender whose `ask` takes the methods of `contenders.worker.Worker`. It ends by SIGKILL."""
        if name == DAEMON:
            with self.daemon(url, env=env) as daemon:
                async with daemon.client() as client:
                    yield _ThroughDaemon(daemon, client)
        elif name == TEMPORAL:
            folder = self.folder / f"temporal-{next(self._numbers)}"
            async with temporal_server(folder, _environment(env)) as (address, server):
                with _worker(name, address, env) as process:
                    yield _InWorker(name, process, server)
        else:
            with _worker(name, url, env) as process:
                yield _InWorker(name, process)


def _worker(name, url, env):
    python = _peers_python() if name in PEERS else sys.executable
    return _module(python, "tests.benchmarks.contenders.worker", *(PEERS | _OURS)[name], url, env=env)


class _InWorker:
    def __init__(self, name, process, *servers):
        self._name, self._process, self._servers = name, process, servers
        self._reader = ThreadPoolExecutor(1)  # The default pool is too small to wait for all at once.

    async def ask(self, *request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if not (reply := await asyncio.wrap_future(self._reader.submit(self._process.stdout.readline))):
            raise RuntimeError(f"{self._name} failed at {request[0]}; its error is above")
        return json.loads(reply)

    async def settle(self):
        pass

    def cpu_s(self):
        return sum(cpu_s(process.pid) for process in (self._process, *self._servers))


class _ThroughDaemon:
    """Each run is started and watched over gRPC from this process, which decodes every event."""

    def __init__(self, daemon, client):
        self._daemon, self._client = daemon, client

    async def ask(self, method, *arguments):
        return await getattr(self, method)(*arguments)

    async def open(self):
        await self._client.agents()

    async def run(self, sessions, steps):
        began = time.perf_counter()
        await asyncio.gather(*(take_steps(self._client, session, steps) for session in sessions))
        return time.perf_counter() - began

    async def run_workflows(self, sessions, steps):
        async def run(session):
            events = self._client.run(f"{session} {steps}", session=session, agent="workflows")
            assert sum([event.type == "step_ended" async for event in events]) == steps

        began = time.perf_counter()
        await asyncio.gather(*map(run, sessions))
        return time.perf_counter() - began

    async def ticks(self, session):
        return [event.time for event in await self._client.log(session) if event.type == "model_call_start"]

    async def results_stored(self, session):
        return sum(event.type == "tool_result" for event in await self._client.log(session))

    async def settle(self):
        """Have it index and meter now what it would otherwise get to in another contender's turn."""
        await self._client.sessions(search="absent", limit=1)
        await self._client.usage()

    def cpu_s(self):
        return cpu_s(self._daemon.process.pid) + time.process_time()


async def take_steps(client, session, steps, agent="steps"):
    run = client.run(f"{session} {steps}", session=session, agent=agent)
    results = [event.status async for event in run if event.type == "tool_result"]
    assert results == ["completed"] * steps


def cpu_s(pid):
    """The CPU time of a process's living threads."""
    nanoseconds = 0
    for thread in Path(f"/proc/{pid}/task").glob("*/schedstat"):
        with contextlib.suppress(OSError):
            nanoseconds += int(thread.read_text().split()[0])
    return nanoseconds / 1e9


def resident_mb(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


@contextlib.contextmanager
def _module(python, module, *arguments, env=None):
    command, pipe = [python, "-m", module, *map(str, arguments)], subprocess.PIPE
    with subprocess.Popen(
        command, cwd=ROOT, env=_environment(env), stdin=pipe, stdout=pipe, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def _environment(extra):
    kept = {name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ}
    return {**kept, **_QUIET_PEERS, "PYTHONPATH": str(ROOT), **(extra or {})}


def _peers_python():
    python, installed = PEERS_ENVIRONMENT / "bin" / "python", PEERS_ENVIRONMENT / "requirements.txt"
    if not installed.exists() or installed.read_text() != REQUIREMENTS.read_text():
        print(f"Installing the peers in {PEERS_ENVIRONMENT}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", PEERS_ENVIRONMENT], check=True)
        subprocess.run(
            [python, "-m", "pip", "install", "--quiet", "--no-deps", "-r", REQUIREMENTS], check=True
        )
        installed.write_text(REQUIREMENTS.read_text())
    return python
