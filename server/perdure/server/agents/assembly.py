"""Builds one hosted agent from its table."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from perdure.kernel import (
    Agent,
    Middleware,
    PermissionPolicy,
    RefusedError,
    Sandbox,
    SystemValues,
    Tool,
    compose_policies,
)
from perdure.kernel.internal import Lifespan, NoopSandbox, Plan, Retry, describe, to_tool, tools_named_by
from perdure.server.agents.mcp import HostedMcpTools, mcp_servers
from perdure.server.agents.models import Models
from perdure.server.agents.modules import UserModules
from perdure.server.agents.remote import ClientTools, PoolCatalog, PoolTools
from perdure.server.agents.resources import Resources
from perdure.server.agents.rules import Toolkit, configured_policy, inherited_policy
from perdure.server.agents.subagent_files import OfferedToolsOnly, subagents_tools
from perdure.server.agents.tool_settings import builtin_names, with_settings
from perdure.server.config import Config
from perdure.server.config.agent_tables import SubagentConfig
from perdure.server.config.mistakes import not_among
from perdure.tools import (
    BUILTIN_TOOLS,
    BubblewrapSandbox,
    Setup,
    Skills,
    Workspace,
    WorkspaceInstructions,
    with_builtin_defaults,
)
from perdure.tools.subagents import subagent_tool

_RETRY_DELAY_S = (0.5, 30.0)  # Nobody may be there to send the input again, so ride out a short outage.


@dataclass(frozen=True, slots=True)
class Site:
    """What all the agents of one config are built with."""

    config: Config
    modules: UserModules
    resources: Resources
    models: Models
    workspaces: Path
    hidden: Sequence[Path]
    outermost: Sequence[Middleware]
    pools: PoolCatalog
    given: Mapping[str, Agent[Any]] = field(default_factory=dict, kw_only=True)  # An application's own.
    lifespans: dict[object, tuple[str, Lifespan]] = field(default_factory=dict, kw_only=True)
    """By function, as agents that name the same one share its value. Each has its first agent's name."""


class HostedAgent:
    """An agent from the config or from Python, with the parts that the daemon adds to every agent."""

    def __init__(self, name: str, site: Site) -> None:
        self.name = name
        self.settings = settings = site.config.agents[name]
        self._site = site
        self._sandbox = self._make_sandbox()
        with self._blaming("workspace_setup"):
            self._setup = self._make_setup()
        with self._blaming("workspace" if settings.workspace else "workspace_template"):
            self.workspace = self._make_workspace(settings.workspace_template, settings.workspace)
        self._mcp_servers = mcp_servers(site.config, name)
        self._source: Callable[[], object]
        if name in site.given:
            self._source = lambda: site.given[name]
        elif settings.agent:
            with self._blaming("agent"):
                self._source = site.modules.find(settings.agent)
        else:
            configured = self._from_settings()
            self._source = lambda: configured
        with self._blaming("agent" if settings.agent else "tools"):
            self._plan, self._agent = self._host(self._bare())

    def agent(self) -> Agent[Any]:
        """The agent as it stands. It is the same object until the user's code changes a part of theirs."""
        if self.settings.agent:
            try:
                if (bare := self._bare()).plan() is not self._plan:
                    self._plan, self._agent = self._host(bare)
            except Exception as error:
                raise RefusedError(
                    "state", f"the agent {self.name!r} was changed and is unusable: {error}"
                ) from None
        return self._agent

    def policy_for_descendant(self, descendant: Agent[Any]) -> PermissionPolicy | None:
        """What this agent's own rules forbid or ask about, to be applied to a subagent."""
        own = _own_policy(self._plan)
        return None if own is None else inherited_policy(own, builtin_names(descendant.tools))

    def tools_within(self, max_depth: int) -> Sequence[object]:
        """The agent's tools, for where an ancestor allows subagents only `max_depth` deep."""
        if not self.settings.subagents:
            return self._agent.tools
        max_depth = min(max_depth, self.settings.max_subagent_depth)
        return [*self._plan.tools.values(), self._subagent_tool(max_depth)]

    def toolkit(self) -> Toolkit:
        gates = self._plan.gates if self.settings.agent else []
        named = [name for gate in gates for name in tools_named_by(gate.policy)]
        prefixes = [f"{server}." for server in self._mcp_servers]
        return Toolkit(self._agent.plan().tools, [""] if self.settings.has_remote_tools else prefixes, named)

    @property
    def needs_bubblewrap(self) -> bool:
        agent, setup = self._agent, self.workspace.setup
        if setup and isinstance(setup.sandbox, BubblewrapSandbox):
            return True
        return "bash" in builtin_names(agent.tools) and isinstance(agent.sandbox, BubblewrapSandbox)

    def _bare(self) -> Agent[Any]:
        if not isinstance(agent := self._source(), Agent):
            raise ValueError(f"{self.settings.agent} is a {type(agent).__name__}, not an Agent")
        return agent

    def _host(self, bare: Agent[Any]) -> tuple[Plan, Agent[Any]]:
        plan, settings = bare.plan(), self.settings
        if settings.agent:
            self._site.resources.adopt(bare.model, *bare.middleware, *bare.tools)
        tools = list(plan.tools.values())
        if settings.subagents:
            tools.append(self._subagent_tool(settings.max_subagent_depth))
        builtins = builtin_names(tools)
        # The daemon must know where a session's files are, to restore and erase them.
        layers = [layer for layer in bare.middleware if not isinstance(layer, Workspace)]
        if len(layers) < len(bare.middleware) and not (settings.workspace or settings.workspace_template):
            theirs = next(layer for layer in bare.middleware if isinstance(layer, Workspace))
            self.workspace = self._make_workspace(
                theirs.template, theirs.folder, *theirs.hidden, setup=theirs.setup
            )
        if settings.pool_tools:
            layers.insert(0, PoolTools(self._site.pools, settings))
        if settings.client_tools:
            layers.insert(0, ClientTools(settings))
        if not any(isinstance(layer, Retry) for layer in layers):
            layers.append(Retry(settings.retries, *_RETRY_DELAY_S))
        # A rule in a gate of the user's own names a built-in tool as well as one in `policy` does.
        policy = _own_policy(plan) if builtins else bare.policy
        model = self._site.models.scripted
        return plan, replace(
            bare,
            model=model.provider if model else bare.model,
            codec=model.codec() if model else bare.codec,
            lifespan=self._shared(bare.lifespan) if isinstance(bare.lifespan, Lifespan) else None,
            name=self.name,
            tools=tools,
            middleware=[*self._site.outermost, self.workspace, *layers],
            sandbox=self._sandbox if isinstance(bare.sandbox, NoopSandbox) else bare.sandbox,
            policy=with_builtin_defaults(policy, builtins),
        )

    def _shared(self, own: Lifespan) -> Lifespan:
        return self._site.lifespans.setdefault(own.function, (self.name, Lifespan(own.function)))[1]

    def _subagent_tool(self, max_depth: int) -> Tool:
        about = {name: self._site.config.agents[name].description for name in self.settings.subagents}
        return subagent_tool(about, max_depth=max_depth, max_count=self.settings.max_subagents)

    def _from_settings(self) -> Agent[Any]:
        settings, model = self.settings, self._site.models.of_agent[self.name]
        with self._blaming("middleware"):
            middleware = [self._find_middleware(reference) for reference in settings.middleware]
        with self._blaming("workspace_instructions"):
            has_files = settings.workspace or settings.workspace_template or settings.workspace_setup
            is_wanted = has_files or "workspace_instructions" in settings.model_fields_set
            if is_wanted and settings.workspace_instructions:
                middleware.insert(0, WorkspaceInstructions(settings.workspace_instructions))
        with self._blaming("system_values"):
            middleware += [SystemValues(*settings.system_values)] if settings.system_values else []
        with self._blaming("lifespan"):
            function: Any = settings.lifespan and self._site.modules.find(settings.lifespan)()
            lifespan = Lifespan(function) if settings.lifespan else None
        policy = configured_policy(self._site.config, self.name)
        if self._mcp_servers:
            middleware.append(HostedMcpTools(self._mcp_servers, settings, self._site.resources))
        with self._blaming("skills"):
            skills = Skills(settings.skills)
        prompts = settings.system_file or settings.system, skills.prompt * settings.offers("load_skill")
        own = [reference for reference in settings.tools if reference not in settings.pool_tools]
        with self._blaming("tools"):
            tools = [*map(self._find_tool, own), *([skills.tool] if settings.skills else [])]
            if isinstance(settings, SubagentConfig):
                tools = subagents_tools(settings, tools, self._mcp_servers)
                middleware.insert(0, OfferedToolsOnly(settings))
            return Agent(
                model.provider,
                codec=model.codec(),
                system="\n\n".join(filter(None, prompts)),
                tools=[with_settings(tool, settings) for tool in tools],
                middleware=middleware,
                lifespan=lifespan,
                output=settings.output_schema,
                policy=policy,
                max_turns=settings.max_turns,
                max_parallel_tools=settings.max_parallel_tools,
                max_tokens=settings.max_tokens,
                max_cost_usd=settings.max_cost_usd,
                max_tasks=settings.max_tasks,
                approval_deadline_s=settings.approval_deadline_s,
            )

    def _find_tool(self, reference: str) -> Tool:
        if reference in BUILTIN_TOOLS:
            return BUILTIN_TOOLS[reference]
        if reference == "subagent":
            raise ValueError("an agent gets the subagent tool by naming other agents in subagents")
        if ":" not in reference:
            unknown = not_among(reference, BUILTIN_TOOLS, "built-in tool")
            raise ValueError(f'{unknown} One of your own is written "module:attribute"')
        value: Any = self._site.modules.find(reference)()
        try:
            if isinstance(value, type):
                raise TypeError("it is a class: name an instance, or a function")
            self._site.resources.adopt(value)
            return to_tool(value)
        except Exception as error:
            raise ValueError(f"{reference} cannot be a tool: {describe(error)}") from None

    def _find_middleware(self, reference: str) -> Middleware:
        layer = self._site.modules.find(reference)()
        if not isinstance(layer, Middleware):
            raise ValueError(f"{reference} is not an instance of a subclass of Middleware")
        self._site.resources.adopt(layer)
        return layer

    def _make_workspace(
        self, template: Path | None, folder: Path | None, *hidden: Path, setup: Setup | None = None
    ) -> Workspace:
        site = self._site
        # `.env` even where there is none, since a reload would read one that an agent wrote.
        own_files = [site.config.path, site.config.folder / ".env"] if site.config.path else []
        hidden += (*own_files, *site.config.secret_files)
        return Workspace(
            site.workspaces,
            template=template,
            folder=folder,
            hidden=hidden,
            setup=self._setup or setup,
            copies_parent=isinstance(self.settings, SubagentConfig),
        )

    def _make_setup(self) -> Setup | None:
        if not (setup := self.settings.workspace_setup):
            return None
        return Setup(setup.command, self._make_sandbox(network=setup.network), setup.timeout_s)

    def _make_sandbox(self, *, network: bool = False) -> Sandbox:
        sandbox = self.settings.sandbox.model_copy(update={"network": True} if network else {})
        if sandbox.kind == "none":
            return NoopSandbox()
        with self._blaming("sandbox"):
            hidden = [*self._site.hidden, *sandbox.hidden]
            return BubblewrapSandbox(hidden=hidden, **sandbox.model_dump(exclude={"kind", "hidden"}))

    @contextlib.contextmanager
    def _blaming(self, *key: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The user's code may raise anything, and a reload must survive it.
            problem = str(error) if isinstance(error, ValueError) else describe(error)
            raise self._site.config.mistake("agents", self.name, *key, problem=problem) from error


def _own_policy(plan: Plan) -> PermissionPolicy | None:
    policies = [gate.policy for gate in plan.gates]
    return compose_policies(*policies) if len(policies) > 1 else next(iter(policies), None)
