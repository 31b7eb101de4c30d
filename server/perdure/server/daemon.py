"""`perdure serve`: start each part, run until a signal, then hand over and stop.

A command travels: api.rpc -> api.services -> sessions.runtime -> the kernel's session -> storage's lease
and committer -> Postgres. Its events come back: committer -> streaming.feeds -> viewers. To another replica
they go: committer -> notifier -> sessions.changes -> feeds, which reads them from Postgres.
"""

import asyncio
import gc
import os
import signal
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import uvloop
from pydantic import SecretStr

from perdure import machine
from perdure.client.racing import first_of
from perdure.kernel.internal import describe
from perdure.machine import DataFolderLock, SetupError
from perdure.machine.logs import get_logger
from perdure.server.access import Access
from perdure.server.agents import Agents
from perdure.server.agents.application import Application
from perdure.server.api.listener import Listener
from perdure.server.api.services import Backend
from perdure.server.callbacks import Callbacks
from perdure.server.config import Config, load_config
from perdure.server.config.watching import Watcher
from perdure.server.data_folder import DataFolder
from perdure.server.embedded.postgres import EmbeddedPostgres
from perdure.server.observability.logs import configure_logging
from perdure.server.observability.telemetry import Telemetry, start_telemetry
from perdure.server.schedules.scheduler import Scheduler
from perdure.server.sessions.changes import Changes
from perdure.server.sessions.claims import Claimer
from perdure.server.sessions.dispatch import Dispatcher
from perdure.server.sessions.eraser import Eraser
from perdure.server.sessions.executors import keep_watching_executors
from perdure.server.sessions.failovers import Failovers
from perdure.server.sessions.indexer import Indexer
from perdure.server.sessions.runtime import Runtime
from perdure.server.streaming.feeds import Feeds
from perdure.server.streaming.inbox import Inbox
from perdure.server.streaming.relay import Relay
from perdure.server.streaming.viewer_memory import ViewerMemory
from perdure.server.streaming.webhooks import Announcer
from perdure.storage import Database
from perdure.storage.queries.tokens import callback_key, relay_secret
from perdure.storage.replicas.notifier import Notifier
from perdure.storage.replicas.replica import Replica
from perdure.storage.usage.metering import meter_batches

log = get_logger()


@dataclass(frozen=True)
class Serving:
    """How a frontend in the daemon's process reaches it: through the API, like any other."""

    address: str
    token: str
    config: Config


Frontend: TypeAlias = Callable[[Serving], AbstractAsyncContextManager[str]]  # It yields its URL.


@dataclass(frozen=True)
class Controls:
    """How the program around the daemon works it: `perdure serve` by signals, and an application directly."""

    on_ready: Callable[[Serving], object]
    stopping: asyncio.Event = field(default_factory=asyncio.Event)
    reload_asked: asyncio.Event = field(default_factory=asyncio.Event)
    watcher: Watcher | None = None
    application: Application | None = None


def serve(
    config: Path | None = None, *, frontend: Frontend | None = None, reload: bool = False, **flags: Any
) -> None:
    """Run the daemon until SIGTERM or Ctrl-C. `flags` that are set override the keys under [server]."""
    controls = Controls(_on_ready, watcher=Watcher() if reload else None)

    def read_config() -> Config:
        return load_config(config).with_server(**{name: value for name, value in flags.items() if value})

    async def run_with_signals() -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, controls.stopping.set)
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, controls.reload_asked.set)
        await run(settings, read_config, folder, frontend, telemetry, controls)

    settings = read_config()
    configure_logging(settings.server.log_level, settings.server.log_format)
    folder = DataFolder((settings.server.data_dir or machine.data_dir()).absolute())
    with start_telemetry(settings.server) as telemetry, DataFolderLock(folder.path):
        uvloop.run(run_with_signals())


def _on_ready(serving: Serving) -> None:
    gc.freeze()  # What start-up made is there for good, and need not be searched for garbage.
    if serving.config.path is None:
        log.warning(
            "there is no perdure.toml here, so the only agent is the built-in one; `perdure init` writes one",
            folder=str(serving.config.folder),
        )


async def run(
    config: Config,
    read_config: Callable[[], Config],
    folder: DataFolder,
    frontend: Frontend | None,
    telemetry: Telemetry,
    controls: Controls,
) -> None:
    """The daemon itself, which leaves the process's signals and logging alone. Hold the folder's lock."""
    async with AsyncExitStack() as stack:
        listener = Listener(config.server)
        stack.push_async_callback(listener.stop)
        secret = folder.owner_secret()
        backend = await _start_backend(
            stack, config, folder, listener, secret, telemetry, controls.application
        )
        telemetry.watch(backend)
        await backend.scheduler.configure(config)
        await listener.start(backend)
        folder.publish_address(listener.local_address)
        console, serving = "", Serving(listener.local_address, secret, config)
        if frontend and config.server.web != "off":
            console = await stack.enter_async_context(frontend(serving))
            # An address that stands for every interface says nothing of how others reach this machine.
            if console and not config.server.web.startswith(("0.0.0.0:", "[::]:")):
                backend.access.callbacks.base_url = config.server.public_url or console
        controls.on_ready(serving)
        agents = list(backend.runtime.agents.names)
        log.info("ready", listen=listener.local_address, agents=agents, pid=os.getpid())
        await first_of(  # A chore that fails takes the daemon down, which is safer than half working.
            _drain_when(controls.stopping, backend),
            listener.keep_reporting_health(backend),
            _keep_reloading(controls, read_config, backend),
            *_chores(backend, config, controls, console),
        )
        backend.access.end_all_streams()
        await listener.stop()
    log.info("stopped")


async def _start_backend(
    stack: AsyncExitStack,
    config: Config,
    folder: DataFolder,
    listener: Listener,
    secret: str,
    telemetry: Telemetry,
    application: Application | None,
) -> Backend:
    settings = config.server
    postgres = None if settings.database else await stack.enter_async_context(EmbeddedPostgres(folder.path))
    url = postgres.dsn if postgres else _revealed(settings.database)
    hidden = [postgres.socket_dir] if postgres else []
    agents = await Agents.load(
        config, folder.path, hidden=hidden, outermost=telemetry.middleware, application=application
    )
    stack.push_async_callback(agents.aclose)
    await agents.start()

    database = await Database.connect(url, announce=config.webhook is not None, patience_s=None)
    stack.push_async_callback(database.close)
    await agents.pools.refresh(database)
    # Nobody else can reach an embedded database, so there is nobody to notify.
    listen_url = _revealed(settings.listen_database)
    notifier = Notifier(database, listen_url, enabled=settings.notifications and not postgres)
    changes = Changes(database, await stack.enter_async_context(notifier))
    replica = Replica(database, listener.advertised_address, settings.lease_ttl_s, folder.identity())
    runtime = Runtime(await stack.enter_async_context(replica), agents, changes, config)
    stack.push_async_callback(runtime.stop)

    callbacks = Callbacks(await callback_key(database), settings.public_url or "")
    runtime.callback_url = callbacks.url

    shared_secret = await relay_secret(database)
    relay = Relay(replica, shared_secret, listener.peer_credentials(), settings.tls_cert)
    stack.push_async_callback(relay.close)
    feeds = Feeds(runtime, relay, settings.poll_interval_s, ViewerMemory(config.limits.viewer_bytes))
    return Backend(
        runtime,
        feeds,
        Inbox(database, changes, settings.poll_interval_s),
        relay,
        Access(database, secret, shared_secret, callbacks, config),
        Eraser(runtime, feeds.close, folder.path, settings.retention_days),
        Indexer(database, settings.poll_interval_s),
        folder,
        Scheduler(runtime, config),
        Indexer(database, settings.poll_interval_s, meter_batches, "metering"),
        Dispatcher(runtime, settings.poll_interval_s),
    )


def _chores(
    backend: Backend, config: Config, controls: Controls, console: str
) -> Iterator[Coroutine[Any, Any, None]]:
    """The work that goes on beside the calls. None of it ends by itself."""
    runtime, settings = backend.runtime, config.server
    yield Claimer(runtime).keep_claiming()
    yield Failovers(runtime).keep_checking()
    yield keep_watching_executors(runtime, settings)
    yield runtime.budgets.keep_releasing(runtime.submit)
    yield backend.scheduler.keep_firing()
    yield backend.feeds.keep_fresh()
    yield backend.access.keep_checking()
    yield backend.eraser.keep_sweeping()
    yield backend.indexer.keep_indexing()
    yield backend.meter.keep_indexing()
    yield backend.folder.keep_watching_space()
    if controls.watcher:
        yield controls.watcher.keep_watching(runtime.agents.sources, controls.reload_asked.set)
    if config.webhook:
        database, link = runtime.replica.database, settings.public_url or console
        yield Announcer(database, config.webhook, settings.poll_interval_s, link).keep_announcing()


def _revealed(secret: SecretStr | None) -> str | None:
    return secret.get_secret_value() if secret else None


async def _drain_when(stopping: asyncio.Event, backend: Backend) -> None:
    await stopping.wait()
    stopping.clear()
    log.info("draining; signal again to stop at once", sessions=backend.runtime.owned)
    await first_of(backend.runtime.drain(), stopping.wait())


async def _keep_reloading(controls: Controls, read_config: Callable[[], Config], backend: Backend) -> None:
    watcher = controls.watcher or Watcher()
    while await controls.reload_asked.wait():
        controls.reload_asked.clear()
        try:
            config = read_config()
            await backend.runtime.reload(config)
        except Exception as error:  # Whatever is wrong with new files, it must not stop the running agents.
            watcher.has_failed = True
            problem = str(error) if isinstance(error, SetupError) else describe(error)
            log.error("the config was not reloaded, and the old agents stay", problem=problem)
        else:
            watcher.has_failed = False
            backend.access.reload(config)
            backend.feeds.memory.bytes_max = config.limits.viewer_bytes
            await backend.scheduler.configure(config)
            log.info("reloaded", agents=list(backend.runtime.agents.names))
