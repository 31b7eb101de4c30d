"""A tool whose calls are offered to an executor elsewhere."""

from typing import Any

from perdure.kernel.interfaces.tool import Tool, ToolContext, declared, needs_approval
from perdure.kernel.types.errors import ToolError
from perdure.kernel.types.remote import REMOTE_TIMEOUT_S_MAX, RemoteToolSpec
from perdure.kernel.types.schemas import as_parameters
from perdure.kernel.types.text import dump_json, parse_object

_TIMEOUT_S = 600.0


class RemoteTool(Tool):
    """It runs on a worker of `pool` or, with none, in a frontend. The host may subclass it."""

    def __init__(self, spec: RemoteToolSpec, pool: str) -> None:
        self.pool, self.digest = pool, spec.digest
        self.name, self.description, self.version = spec.name, spec.description, spec.version
        self.parameters = as_parameters(parse_object(spec.parameters))
        self.timeout_s = spec.timeout_s or _TIMEOUT_S
        self.retry_safe, self.ask_if_unknown = spec.retry_safe, spec.ask_if_unknown
        self.paths, self.commands, self.needs_approval = spec.paths, spec.commands, spec.needs_approval

    def before_offer(self, ctx: ToolContext) -> str:
        """Called as an allowed call is about to park. Return the `traceparent` for its executor."""
        return ctx.state.turn_traceparent

    async def execute(self, input: dict[str, Any], ctx: ToolContext) -> object:
        raise ToolError(f"{self.name} runs in another process, so no tool or middleware can call it itself.")


def remote_spec(tool: Tool) -> RemoteToolSpec:
    """Describe a tool of this process to a daemon."""
    return RemoteToolSpec(
        tool.name,
        tool.description,
        dump_json(tool.parameters),
        min(tool.timeout_s or REMOTE_TIMEOUT_S_MAX, REMOTE_TIMEOUT_S_MAX),
        tool.retry_safe,
        tool.ask_if_unknown,
        declared(tool, "version"),
        declared(tool, "paths"),
        declared(tool, "commands"),
        needs_approval(tool),
    )
