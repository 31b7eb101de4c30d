"""An agent's tools that run elsewhere: those that its pools list, and those that a frontend declares."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from perdure.kernel import Context, Middleware, RemoteToolSpec, State, Tool, ToolContext, ToolError
from perdure.kernel.internal import RemoteTool, describe, dump_json
from perdure.server.agents.tool_settings import adjusted
from perdure.server.config import AgentConfig
from perdure.storage import Database
from perdure.storage.queries.executors import listed_tools
from perdure.tools.mcp.schemas import first_problem
from perdure.tools.subagents import current_traceparent

_UNGUARDED = "rules_without_tools"
_CHECK_CPU_S = 0.5  # A frontend's schema may be anyone's, and every other session waits while it is checked.


class PoolCatalog:
    """Every pool's tools, as this replica last read them."""

    def __init__(self) -> None:
        self.tools: dict[tuple[str, str], list[RemoteToolSpec]] = {}  # By tenant and pool.
        self.served: set[tuple[str, str, str]] = set()  # The tenant, pool and name of those with a worker.
        self.has_had_executors = False  # Then they must be watched, even if no agent has a use for them.
        self._by_digest: dict[str, RemoteToolSpec] = {}
        self._reads_begun = self._read_applied = 0

    async def refresh(self, database: Database) -> None:
        self._reads_begun += 1
        number, known = self._reads_begun, self._by_digest
        listed = await listed_tools(database, known)
        if number < self._read_applied:
            return
        self._read_applied = number
        self._by_digest = {it.digest: it.spec or known[it.digest] for it in listed}
        self.served = {(it.tenant, it.pool, it.name) for it in listed if it.workers}
        tools = defaultdict(list)
        for it in listed:
            tools[it.tenant, it.pool].append(self._by_digest[it.digest])
        self.tools = dict(tools)


class PoolTools(Middleware):
    """The tools that `tools = ["POOL/GLOB"]` names. Of two with one name, the agent gets the first."""

    def __init__(self, catalog: PoolCatalog, settings: AgentConfig) -> None:
        self._catalog, self._settings = catalog, settings
        self._globs = [(pool, glob) for pool, _, glob in (it.partition("/") for it in settings.pool_tools)]
        self._make = functools.lru_cache(1024)(self._make_tool)

    def admits(self, name: str) -> bool:
        return any(fnmatchcase(name, glob) for _, glob in self._globs)

    def listed_for(self, tenant: str) -> list[Tool]:
        tools: dict[str, Tool] = {}
        for pool, glob in self._globs:
            for spec in self._catalog.tools.get((tenant, pool), ()):
                if (
                    spec.name not in tools
                    and fnmatchcase(spec.name, glob)
                    and self._settings.offers(spec.name)
                ):
                    tools[spec.name] = self._make(spec, pool)
        return list(tools.values())

    async def tools(self, ctx: Context) -> Iterable[Tool]:
        tools = self.listed_for(ctx.tenant)
        self._warn_of_idle_rules(ctx, {tool.name for tool in tools})
        return tools

    def _make_tool(self, spec: RemoteToolSpec, pool: str) -> Tool:
        return _CheckedTool(spec, pool, self._settings, self._catalog)

    def _warn_of_idle_rules(self, ctx: Context, listed: set[str]) -> None:
        """A misspelt rule stops other configs at start, but a pool's tools are not known by then."""
        settings = self._settings
        if settings.client_tools or settings.subagents or settings.mcp_servers or settings.mcp_config:
            return
        named = [*settings.ask, *settings.deny, *(name for rule in settings.rules for name in rule.tool)]
        named = [name for name in named if settings.offers(name)]
        idle = [
            it for it in named if it not in listed and it not in ctx.plan.tools and not set(it) & set("*?[")
        ]
        if (idle or _UNGUARDED in ctx.state.custom) and ctx.state.custom.get(_UNGUARDED) != dump_json(idle):
            ctx.emit(_UNGUARDED, idle)
            for name in idle:
                ctx.warn(
                    f"A rule names {name!r}, which no worker has offered, so it guards nothing.", _UNGUARDED
                )


class ClientTools(Middleware):
    """The tools that a frontend last declared. It goes first, so that any other tool wins a name."""

    def __init__(self, settings: AgentConfig) -> None:
        self._make = functools.lru_cache(256)(lambda spec: _CheckedTool(spec, "", settings, None))

    def admits(self, name: str) -> bool:
        return "." not in name

    def declared_in(self, state: State) -> list[Tool]:
        return [self._make(spec) for spec in state.client_tools]

    async def tools(self, ctx: Context) -> Iterable[Tool]:
        return self.declared_in(ctx.state)


class _CheckedTool(RemoteTool):
    def __init__(
        self, spec: RemoteToolSpec, pool: str, settings: AgentConfig, catalog: PoolCatalog | None
    ) -> None:
        super().__init__(spec, pool)
        self._catalog = catalog
        self.ask_if_unknown &= bool(pool)  # A customer's frontend does not get to fill the staff's inbox.
        self.timeout_s, self.retry_safe, self.ask_if_unknown = adjusted(self, settings)
        self._accepted = ""  # A call is prepared again when its result comes.

    def validate(self, input: dict[str, Any]) -> dict[str, Any]:
        if (arguments := dump_json(input)) == self._accepted:
            return input
        try:
            problem = first_problem(self.parameters, input, math.inf if self.pool else _CHECK_CPU_S)
        except Exception as error:
            raise ToolError(f"The schema of {self.name} cannot be used: {describe(error)}") from None
        if problem:
            raise ToolError(f"Invalid arguments for {self.name}: {problem}")
        self._accepted = arguments if len(arguments) < 1_000 else ""
        return input

    def before_offer(self, ctx: ToolContext) -> str:
        if self._catalog and (ctx.tenant, self.pool, self.name) not in self._catalog.served:
            ctx.warn(
                f"No worker connected in the pool {self.pool!r} has {self.name}, so it waits.", "no_worker"
            )
        return current_traceparent() or super().before_offer(ctx)
