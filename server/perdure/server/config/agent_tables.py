"""The tables that describe agents and their models."""

# ruff: noqa: RUF012 (pydantic copies a default for each instance)

from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from perdure.kernel import Permission
from perdure.server.config import values
from perdure.server.config.mistakes import did_you_mean

HOSTING_KEYS = (
    "description",
    "workspace",
    "workspace_template",
    "workspace_setup",
    "sandbox",
    "subagents",
    "max_subagent_depth",
    "max_subagents",
    "second_person",
    "tenants",
    "client_tools",
)
"""What may stand beside `agent`. Everything else is the Python agent's own business."""


class ProviderConfig(values.Table):
    """`[providers.PREFIX]`: what all the models of one provider share."""

    max_concurrent: values.Count


class ModelConfig(values.Table):
    """`[models.NAME]`. An agent's table takes the same keys."""

    model: Annotated[str, Field(min_length=1)]
    base_url: values.Url | None = None
    api_key: values.Secret | None = None
    codec: Literal["native", "json", "react"] | None = None
    context_window: values.Count | None = None
    max_output_tokens: values.Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: int | None = None
    tool_choice: values.Name | None = None
    thinking_tokens: values.Count | None = None
    reasoning_effort: str | None = None
    idle_timeout_s: values.Amount | None = None
    takes_pdfs: bool | None = None
    headers: dict[str, values.Secret] = {}
    extra_body: dict[str, Any] = {}
    fallback: str | None = None


class EscalationConfig(values.Table):
    """One step of a rule's `escalate`."""

    after_s: values.Amount
    to: Annotated[values.Names, Field(min_length=1)]


class RuleConfig(values.Table):
    """`[[agents.NAME.rules]]`."""

    tool: Annotated[values.Names, Field(min_length=1)]
    decision: Permission
    when: dict[str, dict[str, Any]] | None = None
    id: str = ""
    reason: str = ""
    approvers: values.Names | None = None
    quorum: values.Count = 1
    escalate: list[EscalationConfig] = []


class SandboxConfig(values.Table):
    """`[agents.NAME.sandbox]`. `sandbox = "none"` is short for `kind = "none"`."""

    kind: Literal["bubblewrap", "none"] = "bubblewrap"
    network: bool = False
    readable: Annotated[list[values.AnyPath], values.OneOrMore] = []
    hidden: Annotated[list[values.AnyPath], values.OneOrMore] = []
    python: bool = False
    memory_mb: values.Count = 4096
    processes_max: values.Count = 512

    @model_validator(mode="after")
    def _none_has_no_limits(self) -> Self:
        if self.kind == "none" and (idle := sorted(self.model_fields_set - {"kind"})):
            raise ValueError(f'{idle[0]} has no effect with kind = "none", which confines nothing')
        return self


def _sandbox_table(value: object) -> object:
    kinds = ("bubblewrap", "none")
    if isinstance(value, dict | SandboxConfig):
        return value
    if value not in kinds:
        raise ValueError(f'must be "bubblewrap", "none" or a table.{did_you_mean(str(value), kinds)}')
    return {"kind": value}


class SetupConfig(values.Table):
    """`[agents.NAME.workspace_setup]`. A text is short for `command`."""

    command: Annotated[str, Field(min_length=1)]
    timeout_s: values.Amount = 600.0
    network: bool = False


def _setup_table(value: object) -> object:
    return {"command": value} if isinstance(value, str) else value


class McpServerConfig(values.Table):
    """`[agents.NAME.mcp_servers.SERVER]`. Its other keys are checked by `parse_mcp_servers`."""

    model_config = ConfigDict(extra="allow")

    env: dict[str, values.Secret] = {}
    headers: dict[str, values.Secret] = {}

    def revealed(self) -> dict[str, Any]:
        """The usual `mcpServers` entry, secrets and all."""
        tables = {"env": self.env, "headers": self.headers}
        return (self.model_extra or {}) | {
            key: {name: secret.get_secret_value() for name, secret in table.items()}
            for key, table in tables.items()
        }


class AgentConfig(ModelConfig):
    """`[agents.NAME]`."""

    model: Annotated[str, Field(min_length=1)] = "local"
    agent: values.Reference | None = None
    description: str = ""
    tenants: values.Names = []
    system: str = ""
    system_file: values.TextFile | None = None
    system_values: values.Names = []
    output_schema: values.JsonSchema | None = None
    middleware: Annotated[list[values.Reference], values.OneOrMore] = []
    lifespan: values.Reference | None = None

    tools: Annotated[list[values.ToolReference], values.OneOrMore] = []
    client_tools: bool = False
    retry_safe: values.Names = []
    ask_if_unknown: values.Names = []
    tool_timeout_s: values.Amount | None = None
    mcp_servers: dict[values.Name, McpServerConfig] = {}
    mcp_config: values.SecretFile | None = None
    skills: Annotated[list[values.Folder], values.OneOrMore] = []

    allow: values.Names = []
    ask: values.Names = []
    deny: values.Names = []
    rules: list[RuleConfig] = []
    default: Permission = "allow"
    approval_deadline_s: values.Amount | None = None
    second_person: bool = False

    retries: Annotated[int, Field(ge=0, le=100)] = 5
    max_turns: values.Count = 50
    max_parallel_tools: values.Count = 10
    max_tokens: values.Count | None = None
    max_cost_usd: values.Amount | None = None
    max_tasks: values.Count = 32

    workspace: values.Folder | None = None
    workspace_template: values.Folder | None = None
    workspace_setup: Annotated[SetupConfig | None, BeforeValidator(_setup_table)] = None
    workspace_instructions: str = "AGENTS.md"
    sandbox: Annotated[SandboxConfig, BeforeValidator(_sandbox_table)] = Field(default_factory=SandboxConfig)

    subagents: values.Names = []
    subagent_files: Annotated[list[values.AnyPath], values.OneOrMore] = []
    max_subagent_depth: values.Count = 3
    max_subagents: values.Count = 50

    @property
    def pool_tools(self) -> list[str]:
        """Those of `tools` that are written `POOL/GLOB`."""
        return [reference for reference in self.tools if "/" in reference]

    @property
    def has_remote_tools(self) -> bool:
        return bool(self.pool_tools or self.client_tools)

    @model_validator(mode="before")
    @classmethod
    def _take_usual_mcp_spelling(cls, table: object) -> object:
        if isinstance(table, dict) and "mcpServers" in table:
            if "mcp_servers" in table:
                raise ValueError("mcp_servers and mcpServers are the same key: keep one")
            return {"mcp_servers" if key == "mcpServers" else key: value for key, value in table.items()}
        return table

    @model_validator(mode="after")
    def _keys_go_together(self) -> Self:
        may_stand = {
            "agent",
            *HOSTING_KEYS,
            *(["tools"] if self.tools and self.tools == self.pool_tools else []),
        }
        if self.agent and (ignored := sorted(self.model_fields_set - may_stand)):
            raise ValueError(
                f"{ignored[0]} cannot stand beside agent. Set it on the Agent in Python; "
                f"the keys that can are {', '.join(HOSTING_KEYS)}"
            )
        if self.system and self.system_file:
            raise ValueError("give system (the prompt) or system_file (a file that holds it), not both")
        if self.workspace and self.workspace_template:
            raise ValueError("give workspace (one shared folder) or workspace_template (copied), not both")
        return self

    def offers(self, tool: str) -> bool:
        """Whether the agent has a tool that its table leads to."""
        return True


class SubagentConfig(AgentConfig):
    """An agent from one of `subagent_files`. It is its parent, less what the file takes away."""

    file: Path
    only_tools: tuple[str, ...] | None
    without_tools: tuple[str, ...]

    def offers(self, tool: str) -> bool:
        def is_among(globs: tuple[str, ...]) -> bool:
            return any(fnmatchcase(tool, glob) for glob in globs)

        return (self.only_tools is None or is_among(self.only_tools)) and not is_among(self.without_tools)
