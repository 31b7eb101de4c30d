"""The daemon's agents, by name."""

import asyncio
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from perdure.kernel import (
    Agent,
    Middleware,
    RefusedError,
    RemoteToolSpec,
    State,
    Tool,
    ToolSpec,
    compose_policies,
    to_tool_spec,
)
from perdure.kernel.internal import Plan
from perdure.providers import Provider
from perdure.server.access import DEFAULT_TENANT
from perdure.server.agents.application import Application
from perdure.server.agents.assembly import HostedAgent, Site
from perdure.server.agents.models import Models
from perdure.server.agents.modules import UserModules
from perdure.server.agents.readiness import check_sandbox, open_lifespans, warn_of_secrets_in_reach
from perdure.server.agents.remote import PoolCatalog, PoolTools
from perdure.server.agents.replay import replaying
from perdure.server.agents.resources import Resources, Retirement
from perdure.server.agents.rules import check_rules
from perdure.server.agents.stand_in import stand_in, would_spoil_work
from perdure.server.agents.subagent_files import with_subagent_files
from perdure.server.config import AgentConfig, Config
from perdure.server.config.agent_tables import SubagentConfig
from perdure.server.config.mistakes import not_among
from perdure.tools import McpTools, Workspace

_MCP_WAIT_S = 3.0
_Variant = tuple[str, str, tuple[str, ...]]  # An agent, a model in place of its own, and its ancestors.


@dataclass(frozen=True, slots=True)
class AgentInfo:
    """What a client is told of an agent."""

    name: str
    description: str
    model: str
    tools: tuple[ToolSpec, ...]
    context_window: int | None


class Agents:
    """The agents and models that a config names. Make one with `load`."""

    _site: Site
    _hosted: dict[str, HostedAgent]

    def __init__(
        self,
        data_dir: Path,
        hidden: Sequence[Path],
        outermost: Sequence[Middleware],
        application: Application | None = None,
    ) -> None:
        self._application = application
        self.pools = PoolCatalog()
        self._data_dir = data_dir
        self._hidden = tuple(hidden)
        self._retirement = Retirement()
        self._outermost = (*outermost, self._retirement)
        self._changing = asyncio.Lock()
        self._variants: dict[_Variant, tuple[list[Agent[Any]], Agent[Any]]] = {}

    @classmethod
    async def load(
        cls,
        config: Config,
        data_dir: Path,
        *,
        hidden: Sequence[Path] = (),
        outermost: Sequence[Middleware] = (),
        application: Application | None = None,
    ) -> Self:
        """Build the agents, or raise `SetupError`. No model, MCP server or lifespan is started yet.

        Sandboxes hide `data_dir`, `hidden` and the config's secrets. `outermost` wraps every agent.
        """
        agents = cls(data_dir, hidden, outermost, application)
        await agents._build(config, None)
        return agents

    async def start(self) -> None:
        """Open the agents' lifespans, or raise `SetupError`. A reload opens its own."""
        await open_lifespans(self._site)

    async def reload(self, config: Config) -> None:
        """Swap in all of `config`'s agents, from each session's next turn, or raise and keep the old ones.

        The user's modules are read again. Models and MCP servers whose settings are the same stay up; the
        others are closed once the sessions that were running have come to rest.
        """
        async with self._changing:
            await self._build(config, old := self._site.resources)
            self._retirement.close_when_unused(old.closers(kept_by=self._site.resources))

    async def aclose(self) -> None:
        """Close connections, and stop local models and MCP servers."""
        async with self._changing:
            self._retirement.close_when_unused(self._site.resources.closers())
            await self._retirement.aclose()
            self._site.modules.forget()

    def sources(self) -> tuple[Config, list[Path]]:
        """The config in use, and the files of the user's modules."""
        return self._site.config, self._site.modules.files()

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._hosted)

    @property
    def default(self) -> str:
        """The agent for a client that names none: the only one, or the one named `default`, else empty."""
        names = [name for name, it in self._hosted.items() if not isinstance(it.settings, SubagentConfig)]
        return names[0] if len(names) == 1 else "default" if "default" in names else ""

    @property
    def models(self) -> tuple[str, ...]:
        """The models that a client may choose. It can never name one that the config does not."""
        return tuple(self._site.models.choices)

    def resolve(self, name: str) -> str:
        """Return `name`, or the default if it is empty. Raise `RefusedError` if there is no such agent."""
        if not (name := name or self.default):
            raise RefusedError("not_found", f"name an agent. The agents are: {', '.join(self.names)}.")
        if name not in self._hosted:
            raise RefusedError("not_found", not_among(name, self.names, "agent"))
        return name

    def model(self, name: str) -> Provider:
        """Return the provider for one of `models`, or raise `RefusedError`."""
        if name not in self._site.models.choices:
            raise RefusedError("not_found", not_among(name, self.models, "model"))
        return self._site.models.choices[name].provider

    def settings(self, name: str) -> AgentConfig:
        return self._site.config.agents[self.resolve(name)]

    def workspace(self, name: str) -> Workspace:
        return self._hosted[self.resolve(name)].workspace

    def require_open(self, name: str, tenant: str) -> None:
        """Refuse an agent that is closed to the tenant. One that this replica lacks passes."""
        if name in self.names and not self.serves(name, tenant):
            problem = f"the agent {name!r} is not open to tenant {tenant!r}"
            raise RefusedError("forbidden", f"{problem}; the config's `tenants` key says who may use it")

    def serves(self, name: str, tenant: str) -> bool:
        """Whether the agent, and every agent that it can hand work to, is open to the tenant."""
        reached, waiting = set(), {name}
        while waiting:
            reached.add(name := waiting.pop())
            settings = self.settings(name)
            # In a folder that all its sessions share, tenants would see each other's files.
            tenants = settings.tenants or [DEFAULT_TENANT if self.workspace(name).folder else tenant]
            if tenant not in tenants:
                return False
            waiting |= set(settings.subagents) - reached
        return True

    @property
    def have_remote_tools(self) -> bool:
        return any(settings.has_remote_tools for settings in self._site.config.agents.values())

    def pool_names(self, tenant: str = "") -> set[str]:
        tables = [self.settings(name) for name in self.names if not tenant or self.serves(name, tenant)]
        return {reference.partition("/")[0] for table in tables for reference in table.pool_tools}

    def check_client_tools(self, name: str, tenant: str, tools: Sequence[RemoteToolSpec]) -> None:
        """A replica that lacks the agent lets them pass. The one that runs it offers only what it may."""
        if hosted := self._hosted.get(name):
            if not hosted.settings.client_tools:
                raise RefusedError(
                    "forbidden", f"the agent {name!r} takes no frontend's tools; set client_tools = true"
                )
            agent = hosted.agent()
            taken = {*agent.plan().tools, *(tool.name for tool in _pool_tools(agent, tenant)), "read_spilled"}
            for tool in tools:
                if tool.name in taken or "." in tool.name:  # An MCP server's tools have a dot in their names.
                    raise RefusedError("invalid", f"the name {tool.name!r} is kept for the agent's own tools")

    def needs_second_person(self, state: State) -> bool:
        """Whether the session's agent, or one above it, bars whoever started the work from approving it."""
        lineage = (state.agent, *(state.created.ancestor_agents if state.created else ()))
        return any(self.settings(name).second_person for name in lineage if name in self._hosted)

    async def describe(self, names: Sequence[str], tenant: str = DEFAULT_TENANT) -> list[AgentInfo]:
        """This starts the agents' MCP servers, which alone know their tools."""
        return await asyncio.gather(*(_describe(self._hosted[name], tenant) for name in names))

    def agent_for(self, state: State) -> Agent[Any]:
        """The agent that runs a session's next turn: on the session's model, under its ancestors' rules.

        Raise `RefusedError` if the agent, the model or an ancestor's agent is missing here, or unusable.
        """
        agent, recording = self._configured_for(state), state.created and state.created.recording
        return replaying(agent, recording) if recording else agent

    def plan_for(self, state: State, *, driving: bool) -> Plan:
        """The plan of `agent_for`. If the agent is here but cannot run the session, one that ends its run."""
        try:
            agent = self.agent_for(state)
        except RefusedError as refusal:
            # Another replica may have the agent, or a repaired config.
            if state.agent not in self._hosted or would_spoil_work(state, driving):
                raise
            agent = stand_in(str(refusal), self._outermost)
        return agent.plan(durable=True).for_run(state)

    def _configured_for(self, state: State) -> Agent[Any]:
        name = state.agent or self.default
        ancestors = state.created.ancestor_agents if state.created else ()
        agent = self._require(name, "this session's agent").agent()
        if not (state.model or ancestors):
            return agent
        sources = [agent, *(self._require(name, "the agent that delegated").agent() for name in ancestors)]
        variant = (name, state.model, ancestors)
        if variant not in self._variants or self._variants[variant][0] != sources:
            self._variants[variant] = sources, self._vary(agent, *variant)
        return self._variants[variant][1]

    def _require(self, name: str, role: str) -> HostedAgent:
        if hosted := self._hosted.get(name):
            return hosted
        raise RefusedError("state", f"{role}, {name!r}, is not configured here. Put it back in the config.")

    def _vary(self, agent: Agent[Any], name: str, model_name: str, ancestors: Sequence[str]) -> Agent[Any]:
        changes: dict[str, Any] = {}
        settings = self._site.config.agents[name]
        if model_name and (settings.agent or model_name != settings.model):
            if not (model := self._site.models.choices.get(model_name)):
                raise RefusedError(
                    "state",
                    f"this session's model, {model_name!r}, is not configured here. "
                    "Put it back in the config, or switch the session to another.",
                )
            changes.update(model=model.provider, codec=model.codec())
        if ancestors:
            inherited = (self._hosted[ancestor].policy_for_descendant(agent) for ancestor in ancestors)
            changes["policy"] = compose_policies(*filter(None, [agent.policy, *inherited]))
            max_depth = min(self._site.config.agents[ancestor].max_subagent_depth for ancestor in ancestors)
            changes["tools"] = self._hosted[name].tools_within(max_depth)
        return replace(agent, **changes)

    async def _build(self, config: Config, earlier: Resources | None) -> None:
        config = await asyncio.to_thread(with_subagent_files, config)
        inside = self._application
        modules, resources = UserModules(config, shared=bool(inside)), Resources(earlier, adopts=not inside)
        models = Models(config, resources, inside.model if inside else None)
        workspaces = self._data_dir / "workspaces"
        hidden = (self._data_dir, *self._hidden, *config.secret_files)
        site = Site(
            config,
            modules,
            resources,
            models,
            workspaces,
            hidden,
            self._outermost,
            self.pools,
            given=inside.agents if inside else {},
        )
        try:
            with modules.afresh():
                # In a thread, as a slow import would otherwise stop the heartbeats that keep our leases.
                hosted = await asyncio.to_thread(
                    lambda: {name: HostedAgent(name, site) for name in config.agents}
                )
                check_rules(config, {name: agent.toolkit() for name, agent in hosted.items()})
                await check_sandbox(
                    config, [name for name, agent in hosted.items() if agent.needs_bubblewrap]
                )
                if earlier:
                    await open_lifespans(site)
        except BaseException:
            resources.adopt(*modules.closable())
            self._retirement.close_when_unused(resources.closers(kept_by=earlier))
            raise
        resources.adopt(*modules.closable())
        warn_of_secrets_in_reach(config)
        self._site, self._hosted, self._variants = site, hosted, {}


async def _describe(hosted: HostedAgent, tenant: str) -> AgentInfo:
    agent = hosted.agent()
    layers = [layer for layer in agent.middleware if isinstance(layer, McpTools)]
    remote = await asyncio.gather(*(layer.known_tools(_MCP_WAIT_S) for layer in layers))
    tools = tuple(map(to_tool_spec, itertools.chain(agent.tools, _pool_tools(agent, tenant), *remote)))
    window = getattr(agent.model, "context_window", None)
    return AgentInfo(hosted.name, hosted.settings.description, agent.model.id, tools, window)


def _pool_tools(agent: Agent[Any], tenant: str) -> list[Tool]:
    layers, own = [layer for layer in agent.middleware if isinstance(layer, PoolTools)], agent.plan().tools
    return [tool for layer in layers for tool in layer.listed_for(tenant) if tool.name not in own]
