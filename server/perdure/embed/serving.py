"""Starting and stopping the daemon around a block of an application's code."""

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from perdure import machine
from perdure.client import Client
from perdure.embed import frontend, scripted
from perdure.kernel import Agent, User
from perdure.machine.logs import diverted_to, get_logger
from perdure.server import daemon
from perdure.server.agents.application import GIVEN_IN_CODE, Application
from perdure.server.config import Config, load_config
from perdure.server.data_folder import DataFolder
from perdure.server.observability.logs import standard_logger
from perdure.server.observability.telemetry import applications_telemetry

_DEFAULTS = {"listen": "127.0.0.1:0", "web": "off"}  # An application has ports of its own to think of.

log = get_logger()


@dataclass(frozen=True)
class Daemon:
    """A daemon in this process. `client` has its admin token, and is closed along with it."""

    client: Client
    address: str
    token: str = field(repr=False)
    _serving: daemon.Serving = field(repr=False)

    def connect(self, token: str | None = None, *, user: User | str | None = None) -> Client:
        """Make another client, with another `token` or to act for a `user`. The caller closes it."""
        return frontend.connect(self._serving, self.token if token is None else token, user=user)


@contextlib.asynccontextmanager
async def serve(
    config: str | Path | None = None,
    *,
    agents: Mapping[str, Agent[Any]] | None = None,
    **server: Any,
) -> AsyncIterator[Daemon]:
    """Run the daemon on this event loop for the length of the block, and then drain it as SIGTERM would.

    It handles no signal and configures no logging. It raises `SetupError` if it cannot start. If it fails
    later, that is logged at once and raised as the block ends.

    Args:
        config: The config file. By default `perdure.toml`, if this folder has one.
        agents: Agents made in code, by name. The config may have others.
        server: Keys that override those under `[server]`, such as `database` and `data_dir`. Unless they
            are set, `listen` is any free port on loopback and `web` is off.
    """
    application = Application(dict(agents or {}), scripted.current.model if scripted.current else None)
    settings = _settings(Path(config) if config else None, application, server)
    folder = DataFolder((settings.server.data_dir or machine.data_dir()).absolute())
    ready: asyncio.Future[daemon.Serving] = asyncio.get_running_loop().create_future()
    controls = daemon.Controls(ready.set_result, application=application)
    with diverted_to(standard_logger()), machine.DataFolderLock(folder.path):
        work = daemon.run(
            settings, lambda: settings, folder, frontend.console, applications_telemetry(), controls
        )
        running = asyncio.create_task(work, context=contextvars.Context())
        try:
            first: list[asyncio.Future[Any]] = [ready, running]
            await asyncio.wait(first, return_when=asyncio.FIRST_COMPLETED)
            if running.done():
                running.result()
            running.add_done_callback(_log_failure)
            serving = ready.result()
            async with frontend.connect(serving, serving.token) as client:
                yield Daemon(client, serving.address, serving.token, serving)
        finally:
            if not ready.done():
                running.cancel()
            controls.stopping.set()
            await _until_stopped(running)


def _settings(path: Path | None, application: Application, server: Mapping[str, Any]) -> Config:
    for name, agent in application.agents.items():
        if not isinstance(agent, Agent):
            raise TypeError(f"agents[{name!r}] must be an Agent, not {agent!r:.200}")

    def edit(document: dict[str, Any]) -> None:
        for name in application.agents:
            tables = document.setdefault("agents", {})
            if isinstance(tables, dict) and isinstance(table := tables.setdefault(name, {}), dict):
                table["agent"] = GIVEN_IN_CODE
        if scripted.current:
            scripted.cut_off(document)

    config = load_config(path, edit)
    unset = {key: value for key, value in _DEFAULTS.items() if key not in config.server.model_fields_set}
    given = {key: value for key, value in server.items() if value is not None}
    config = config.with_server(**unset | given)
    return scripted.current.confine(config) if scripted.current else config


async def _until_stopped(running: asyncio.Task[None]) -> None:
    """A cancellation cuts the drain short. The folder's lock is still held until all has stopped."""
    try:
        await asyncio.wait([running])
    except asyncio.CancelledError:
        running.cancel()
        await asyncio.wait([running])
        raise
    if not running.cancelled():
        running.result()


def _log_failure(running: asyncio.Task[None]) -> None:
    if not running.cancelled() and (error := running.exception()):
        log.error("the daemon has failed, and runs no more sessions", exc_info=error)
