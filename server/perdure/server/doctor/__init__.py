"""`perdure doctor`: checks an installation as `serve` would find it. It changes nothing unless asked to."""

from collections.abc import AsyncIterator
from pathlib import Path

from perdure import machine
from perdure.machine import SetupError
from perdure.server.config import load_config
from perdure.server.doctor.agents import examine_agents
from perdure.server.doctor.database import examine_database
from perdure.server.doctor.findings import Finding as Finding
from perdure.server.doctor.issuers import examine_issuers


async def examine(
    config: Path | None, *, rebuild: bool = False, live: bool = False, **flags: object
) -> AsyncIterator[Finding]:
    """Yield each finding as it is made. `flags` that are set override the keys under [server]."""
    try:
        settings = load_config(config).with_server(**{name: value for name, value in flags.items() if value})
    except SetupError as error:
        yield Finding("config", "fault", str(error))
        return
    data_dir = (settings.server.data_dir or machine.data_dir()).absolute()
    async for finding in examine_agents(settings, data_dir, live=live):
        yield finding
    async for finding in examine_issuers(settings):
        yield finding
    async for finding in examine_database(settings, data_dir, rebuild=rebuild):
        yield finding
