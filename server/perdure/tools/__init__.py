"""Tools for real work: a workspace with files and a shell, its sandbox, MCP servers and skills.

All are ordinary kernel tools and middleware, and work the same in a library and in the daemon.
"""

from collections.abc import Mapping
from types import MappingProxyType

from perdure.kernel import Tool
from perdure.tools.bubblewrap import BubblewrapSandbox
from perdure.tools.changes import as_events, files_at
from perdure.tools.definitions.instructions import WorkspaceInstructions
from perdure.tools.files import delete_file, edit_file, read_file, write_file
from perdure.tools.git.patches import as_patch
from perdure.tools.mcp.config import McpServer, load_mcp_config, parse_mcp_servers
from perdure.tools.mcp.tools import McpTools
from perdure.tools.permissions import with_builtin_defaults
from perdure.tools.planning import ask_user, task_list
from perdure.tools.processes import CommandResult, run_command
from perdure.tools.search import glob, grep
from perdure.tools.setup import Setup
from perdure.tools.shell import bash, bash_output, bash_stop
from perdure.tools.skills import Skills
from perdure.tools.waiting import sleep, wait_for_signal
from perdure.tools.workspace import Workspace, workspace_path

_TOOLS: tuple[Tool, ...] = (
    *(read_file, write_file, edit_file, delete_file, glob, grep),
    *(bash, bash_output, bash_stop, task_list, ask_user, sleep, wait_for_signal),
)
BUILTIN_TOOLS: Mapping[str, Tool] = MappingProxyType({tool.name: tool for tool in _TOOLS})

__all__ = [
    "BUILTIN_TOOLS",
    "BubblewrapSandbox",
    "CommandResult",
    "McpServer",
    "McpTools",
    "Setup",
    "Skills",
    "Workspace",
    "WorkspaceInstructions",
    "as_events",
    "as_patch",
    "files_at",
    "load_mcp_config",
    "parse_mcp_servers",
    "run_command",
    "with_builtin_defaults",
    "workspace_path",
]
