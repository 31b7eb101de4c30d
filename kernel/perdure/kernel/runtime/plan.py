"""An agent's parts, fixed for one turn, so that swapping one never changes a turn half way."""

import copy
import difflib
import warnings
from dataclasses import replace
from typing import Any

from perdure.kernel.codecs.output import OutputFormat
from perdure.kernel.core.limits import Limits
from perdure.kernel.core.state import State
from perdure.kernel.interfaces.contexts import Context
from perdure.kernel.interfaces.handle import Parts
from perdure.kernel.interfaces.lifespan import Lifespan
from perdure.kernel.interfaces.middleware import Middleware, awaitable_hooks, hooks
from perdure.kernel.interfaces.tool import Tool
from perdure.kernel.permissions.gate import PermissionGate, check_reparsed
from perdure.kernel.permissions.policies import tools_named_by
from perdure.kernel.runtime.parts import AgentParts, Until, check_parts, checked_until
from perdure.kernel.tools.functions import to_tool, to_tool_spec
from perdure.kernel.types.model import ToolSpec
from perdure.kernel.types.redaction import Redactor, default_redactor
from perdure.kernel.types.text import clean_text
from perdure.kernel.window.compacting import compaction

WINDOW_TOKENS_UNKNOWN = 32_000


class Plan(Parts):
    def __init__(
        self, agent: AgentParts[Any], *, durable: bool, output: Any, until: Until | None = None
    ) -> None:
        check_parts(agent)
        self.check_reparsed = check_reparsed
        self.name = agent.name
        self.model = agent.model
        self.codec = agent.codec
        self.sandbox = agent.sandbox
        self.compactor = agent.compactor
        self._own_system = agent.system
        self._hold_answers_to(OutputFormat(output))
        self.max_repairs = agent.max_repairs
        self.callback_url = agent.callback_url
        self.max_tasks = agent.max_tasks
        self.task_timeout_s = agent.task_timeout_s
        self.approval_deadline_s = agent.approval_deadline_s

        self.tools: dict[str, Tool] = {}
        for tool in map(to_tool, agent.tools):
            if self.tools.setdefault(tool.name, tool) is not tool:
                raise ValueError(f"two tools are named {tool.name!r}")
        self._specs = tuple(map(to_tool_spec, self.tools.values()))

        layers = list(agent.middleware)
        if isinstance(agent.lifespan, Lifespan):
            layers.insert(0, agent.lifespan)
        if agent.compactor is not None:
            layers.append(
                agent.compactor if isinstance(agent.compactor, Middleware) else compaction(agent.compactor)
            )
        self.middleware: tuple[Middleware, ...] = tuple(layers)
        self.keeps_documents = any(getattr(layer, "keeps_documents", False) for layer in layers)
        self.before_model = awaitable_hooks(layers, "before_model")
        self.model_wrappers = hooks(layers, "wrap_model_call")
        self.tool_wrappers = hooks(layers, "wrap_tool_call")
        self._tool_sources = awaitable_hooks(layers, "tools")

        self.last_gate = None if agent.policy is None else PermissionGate(agent.policy)
        gates = [layer for layer in (*layers, self.last_gate) if isinstance(layer, PermissionGate)]
        self.gates: list[PermissionGate] = [gate for gate in gates if not gate.dry_run]
        # The daemon checks rules against the tools of subagents too.
        self._unchecked_names = (
            [] if durable else [name for it in gates for name in tools_named_by(it.policy)]
        )
        self.redactor: Redactor = self.gates[0].redactor if self.gates else default_redactor
        approvers = [agent.approval_handler, *(gate.handler for gate in self.gates)]
        self.approval_handler = next((handler for handler in approvers if handler is not None), None)
        self.input_handler = agent.input_handler
        handlers = {"approval_request": self.approval_handler, "input_request": self.input_handler}
        until = checked_until(agent, until or agent.until)
        can_be_left = durable or until == "waiting"  # Otherwise a request with no handler is denied.
        self.limits = Limits(
            agent.max_turns,
            agent.max_parallel_tools,
            agent.max_tokens,
            agent.max_cost_usd,
            wraps_up=bool(hooks(layers, "after_agent")),
            handled_requests=frozenset(
                kind for kind, handler in handlers.items() if handler is not None or not can_be_left
            ),
            asks_one_at_a_time=not durable,
            is_typed=self.output.schema is not None,
        )

    def for_run(self, state: State) -> "Plan":
        """This plan, with the output schema that the open run was started with, if it was."""
        if not (state.run and state.run.output_schema):
            return self
        plan = copy.copy(self)
        plan._hold_answers_to(OutputFormat.of_logged(state.run.output_schema))
        plan.limits = replace(self.limits, is_typed=True)
        return plan

    def _hold_answers_to(self, output: OutputFormat) -> None:
        self.output = output
        self.system = clean_text("\n\n".join(filter(None, [self._own_system, output.instructions])))

    @property
    def context_window(self) -> int:
        return getattr(self.model, "context_window", None) or WINDOW_TOKENS_UNKNOWN

    async def find_tool(self, ctx: Context, name: str) -> Tool | None:
        return self.tools.get(name) or (await self._added_tools(ctx)).get(name)

    async def specs_for(self, ctx: Context) -> tuple[ToolSpec, ...]:
        added = await self._added_tools(ctx)
        if self._unchecked_names:  # Not sooner, because middleware may add tools.
            names, self._unchecked_names = self._unchecked_names, []
            _warn_of_unknown_tools(names, [*self.tools, *added, "read_spilled"])
        return self._specs + tuple(map(to_tool_spec, added.values())) if added else self._specs

    async def _added_tools(self, ctx: Context) -> dict[str, Tool]:
        added = [tool for source in self._tool_sources for tool in await source(ctx)]
        return {tool.name: tool for tool in added if tool.name not in self.tools}


def _warn_of_unknown_tools(named: list[str], tools: list[str]) -> None:
    """Only a warning, since agents may share a policy. A glob may well be meant for tools to come."""
    for name in dict.fromkeys(named):
        if name not in tools and not set(name) & set("*?["):
            hint = "".join(f" Did you mean {it!r}?" for it in difflib.get_close_matches(name, tools, 1))
            problem = f"A rule names the tool {name!r}, which the agent does not have, so it guards nothing."
            warnings.warn(problem + hint, stacklevel=1)
