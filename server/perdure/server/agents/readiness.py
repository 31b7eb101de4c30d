"""What is checked and opened before a config's agents take their first session."""

from collections.abc import Sequence

from perdure.kernel.internal import describe
from perdure.machine import SetupError
from perdure.machine.logs import get_logger
from perdure.server.agents.assembly import Site
from perdure.server.config import Config
from perdure.tools import BubblewrapSandbox

_log = get_logger()


async def open_lifespans(site: Site) -> None:
    for name, lifespan in site.lifespans.values():
        site.resources.get(lifespan, lambda: lifespan)  # noqa: B023
        try:
            await lifespan.open()
        except Exception as error:
            raise site.config.mistake("agents", name, "lifespan", problem=describe(error)) from error


async def check_sandbox(config: Config, with_commands: Sequence[str]) -> None:
    if with_commands:
        try:
            await BubblewrapSandbox.check()
        except SetupError as error:
            what = "a set-up command" if config.agents[with_commands[0]].workspace_setup else "bash"
            raise config.mistake("agents", with_commands[0], problem=f"it has {what}. {error}") from None


def warn_of_secrets_in_reach(config: Config) -> None:
    """The file tools and the sandbox hide them, but an MCP server or a tool of the user's may read them."""
    for name, agent in config.agents.items():
        folder = agent.workspace or agent.workspace_template
        if files := [str(file) for file in config.secret_files if folder and file.is_relative_to(folder)]:
            _log.warning("an agent's workspace holds the config or its secrets", agent=name, files=files)
